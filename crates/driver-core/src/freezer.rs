//! Rehearsing a driver whose process is stopped or starved, inside a test's own process.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;

use crate::lock;

/// Suspends every task of the drivers that have it as their
/// [`freezer`](crate::DriverConfig::freezer), as SIGSTOP would. Clones are handles on the same one.
#[derive(Clone, Debug, Default)]
pub struct Freezer(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    frozen_since: Option<Instant>,
    suspended: Vec<Waker>,
    /// When the last freeze ended, and how long it was.
    last: Option<(Instant, Duration)>,
}

impl Freezer {
    /// Freezes or thaws the drivers.
    pub fn set_frozen(&self, frozen: bool) {
        let mut state = lock(&self.0);
        if frozen {
            state.frozen_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = state.frozen_since.take() {
            state.last = Some((Instant::now(), since.elapsed()));
            state.suspended.drain(..).for_each(Waker::wake);
        }
    }

    /// When the last freeze ended, and how long it was.
    #[cfg(feature = "memory")]
    pub(crate) fn last(&self) -> Option<(Instant, Duration)> {
        lock(&self.0).last
    }

    fn suspends(&self, task: &Waker) -> bool {
        let mut state = lock(&self.0);
        let frozen = state.frozen_since.is_some();
        state.suspended.extend(frozen.then(|| task.clone()));
        frozen
    }
}

/// Runs `task`, except while the freezer is on.
pub(crate) async fn subject_to<T>(freezer: Option<Freezer>, task: impl Future<Output = T>) -> T {
    let mut task = pin!(task);
    std::future::poll_fn(|cx| match &freezer {
        Some(freezer) if freezer.suspends(cx.waker()) => Poll::Pending,
        _ => task.as_mut().poll(cx),
    })
    .await
}
