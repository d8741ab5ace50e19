//! Running one scenario, and deciding its outcome.

use std::fmt::Write;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures::FutureExt;
use sandbox_driver_api::{Capability, Error, ErrorKind, Subject as Inside};
use tokio::time::Instant;

use crate::fixture::{Fixture, Unsupported};
use crate::scenario::Variant;
use crate::{
    Group, Harness, NotApplicable, Outcome, Scenario, ScenarioResult, Setup, Subject, scaled,
    time_scale,
};

/// Longer than any scenario takes, even when each of its waits nearly runs out.
const SCENARIO_TIMEOUT: Duration = Duration::from_secs(600);

/// Describes the driver and the runtime that a harness tests, for a report.
pub async fn subject(harness: &dyn Harness, witness: bool) -> Result<Subject> {
    let info = harness.open(&Setup { witness, ..Setup::default() }).await?.info().await;
    harness.reset().await?;
    Ok(Subject::new(harness.name(), witness, info?))
}

/// Runs one scenario, with the driver's kernel witness on or off.
///
/// Scenarios stop the runtime, so run only one at a time on each harness.
pub async fn run(harness: &Arc<dyn Harness>, scenario: &Scenario, witness: bool) -> ScenarioResult {
    let began = Instant::now();
    let (outcome, detail) = evaluate(harness, scenario, witness).await;
    let mut result = ScenarioResult::new(harness.name(), scenario, witness, outcome, detail);
    result.seconds = began.elapsed().as_secs_f64();
    result
}

async fn evaluate(
    harness: &Arc<dyn Harness>,
    scenario: &Scenario,
    witness: bool,
) -> (Outcome, String) {
    if let Err(error) = time_scale() {
        return (Outcome::Fail, error.to_string());
    }
    if scenario.reach > harness.reach() {
        return (Outcome::NotApplicable, format!("left out, since it {}", scenario.reach.verb()));
    }
    let mut fixture = Fixture::new(harness.clone(), witness, scenario.reach);
    let result =
        tokio::time::timeout(scaled(SCENARIO_TIMEOUT), run_body(&mut fixture, scenario)).await;
    let verdict = match result.unwrap_or_else(|_| Err(anyhow!("the scenario did not end"))) {
        Ok(()) => (Outcome::Pass, String::new()),
        Err(error) if error.is::<NotApplicable>() => (Outcome::NotApplicable, format!("{error:#}")),
        Err(error) if !error.is::<Unsupported>() => (Outcome::Fail, format!("{error:#}")),
        // Or a driver could conform by declaring that it can do nothing.
        Err(error) if scenario.group == Group::Lifecycle => {
            (Outcome::Fail, format!("{error}, and no Lifecycle scenario is optional"))
        }
        Err(error) => (Outcome::Unsupported, error.to_string()),
    };
    let diagnostics = diagnostics(&fixture, scenario.description).await;
    drop(fixture);
    match (verdict, harness.reset().await) {
        ((Outcome::Fail, why), Ok(())) => (Outcome::Fail, why + &diagnostics),
        (verdict, Ok(())) => verdict,
        ((Outcome::Fail, why), Err(error)) => {
            (Outcome::Fail, format!("{why}\nand then: {error:#}{diagnostics}"))
        }
        (_, Err(error)) => (Outcome::Fail, format!("{error:#}{diagnostics}")),
    }
}

async fn run_body(fixture: &mut Fixture, scenario: &Scenario) -> Result<()> {
    match scenario.variant {
        Variant::Usual => {}
        Variant::Realistic => fixture.image = Some(fixture.harness.realistic_image().await?.name),
        Variant::Proxied => fixture.setup.faulty_link = true,
        Variant::Plain => {
            fixture.assume(Capability::Guest).await?;
            fixture.guest = Some(false);
        }
    }
    let result = AssertUnwindSafe((scenario.body)(fixture)).catch_unwind().await;
    let result = result.unwrap_or_else(|_| Err(anyhow!("the driver or the harness panicked")));
    let result = result.map_err(|error| match error.downcast_ref::<Error>() {
        // The capability says so: there, only a container of root's can act as another user.
        Some(refusal)
            if (refusal.kind(), refusal.subject())
                == (ErrorKind::Unsupported, Some(Inside::User))
                && fixture.has(Capability::Cluster) =>
        {
            Unsupported(refusal.to_string()).into()
        }
        _ => error,
    });
    if result.as_ref().is_err_and(|error| error.is::<Unsupported>() || error.is::<NotApplicable>())
    {
        fixture.clean_up().await?;
    }
    result?;
    fixture.check_invariants().await?;
    fixture.clean_up().await
}

/// What to show after a wrong answer: the right one, the fault, the timeline and the daemon's log.
pub(crate) async fn diagnostics(fixture: &Fixture, right_answer: &str) -> String {
    let mut text = format!("\n\nscenario: {right_answer}\n");
    let fault = fixture.recorder.last_fault().unwrap_or_else(|| "none".to_owned());
    let _ = write!(text, "last fault: {fault}\ntimeline:\n{}", fixture.recorder.timeline());
    if let Some(log) = fixture.harness.daemon_log().await {
        let _ = writeln!(text, "the end of the daemon's log:\n{}", log.trim_end());
    }
    text
}
