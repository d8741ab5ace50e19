//! The classifier: what ended a task. The rules are tried in order, and the first that fits wins.
//!
//! A rule that cannot be ruled out stops the search, because a later rule's cause might then be
//! wrong, and `unknown` is better than wrong.

mod case;
mod requests;

use case::Case;
use jiff::SignedDuration;
use requests::Requester;
use sandbox_driver_api::{Cause, Evidence, Exit, Namespace, Signal, Source};

use super::{Answer, Ask, Context, Member, Order, Record, WaitStatus};
use crate::backend::EventKind;
use crate::clock::{ms, signed};

/// How soon after a kill the task must end for the kill to explain it.
pub(crate) const KILL_WINDOW: std::time::Duration = std::time::Duration::from_secs(2);
/// How far a runtime's stamp may be off the event that it stamps.
const SLACK: SignedDuration = ms(25);
/// How long to wait for an event that follows a death.
const TRAILING: SignedDuration = ms(700);
/// How long to wait for evidence from a runtime that answers.
const PATIENCE: SignedDuration = ms(3000);
/// How long to wait for a runtime that does not.
const LONG_PATIENCE: SignedDuration = ms(30_000);
/// How close two things must be to have happened together.
const TOGETHER: SignedDuration = ms(500);
/// The longest that a stop is taken to be in flight without another word of it.
const STOP_WINDOW: SignedDuration = ms(60_000);
/// How soon a runtime kills a task whose monitor has died.
const ORPHAN_WINDOW: SignedDuration = ms(10_000);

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
    requested,
    host_restart,
    oom_killed,
    anchor_died,
    monitor_died,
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
    if cx.deferring && !cause.is_requested() && case.within(PATIENCE + ms(1000)) {
        return None;
    }
    let forced = cause.is_requested() && explaining_ask(&case).is_some_and(|ask| ask.forced);
    Some(case.verdict(cause, forced, reason))
}

fn yes(cause: Cause, source: Source, fact: impl Into<String>) -> Fit {
    Fit::Yes(cause, Evidence::new(source, fact))
}

/// The latest of the driver's own signals that could have ended the task.
fn explaining_ask<'a>(case: &Case<'a>) -> Option<&'a Ask> {
    case.life.asks.iter().rev().find(|ask| could_explain(case, ask))
}

fn could_explain(case: &Case<'_>, ask: &Ask) -> bool {
    let fits = ask.stops || case.could_be_ended_by(Some(ask.signal));
    fits && !ask.outlived && ended_within(case, ask) != Some(false)
}

/// Whether the task ended while `ask` held, or `None` if the time of death is too vague to say.
fn ended_within(case: &Case<'_>, ask: &Ask) -> Option<bool> {
    let window = signed(ask.window);
    let seen_after = case.death.seen.since(ask.at);
    let stamp = case.local_end().map(|end| end.duration_since(ask.at.wall));
    if seen_after.is_negative() || stamp.is_some_and(|after| after < -SLACK) {
        return Some(false);
    }
    let alive_when_asked =
        ask.sent || case.is_prompt() || stamp.is_some_and(|after| !after.is_negative());
    if ask.sent && ask.signal == Signal::KILL {
        return Some(true);
    }
    match stamp {
        _ if seen_after <= window => alive_when_asked.then_some(true),
        Some(after) if after <= window => alive_when_asked.then_some(true),
        // The signal may have left late, if its sender was frozen or the runtime was slow.
        _ if !ask.sent && case.within(TRAILING) => None,
        Some(_) => Some(false),
        None => case.is_prompt().then_some(false),
    }
}

