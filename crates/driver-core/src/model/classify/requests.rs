//! Who else asked for a task's end, going by the runtime's events and the kernel's trace.
//!
//! A daemon that shuts down stops its tasks just as a client would. The difference is that it has
//! closed its socket by then, so the driver pings it as soon as it hears of a kill.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::Signal;

use super::case::Case;
use crate::backend::EventKind;
use crate::clock::signed;
use crate::model::event_log::LoggedEvent;
use crate::model::windows::{
    KILL_WINDOW, PING_LAG, ROUNDING, SLACK, STOP_WINDOW, TOGETHER, TOO_SOON_TO_RESTART, USUAL_STOP,
};
use crate::model::{self, Answer, Ping, SignalIntent};

pub(super) enum Requester {
    Nobody,
    /// An earlier kill may turn out to be the start of a stop whose last event is still to come.
    Perhaps {
        like_a_stop: bool,
    },
    Client(String),
    /// A client of whom only the kernel's trace tells.
    Relayed(String),
    Daemon(&'static str),
    Unclear(&'static str),
}

/// Who a kill event came from.
#[derive(PartialEq)]
enum Origin {
    Client,
    Shutdown,
    NextDaemon,
    Unclear,
}

pub(super) fn requester(case: &Case<'_>) -> Requester {
    let recorded = recorded(case);
    let clock_was_set = Requester::Unclear("the clock was set, so the requests cannot be ordered");
    match recorded {
        _ if !has_request_in_doubt(case) => {}
        // A step forwards can only make a request look older than it is.
        Requester::Client(_) if !case.record.went_back() && case.task.intents.is_empty() => {}
        _ => return relayed(case).filter(Requester::is_relayed).unwrap_or(clock_was_set),
    }
    match (recorded, relayed(case)) {
        (Requester::Nobody, Some(relayed)) => relayed,
        (Requester::Unclear(_), Some(relayed)) if relayed.is_relayed() => relayed,
        (recorded, _) => recorded,
    }
}

impl Requester {
    fn is_relayed(&self) -> bool {
        matches!(self, Self::Relayed(_))
    }
}

fn has_request_in_doubt(case: &Case<'_>) -> bool {
    let doubtful = |entry: &&LoggedEvent| {
        let in_reach =
            case.end().is_none_or(|end| end.duration_since(entry.at).abs() <= STOP_WINDOW);
        is_request(entry) && (case.doubts_clock() || case.record.doubts(entry) && in_reach)
    };
    foreign(case, case.member.event_log.entries().iter().collect()).iter().any(doubtful)
}

/// A task's monitor signals it only on a request, and none of the driver's own fits by now.
fn relayed(case: &Case<'_>) -> Option<Requester> {
    let fatal = case.fatal_from_outside();
    let sent = match fatal {
        Some(fatal) => Some(fatal).filter(|sent| sent.origin == model::Origin::Monitor)?,
        None => case.relayed().filter(|sent| case.could_be_ended_by(Some(sent.signal)))?,
    };
    let after = case.died_after(sent.at).filter(|_| fatal.is_none());
    Some(match after {
        _ if fatal.is_none() && after.is_none_or(|after| after > signed(KILL_WINDOW)) => {
            let may_be = case.looks_like_the_effect_of(sent.signal) && after <= Some(STOP_WINDOW);
            may_be.then_some(Requester::Unclear("it ended long after another client's signal"))?
        }
        _ if case.cx.traits.restart_ends_tasks && !case.same_daemon() => {
            Requester::Unclear("it was stopped, by a client or by the daemon's shutdown")
        }
        _ => Requester::Relayed(format!("{} came through its monitor", sent.signal)),
    })
}

/// What the runtime's events show.
fn recorded(case: &Case<'_>) -> Requester {
    let entries = foreign(case, case.entries.clone());
    if case.task.seen_stopping.is_some_and(|at| case.death.seen.since(at) <= STOP_WINDOW)
        && case.task.monitor_death().is_none_or(|monitor| monitor.killed == Some(false))
    {
        return Requester::Client("it was in the middle of another client's stop".to_owned());
    }
    let unmatched = case.task.intents.iter().any(|intent| !intent.sent || intent.inherited);
    let has_kill = |entries| explaining_kill(case, entries).is_some();
    if unmatched && !has_kill(&entries) && has_kill(&case.entries) {
        return Requester::Unclear("a kill is on record, which may be another client's");
    }
    if !entries.iter().any(|entry| is_request(entry)) {
        return Requester::Nobody;
    }
    let Some(end) = case.end() else {
        return Requester::Unclear("a request is on record, but not when the task ended");
    };
    let reason = entries.iter().rev().find(|entry| explains(case, entry, end) == Some(true));

    let stop = EventKind::Kill(Some(case.task.stop_signal));
    let lately = |entry: &LoggedEvent, kind| {
        entry.kind == kind && (-TOGETHER..=STOP_WINDOW).contains(&end.duration_since(entry.at))
    };

    if case.cx.traits.restart_ends_tasks {
        let stops = entries.iter().filter(|entry| lately(entry, stop));
        let origins: Vec<_> = stops.map(|entry| origin(case, entry, &entries)).collect();
        match origins.last() {
            Some(Origin::Shutdown) if origins.contains(&Origin::Client) => {
                return Requester::Unclear("a client's stop and the daemon's shutdown overlapped");
            }
            Some(Origin::Shutdown) => {
                return Requester::Daemon(
                    "the daemon had stopped answering when it stopped the task",
                );
            }
            Some(Origin::NextDaemon) if reason.is_some() => {
                return Requester::Daemon("a new daemon stopped the task as it started");
            }
            Some(Origin::Unclear) => {
                return Requester::Unclear(
                    "it was stopped, by a client or by the daemon's shutdown",
                );
            }
            Some(Origin::Client | Origin::NextDaemon) | None => {}
        }
        // The event of a shutdown's first signal may have been lost.
        let served =
            |kill: &&LoggedEvent| kill.is_kill() && origin(case, kill, &entries) == Origin::Client;
        if reason.is_some()
            && !(case.same_daemon()
                || origins.contains(&Origin::Client)
                || reason.is_some_and(served))
        {
            return Requester::Unclear("it was stopped, by a client or by the daemon's shutdown");
        }
    }
    match reason.map(|entry| entry.kind) {
        Some(EventKind::Kill(Some(signal))) => {
            Requester::Client(format!("another client had it sent {signal}"))
        }
        Some(EventKind::Kill(None)) => Requester::Client("another client killed it".to_owned()),
        Some(_) => Requester::Client("another client stopped it".to_owned()),
        None if entries
            .iter()
            .any(|entry| lately(entry, EventKind::Stopping) && entry.at < end) =>
        {
            Requester::Unclear("another client began to stop it, and may have given up")
        }
        None if case.cx.traits.records_stops && entries.iter().any(|entry| lately(entry, stop)) => {
            // Docker 20.10 logs the end of a stop only once it has taken the network down.
            let is_late_stop = |entry: &&LoggedEvent| {
                entry.kind == EventKind::Stopped && is_long_after_report(case, entry)
            };
            let like_a_stop = case.looks_like_the_effect_of(case.task.stop_signal)
                || entries.iter().any(is_late_stop);
            Requester::Perhaps { like_a_stop }
        }
        None if entries.iter().any(|entry| explains(case, entry, end).is_none()) => {
            Requester::Unclear(
                "another client's request is on record, and may not be what ended it",
            )
        }
        None => Requester::Nobody,
    }
}

/// The last kill by another client that could have ended the task.
pub(super) fn foreign_kill<'a>(case: &Case<'a>) -> Option<&'a LoggedEvent> {
    explaining_kill(case, &foreign(case, case.entries.clone()))
}

