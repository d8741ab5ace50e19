//! Whether the host ended a task: by a reboot, or for lack of memory.

use sandbox_driver_api::{Cause, Source};

use super::case::Case;
use super::finding::{Finding, yes};
use super::{neighbours, requests};
use crate::backend::EventKind;
use crate::model::windows::{OUTAGE_TIMEOUT, TRAILING};

pub(super) fn host_restart(case: &Case<'_>) -> Finding {
    if !case.rebooted() {
        return Finding::No;
    }
    if case.death.report.is_none() && case.death.contradicted.is_none() {
        return case
            .wait(OUTAGE_TIMEOUT, Finding::Unsure("the runtime was not asked after the reboot"));
    }
    if case.code().is_some() || case.died_event().is_some_and(|entry| entry.live) {
        return Finding::No;
    }
    if case.member.absent {
        return Finding::Unsure(
            "the host rebooted, but the container may have been removed before that",
        );
    }
    if case.death.report.is_some_and(|report| report.superseded) {
        return Finding::Unsure(
            "the host rebooted, but a later task has overwritten any earlier end",
        );
    }
    yes(Cause::HostRestart, Source::Kernel, "the boot id changed, and no earlier end is on record")
}

pub(super) fn oom_killed(case: &Case<'_>) -> Finding {
    if !case.seems_sigkilled() || neighbours::killed_by_its_anchor(case) {
        return Finding::No;
    }
    let kernel = case.task.kernel_death();
    match kernel.and_then(|death| death.oom) {
        Some(true) => {
            let fact = "an OOM kill in its cgroup coincides with the death";
            return yes(Cause::OomKilled, Source::Kernel, fact);
        }
        Some(false) => return Finding::No,
        None if kernel.is_some_and(|death| death.oom_unclear) => {
            let why = "its cgroup had an OOM kill, and nothing shows whether it outlived that";
            return case.wait(TRAILING, Finding::Unsure(why));
        }
        None => {}
    }
    if case.oom_event_coincides() {
        let events =
            case.entries.iter().filter(|entry| entry.kind == EventKind::Oom).count() as u64;
        if case.task.kernel.and_then(|kernel| kernel.survived_ooms) >= Some(events) {
            let why = "an OOM event coincides with the death, but may be one that it outlived";
            return requests::foreign_kill(case).map_or(Finding::Unsure(why), |_| Finding::No);
        }
        return yes(Cause::OomKilled, Source::Runtime, "an OOM event coincides with the death");
    }
    // The event can trail the death. Whether SIGKILL alone is then enough is for `signaled`.
    let may_come = case.cx.traits.reports_oom && case.has_memory_limit();
    if may_come { case.wait(TRAILING, Finding::No) } else { Finding::No }
}
