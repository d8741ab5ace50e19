//! The folders of commands' FIFOs, and freeing a shim that waits on the FIFOs of a caller that was killed.
//!
//! While a command starts, its shim waits up to 30 s for a reader of each output. It starts nothing
//! else meanwhile, and once that command has ended it answers no call at all.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use sandbox_driver_api::ContainerId;
use tokio::net::unix::pipe;

use crate::ContainerdBackend;

/// How the folder of a command's FIFOs begins.
const PREFIX: &str = "exec-";
/// Well within the 2 s after which containerd gives a task's state as unknown.
const SLOW: Duration = Duration::from_millis(100);

/// One command's folder, which its caller keeps locked. It stays until the command is deleted.
pub(crate) struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    pub(crate) fn new(home: &Path, exec_id: &str) -> io::Result<Self> {
        let path = home.join(format!("{PREFIX}{exec_id}"));
        DirBuilder::new().mode(0o700).create(&path)?;
        let lock = File::open(&path)?;
        lock.lock()?;
        Ok(Self { path, _lock: lock })
    }

    /// Those whose callers are gone, with their commands' ids. A folder is locked before it has a FIFO.
    pub(crate) fn abandoned(home: &Path) -> impl Iterator<Item = (String, Self)> + use<> {
        fs::read_dir(home).into_iter().flatten().flatten().filter_map(|entry| {
            let (name, path) = (entry.file_name().into_string().ok()?, entry.path());
            // Release 0.1 locks none, and names them otherwise.
            let exec_id =
                name.strip_prefix(PREFIX).filter(|id| uuid::Uuid::try_parse(id).is_ok())?;
            let lock = path.join("stdout").exists().then(|| File::open(&path))?.ok()?;
            lock.try_lock().ok().map(|()| (exec_id.to_owned(), Self { path, _lock: lock }))
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// What cannot be removed now goes with the container.
    pub(crate) fn remove(self) {
        let _ = fs::remove_dir_all(&self.path);
    }
}

impl ContainerdBackend {
    /// Awaits a call to a container's shim. While that is slow, each command's outputs have a
    /// reader. It reads nothing, so a live caller loses nothing.
    pub(crate) async fn unblocked<T>(&self, id: &ContainerId, call: impl Future<Output = T>) -> T {
        let (mut call, mut _readers) = (pin!(call), Vec::new());
        loop {
            match tokio::time::timeout(SLOW, &mut call).await {
                Ok(reply) => return reply,
                Err(_) => _readers = self.open_outputs(id).await,
            }
        }
    }

    async fn open_outputs(&self, id: &ContainerId) -> Vec<pipe::Receiver> {
        let Ok(data) = self.data().await else { return Vec::new() };
        let entries = std::fs::read_dir(data.container(id)).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(PREFIX))
            .flat_map(|folder| ["stdout", "stderr"].map(|name| folder.path().join(name)))
            .filter_map(|path| pipe::OpenOptions::new().open_receiver(path).ok())
            .collect()
    }
}
