//! Freeing a shim that waits on the FIFOs of a caller that was killed.
//!
//! While a command starts, its shim waits up to 30 s for a reader of each output. It starts nothing
//! else meanwhile, and once that command has ended it answers no call at all.

use std::pin::pin;
use std::time::Duration;

use sandbox_driver_api::ContainerId;
use tokio::net::unix::pipe;

use crate::ContainerdBackend;

/// How the folder of a command's FIFOs begins.
pub(crate) const PREFIX: &str = "exec-";
/// Well within the 2 s after which containerd gives a task's state as unknown.
const SLOW: Duration = Duration::from_millis(100);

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
