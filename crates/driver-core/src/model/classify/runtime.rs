//! Whether the runtime ended a task: as it restarted, or for another client.
//!
//! The two leave the same events, so one search tells them apart, and what it leaves open is for
//! the second rule to say.

use sandbox_driver_api::{Cause, Source};

use super::case::Case;
use super::finding::{Finding, yes};
use super::requests::{self, Requester};
use crate::model::WaitStatus;
use crate::model::windows::{EVIDENCE_TIMEOUT, TRAILING};

pub(super) fn runtime_restart(case: &Case<'_>) -> Finding {
    match requests::requester(case) {
        Requester::Daemon(fact) => yes(Cause::RuntimeRestart, Source::Driver, fact),
        _ => Finding::No,
    }
}

pub(super) fn external_request(case: &Case<'_>) -> Finding {
    let traits = case.cx.traits;
    match requests::requester(case) {
        Requester::Daemon(_) => return Finding::No,
        Requester::Client(fact) => return yes(Cause::ExternalRequest, Source::Runtime, fact),
        Requester::Relayed(fact) => return yes(Cause::ExternalRequest, Source::Kernel, fact),
        Requester::Perhaps { .. } if let Some(left) = case.time_left(EVIDENCE_TIMEOUT) => {
            return Finding::Wait(left);
        }
        Requester::Perhaps { like_a_stop } => {
            if like_a_stop || !case.same_daemon() {
                let why = "another client signalled it, and may have been stopping it";
                return case.wait_for_runtime(Finding::Unsure(why));
            }
        }
        // The runtime's report will say when it ended.
        Requester::Unclear(why) if case.end().is_none() && case.task.awaits_report() => {
            return case.wait_for_runtime(Finding::Unsure(why));
        }
        Requester::Unclear(why) if case.death.checked.is_some() || !traits.records_kills => {
            return case.wait(TRAILING, Finding::Unsure(why));
        }
        Requester::Unclear(why) => return case.wait_for_runtime(Finding::Unsure(why)),
        Requester::Nobody if case.killed_by_a_stranger() => return Finding::No,
        Requester::Nobody => {}
    }
    if !traits.records_kills && !traits.restart_ends_tasks {
        return Finding::No;
    }
    match case.death.checked {
        Some(checked) if checked.same_daemon || !traits.restart_ends_tasks => Finding::No,
        Some(_) if case.outlived_its_daemon() => Finding::No,
        Some(_) => {
            Finding::Unsure("the daemon restarted meanwhile, and its shutdown may have ended it")
        }
        None if case.no_daemon_asked() => Finding::No,
        // No stop is on record even when this runtime answers, and kills rarely end in an exit.
        None if !traits.records_stops
            && matches!(case.wait_status(), Some(WaitStatus::Exited(_))) =>
        {
            case.wait(EVIDENCE_TIMEOUT, Finding::No)
        }
        None => case
            .wait_for_runtime(Finding::Unsure("the runtime's record of requests is out of reach")),
    }
}
