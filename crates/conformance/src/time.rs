//! Deadlines, and the one setting that stretches them on a slow machine.

use std::fmt::Debug;
use std::time::Duration;

use anyhow::{Context, Result, bail};

const POLL: Duration = Duration::from_millis(50);
const VARIABLE: &str = "CONFORMANCE_TIME_SCALE";

/// By how much `CONFORMANCE_TIME_SCALE` stretches every deadline: a whole number from 1 to 100.
pub fn time_scale() -> Result<u32> {
    let Some(text) = std::env::var_os(VARIABLE) else { return Ok(1) };
    let scale = text.to_str().and_then(|text| text.trim().parse().ok());
    scale
        .filter(|scale| (1..=100).contains(scale))
        .with_context(|| format!("{VARIABLE} must be a whole number from 1 to 100, not {text:?}"))
}

/// A deadline under the [`time_scale`]. A harness passes its own deadlines through this.
pub fn scaled(deadline: Duration) -> Duration {
    // No scenario starts under a bad setting.
    deadline * time_scale().unwrap_or(1)
}

/// How long anything that should happen gets to happen. Speed is not what the suite tests.
pub(crate) fn wait_timeout() -> Duration {
    scaled(Duration::from_secs(45))
}

/// Waits for something that no driver announces.
pub(crate) async fn until<F>(what: &str, predicate: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<bool>>,
{
    let poll = async {
        while !predicate().await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    tokio::time::timeout(wait_timeout(), poll)
        .await
        .with_context(|| format!("{what} never came"))?
}

/// Waits until `observe` finds something that satisfies `predicate`, where nothing announces the change.
pub(crate) async fn eventually<T: Debug, F: Future<Output = Result<T>>>(
    what: &str,
    observe: impl Fn() -> F,
    predicate: impl Fn(&T) -> bool,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + wait_timeout();
    loop {
        match observe().await? {
            found if predicate(&found) => return Ok(found),
            found if tokio::time::Instant::now() >= deadline => {
                bail!("expected {what}, and found {:.2000}", format!("{found:?}"))
            }
            _ => tokio::time::sleep(POLL).await,
        }
    }
}