fn explaining_kill<'a>(case: &Case<'_>, entries: &[&'a LoggedEvent]) -> Option<&'a LoggedEvent> {
    let end = case.end()?;
    entries
        .iter()
        .rev()
        .find(|entry| entry.is_kill() && explains(case, entry, end) == Some(true))
        .copied()
}

fn is_request(entry: &LoggedEvent) -> bool {
    matches!(entry.kind, EventKind::Kill(_) | EventKind::Stopping | EventKind::Stopped)
}

fn is_long_after_report(case: &Case<'_>, entry: &LoggedEvent) -> bool {
    case.died_event().is_some_and(|died| entry.at.duration_since(died.at) > signed(KILL_WINDOW))
}

/// The place among `events` of the kill event that one of the driver's own signals caused.
pub(super) fn echo(
    case: &Case<'_>,
    intent: &SignalIntent,
    entries: &[&LoggedEvent],
) -> Option<usize> {
    let since_intent = |entry: &LoggedEvent| entry.at.duration_since(intent.at.wall);
    let took = intent.sent_by().map(|sent| sent.since(intent.at) + signed(KILL_WINDOW));
    let echoes = entries.iter().enumerate().filter(|(_, entry)| {
        let same = |signal: Option<Signal>| signal.is_none_or(|signal| signal == intent.signal);
        let meanwhile =
            (-SLACK..=took.unwrap_or(SignedDuration::MAX)).contains(&since_intent(entry));
        matches!(entry.kind, EventKind::Kill(signal) if same(signal))
            && (meanwhile || !case.cx.same_clock)
    });
    echoes.min_by_key(|(_, entry)| since_intent(entry).abs()).map(|(place, _)| place)
}

/// Leaves out the echo of each of the driver's own signals.
fn foreign<'a>(case: &Case<'_>, mut entries: Vec<&'a LoggedEvent>) -> Vec<&'a LoggedEvent> {
    for intent in &case.task.intents {
        echo(case, intent, &entries).map(|place| entries.remove(place));
    }
    entries
}

/// Whether this request accounts for a death at `end`. `None` if it may.
fn explains(case: &Case<'_>, entry: &LoggedEvent, end: Timestamp) -> Option<bool> {
    let (before, window) = (end.duration_since(entry.at), signed(KILL_WINDOW));
    let unless = |may: bool| (!may).then_some(false);
    // A request that came too late for the task is logged, if at all, as the runtime learns of that.
    let logged_late = || unless(!is_long_after_report(case, entry) && -before <= STOP_WINDOW);
    let traced = case.fatal_from_outside().filter(|_| case.cx.same_clock && !case.doubts_clock());
    let from_another_program = case.fatal_from_outside().is_some_and(|fatal| {
        fatal.origin == model::Origin::Process && !fatal.may_be_from_oci_runtime()
    });
    match entry.kind {
        EventKind::Kill(signal) if !case.could_be_ended_by(signal) => Some(false),
        EventKind::Kill(_) if case.killed_by_the_kernel() => Some(false),
        // A kill is logged after it is sent, so this was an earlier signal than the fatal one.
        EventKind::Kill(None) if traced.is_some() && before > ROUNDING => Some(false),
        // Only a name speaks against it, and a process chooses its own.
        EventKind::Kill(None) if before.abs() <= window && from_another_program => None,
        EventKind::Kill(_) if before.abs() <= window => Some(true),
        EventKind::Kill(_) if before.is_negative() => logged_late(),
        EventKind::Kill(Some(Signal::KILL)) => Some(true),
        EventKind::Kill(signal) => {
            let signal = signal.unwrap_or(case.task.stop_signal);
            let unnamed_sigkill = entry.kind == EventKind::Kill(None) && case.seems_sigkilled();
            unless(
                before <= STOP_WINDOW && (unnamed_sigkill || case.looks_like_the_effect_of(signal)),
            )
        }
        EventKind::Stopping => Some((-SLACK..=USUAL_STOP).contains(&before)),
        EventKind::Stopped if before < -window => logged_late(),
        EventKind::Stopped => Some(before <= SLACK),
        _ => Some(false),
    }
}

fn origin(case: &Case<'_>, kill: &LoggedEvent, entries: &[&LoggedEvent]) -> Origin {
    let own = case.task.instance.as_ref();
    if own.zip(kill.instance.as_ref()).is_some_and(|(own, teller)| own != teller) {
        return Origin::NextDaemon;
    }
    let first = kill.first_ping.as_ref();
    let lag = |ping: &Ping, stamp| match case.cx.same_clock {
        true => ping.sent.wall.duration_since(stamp),
        false => ping.sent.since(kill.received),
    };
    let same_daemon = match kill.answered.as_ref().map(|ping| (&ping.answer, ping)) {
        Some((Answer::Serving(Some(instance)), _)) if own.is_some() => Some(own == Some(instance)),
        // An event can come so late that another daemon answers right after it.
        Some((Answer::Serving(Some(instance)), _))
            if kill.instance.as_ref().is_some_and(|teller| teller != instance) =>
        {
            Some(false)
        }
        Some((_, ping))
            if kill.live && lag(ping, kill.at) + signed(ping.took) < TOO_SOON_TO_RESTART =>
        {
            Some(true)
        }
        _ => case.death.checked.map(|checked| checked.same_daemon),
    };
    // A daemon that tells of the task's end after a failed ping was closing, and had not crashed.
    let ends = entries.iter().filter(|entry| {
        matches!(entry.kind, EventKind::Died(_) | EventKind::Stopped)
            && entry.live
            && entry.instance == kill.instance
    });
    let last_word = ends.map(|entry| entry.at).fold(kill.at, Timestamp::max);
    let first = first.filter(|ping| kill.live && lag(ping, last_word) <= PING_LAG);
    match (same_daemon, first.map(|ping| (&ping.answer, signed(ping.took)))) {
        (Some(true), _) => Origin::Client,
        (_, Some((Answer::Refused, took))) if took <= PING_LAG => Origin::Shutdown,
        // A slow daemon had taken the connection, and then it ended.
        (_, Some((Answer::Refused, _))) => Origin::Unclear,
        // A socket that hangs shows a shutdown only once another daemon answers on it.
        (Some(false), Some(_)) => Origin::Shutdown,
        _ => Origin::Unclear,
    }
}
