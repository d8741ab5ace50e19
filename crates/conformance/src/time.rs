//! Deadlines, and the one setting that stretches them on a slow machine.

use std::time::Duration;

use anyhow::{Context, Result};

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
pub(crate) fn patience() -> Duration {
    scaled(Duration::from_secs(45))
}

/// Waits for something that no driver announces.
pub(crate) async fn until<F>(what: &str, holds: impl Fn() -> F) -> Result<()>
where
    F: Future<Output = Result<bool>>,
{
    let poll = async {
        while !holds().await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    };
    tokio::time::timeout(patience(), poll).await.with_context(|| format!("{what} never came"))?
}
