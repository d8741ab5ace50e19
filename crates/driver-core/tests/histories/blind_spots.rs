//! The only excuses for `unknown` while a witness watches. docs/provenance.md has the same list.

use sandbox_driver_api::WitnessSource::{KernelLog, ProcessEvents};
use sandbox_driver_api::{Cause, Signal};
use sandbox_driver_core::memory::Flavor;

use crate::play::GRACE;
use crate::timeline::{State, ms};
use crate::truth::Death;

type Applies = fn(&Death<'_>) -> bool;

const BLIND_SPOTS: [(&str, Applies); 8] = [
    ("records out of reach", records_out_of_reach),
    ("daemon restart", daemon_restart),
    ("unanswered request", unanswered_request),
    ("late end", late_end),
    ("unnamed signal", unnamed_signal),
    ("lost with its monitor", lost_with_its_monitor),
    ("unordered", unordered),
    ("clock step", clock_step),
];

/// The name of the blind spot that this death lies in.
pub(crate) fn of(death: &Death<'_>) -> Option<&'static str> {
    BLIND_SPOTS.iter().find_map(|(name, applies)| applies(death).then_some(*name))
}

/// The runtime keeps a record of requests, and it could not be read when the verdict was due.
fn records_out_of_reach(death: &Death<'_>) -> bool {
    let fails = |state| matches!(state, State::DaemonAway | State::EventsFail | State::DaemonSlow);
    death.timeline.flavor.traits().records_kills
        && death.timeline.any(fails, death.end.at, death.judged)
}

/// Docker went away since the task started, and took its record of requests along.
fn daemon_restart(death: &Death<'_>) -> bool {
    death.timeline.flavor.traits().restart_ends_tasks
        && death.timeline.held(State::DaemonAway, death.task.started, death.judged)
}

/// A driver asked for a signal that could have ended it, and had no answer in time to say.
fn unanswered_request(death: &Death<'_>) -> bool {
    death.requests.iter().any(|request| {
        let unanswered = request.answered.is_none_or(|at| at >= death.judged);
        let own = request.began > death.task.started;
        let crossed =
            !own && request.answered.unwrap_or(request.began) + ms(65_000) >= death.end.at;
        // Podman's record of the request could be that of another client's, with any signal.
        let fits = death.could_come_of(request.signal)
            || death.timeline.flavor == Flavor::Podman
                && (death.end.cause == Some(Cause::ExternalRequest)
                    || death.end.signal.is_some() && !death.is_traced());
        fits && (crossed || own && unanswered)
    })
}

/// It ended as a signal that it had got could make it, but later than that signal counts for.
fn late_end(death: &Death<'_>) -> bool {
    let like_a_stop = death.end.signal.is_none() && matches!(death.task.code, Some(0 | 143));
    let asked = death.task.incidents.iter().any(|incident| {
        let after = death.end.at.saturating_duration_since(incident.at);
        incident.signal == Some(Signal::TERM) && (ms(2000)..=ms(62_000) + GRACE).contains(&after)
    });
    // Podman records the start of a restart, and not that it was given up.
    let restarting = death.timeline.flavor == Flavor::Podman
        && death.met(&Cause::ExternalRequest, 60_000, 0).is_some();
    (like_a_stop || restarting) && asked
}

/// Podman does not say which signal a client sent, and the end looks like a stop's or a kill's.
fn unnamed_signal(death: &Death<'_>) -> bool {
    let asked_for = death.was_sigkilled() && !death.is_traced()
        || death.end.signal.is_none() && matches!(death.task.code, Some(0 | 143));
    let requested = |before| death.met(&Cause::ExternalRequest, before, 0).is_some();
    // The trace's stamp rules out a kill that was logged any earlier.
    let at_once = death.end.signal.is_some() && requested(1);
    death.timeline.flavor == Flavor::Podman && (asked_for && requested(60_000) || at_once)
}

/// It was killed after its monitor or with it, and the runtime is not shown to have done that.
fn lost_with_its_monitor(death: &Death<'_>) -> bool {
    let (timeline, end) = (death.timeline, death.end.at);
    let monitor =
        death.task.incidents.iter().find(|incident| incident.cause == Some(Cause::MonitorDied));
    let away = |state| matches!(state, State::DaemonAway | State::DaemonSlow);
    let unheld = |at| timeline.witnesses_before(death.task, at, death.judged).is_empty();
    death.was_sigkilled()
        && match monitor {
            Some(monitor) => {
                // A watcher needs a moment to learn that a daemon is back.
                timeline.any(away, timeline.awake_before(monitor.at) - ms(1500), death.judged)
                    || end >= monitor.at + ms(10_000) && timeline.flavor.traits().kills_orphans
                    || end == monitor.at
                    || unheld(monitor.at)
            }
            None => {
                death.end.cause == Some(Cause::RuntimeRestart)
                    && timeline.began(State::DaemonAway, end, end)
            }
        }
}

/// Two things came in one gap of the watcher's, and the host gives no source that orders them.
fn unordered(death: &Death<'_>) -> bool {
    let (timeline, end) = (death.timeline, death.end.at);
    let frozen = |from| timeline.any(|state| matches!(state, State::Frozen(_)), from, end);
    let in_one_gap = |cause| {
        death.met(&cause, u64::from(u32::MAX), 0).is_some_and(|incident| {
            incident.at + ms(25) >= end || frozen(incident.at) || frozen(end - ms(400))
        })
    };
    let child_oom = in_one_gap(Cause::OomKilled)
        && !(timeline.has(KernelLog) && death.end.cause == Some(Cause::OomKilled));
    let anchor =
        death.met(&Cause::AnchorDied, 0, (death.judged - end).as_millis() as u64).is_some()
            && (death.end.cause != Some(Cause::AnchorDied) || frozen(end - ms(400)));
    let monitor = in_one_gap(Cause::MonitorDied) && !timeline.has(ProcessEvents);
    !death.is_traced() && death.was_sigkilled() && (child_oom || anchor || monitor)
}

/// The wall clock was set, so a request in the runtime's record cannot be placed.
fn clock_step(death: &Death<'_>) -> bool {
    let signalled = death.tasks.iter().flat_map(|task| &task.incidents).any(|incident| {
        matches!(incident.cause, None | Some(Cause::ExternalRequest | Cause::RuntimeRestart))
            && incident.at <= death.judged
    });
    death.timeline.flavor.traits().records_kills
        && signalled
        && death.timeline.held(State::ClockSet, death.end.at - ms(60_000), death.judged)
}
