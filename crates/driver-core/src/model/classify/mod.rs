//! The classifier: what ended a task. The rules are tried in order, and the first that fits wins.
//!
//! A rule that cannot be ruled out stops the search, because a later rule's cause might then be
//! wrong, and `unknown` is better than wrong.

mod case;
mod neighbours;
mod own;
mod requests;
mod windows;

use case::Case;
use requests::Requester;
use sandbox_driver_api::{Cause, Evidence, Exit, Signal, Source};
pub(crate) use windows::KILL_WINDOW;
pub(super) use windows::{AT_ONCE, STOP_WINDOW};
use windows::{EVIDENCE_TIMEOUT, OUTAGE_TIMEOUT, TRAILING};

use super::{Context, Member, Record, WaitStatus};
use crate::backend::EventKind;
use crate::clock::ms;

/// A rule's answer.
enum Fit {
    Yes(Cause, Evidence),
    No,
    /// It can be neither shown nor ruled out, for this reason.
    Unsure(&'static str),
    /// More evidence is on its way.
    Wait,
}

const RULES: [fn(&Case<'_>) -> Fit; 8] = [
    own::requested,
    host_restart,
    oom_killed,
    neighbours::anchor_died,
    neighbours::monitor_died,
    runtime_restart_or_external_request,
    signaled,
    exited,
];

/// The verdict on a member's death, or `None` while evidence is still coming in.
pub(super) fn classify(record: &Record, member: &Member, cx: &Context) -> Option<Exit> {
    let case = Case::new(record, member, cx)?;
    if case.awaits_exit_status() {
        return None;
    }
    let unknown = |why| (Cause::Unknown, Evidence::new(Source::Driver, why));
    let (cause, reason) = match RULES.iter().map(|rule| rule(&case)).find(|f| !matches!(f, Fit::No))
    {
        Some(Fit::Yes(cause, reason)) => (cause, reason),
        Some(Fit::Unsure(why)) => unknown(why),
        Some(Fit::Wait) => return None,
        Some(Fit::No) | None => unknown("nothing shows how it ended, and an exit code is no cause"),
    };
    if cx.deferring && !cause.is_requested() && case.within(EVIDENCE_TIMEOUT + ms(1000)) {
        return None;
    }
    let forced =
        cause.is_requested() && own::explaining_intent(&case).is_some_and(|intent| intent.forced);
    Some(case.verdict(cause, forced, reason))
}

fn yes(cause: Cause, source: Source, fact: impl Into<String>) -> Fit {
    Fit::Yes(cause, Evidence::new(source, fact))
}

fn host_restart(case: &Case<'_>) -> Fit {
    if !case.rebooted() {
        return Fit::No;
    }
    if case.death.report.is_none() && case.death.contradicted.is_none() {
        return case
            .wait(OUTAGE_TIMEOUT, Fit::Unsure("the runtime was not asked after the reboot"));
    }
    if case.code().is_some() || case.died_event().is_some_and(|entry| entry.live) {
        return Fit::No;
    }
    if case.member.absent {
        return Fit::Unsure(
            "the host rebooted, but the container may have been removed before that",
        );
    }
    if case.death.report.is_some_and(|report| report.superseded) {
        return Fit::Unsure("the host rebooted, but a later task has overwritten any earlier end");
    }
    yes(Cause::HostRestart, Source::Kernel, "the boot id changed, and no earlier end is on record")
}

fn oom_killed(case: &Case<'_>) -> Fit {
    if !case.seems_sigkilled() || neighbours::killed_by_its_anchor(case) {
        return Fit::No;
    }
    let kernel = case.task.kernel_death();
    match kernel.and_then(|death| death.oom) {
        Some(true) => {
            let fact = "an OOM kill in its cgroup coincides with the death";
            return yes(Cause::OomKilled, Source::Kernel, fact);
        }
        Some(false) => return Fit::No,
        None if kernel.is_some_and(|death| death.oom_unclear) => {
            let why = "its cgroup had an OOM kill, and nothing shows whether it outlived that";
            return case.wait(TRAILING, Fit::Unsure(why));
        }
        None => {}
    }
    if case.oom_event_coincides() {
        let events =
            case.entries.iter().filter(|entry| entry.kind == EventKind::Oom).count() as u64;
        if case.task.kernel.and_then(|kernel| kernel.survived_ooms) >= Some(events) {
            let why = "an OOM event coincides with the death, but may be one that it outlived";
            return requests::foreign_kill(case).map_or(Fit::Unsure(why), |_| Fit::No);
        }
        return yes(Cause::OomKilled, Source::Runtime, "an OOM event coincides with the death");
    }
    // The event can trail the death. Whether SIGKILL alone is then enough is for `signaled`.
    let may_come = case.cx.traits.reports_oom && case.has_memory_limit();
    if may_come { case.wait(TRAILING, Fit::No) } else { Fit::No }
}

/// A daemon's shutdown leaves the same events as a client's stop, so one rule tells them apart.
fn runtime_restart_or_external_request(case: &Case<'_>) -> Fit {
    let traits = case.cx.traits;
    match requests::requester(case) {
        Requester::Daemon(fact) => return yes(Cause::RuntimeRestart, Source::Driver, fact),
        Requester::Client(fact) => return yes(Cause::ExternalRequest, Source::Runtime, fact),
        Requester::Relayed(fact) => return yes(Cause::ExternalRequest, Source::Kernel, fact),
        Requester::Perhaps { .. } if case.within(EVIDENCE_TIMEOUT) => return Fit::Wait,
        Requester::Perhaps { like_a_stop } => {
            if like_a_stop || !case.same_daemon() {
                let why = "another client signalled it, and may have been stopping it";
                return case.wait(case.evidence_timeout(), Fit::Unsure(why));
            }
        }
        // The runtime's report will say when it ended.
        Requester::Unclear(why) if case.end().is_none() && case.task.awaits_report() => {
            return case.wait(case.evidence_timeout(), Fit::Unsure(why));
        }
        Requester::Unclear(why) if case.death.checked.is_some() || !traits.records_kills => {
            return case.wait(TRAILING, Fit::Unsure(why));
        }
        Requester::Unclear(why) => return case.wait(case.evidence_timeout(), Fit::Unsure(why)),
        Requester::Nobody => {}
    }
    if !traits.records_kills && !traits.restart_ends_tasks {
        return Fit::No;
    }
    match case.death.checked {
        Some(checked) if checked.same_daemon || !traits.restart_ends_tasks => Fit::No,
        Some(_) if case.outlived_its_daemon() => Fit::No,
        Some(_) => {
            Fit::Unsure("the daemon restarted meanwhile, and its shutdown may have ended it")
        }
        None if case.no_daemon_asked() => Fit::No,
        // No stop is on record even when this runtime answers, and kills rarely end in an exit.
        None if !traits.records_stops
            && matches!(case.wait_status(), Some(WaitStatus::Exited(_))) =>
        {
            case.wait(EVIDENCE_TIMEOUT, Fit::No)
        }
        None => case.wait(
            case.evidence_timeout(),
            Fit::Unsure("the runtime's record of requests is out of reach"),
        ),
    }
}

fn signaled(case: &Case<'_>) -> Fit {
    let Some(WaitStatus::Signaled(signal)) = case.wait_status() else { return Fit::No };
    // A runtime's silence rules out nothing: under systemd it can miss an OOM kill.
    let oom_ruled_out = case.task.kernel_death().is_some_and(|death| death.oom == Some(false));
    let may_be_oom = case.has_memory_limit() || case.killed_by_the_kernel();
    if signal == Signal::KILL && may_be_oom && !oom_ruled_out {
        return Fit::Unsure("nothing shows whether it was killed for lack of memory");
    }
    // With its monitor gone already, this is all that a task lost with the daemon would show.
    if signal == Signal::KILL && case.ran_unmonitored() && !case.daemon_was_serving() {
        let why = "it had no monitor, and may have been lost together with the daemon";
        return case.wait(EVIDENCE_TIMEOUT, Fit::Unsure(why));
    }
    yes(Cause::Signaled, Source::Driver, "no request for that signal is on record")
}

fn exited(case: &Case<'_>) -> Fit {
    let by_itself = || yes(Cause::Exited, Source::Driver, "no request to end it is on record");
    match (case.wait_status(), case.code()) {
        (_, Some(0..=128)) => by_itself(),
        (Some(WaitStatus::Exited(_)), _) if case.has_init() => {
            Fit::Unsure("init gives this code both for a signal and for the workload's own exit")
        }
        (Some(WaitStatus::Exited(_)), _) => by_itself(),
        _ => Fit::No,
    }
}
