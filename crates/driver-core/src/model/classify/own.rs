//! Whether one of the driver's own signals ended a task.

use jiff::SignedDuration;
use sandbox_driver_api::{Cause, Signal, Source};

use super::case::Case;
use super::finding::{Finding, yes};
use super::requests;
use crate::clock::signed;
use crate::model::windows::{
    ANSWER_TIMEOUT, EVIDENCE_TIMEOUT, OUTAGE_TIMEOUT, SLACK, STOP_WINDOW, TRAILING,
};
use crate::model::{Origin, SignalIntent};

pub(super) fn requested(case: &Case<'_>) -> Finding {
    let findings: Vec<Finding> =
        case.task.intents.iter().map(|intent| weigh(case, intent)).collect();
    match case
        .task
        .intents
        .iter()
        .zip(&findings)
        .rfind(|(intent, finding)| explains(case, intent, finding))
    {
        Some((intent, _)) if findings.iter().any(|finding| matches!(finding, Finding::Yes(..))) => {
            explained_by(intent)
        }
        Some((_, Finding::Wait(left))) => Finding::Wait(*left),
        _ => findings
            .into_iter()
            .rfind(|finding| !matches!(finding, Finding::No))
            .unwrap_or(Finding::No),
    }
}

/// The latest of the driver's own signals that ended the task, or may turn out to have.
pub(super) fn explaining_intent<'a>(case: &Case<'a>) -> Option<&'a SignalIntent> {
    case.task.intents.iter().rfind(|intent| explains(case, intent, &weigh(case, intent)))
}

fn explains(case: &Case<'_>, intent: &SignalIntent, finding: &Finding) -> bool {
    match finding {
        Finding::Yes(..) => true,
        Finding::Wait(_) => {
            !intent.inherited && intent.caller.is_some() && could_be_fatal(case, intent)
        }
        Finding::No | Finding::Unsure(_) => false,
    }
}

fn explained_by(intent: &SignalIntent) -> Finding {
    let late = if intent.forced { " when the grace period ran out" } else { "" };
    let fact = format!("{} sent {}{late}", intent.request.operation, intent.signal);
    yes(Cause::Requested(intent.request.clone()), Source::Intent, fact)
}

fn could_be_fatal(case: &Case<'_>, intent: &SignalIntent) -> bool {
    !case.killed_by_the_kernel() && case.could_be_ended_by(Some(intent.signal))
}

/// Whether the task ended within `limit` of the intent, or `None` if the time of death is too vague.
fn ended_within(case: &Case<'_>, intent: &SignalIntent, limit: SignedDuration) -> Option<bool> {
    let seen_in_time = case.death.seen.since(intent.at) <= limit;
    seen_in_time.then_some(true).or(case.died_after(intent.at).map(|after| after <= limit))
}

fn weigh(case: &Case<'_>, intent: &SignalIntent) -> Finding {
    let came_first = case.death.seen.since(intent.at).is_negative()
        || case.died_after(intent.at).is_some_and(|after| after < -SLACK);
    match (intent.inherited, intent.sent) {
        // The signal found a task, and a reboot hides any step of the clock that stamped its end.
        (false, true) if came_first && case.rebooted() && case.died_at().is_none() => {
            Finding::Unsure("the driver signalled it, and its end is stamped before that")
        }
        _ if came_first => Finding::No,
        (true, _) => inherited(case, intent),
        (false, true) => confirmed(case, intent),
        (false, false) => unconfirmed(case, intent),
    }
}

