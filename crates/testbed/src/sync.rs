//! Waiting for a condition, and locking.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, bail};

/// How long a daemon or a process gets to do what it was told.
pub(crate) fn wait_timeout() -> Duration {
    sandbox_driver_conformance::scaled(Duration::from_secs(90))
}

/// Waits until `probe` finds something.
pub(crate) async fn until<T, F: Future<Output = Option<T>>>(
    what: &str,
    probe: impl FnMut() -> F,
) -> Result<T> {
    poll(wait_timeout(), Duration::from_millis(10), what, probe).await
}

/// The same for what is slow by design.
pub(crate) async fn within<T, F: Future<Output = Option<T>>>(
    time: Duration,
    what: &str,
    probe: impl FnMut() -> F,
) -> Result<T> {
    poll(sandbox_driver_conformance::scaled(time), Duration::from_millis(100), what, probe).await
}

async fn poll<T, F: Future<Output = Option<T>>>(
    time: Duration,
    pause: Duration,
    what: &str,
    mut probe: impl FnMut() -> F,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + time;
    loop {
        match tokio::time::timeout_at(deadline, probe()).await {
            Ok(Some(found)) => return Ok(found),
            _ if tokio::time::Instant::now() >= deadline => bail!("gave up waiting for {what}"),
            _ => tokio::time::sleep(pause).await,
        }
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
