//! Who else asked for a task's end, going by the runtime's events.
//!
//! A daemon that shuts down stops its tasks just as a client would. The difference is that it has
//! closed its socket by then, so the driver pings it as soon as it hears of a kill.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::Signal;

use super::case::Case;
use super::{KILL_WINDOW, SLACK, STOP_WINDOW, TOGETHER};
use crate::backend::EventKind;
use crate::clock::{ms, signed};
use crate::model::Answer;
use crate::model::journal::Note;
use crate::model::life::TOO_SOON_TO_RESTART;

/// How long a stop takes with the runtimes' default grace period.
const USUAL_STOP: SignedDuration = ms(12_000);
/// How long after the daemon's last word of a stop a refused ping still shows a shutdown. After
/// that, a client's stop followed by the daemon's end would look the same.
const PING_LAG: SignedDuration = ms(100);

pub(super) enum Requester {
    Nobody,
    /// An earlier kill may turn out to be the start of a stop whose last event is still to come.
    Perhaps,
    Client(String),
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
    let doubtful = |note: &&Note| {
        let in_reach = case.end().is_none_or(|end| end.duration_since(note.at) <= STOP_WINDOW);
        is_request(note)
            && (case.doubts_clock() || Some(note.at) <= case.record.clock_doubt && in_reach)
    };
    if foreign(case, case.member.journal.notes().iter().collect()).iter().any(doubtful) {
        return Requester::Unclear("the clock was set, so the runtime's events cannot be ordered");
    }
    let notes = foreign(case, case.notes.clone());
    if case.life.seen_stopping.is_some_and(|at| case.death.seen.since(at) <= STOP_WINDOW)
        && case.life.monitor_death().is_none_or(|monitor| monitor.killed == Some(false))
    {
        return Requester::Client("it was in the middle of another client's stop".to_owned());
    }
    if !notes.iter().any(|note| is_request(note)) {
        let unsent = case.life.asks.iter().any(|ask| !ask.sent);
        if unsent && explaining_kill(case, &case.notes).is_some() {
            return Requester::Unclear("a kill is on record, which may be another client's");
        }
        return Requester::Nobody;
    }
    let Some(end) = case.end() else {
        return Requester::Unclear("a request is on record, but not when the task ended");
    };
    let explains = notes.iter().rev().find(|note| explains(case, note, end));

    let stop = EventKind::Kill(Some(case.life.stop_signal));
    let lately = |note: &Note, kind| {
        note.kind == kind && (-TOGETHER..=STOP_WINDOW).contains(&end.duration_since(note.at))
    };

    if case.cx.traits.restart_ends_tasks {
        let stops = notes.iter().filter(|note| lately(note, stop));
        let origins: Vec<_> = stops.map(|note| origin(case, note, &notes)).collect();
        match origins.last() {
            Some(Origin::Shutdown) if origins.contains(&Origin::Client) => {
                return Requester::Unclear("a client's stop and the daemon's shutdown overlapped");
            }
            Some(Origin::Shutdown) => {
                return Requester::Daemon(
                    "the daemon had stopped answering when it stopped the task",
                );
            }
            Some(Origin::NextDaemon) if explains.is_some() => {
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
        let served = |kill: &&Note| kill.is_kill() && origin(case, kill, &notes) == Origin::Client;
        let same_daemon = case.death.checked.is_some_and(|checked| checked.same_daemon);
        if explains.is_some()
            && !(same_daemon || origins.contains(&Origin::Client) || explains.is_some_and(served))
        {
            return Requester::Unclear("it was stopped, by a client or by the daemon's shutdown");
        }
    }
    match explains.map(|note| note.kind) {
        Some(EventKind::Kill(Some(signal))) => {
            Requester::Client(format!("another client had it sent {signal}"))
        }
        Some(EventKind::Kill(None)) => Requester::Client("another client killed it".to_owned()),
        Some(_) => Requester::Client("another client stopped it".to_owned()),
        None if notes.iter().any(|note| lately(note, EventKind::Stopping) && note.at < end) => {
            Requester::Unclear("another client began to stop it, and may have given up")
        }
        None if case.cx.traits.records_stops && notes.iter().any(|note| lately(note, stop)) => {
            Requester::Perhaps
        }
        None => Requester::Nobody,
    }
}

/// The last kill by another client that could have ended the task.
pub(super) fn foreign_kill<'a>(case: &Case<'a>) -> Option<&'a Note> {
    explaining_kill(case, &foreign(case, case.notes.clone()))
}

