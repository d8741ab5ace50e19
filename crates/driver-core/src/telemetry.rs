//! Metrics, recorded through the `metrics` crate. Install a recorder before opening a driver.

use std::time::Duration;

use metrics::{
    Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge, histogram,
};
use sandbox_driver_api::{ConditionKind, ErrorKind, OnExpiry, Operation, Phase, Stats, Status};

const SANDBOXES: &str = "sandbox_driver_sandboxes";
const UNWITNESSED: &str = "sandbox_driver_unwitnessed_sandboxes";
const EXITS: &str = "sandbox_driver_exits_total";
const MISMATCHES: &str = "sandbox_driver_state_mismatches_total";
const RELIST_CHANGES: &str = "sandbox_driver_relist_changes_total";
const RECONNECTS: &str = "sandbox_driver_reconnects_total";
const RECOVERIES: &str = "sandbox_driver_recoveries_total";
const EXPIRIES: &str = "sandbox_driver_expiries_total";
const MEMORY: &str = "sandbox_driver_memory_bytes";
const PIDS: &str = "sandbox_driver_pids";
const CPU: &str = "sandbox_driver_live_cpu_seconds";
const RUN_MEMORY: &str = "sandbox_driver_run_memory_peak_bytes";
const RUN_CPU: &str = "sandbox_driver_run_cpu_seconds";
const OPERATIONS: &str = "sandbox_driver_operation_duration_seconds";

/// Describes the metrics and starts them at zero, so that a first increase shows as a rate.
pub(crate) fn describe() {
    describe_gauge!(SANDBOXES, "Sandboxes, by phase");
    describe_gauge!(
        UNWITNESSED,
        "Sandboxes with a live task that the witness could not take hold of"
    );
    describe_counter!(EXITS, "Runs that ended, by cause");
    describe_counter!(MISMATCHES, "Times that the runtime and the kernel came to disagree");
    describe_counter!(RELIST_CHANGES, "Changes that a relist found and no event announced");
    describe_counter!(RECONNECTS, "Times that the event stream was connected again");
    describe_counter!(RECOVERIES, "Recoveries by the supervisor, by outcome");
    describe_histogram!(OPERATIONS, Unit::Seconds, "The time of operations, by outcome");
    describe_counter!(EXPIRIES, "Expiries that were carried out, by action");
    describe_gauge!(MEMORY, Unit::Bytes, "The memory that all live workloads use");
    describe_gauge!(PIDS, "The processes and threads of all live workloads");
    describe_gauge!(CPU, Unit::Seconds, "The CPU time of all runs that have not ended");
    describe_histogram!(RUN_MEMORY, Unit::Bytes, "The peak memory of runs that ended");
    describe_histogram!(RUN_CPU, Unit::Seconds, "The CPU time of runs that ended");
    for action in OnExpiry::ALL {
        counter!(EXPIRIES, "action" => action.as_str()).increment(0);
    }
    for phase in Phase::ALL {
        gauge!(SANDBOXES, "phase" => phase.as_str()).increment(0);
    }
    unwitnessed(0);
    for name in [MISMATCHES, RELIST_CHANGES, RECONNECTS] {
        counter!(name).increment(0);
    }
}

/// Accounts for a sandbox that appeared, changed or went away.
pub fn status_changed(before: Option<&Status>, after: Option<&Status>) {
    for (status, change) in [(before, -1), (after, 1)] {
        if let Some(status) = status {
            gauge!(SANDBOXES, "phase" => status.phase.as_str()).increment(change);
        }
    }
    let (Some(before), Some(after)) = (before, after) else { return };
    let counted = before.exit.as_ref().or(before.last_exit.as_ref()).map_or(0, |exit| exit.run);
    for exit in after.last_exit.iter().chain(&after.exit).filter(|exit| exit.run > counted) {
        counter!(EXITS, "cause" => exit.cause.as_str()).increment(1);
        if let Some(usage) = exit.usage {
            histogram!(RUN_CPU).record(usage.cpu_time);
            usage
                .memory_peak
                .into_iter()
                .for_each(|peak| histogram!(RUN_MEMORY).record(peak as f64));
        }
    }
    if after.has(ConditionKind::StateMismatch) && !before.has(ConditionKind::StateMismatch) {
        counter!(MISMATCHES).increment(1);
    }
}

/// One driver's share of the gauges of usage, which it takes back when it goes.
#[derive(Default)]
pub(crate) struct UsageGauges(Stats);

impl UsageGauges {
    pub(crate) fn set(&mut self, now: Stats) {
        let figures = |of: Stats| [of.memory as f64, of.pids as f64, of.cpu_time.as_secs_f64()];
        let changes = figures(now).into_iter().zip(figures(std::mem::replace(&mut self.0, now)));
        for (name, (now, before)) in [MEMORY, PIDS, CPU].into_iter().zip(changes) {
            gauge!(name).increment(now - before);
        }
    }
}

impl Drop for UsageGauges {
    fn drop(&mut self) {
        self.set(Stats::default());
    }
}

/// Counts an expiry that is being carried out.
pub fn expired(action: OnExpiry) {
    counter!(EXPIRIES, "action" => action.as_str()).increment(1);
}

pub(crate) fn unwitnessed(change: i32) {
    gauge!(UNWITNESSED).increment(change);
}

pub(crate) fn found_by_relist() {
    counter!(RELIST_CHANGES).increment(1);
}

pub(crate) fn reconnected() {
    counter!(RECONNECTS).increment(1);
}

pub(crate) fn recovery(error: Option<ErrorKind>) {
    counter!(RECOVERIES, "outcome" => outcome(error)).increment(1);
}

/// Counts a call, with its time and its failure.
pub fn operation(operation: Operation, took: Duration, error: Option<ErrorKind>) {
    histogram!(OPERATIONS, "operation" => operation.as_str(), "outcome" => outcome(error))
        .record(took);
}

fn outcome(error: Option<ErrorKind>) -> &'static str {
    error.map_or("ok", ErrorKind::as_str)
}
