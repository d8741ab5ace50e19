//! The driver's background work, which ends when the driver is dropped.

use sandbox_driver_api::{Error, Result};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::{Freezer, freezer};

#[derive(Clone)]
pub(crate) struct Spawner {
    closed: CancellationToken,
    freezer: Option<Freezer>,
}

impl Spawner {
    pub(super) fn new(freezer: Option<Freezer>) -> Self {
        Self { closed: CancellationToken::new(), freezer }
    }

    pub(super) fn close(&self) {
        self.closed.cancel();
    }

    /// Starts work that ends, at the latest, when the driver is dropped.
    pub(super) fn spawn<T: Send + 'static>(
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
    pub(super) async fn detached<T: Send + 'static>(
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
