//! The driver's own signals, from the intent to the runtime's answer.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{Request, Signal};
use serde::{Deserialize, Serialize};

use super::windows::IN_TRANSIT;
use crate::clock::Moment;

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
    pub(super) fn may_cross(&self, start: Start) -> bool {
        self.sent_by().is_none_or(|sent| match start {
            Start::Ours(began) => sent.since(began).is_positive(),
            Start::Stamped(began) => began.duration_since(sent.wall) <= IN_TRANSIT,
            Start::Forked(began) => began.since(sent) <= IN_TRANSIT,
            Start::Unknown => true,
        })
    }
}
