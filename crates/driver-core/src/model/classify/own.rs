//! Whether one of the driver's own signals ended a task.

use jiff::SignedDuration;
use sandbox_driver_api::{Cause, Signal, Source};

use super::case::Case;
use super::windows::{LONG_PATIENCE, PATIENCE, SLACK, STOP_WINDOW, TRAILING};
use super::{Fit, requests, yes};
use crate::clock::signed;
use crate::model::{ANSWER_TIMEOUT, Ask, Origin};

pub(super) fn requested(case: &Case<'_>) -> Fit {
    let fits: Vec<Fit> = case.life.asks.iter().map(|ask| weigh(case, ask)).collect();
    match case.life.asks.iter().zip(&fits).rfind(|(ask, fit)| explains(case, ask, fit)) {
        Some((ask, _)) if fits.iter().any(|fit| matches!(fit, Fit::Yes(..))) => explained_by(ask),
        Some(_) => Fit::Wait,
        None => fits.into_iter().rfind(|fit| !matches!(fit, Fit::No)).unwrap_or(Fit::No),
    }
}

/// The latest of the driver's own signals that ended the task, or may turn out to have.
pub(super) fn explaining_ask<'a>(case: &Case<'a>) -> Option<&'a Ask> {
    case.life.asks.iter().rfind(|ask| explains(case, ask, &weigh(case, ask)))
}

fn explains(case: &Case<'_>, ask: &Ask, fit: &Fit) -> bool {
    match fit {
        Fit::Yes(..) => true,
        Fit::Wait => !ask.inherited && ask.caller.is_some() && could_be_fatal(case, ask),
        Fit::No | Fit::Unsure(_) => false,
    }
}

fn explained_by(ask: &Ask) -> Fit {
    let late = if ask.forced { " when the grace period ran out" } else { "" };
    let fact = format!("{} sent {}{late}", ask.request.operation, ask.signal);
    yes(Cause::Requested(ask.request.clone()), Source::Intent, fact)
}

fn could_be_fatal(case: &Case<'_>, ask: &Ask) -> bool {
    !case.killed_by_the_kernel() && case.could_be_ended_by(Some(ask.signal))
}

/// Whether the task ended within `limit` of the ask, or `None` if the time of death is too vague.
fn ended_within(case: &Case<'_>, ask: &Ask, limit: SignedDuration) -> Option<bool> {
    let seen_in_time = case.death.seen.since(ask.at) <= limit;
    seen_in_time.then_some(true).or(case.died_after(ask.at).map(|after| after <= limit))
}

fn weigh(case: &Case<'_>, ask: &Ask) -> Fit {
    let came_first = case.death.seen.since(ask.at).is_negative()
        || case.died_after(ask.at).is_some_and(|after| after < -SLACK);
    match (ask.inherited, ask.sent) {
        // The signal found a task, and a reboot hides any step of the clock that stamped its end.
        (false, true) if came_first && case.rebooted() && case.died_at().is_none() => {
            Fit::Unsure("the driver signalled it, and its end is stamped before that")
        }
        _ if came_first => Fit::No,
        (true, _) => inherited(case, ask),
        (false, true) => confirmed(case, ask),
        (false, false) => unconfirmed(case, ask),
    }
}

fn confirmed(case: &Case<'_>, ask: &Ask) -> Fit {
    let (fatal, window) = (could_be_fatal(case, ask), signed(ask.window));
    let still_stopping = case.record.lease.as_ref().is_some_and(|lease| lease.token < ask.serial);
    let in_time = if ask.outlived { Some(false) } else { ended_within(case, ask, window) };
    match in_time {
        _ if !fatal && !ask.stops => Fit::No,
        _ if fatal && ask.signal == Signal::KILL || ask.stops && still_stopping => {
            explained_by(ask)
        }
        Some(true) => explained_by(ask),
        None => case.wait(
            PATIENCE,
            Fit::Unsure("the driver sent a signal, but nothing shows whether it ended in time"),
        ),
        Some(false)
            if case.looks_like_the_effect_of(ask.signal)
                && ended_within(case, ask, window + STOP_WINDOW) != Some(false) =>
        {
            Fit::Unsure("it ended as the driver's signal could make it, but much later")
        }
        Some(false) => Fit::No,
    }
}

/// The runtime may carry a request out at any time until it answers, even if its caller has died.
fn unconfirmed(case: &Case<'_>, ask: &Ask) -> Fit {
    let window = signed(ask.window);
    let awaited = ask.caller.is_some()
        && ended_within(case, ask, window + signed(ANSWER_TIMEOUT)) == Some(true);
    let unless_answered = |fit| if awaited { case.wait(LONG_PATIENCE, fit) } else { fit };
    let unsure = Fit::Unsure("the driver asked for a signal, and nothing shows whether it left");
    if !could_be_fatal(case, ask) {
        return if ask.stops { unless_answered(Fit::No) } else { Fit::No };
    }
    let traits = case.cx.traits;
    let timely = (awaited || ended_within(case, ask, window) == Some(true))
        && case.died_after(ask.at).is_some_and(|after| !after.is_negative());
    let from_elsewhere =
        case.fatal_from_outside().is_some_and(|sent| sent.origin == Origin::Process);
    match was_carried_out(case, ask) {
        Some(false) => unless_answered(Fit::No),
        // The runtime's answer may yet say that the signal reached no task.
        Some(true) if timely => case.wait(TRAILING, explained_by(ask)),
        None if timely && case.daemon_was_serving() && case.ran_unmonitored() => {
            case.wait(TRAILING, explained_by(ask))
        }
        None if traits.records_kills => case.wait(case.patience(), unless_answered(unsure)),
        None if timely && case.daemon_was_serving() && !from_elsewhere => {
            case.wait(TRAILING, explained_by(ask))
        }
        Some(true) | None => case.wait(TRAILING, unless_answered(unsure)),
    }
}

fn inherited(case: &Case<'_>, ask: &Ask) -> Fit {
    let late = match ask.sent && !case.looks_like_the_effect_of(ask.signal) {
        true => SignedDuration::ZERO,
        false => STOP_WINDOW,
    };
    let may_be = could_be_fatal(case, ask)
        && ended_within(case, ask, signed(ask.window) + late) != Some(false);
    let unsure = Fit::Unsure("it may have got a signal that the driver meant for the task before");
    match was_carried_out(case, ask) {
        Some(true) if may_be => unsure,
        None if may_be && case.cx.traits.records_kills => case.wait(case.patience(), unsure),
        None if may_be => unsure,
        _ => Fit::No,
    }
}

/// Whether this task got the ask's signal from the runtime, as far as anything shows.
fn was_carried_out(case: &Case<'_>, ask: &Ask) -> Option<bool> {
    let traits = case.cx.traits;
    let mut traced = case.fatal().into_iter().chain(case.relayed());
    let relayed = traced.any(|sent| {
        (sent.signal, sent.origin) == (ask.signal, Origin::Monitor)
            && sent.at.since(ask.at) >= -SLACK
    });
    let complete = traits.records_kills
        && !case.ran_unmonitored()
        && !case.doubts_clock()
        && case.record.clock_doubt < Some(ask.at.wall)
        && case.death.checked.is_some_and(|read| read.same_daemon || !traits.restart_ends_tasks);
    match relayed || requests::echo(case, ask, &case.notes).is_some() {
        true => Some(true),
        false => complete.then_some(false),
    }
}
