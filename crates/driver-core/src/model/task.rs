//! One task of a container: what was asked of it, and what was seen of its death.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{Cause, Exit, Probe, Signal};
use serde::{Deserialize, Serialize};

use super::intent::Start;
use super::probe::ProbeState;
use super::windows::{MISMATCH_AFTER, STOP_WINDOW, STUCK_AFTER};
use super::{Answer, KernelDeath, KernelState, MonitorDeath, Outcome, ProbeKind, SignalIntent};
use crate::clock::{Moment, signed};

const INTENTS_KEPT: usize = 16;

/// A task, from its start to its death. A dead task never comes back; a new one takes its place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct TaskRecord {
    /// Unique in the record, and rising.
    pub serial: u64,
    pub run: u64,
    /// The runtime's [`Snapshot::life`](crate::backend::Snapshot::life).
    pub key: Option<String>,
    pub pid: Option<u32>,
    /// When the driver first saw it.
    pub born: Moment,
    pub started_at: Option<Timestamp>,
    /// The serial of the anchor's task whose namespaces it is in.
    pub anchor: Option<u64>,
    /// The daemon instance that it ran under.
    pub instance: Option<String>,
    pub stop_signal: Signal,
    pub paused: bool,
    pub kernel: Option<KernelState>,
    pub oom_flag: bool,
    /// When the runtime last said that it was in the middle of a stop.
    pub seen_stopping: Option<Moment>,
    /// Since when the runtime calls it dead while the kernel shows it alive.
    pub denied: Option<Moment>,
    /// When the daemon went away without a word, leaving the task behind.
    pub orphaned: Option<Moment>,
    #[serde(rename = "asks")]
    pub intents: Vec<SignalIntent>,
    /// Unused. A driver of release 0.1 on the same store cannot read a task without it.
    #[serde(default)]
    pub crossed: bool,
    pub death: Option<Death>,
    pub verdict: Option<Exit>,
    /// Whether a later release gave it a cause that only reads as `unknown` here.
    #[serde(skip)]
    pub has_unfamiliar_cause: bool,
    /// Whether its container is gone for good, and with it all hope of more evidence.
    pub detached: bool,
    pub readiness: ProbeState,
    pub liveness: ProbeState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Death {
    /// Orders the deaths of one record.
    pub serial: u64,
    pub seen: Moment,
    /// The runtime's account, once it admits the death.
    pub report: Option<Report>,
    /// When the runtime last called the task alive, until it admits the death.
    pub contradicted: Option<Moment>,
    /// When a question about it first went unanswered. Among many deaths that is long after it was seen.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unanswered: Option<Moment>,
    /// What the first ping after the death got.
    pub daemon: Option<Answer>,
    /// Whether that answer came too soon after the death for a daemon to have restarted.
    #[serde(default)]
    pub served_at_once: bool,
    /// The same for a refusal, which then shows that no daemon was starting or serving.
    #[serde(default)]
    pub refused_at_once: bool,
    /// Whether the task's own daemon has given its record of requests since, which may lack the very last.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub replayed: bool,
    /// Set once that record has been read to the end.
    pub checked: Option<Checked>,
    /// Whether the anchor was already going, if the kernel could say.
    pub anchor_exiting: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Report {
    pub code: Option<i32>,
    pub finished_at: Option<Timestamp>,
    /// Whether the task's own record was gone, so that only an event can give its code.
    pub overwritten: bool,
    /// Whether a later task had taken its place.
    #[serde(default)]
    pub superseded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Checked {
    /// Whether the daemon that was asked is known to be the one that the task ran under.
    pub same_daemon: bool,
}

impl TaskRecord {
    pub(crate) fn is_alive(&self) -> bool {
        self.death.is_none()
    }

    /// Whether it is dead and its cause is still open.
    pub(crate) fn is_unsettled(&self) -> bool {
        self.death.is_some() && self.verdict.is_none()
    }

    /// Whether new evidence could still name its cause.
    pub(crate) fn is_open(&self) -> bool {
        let hopeful = |exit: &Exit| {
            exit.cause == Cause::Unknown && !self.detached && !self.has_unfamiliar_cause
        };
        self.death.is_some() && self.verdict.as_ref().is_none_or(hopeful)
    }

    /// Whether it is dead and the runtime has not said so.
    pub(crate) fn awaits_report(&self) -> bool {
        self.death.as_ref().is_some_and(|death| death.report.is_none())
    }

    /// For how long the runtime has called it alive since its death.
    pub(super) fn contradicted_for(&self) -> Option<SignedDuration> {
        let death = self.death.as_ref()?;
        Some(death.contradicted?.since(death.seen))
    }

    /// Whether the runtime is never going to notice its death.
    pub(crate) fn is_stuck(&self, kills_orphans: bool) -> bool {
        let unwaited = !kills_orphans && self.monitor_death().is_some();
        let limit = if unwaited { MISMATCH_AFTER } else { STUCK_AFTER };
        self.contradicted_for().is_some_and(|lag| lag >= limit)
    }

    /// Its death, which is recorded as seen at `seen` unless it is on record already.
    pub(super) fn die(&mut self, serial: &mut u64, seen: Moment) -> &mut Death {
        (self.paused, self.denied) = (false, None);
        self.death.get_or_insert_with(|| {
            *serial += 1;
            Death {
                serial: *serial,
                seen,
                report: None,
                contradicted: None,
                unanswered: None,
                daemon: None,
                served_at_once: false,
                refused_at_once: false,
                replayed: false,
                checked: None,
                anchor_exiting: None,
            }
        })
    }

    /// Cuts a dead task loose from its container, which is about to be replaced by a new one.
    pub(crate) fn detach(&mut self) {
        (self.key, self.detached) = (None, true);
        if let Some(death) = &mut self.death {
            death.contradicted = None;
            death.report.get_or_insert_default();
            death.checked.get_or_insert(Checked { same_daemon: false });
        }
    }

    pub(crate) fn kernel_death(&self) -> Option<KernelDeath> {
        self.kernel?.death
    }

    pub(crate) fn monitor_death(&self) -> Option<MonitorDeath> {
        self.kernel?.monitor_death
    }

    pub(crate) fn add_intent(&mut self, intent: SignalIntent) {
        if self.intents.len() == INTENTS_KEPT {
            let oldest_kill =
                self.intents.iter().position(|intent| !intent.stops || intent.inherited);
            self.intents.remove(oldest_kill.unwrap_or(0));
        }
        self.intents.push(intent);
    }

    /// Whether the driver has begun to stop it.
    pub(super) fn is_being_stopped(&self) -> bool {
        self.intents.iter().any(|intent| intent.stops && !intent.inherited)
    }

    /// Whether it died while a signal of the driver's was under way, or within that signal's window.
    pub(super) fn died_after_own_signal(&self) -> bool {
        let Some(death) = &self.death else { return false };
        let in_window =
            |intent: &SignalIntent| death.seen.since(intent.at) <= signed(intent.window);
        self.intents.iter().any(|intent| intent.caller.is_some() || in_window(intent))
    }

    /// Records that an intent's caller waits no more.
    pub(crate) fn conclude(&mut self, serial: u64, outcome: Outcome, now: Moment) {
        self.intents.retain(|intent| intent.serial != serial || outcome != Outcome::Missed);
        if let Some(intent) = self.intents.iter_mut().find(|intent| intent.serial == serial) {
            intent.window += now.since(intent.at).unsigned_abs();
            intent.sent = outcome == Outcome::Reached;
            (intent.caller, intent.answered) = (None, intent.sent.then_some(now));
        }
    }

    /// Notes that the task was alive at `at`, past the window of earlier signals.
    pub(super) fn outlive_intents(&mut self, at: Moment) {
        for intent in self.intents.iter_mut().filter(|intent| intent.sent) {
            intent.outlived |= at.since(intent.at) > signed(intent.window) + MISMATCH_AFTER;
        }
    }

    /// The intents that may hit the next task. None follows it into another container.
    pub(super) fn intents_in_transit(&self, start: Start, now: Moment) -> Vec<SignalIntent> {
        let recent =
            |intent: &SignalIntent| now.since(intent.at) <= signed(intent.window) + STOP_WINDOW;
        let crossing =
            self.intents.iter().filter(|intent| intent.may_cross(start) && recent(intent));
        crossing
            .filter(|_| !self.detached)
            .map(|intent| SignalIntent { inherited: true, ..intent.clone() })
            .collect()
    }

    pub(crate) fn probe(&self, kind: ProbeKind) -> &ProbeState {
        match kind {
            ProbeKind::Readiness => &self.readiness,
            ProbeKind::Liveness => &self.liveness,
        }
    }

    /// Counts the result of one check.
    pub(crate) fn probed(
        &mut self,
        kind: ProbeKind,
        probe: &Probe,
        result: Result<(), String>,
        now: Moment,
    ) {
        let starting = now.since(self.born) < signed(probe.start_period);
        let state = match kind {
            ProbeKind::Readiness => &mut self.readiness,
            ProbeKind::Liveness => &mut self.liveness,
        };
        state.count(probe, result, starting, now);
    }
}
