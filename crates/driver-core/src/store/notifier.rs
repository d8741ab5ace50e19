//! Wakes the watching drivers after a commit, so that an idle one need not read the database.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::Duration;

use tokio::io::unix::AsyncFd;

use super::db::private_file;

/// The least time between two reads of the database, and the period where there is no inotify.
const PACE: Duration = Duration::from_millis(50);
/// The most, since a writer can die between its commit and its ring.
const SILENCE: Duration = Duration::from_secs(2);

/// A file that every writer touches.
pub(super) struct Notifier {
    path: PathBuf,
    file: File,
    ear: OnceLock<Option<AsyncFd<OwnedFd>>>,
}

impl Notifier {
    pub(super) fn in_folder(folder: &Path) -> io::Result<Self> {
        let path = folder.join("bell");
        Ok(Self { file: private_file(&path)?, path, ear: OnceLock::new() })
    }

    /// A ring that fails only delays the listeners.
    pub(super) fn notify(&self) {
        let _ = self.file.write_at(&[0], 0);
    }

    /// Returns soon after any ring since the last call, and sometimes without one.
    pub(super) async fn notified(&self) {
        let Some(ear) = self.ear.get() else {
            self.ear.get_or_init(|| listen(&self.path).ok());
            return;
        };
        tokio::time::sleep(PACE).await;
        if let Some(ear) = ear
            && let Ok(Ok(mut ready)) = tokio::time::timeout(SILENCE, ear.readable()).await
        {
            while let Ok(Ok(_)) = ready.try_io(|fd| Ok(rustix::io::read(fd, &mut [0; 1024])?)) {}
        }
    }
}

#[cfg(target_os = "linux")]
fn listen(path: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

    let fd = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    inotify::add_watch(&fd, path, WatchFlags::MODIFY)?;
    crate::reactor::register(fd, tokio::io::Interest::READABLE)
}

#[cfg(not(target_os = "linux"))]
fn listen(_: &Path) -> io::Result<AsyncFd<OwnedFd>> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// The time is virtual.
    #[tokio::test(start_paused = true)]
    async fn a_listener_wakes_once_for_all_rings_and_seldom_without_one() {
        let folder = tempfile::tempdir().unwrap();
        let [writer, listener] = [(); 2].map(|()| Notifier::in_folder(folder.path()).unwrap());
        let wait = async || {
            let began = Instant::now();
            listener.notified().await;
            began.elapsed()
        };
        assert_eq!(wait().await, Duration::ZERO);
        writer.notify();
        writer.notify();
        assert_eq!(wait().await, PACE);
        assert_eq!(wait().await, PACE + SILENCE);
    }
}
