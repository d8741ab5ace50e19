//! The rules that hold for every status that a watch gives, in every scenario.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use sandbox_driver_api::{Cause, ConditionKind, Desired, Exit, Phase, Remedy, SandboxId, Status};

use crate::recorder::summary;

/// Checks what holds in every scenario, and returns the last word on each run's end.
pub(crate) fn check(
    statuses: Vec<Status>,
    synchronous_start: bool,
) -> Result<HashMap<(SandboxId, u64), Exit>> {
    let mut last: HashMap<SandboxId, Status> = HashMap::new();
    let mut ends: HashMap<(SandboxId, u64), Exit> = HashMap::new();
    for status in statuses {
        coherent(&status, synchronous_start).map_err(|error| error.context(summary(&status)))?;
        if let Some(before) = last.get(&status.id) {
            let (was, is) = (before.revision, status.revision);
            ensure!(
                is > was || status == *before,
                "revision {is} differs from revision {was} before it"
            );
            ensure!(status.run >= before.run, "the run went back at revision {is}");
            let revived =
                before.run == status.run && before.exit.is_some() && status.exit.is_none();
            ensure!(!revived, "run {} came back from its end at revision {is}", status.run);
        }
        for exit in status.last_exit.iter().chain(&status.exit) {
            if let Some(before) = ends.insert((status.id.clone(), exit.run), exit.clone()) {
                ensure!(
                    before == *exit || before.cause == Cause::Unknown,
                    "run {} ended twice",
                    exit.run
                );
            }
        }
        last.insert(status.id.clone(), status);
    }
    Ok(ends)
}

/// The remedies that fit a status.
fn remedies(status: &Status) -> &'static [Remedy] {
    let (wanted, failed) =
        (status.desired == Desired::Running, status.has(ConditionKind::StartFailed));
    match status.phase {
        Phase::Unknown => &[Remedy::Wait],
        _ if status.has(ConditionKind::RemovalFailed) => &[Remedy::Delete],
        Phase::Starting => &[Remedy::Wait, Remedy::Start],
        Phase::Running if status.ready => &[Remedy::None],
        Phase::Stopped if wanted && status.operation.is_some_and(|op| !op.abandoned) => {
            &[Remedy::Wait, Remedy::None]
        }
        Phase::Created | Phase::Stopped | Phase::Exited if failed => {
            &[Remedy::Start, Remedy::Recover, Remedy::Replace]
        }
        Phase::Gone if failed => &[Remedy::Recover, Remedy::Replace],
        // Release 0.1 asked drivers for the second.
        Phase::Stopped if wanted => &[Remedy::Start, Remedy::None],
        Phase::Paused | Phase::Stopped => &[Remedy::None],
        Phase::Exited if status.exit.as_ref().is_some_and(Exit::is_success) => &[Remedy::None],
        Phase::Created | Phase::Exited => &[Remedy::Start],
        Phase::Degraded | Phase::Gone => &[Remedy::Recover],
        _ => &[Remedy::Wait],
    }
}

/// Whether a start may be under way that has no task yet.
fn is_starting(status: &Status) -> bool {
    matches!(status.phase, Phase::Created | Phase::Stopped | Phase::Exited | Phase::Gone)
        && status.desired == Desired::Running
        && status.operation.is_some_and(|operation| !operation.abandoned)
}

/// Checks that the fields of one status agree with each other.
fn coherent(status: &Status, synchronous_start: bool) -> Result<()> {
    let exit = status.exit.as_ref();
    let remedies = remedies(status);
    let may_wait = !synchronous_start && is_starting(status);
    ensure!(
        remedies.contains(&status.remedy) || may_wait && status.remedy == Remedy::Wait,
        "the remedy should be one of {remedies:?}"
    );
    ensure!(!synchronous_start || status.phase != Phase::Starting, "its start is not synchronous");
    ensure!(!status.ready || status.phase == Phase::Running, "it is ready and not running");
    ensure!(exit.is_none_or(|exit| exit.run == status.run), "its exit is another run's");
    ensure!(
        status.last_exit.as_ref().is_none_or(|exit| exit.run + 1 == status.run),
        "its last exit is not the run before"
    );
    match status.phase {
        Phase::Exited | Phase::Stopped => ensure!(exit.is_some(), "it has ended and has no exit"),
        Phase::Running | Phase::Paused => ensure!(exit.is_none(), "it is alive and has an exit"),
        Phase::Degraded => ensure!(
            exit.is_none() && !status.conditions.is_empty(),
            "nothing says how it is degraded"
        ),
        Phase::Unknown => ensure!(status.last_known.is_some(), "it lacks its last known phase"),
        _ => {}
    }
    Ok(())
}
