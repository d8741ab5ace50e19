//! Whether the death of its anchor or its monitor ended a task.

use sandbox_driver_api::{Cause, Namespace, Signal, Source};

use super::case::Case;
use super::finding::{Finding, yes};
use super::requests;
use crate::backend::EventKind;
use crate::model::windows::{
    AT_ONCE, EVIDENCE_TIMEOUT, ORPHAN_WINDOW, STOP_WINDOW, TOGETHER, TRAILING,
};
use crate::model::{Answer, Member, Order, Origin};

/// The anchor whose pid namespace the task was in.
fn host_of<'a>(case: &Case<'a>) -> Option<&'a Member> {
    let generation = &case.record.current;
    let anchor = generation.anchor().filter(|anchor| anchor.tag != case.member.tag);
    anchor.filter(|_| generation.shares(Namespace::Pid))
}

/// The init of a pid namespace sends SIGKILL to all the others as it exits.
pub(super) fn killed_by_its_anchor(case: &Case<'_>) -> bool {
    let anchor = host_of(case).and_then(|anchor| anchor.task.as_ref()?.pid);
    case.fatal().is_some_and(|sent| {
        (sent.signal, sent.origin, Some(sent.pid)) == (Signal::KILL, Origin::Kernel, anchor)
    })
}

pub(super) fn anchor_died(case: &Case<'_>) -> Finding {
    let Some(anchor) = host_of(case) else { return Finding::No };
    let (traced, exiting) = (killed_by_its_anchor(case), case.death.anchor_exiting);
    let by_a_process = case.fatal().is_some_and(|sent| sent.origin != Origin::Kernel);
    let outlived = exiting == Some(false) && !traced;
    if !case.could_be_ended_by(Some(Signal::KILL)) || by_a_process || outlived {
        return Finding::No;
    }
    let unsure = Finding::Unsure("the anchor ended too, and nothing shows which went first");
    if anchor.task.as_ref().map(|task| task.serial) != case.task.anchor {
        return unsure;
    }
    let fact = "the anchor ended at the same time, and its pid namespace with it";
    let anchor = Case::new(case.record, anchor, case.cx);
    // An anchor's exit is complete only once the others' monitors have reaped them.
    if traced || exiting == Some(true) {
        let shown = yes(Cause::AnchorDied, Source::Kernel, fact);
        return if anchor.is_some() { shown } else { case.wait(EVIDENCE_TIMEOUT, shown) };
    }
    let Some(anchor) = anchor else {
        let witnessed = case.wait_status().is_some();
        return if witnessed {
            case.wait(EVIDENCE_TIMEOUT, unsure)
        } else {
            case.wait(TRAILING, Finding::No)
        };
    };
    // The stamps show only that the two ended together, which a request for either would explain.
    let kill = requests::foreign_kill(case).filter(|kill| Some(kill.at) <= anchor.end());
    let stopped_since = anchor.task.intents.iter().any(|intent| intent.serial > case.death.serial);
    let by_the_kernel = case.died_at().is_some() && anchor.died_at().is_some();
    let together = if by_the_kernel { AT_ONCE } else { TOGETHER };
    match case.end().zip(anchor.end()).map(|(own, anchors)| anchors.duration_since(own)) {
        _ if case.doubts_clock() => unsure,
        Some(later) if later > STOP_WINDOW => Finding::No,
        _ if kill.is_some_and(|kill| kill.kind == EventKind::Kill(Some(Signal::KILL))) => {
            Finding::No
        }
        Some(later) if later > TOGETHER && kill.is_some() => Finding::No,
        _ if kill.is_some() || stopped_since || case.member.absent => case.wait(TRAILING, unsure),
        Some(later) if later <= together && case.seems_sigkilled() => {
            yes(Cause::AnchorDied, Source::Runtime, fact)
        }
        _ => case.wait(TRAILING, unsure),
    }
}

pub(super) fn monitor_died(case: &Case<'_>) -> Finding {
    let kills_orphans = case.cx.traits.kills_orphans;
    let unmonitored = case.task.kernel.is_some_and(|kernel| kernel.proof.monitor.is_none());
    if unmonitored && kills_orphans && case.seems_sigkilled() && case.reported_code().is_none() {
        return case
            .wait(TRAILING, Finding::Unsure("it had no monitor, which may be what ended it"));
    }
    let (Some(monitor), Some(task)) = (case.task.monitor_death(), case.task.kernel_death()) else {
        return Finding::No;
    };
    let ended_normally = monitor.order != Order::Before && monitor.killed == Some(false)
        || monitor.order == Order::After && monitor.killed.is_none();
    let unwatched = !task.prompt && task.wait.is_none();
    if ended_normally || unwatched || !case.could_be_ended_by(Some(Signal::KILL)) {
        return Finding::No;
    }
    let gap = task.time().map(|died| died.since(monitor.at));
    if monitor.order == Order::After && gap.is_some_and(|gap| gap < -TOGETHER) {
        return Finding::No;
    }
    if !case.daemon_was_serving() {
        let unsure =
            Finding::Unsure("its monitor died too, and the daemon may have gone with them");
        let refused = case.death.daemon == Some(Answer::Refused);
        return if refused { case.wait(TRAILING, unsure) } else { case.wait_for_runtime(unsure) };
    }
    // The runtime has a new process kill an orphan, and never the one that killed the monitor.
    let same_killer = case.fatal().is_some_and(|sent| Some(sent.pid) == monitor.killer);
    match monitor.order {
        Order::After => Finding::No,
        _ if same_killer => Finding::No,
        Order::Unknown if monitor.killed == Some(true) => {
            case.wait(TRAILING, Finding::Unsure("it was killed together with its monitor"))
        }
        _ if !kills_orphans => Finding::No,
        Order::Before if gap.is_some_and(|gap| gap <= ORPHAN_WINDOW) => {
            let fact = "its monitor died first, and it was then killed";
            yes(Cause::MonitorDied, Source::Kernel, fact)
        }
        Order::Before | Order::Unknown => {
            case.wait(TRAILING, Finding::Unsure("its monitor died too, which may be what ended it"))
        }
    }
}
