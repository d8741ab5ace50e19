//! The ends that nobody asked the runtime for.

use sandbox_driver_api::{Cause, Signal, Source};

use super::case::Case;
use super::finding::{Finding, yes};
use crate::model::WaitStatus;
use crate::model::windows::EVIDENCE_TIMEOUT;

pub(super) fn signaled(case: &Case<'_>) -> Finding {
    let Some(WaitStatus::Signaled(signal)) = case.wait_status() else { return Finding::No };
    // A runtime's silence rules out nothing: under systemd it can miss an OOM kill.
    let oom_ruled_out = case.task.kernel_death().is_some_and(|death| death.oom == Some(false));
    let may_be_oom = case.has_memory_limit() || case.killed_by_the_kernel();
    if signal == Signal::KILL && may_be_oom && !oom_ruled_out {
        return Finding::Unsure("nothing shows whether it was killed for lack of memory");
    }
    // With its monitor gone already, this is all that a task lost with the daemon would show.
    if signal == Signal::KILL && case.ran_unmonitored() && !case.daemon_was_serving() {
        let why = "it had no monitor, and may have been lost together with the daemon";
        return case.wait(EVIDENCE_TIMEOUT, Finding::Unsure(why));
    }
    yes(Cause::Signaled, Source::Driver, "no request for that signal is on record")
}

pub(super) fn exited(case: &Case<'_>) -> Finding {
    let by_itself = || yes(Cause::Exited, Source::Driver, "no request to end it is on record");
    match (case.wait_status(), case.code()) {
        (_, Some(0..=128)) => by_itself(),
        (Some(WaitStatus::Exited(_)), _) if case.has_init() => Finding::Unsure(
            "init gives this code both for a signal and for the workload's own exit",
        ),
        (Some(WaitStatus::Exited(_)), _) => by_itself(),
        _ => Finding::No,
    }
}
