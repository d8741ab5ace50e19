//! Commands' FIFOs: their folders, opening the input, and freeing a shim that waits on the FIFOs of a
//! caller that was killed.
//!
//! While a command starts, its shim waits up to 30 s for a reader of each output. It starts nothing
//! else meanwhile, and once that command has ended it answers no call at all.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::Duration;

use rustix::io::Errno;
use sandbox_driver_api::ContainerId;
use tokio::net::unix::pipe;

use crate::ContainerdBackend;

/// How the folder of a command's FIFOs begins.
const PREFIX: &str = "exec-";
/// Well within the 2 s after which containerd gives a task's state as unknown.
const SLOW: Duration = Duration::from_millis(100);
/// Nothing tells a FIFO's writer that it has got a reader.
const READER_POLL: Duration = Duration::from_millis(1);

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

/// The writing end of a command's input, which can only be opened while it has a reader.
pub(crate) struct Opening {
    path: PathBuf,
    sender: pipe::Sender,
    reader: pipe::Receiver,
}

impl Opening {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        let options = pipe::OpenOptions::new();
        let reader = options.open_receiver(path)?;
        Ok(Self { path: path.to_owned(), sender: options.open_sender(path)?, reader })
    }

    /// Gives it out once the shim reads it, or the command has `ended`.
    ///
    /// The shim opens its end in the background, and may answer the start first. A write before that
    /// open would fail, and a close would lose the input. `input_waits_for_a_late_shim` plays this.
    pub(crate) async fn finish(self, ended: impl Future) -> pipe::Sender {
        let Self { path, sender, reader } = self;
        drop(reader);
        let is_unread = || {
            let opened = pipe::OpenOptions::new().open_sender(&path);
            opened.is_err_and(|error| Errno::from_io_error(&error) == Some(Errno::NXIO))
        };
        let mut ended = pin!(ended);
        while is_unread() && tokio::time::timeout(READER_POLL, &mut ended).await.is_err() {}
        sender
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

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::data::make_fifo;

    #[tokio::test]
    async fn input_waits_for_a_late_shim() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("stdin");
        make_fifo(&path).unwrap();
        let mut opening = pin!(Opening::new(&path).unwrap().finish(std::future::pending::<()>()));
        assert!(opening.as_mut().now_or_never().is_none());
        let mut shim = pipe::OpenOptions::new().open_receiver(&path).unwrap();
        opening.await.write_all(b"all").await.unwrap();
        let mut read = String::new();
        shim.read_to_string(&mut read).await.unwrap();
        assert_eq!(read, "all");
    }

    #[tokio::test]
    async fn input_does_not_wait_for_a_command_that_has_ended() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("stdin");
        make_fifo(&path).unwrap();
        let mut sender = Opening::new(&path).unwrap().finish(async {}).await;
        assert_eq!(sender.write(b"x").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
    }
}
