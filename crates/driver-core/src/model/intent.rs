//! The driver's own signals, from the intent to the runtime's answer.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{Request, Signal};
use serde::{Deserialize, Serialize};

use super::classify::STOP_WINDOW;
use super::task::MISMATCH_AFTER;
use super::{Record, TaskRecord};
use crate::clock::{Moment, ms, signed};

/// How long a caller waits for the runtime to say that it has sent a signal.
pub(crate) const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// How long after its answer a runtime may still be passing a signal on.
const IN_TRANSIT: SignedDuration = ms(100);
const INTENTS_KEPT: usize = 16;

/// One signal that the driver means to send. It is on disk before the signal is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SignalIntent {
    pub serial: u64,
    pub request: Request,
    pub signal: Signal,
    pub at: Moment,
    /// How long after `at` it explains a death. It grows by the time that its caller waited.
    pub window: Duration,
    /// Whether it begins a stop, which explains an end of any kind.
    pub stops: bool,
    /// Whether it is sent because a grace period ran out.
    pub forced: bool,
    /// Whether the runtime confirmed it. One that reached no task is removed instead.
    pub sent: bool,
    /// Whether the task was seen alive after the window.
    pub outlived: bool,
    /// The driver that is waiting for the runtime's answer.
    #[serde(default)]
    pub caller: Option<String>,
    /// When it was confirmed.
    #[serde(default)]
    pub answered: Option<Moment>,
    /// Whether it was meant for an earlier task. A request names the container and not the task,
    /// so a late one may hit this task instead.
    #[serde(default)]
    pub inherited: bool,
}

/// What a caller learned of its signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    Reached,
    /// It reached no task, and never will.
    Missed,
    /// It may have been sent, or may be yet.
    Unknown,
}

/// The earliest that a task can have started.
#[derive(Clone, Copy)]
pub(super) enum Start {
    /// The driver began to start it then.
    Ours(Moment),
    Stamped(Timestamp),
    /// The kernel made its process then.
    Forked(Moment),
    Unknown,
}

impl SignalIntent {
    /// The latest that its signal can have been sent. `None` if it may be yet.
    pub(super) fn sent_by(&self) -> Option<Moment> {
        self.answered.or(self.sent.then_some(self.at))
    }

    /// Whether its signal may have been on its way as a task started.
    fn may_cross(&self, start: Start) -> bool {
        self.sent_by().is_none_or(|sent| match start {
            Start::Ours(began) => sent.since(began).is_positive(),
            Start::Stamped(began) => began.duration_since(sent.wall) <= IN_TRANSIT,
            Start::Forked(began) => began.since(sent) <= IN_TRANSIT,
            Start::Unknown => true,
        })
    }
}

impl TaskRecord {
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
}

impl Record {
    /// The drivers that are waiting for a signal to be confirmed.
    pub(crate) fn callers(&self) -> impl Iterator<Item = &String> {
        let tasks = self.members().iter().filter_map(|member| member.task.as_ref());
        tasks.flat_map(|task| &task.intents).filter_map(|intent| intent.caller.as_ref())
    }

    /// Notes that these drivers have died. Their requests may still be on their way.
    pub(crate) fn forget_callers(&mut self, dead: &[String]) {
        let tasks = self.current.members.iter_mut().filter_map(|member| member.task.as_mut());
        for intent in tasks.flat_map(|task| &mut task.intents) {
            intent.caller.take_if(|caller| dead.contains(caller));
        }
    }
}
