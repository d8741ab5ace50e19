//! The conformance suite: real faults, and the status that a driver must report for each.
//!
//! Each [`Scenario`] is written once and names no backend. A [`Harness`] opens the driver under
//! test, and injects faults behind its back. Where it has a [`Host`] with real containers, other
//! scenarios check each field of a spec from inside the container.

mod harness;
mod host;
mod inside;
pub mod puppet;
mod report;
mod scenarios;
mod stage;
mod tape;

use std::sync::Arc;
use std::time::{Duration, Instant};

pub use harness::{Behaviour, Fault, FoundContainer, Harness, LinkFault, NotApplicable, Setup};
pub use host::{Access, Host, PushedImage};
pub use report::{Outcome, Report, ScenarioResult};
pub use scenarios::{Group, Scenario, scenarios};
use stage::{Stage, Unsupported};

/// Longer than any scenario takes, even when each of its waits nearly runs out.
const SCENARIO_TIMEOUT: Duration = Duration::from_secs(600);

/// Runs one scenario, with the driver's kernel witness on or off.
///
/// Scenarios stop the runtime, so run only one at a time on each harness.
pub async fn run(harness: &Arc<dyn Harness>, scenario: &Scenario, witness: bool) -> ScenarioResult {
    let began = Instant::now();
    let mut stage = Stage::new(harness.clone(), witness);
    let played = async {
        let played = (scenario.play)(&mut stage).await;
        if played
            .as_ref()
            .is_err_and(|error| error.is::<Unsupported>() || error.is::<NotApplicable>())
        {
            stage.clear().await?;
        }
        played?;
        stage.audit().await?;
        stage.clear().await
    };
    let played = tokio::time::timeout(SCENARIO_TIMEOUT, played).await;
    let played = played.unwrap_or_else(|_| Err(anyhow::anyhow!("the scenario did not end")));
    let timeline = stage.timeline();
    drop(stage);
    let (outcome, detail) = match (played, harness.reset().await) {
        (Ok(()), Ok(())) => (Outcome::Pass, String::new()),
        (Err(error), Ok(())) if error.is::<Unsupported>() => {
            (Outcome::Unsupported, error.to_string())
        }
        (Err(error), Ok(())) if error.is::<NotApplicable>() => {
            (Outcome::NotApplicable, error.to_string())
        }
        (Err(error), Ok(())) | (Ok(()), Err(error)) => {
            (Outcome::Fail, format!("{error:#}\n{timeline}"))
        }
        (Err(error), Err(after)) => {
            (Outcome::Fail, format!("{error:#}\nand then: {after:#}\n{timeline}"))
        }
    };
    let mut result = ScenarioResult::new(harness.name(), scenario, witness, outcome, detail);
    result.seconds = began.elapsed().as_secs_f64();
    result
}
