//! Commands inside containers.

use std::sync::Arc;

use async_trait::async_trait;
use sandbox_driver_api::{Error, OutputStream, Result, TerminalSize, Writer};

/// A command that a backend has started.
#[non_exhaustive]
pub struct Spawned {
    /// Its input, if the request asked for one.
    pub stdin: Option<Writer>,
    /// Its output.
    pub output: OutputStream,
    /// Its process.
    pub process: Arc<dyn SpawnedProcess>,
}

impl Spawned {
    /// Puts the parts of a command together.
    pub fn new(stdin: Option<Writer>, output: OutputStream, process: impl SpawnedProcess) -> Self {
        Self { stdin, output, process: Arc::new(process) }
    }
}

impl std::fmt::Debug for Spawned {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Spawned").finish_non_exhaustive()
    }
}

/// The process of a [`Spawned`]. Few runtimes can kill one, so the driver does that itself.
#[async_trait]
pub trait SpawnedProcess: Send + Sync + 'static {
    /// Waits for its end, and gives its exit code. `None` if the runtime does not know it.
    async fn wait(&self) -> Result<Option<i32>>;

    /// Its pid on the runtime's host, if the runtime says.
    async fn pid(&self) -> Result<Option<u32>> {
        Ok(None)
    }

    /// Changes the size of its terminal.
    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let _ = size;
        Err(Error::unsupported("a terminal"))
    }
}