fn explaining_kill<'a>(case: &Case<'_>, notes: &[&'a Note]) -> Option<&'a Note> {
    let end = case.end()?;
    notes.iter().rev().find(|note| note.is_kill() && explains(case, note, end)).copied()
}

fn is_request(note: &Note) -> bool {
    matches!(note.kind, EventKind::Kill(_) | EventKind::Stopping | EventKind::Stopped)
}

/// Leaves out the kill event that each of the driver's own signals caused.
fn foreign<'a>(case: &Case<'_>, mut notes: Vec<&'a Note>) -> Vec<&'a Note> {
    for ask in &case.life.asks {
        let distance = |note: &Note| note.at.duration_since(ask.at.wall).abs();
        let echoes = notes.iter().enumerate().filter(|(_, note)| {
            let same = |signal: Option<Signal>| signal.is_none_or(|signal| signal == ask.signal);
            let near = !case.cx.same_clock || distance(note) <= signed(KILL_WINDOW);
            matches!(note.kind, EventKind::Kill(signal) if same(signal)) && near
        });
        if let Some((echo, _)) = echoes.min_by_key(|(_, note)| distance(note)) {
            notes.remove(echo);
        }
    }
    notes
}

/// Whether this request accounts for a death at `end`.
fn explains(case: &Case<'_>, note: &Note, end: Timestamp) -> bool {
    let before = end.duration_since(note.at);
    let window = signed(KILL_WINDOW);
    match note.kind {
        // A kill is logged after it is sent, so the death can come first.
        EventKind::Kill(signal) => case.could_be_ended_by(signal) && before.abs() <= window,
        EventKind::Stopping => (-SLACK..=USUAL_STOP).contains(&before),
        EventKind::Stopped => (-window..=SLACK).contains(&before),
        _ => false,
    }
}

fn origin(case: &Case<'_>, kill: &Note, notes: &[&Note]) -> Origin {
    let own = case.life.instance.as_ref();
    if own.zip(kill.instance.as_ref()).is_some_and(|(own, teller)| own != teller) {
        return Origin::NextDaemon;
    }
    let first = kill.first_ping.as_ref();
    let same_daemon = match kill.answered.as_ref().map(|ping| (&ping.answer, ping.sent)) {
        Some((Answer::Serving(Some(instance)), _)) if own.is_some() => Some(own == Some(instance)),
        // An event can come so late that another daemon answers right after it.
        Some((Answer::Serving(Some(instance)), _))
            if kill.instance.as_ref().is_some_and(|teller| teller != instance) =>
        {
            Some(false)
        }
        Some((_, sent)) if kill.live && sent.since(kill.heard) < TOO_SOON_TO_RESTART => Some(true),
        _ => case.death.checked.map(|checked| checked.same_daemon),
    };
    // A daemon that tells of the task's end after a failed ping was closing, and had not crashed.
    let ends = notes.iter().filter(|note| {
        matches!(note.kind, EventKind::Died(_) | EventKind::Stopped)
            && note.live
            && note.instance == kill.instance
    });
    let last_word = ends.map(|note| note.at).fold(kill.at, Timestamp::max);
    let in_time = first.is_some_and(|ping| {
        let lag = match case.cx.same_clock {
            true => ping.sent.wall.duration_since(last_word),
            false => ping.sent.since(kill.heard),
        };
        kill.live && lag <= PING_LAG
    });
    match (same_daemon, first.map(|ping| &ping.answer)) {
        (Some(true), _) => Origin::Client,
        (_, Some(Answer::Refused)) if in_time => Origin::Shutdown,
        // A socket that hangs shows a shutdown only once another daemon answers on it.
        (Some(false), Some(_)) if in_time => Origin::Shutdown,
        _ => Origin::Unclear,
    }
}