fn requested(case: &Case<'_>) -> Fit {
    let Some(ask) = explaining_ask(case) else {
        let brief = case.death.seen.since(case.life.born) <= signed(KILL_WINDOW);
        let why = "it started just as the driver signalled the task before it, and may have got that signal";
        return if case.life.crossed && brief { Fit::Unsure(why) } else { Fit::No };
    };
    if ended_within(case, ask).is_none() {
        let why =
            "the driver sent a signal, but nothing shows whether the task ended in time for it";
        return case.wait(PATIENCE, Fit::Unsure(why));
    }
    if !case.life.asks.iter().any(|ask| ask.sent && could_explain(case, ask)) {
        // The runtime's answer may yet say that the signal reached no task.
        if !case.daemon_was_serving() || !case.could_be_ended_by(Some(ask.signal)) {
            let why = "the driver was about to signal it, but nothing shows that the signal left";
            return case.wait(PATIENCE, Fit::Unsure(why));
        }
        if case.within(TRAILING) {
            return Fit::Wait;
        }
    }
    let late = if ask.forced { " when the grace period ran out" } else { "" };
    let fact = format!("{} sent {}{late}", ask.request.operation, ask.signal);
    yes(Cause::Requested(ask.request.clone()), Source::Intent, fact)
}

fn host_restart(case: &Case<'_>) -> Fit {
    if !case.rebooted() {
        return Fit::No;
    }
    if case.death.report.is_none() && case.death.contradicted.is_none() {
        return case.wait(LONG_PATIENCE, Fit::Unsure("the runtime was not asked after the reboot"));
    }
    if case.code().is_some() || case.died_note().is_some_and(|note| note.live) {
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
    if !case.seems_sigkilled() {
        return Fit::No;
    }
    match case.life.kernel_death().and_then(|death| death.oom) {
        Some(true) => {
            let fact = "an OOM kill in its cgroup coincides with the death";
            return yes(Cause::OomKilled, Source::Kernel, fact);
        }
        Some(false) => return Fit::No,
        None => {}
    }
    if case.oom_event_coincides() {
        let events = case.notes.iter().filter(|note| note.kind == EventKind::Oom).count() as u64;
        if case.life.kernel.and_then(|kernel| kernel.survived_ooms) >= Some(events) {
            let why = "an OOM event coincides with the death, but may be one that it outlived";
            return requests::foreign_kill(case).map_or(Fit::Unsure(why), |_| Fit::No);
        }
        return yes(Cause::OomKilled, Source::Runtime, "an OOM event coincides with the death");
    }
    // The event can trail the death. Whether SIGKILL alone is then enough is for `signaled`.
    let may_come = case.cx.traits.reports_oom && case.has_memory_limit();
    if may_come { case.wait(TRAILING, Fit::No) } else { Fit::No }
}

fn anchor_died(case: &Case<'_>) -> Fit {
    let generation = &case.record.current;
    let anchor = generation.anchor().filter(|anchor| anchor.tag != case.member.tag);
    let Some(anchor) = anchor.filter(|_| generation.shares(Namespace::Pid)) else { return Fit::No };
    if !case.could_be_ended_by(Some(Signal::KILL)) || case.death.anchor_exiting == Some(false) {
        return Fit::No;
    }
    let unsure = Fit::Unsure("the anchor ended too, and nothing shows which went first");
    if anchor.life.as_ref().map(|life| life.serial) != case.life.anchor {
        return unsure;
    }
    let Some(anchor) = Case::new(case.record, anchor, case.cx) else {
        let limit = if case.death.anchor_exiting == Some(true) { PATIENCE } else { TRAILING };
        return case.wait(limit, Fit::No);
    };
    let fact = "the anchor ended at the same time, and its pid namespace with it";
    if case.death.anchor_exiting == Some(true) {
        return yes(Cause::AnchorDied, Source::Kernel, fact);
    }
    // The stamps show only that the two ended together, which a request for either would explain.
    let kill = requests::foreign_kill(case).filter(|kill| Some(kill.at) <= anchor.end());
    let stopped_since = anchor.life.asks.iter().any(|ask| ask.serial > case.death.serial);
    match case.end().zip(anchor.end()) {
        _ if case.doubts_clock() => unsure,
        Some((own, anchors)) if anchors.duration_since(own) > TOGETHER => Fit::No,
        _ if kill.is_some_and(|kill| kill.kind == EventKind::Kill(Some(Signal::KILL))) => Fit::No,
        _ if kill.is_some() || stopped_since || case.member.absent => case.wait(TRAILING, unsure),
        Some(_) if case.seems_sigkilled() => yes(Cause::AnchorDied, Source::Runtime, fact),
        _ => case.wait(TRAILING, unsure),
    }
}

fn monitor_died(case: &Case<'_>) -> Fit {
    let unmonitored = case.life.kernel.is_some_and(|kernel| kernel.proof.monitor.is_none());
    if unmonitored
        && case.cx.traits.kills_orphans
        && case.seems_sigkilled()
        && case.reported_code().is_none()
    {
        return case.wait(TRAILING, Fit::Unsure("it had no monitor, which may be what ended it"));
    }
    let (Some(monitor), Some(task)) = (case.life.monitor_death(), case.life.kernel_death()) else {
        return Fit::No;
    };
    let ended_normally = monitor.order == Order::After && monitor.killed != Some(true)
        || monitor.order == Order::Unknown && monitor.killed == Some(false);
    if ended_normally
        || !task.prompt && task.wait.is_none()
        || !case.could_be_ended_by(Some(Signal::KILL))
    {
        return Fit::No;
    }
    let Some(daemon) = &case.death.daemon else {
        return case.wait(PATIENCE, Fit::Unsure("the daemon was not asked in time"));
    };
    let gap = task.at.since(monitor.at);
    if *daemon == Answer::Refused && task.prompt && gap.abs() <= TOGETHER {
        if !case.lost_daemon_just_now() {
            return Fit::Unsure("it was lost together with its monitor, while the daemon was down");
        }
        let fact = "the task, its monitor and the daemon were lost together";
        return yes(Cause::RuntimeRestart, Source::Kernel, fact);
    }
    match monitor.order {
        Order::Unknown if monitor.killed == Some(true) => {
            Fit::Unsure("it was killed together with its monitor")
        }
        _ if !case.cx.traits.kills_orphans => Fit::No,
        Order::After => Fit::No,
        Order::Before if task.prompt && gap <= ORPHAN_WINDOW => yes(
            Cause::MonitorDied,
            Source::Kernel,
            "its monitor died first, and it was then killed",
        ),
        Order::Before | Order::Unknown => {
            case.wait(TRAILING, Fit::Unsure("its monitor died too, which may be what ended it"))
        }
    }
}

/// A daemon's shutdown leaves the same events as a client's stop, so one rule tells them apart.
fn runtime_restart_or_external_request(case: &Case<'_>) -> Fit {
    let traits = case.cx.traits;
    match requests::requester(case) {
        Requester::Daemon(fact) => return yes(Cause::RuntimeRestart, Source::Driver, fact),
        Requester::Client(fact) => return yes(Cause::ExternalRequest, Source::Runtime, fact),
        Requester::Unclear(why) if case.death.checked.is_some() => {
            return case.wait(TRAILING, Fit::Unsure(why));
        }
        Requester::Unclear(why) => return case.wait(case.patience(), Fit::Unsure(why)),
        Requester::Perhaps if case.within(TRAILING) => return Fit::Wait,
        Requester::Perhaps if !case.death.checked.is_some_and(|checked| checked.same_daemon) => {
            return case.wait(
                case.patience(),
                Fit::Unsure("another client signalled it, and may have been stopping it"),
            );
        }
        Requester::Perhaps | Requester::Nobody => {}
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
        None if case.no_daemon_was_there() => Fit::No,
        // No stop is on record even when this runtime answers, and kills rarely end in an exit.
        None if !traits.records_stops
            && matches!(case.wait_status(), Some(WaitStatus::Exited(_))) =>
        {
            case.wait(PATIENCE, Fit::No)
        }
        None => case
            .wait(case.patience(), Fit::Unsure("the runtime's record of requests is out of reach")),
    }
}

fn signaled(case: &Case<'_>) -> Fit {
    let Some(WaitStatus::Signaled(signal)) = case.wait_status() else { return Fit::No };
    let oom_ruled_out = case.life.kernel_death().is_some_and(|death| death.oom == Some(false))
        || case.cx.traits.reports_oom && !case.life.oom_flag && case.death.report.is_some();
    if signal == Signal::KILL && case.has_memory_limit() && !oom_ruled_out {
        return Fit::Unsure("it has a memory limit, and nothing shows whether that killed it");
    }
    // With its monitor gone already, this is all that a task lost with the daemon would show.
    if signal == Signal::KILL && case.ran_unmonitored() && !case.daemon_was_serving() {
        return Fit::Unsure("it had no monitor, and may have been lost together with the daemon");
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
