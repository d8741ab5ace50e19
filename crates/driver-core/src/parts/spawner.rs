//! The driver's background work, which ends when the driver is dropped.

use sandbox_driver_api::{Error, Result};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{Freezer, freezer};

/// Starts a driver's tasks. Clones start those of the same driver.
#[derive(Clone, Debug)]
pub struct Spawner {
    closed: CancellationToken,
    freezer: Option<Freezer>,
}

impl Spawner {
    /// Its tasks are suspended while the freezer is on.
    pub fn new(freezer: Option<Freezer>) -> Self {
        Self { closed: CancellationToken::new(), freezer }
    }

    /// Ends every task. A driver does so when it is dropped.
    pub fn close(&self) {
        self.closed.cancel();
    }

    /// Starts work that ends, at the latest, when the driver is dropped.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let closed = self.closed.clone();
        let work = freezer::subject_to(self.freezer.clone(), Box::pin(work));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = closed.cancelled() => None,
                value = work => Some(value),
            }
        })
    }

    /// Runs `work` to its end even if the caller stops waiting for it.
    pub async fn detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        match self.spawn(work).await {
            Ok(Some(result)) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => Err(Error::runtime("the driver was shut down").with_outcome_unknown()),
        }
    }
}