fn confirmed(case: &Case<'_>, intent: &SignalIntent) -> Finding {
    let (fatal, window) = (could_be_fatal(case, intent), signed(intent.window));
    let still_stopping =
        case.record.lease.as_ref().is_some_and(|lease| lease.token < intent.serial);
    let in_time = if intent.outlived { Some(false) } else { ended_within(case, intent, window) };
    match in_time {
        _ if !fatal && !intent.stops => Finding::No,
        _ if fatal && intent.signal == Signal::KILL || intent.stops && still_stopping => {
            explained_by(intent)
        }
        Some(true) => explained_by(intent),
        None => case.wait(
            EVIDENCE_TIMEOUT,
            Finding::Unsure("the driver sent a signal, but nothing shows whether it ended in time"),
        ),
        Some(false)
            if case.looks_like_the_effect_of(intent.signal)
                && ended_within(case, intent, window + STOP_WINDOW) != Some(false) =>
        {
            Finding::Unsure("it ended as the driver's signal could make it, but much later")
        }
        Some(false) => Finding::No,
    }
}

/// The runtime may carry a request out at any time until it answers, even if its caller has died.
fn unconfirmed(case: &Case<'_>, intent: &SignalIntent) -> Finding {
    let window = signed(intent.window);
    let awaited = intent.caller.is_some()
        && ended_within(case, intent, window + signed(ANSWER_TIMEOUT)) == Some(true);
    let unless_answered =
        |finding| if awaited { case.wait(OUTAGE_TIMEOUT, finding) } else { finding };
    let unsure =
        Finding::Unsure("the driver asked for a signal, and nothing shows whether it left");
    if !could_be_fatal(case, intent) {
        return if intent.stops { unless_answered(Finding::No) } else { Finding::No };
    }
    let traits = case.cx.traits;
    let timely = (awaited || ended_within(case, intent, window) == Some(true))
        && case.died_after(intent.at).is_some_and(|after| !after.is_negative());
    let from_elsewhere =
        case.fatal_from_outside().is_some_and(|sent| sent.origin == Origin::Process);
    match was_carried_out(case, intent) {
        Some(false) => unless_answered(Finding::No),
        // The runtime's answer may yet say that the signal reached no task.
        Some(true) if timely => case.wait(TRAILING, explained_by(intent)),
        None if timely && case.daemon_was_serving() && case.ran_unmonitored() => {
            case.wait(TRAILING, explained_by(intent))
        }
        None if traits.records_kills => case.wait_for_runtime(unless_answered(unsure)),
        None if timely && case.daemon_was_serving() && !from_elsewhere => {
            case.wait(TRAILING, explained_by(intent))
        }
        Some(true) | None => case.wait(TRAILING, unless_answered(unsure)),
    }
}

fn inherited(case: &Case<'_>, intent: &SignalIntent) -> Finding {
    let late = match intent.sent && !case.looks_like_the_effect_of(intent.signal) {
        true => SignedDuration::ZERO,
        false => STOP_WINDOW,
    };
    let may_be = could_be_fatal(case, intent)
        && ended_within(case, intent, signed(intent.window) + late) != Some(false);
    let unsure =
        Finding::Unsure("it may have got a signal that the driver meant for the task before");
    match was_carried_out(case, intent) {
        Some(true) if may_be => unsure,
        None if may_be && case.cx.traits.records_kills => case.wait_for_runtime(unsure),
        None if may_be => unsure,
        _ => Finding::No,
    }
}

/// Whether this task got the intent's signal from the runtime, as far as anything shows.
fn was_carried_out(case: &Case<'_>, intent: &SignalIntent) -> Option<bool> {
    let traits = case.cx.traits;
    let mut traced = case.fatal().into_iter().chain(case.relayed());
    let relayed = traced.any(|sent| {
        (sent.signal, sent.origin) == (intent.signal, Origin::Monitor)
            && sent.at.since(intent.at) >= -SLACK
    });
    let complete = traits.records_kills
        && !case.ran_unmonitored()
        && !case.doubts_clock()
        && case.record.clock_doubt < Some(intent.at.wall)
        && case.death.checked.is_some_and(|read| read.same_daemon || !traits.restart_ends_tasks);
    match relayed || requests::echo(case, intent, &case.entries).is_some() {
        true => Some(true),
        false => complete.then_some(false),
    }
}
