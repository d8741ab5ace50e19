//! What is known of one Pod. It becomes a run once a workload in it has started.

use std::net::IpAddr;
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{Cause, Error, ErrorKind, Exit, LastKnown, Probe, Request, Signal};
use serde::{Deserialize, Serialize};

use super::generation::{Generation, Later};
use super::probe::{ProbeKind, ProbeState};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Attempt {
    /// The Pod's name, which no other attempt has.
    pub pod: String,
    pub generation: Generation,
    /// Whether the Pod only looks users up in the images, and runs no workload.
    pub is_lookup: bool,
    pub created_at: Timestamp,
    /// A Pod is made behind a scheduling gate, which is lifted only once its uid is here. So a
    /// request to make it that arrives late, after the next has started, starts nothing.
    pub uid: Option<String>,
    pub is_released: bool,
    /// The version of the Pod that this has been brought up to, or an earlier one that showed the same.
    pub version: u64,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    pub run: Option<u64>,
    /// One for each workload.
    pub tasks: Vec<Task>,
    /// Why it does not start.
    pub failure: Option<Failure>,
    /// The same, where only the cluster's events say so.
    pub warning: Option<String>,
    pub intent: Option<Intent>,
    /// The latest signals that were sent through the guest.
    pub signals: Vec<Sent>,
    pub ending: Option<Ending>,
    /// While its node is silent, the phase before.
    pub silence: Option<LastKnown>,
    /// Whether the Pod has been deleted, though a finalizer may still hold it.
    pub is_deleted: bool,
    pub is_absent: bool,
    /// Whether it was removed, finalizer and all, before its end was seen.
    pub has_vanished: bool,
    /// From when on nothing of it can run. No other Pod is made before.
    pub clear_at: Option<Timestamp>,
    #[serde(flatten)]
    later: Later,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Task {
    pub stage: Stage,
    pub id: Option<String>,
    pub image_id: Option<String>,
    pub started_at: Option<Timestamp>,
    pub exit: Option<Exit>,
    /// Whether the OOM killer took some process of it.
    pub had_oom: bool,
    pub readiness: ProbeState,
    pub liveness: ProbeState,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    #[default]
    Waiting,
    Running,
    Ended,
    /// It has not started, and never will.
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub kind: ErrorKind,
    pub message: String,
    pub container: Option<String>,
    /// Whether waiting may well help, as while a node is being added.
    pub may_pass: bool,
}

/// A caller's request to end the Pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Intent {
    pub request: Request,
    pub grace: Duration,
    pub at: Timestamp,
}

/// A signal that is about to be sent, or has been.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Sent {
    pub request: Request,
    pub signal: Signal,
    /// The workload's place.
    pub task: usize,
    pub at: Timestamp,
    pub answered_at: Option<Timestamp>,
}

/// The first thing that was seen to be ending the whole Pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub cause: Cause,
    pub fact: String,
    pub onset: Onset,
    /// Whether the kubelet is known to have heard of it.
    #[serde(default)]
    pub is_heard: bool,
}

/// When that began. A task that had ended before is not explained by it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Onset {
    /// The kubelet says so itself, of tasks that it shows running or has just ended.
    Reported,
    At(Timestamp),
    /// The Pod was deleted before the kubelet had seen all of it end. The kubelet's own deletion
    /// at this time has overwritten when that was.
    Before(Timestamp),
    /// The same from a kubelet that does not say whether it had seen the end first.
    Unordered(Timestamp),
}

impl Task {
    pub(crate) fn probe(&self, kind: ProbeKind) -> &ProbeState {
        match kind {
            ProbeKind::Readiness => &self.readiness,
            ProbeKind::Liveness => &self.liveness,
        }
    }

    pub(crate) fn count(
        &mut self,
        kind: ProbeKind,
        probe: &Probe,
        result: Result<(), String>,
        now: Timestamp,
    ) {
        let state = match kind {
            ProbeKind::Readiness => &mut self.readiness,
            ProbeKind::Liveness => &mut self.liveness,
        };
        state.count(probe, result, (self.started_at.unwrap_or(now), now));
    }
}

impl Failure {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            kind: ErrorKind::StartFailed,
            message: message.into(),
            container: None,
            may_pass: false,
        }
    }

    pub(crate) fn error(&self, sandbox: &str) -> Error {
        Error::new(self.kind, format!("cannot start {sandbox}: {}", self.message))
    }
}

impl Attempt {
    pub(crate) fn new(pod: String, generation: Generation, now: Timestamp) -> Self {
        Self {
            pod,
            is_lookup: generation.needs_lookup(),
            tasks: vec![Task::default(); generation.workloads.len()],
            generation,
            created_at: now,
            uid: None,
            is_released: false,
            version: 0,
            node: None,
            addresses: Vec::new(),
            run: None,
            failure: None,
            warning: None,
            intent: None,
            signals: Vec::new(),
            ending: None,
            silence: None,
            is_deleted: false,
            is_absent: false,
            has_vanished: false,
            clear_at: None,
            later: Later::new(),
        }
    }

    pub(crate) fn has(&self, stage: Stage) -> bool {
        self.tasks.iter().any(|task| task.stage == stage)
    }

    /// Whether a workload runs, or still may.
    pub(crate) fn is_active(&self) -> bool {
        self.has(Stage::Running) || self.has(Stage::Waiting)
    }

    /// Whether nothing more will be learnt of its tasks.
    pub(crate) fn is_over(&self) -> bool {
        self.clear_at.is_some()
    }

    pub(crate) fn has_lost_anchor(&self) -> bool {
        self.ending.as_ref().is_some_and(|ending| ending.cause == Cause::AnchorDied)
    }

    /// Whether it has been asked to end, or the cluster is ending it.
    pub(crate) fn is_stopping(&self) -> bool {
        self.intent.is_some() || self.is_deleted || self.ending.is_some() && !self.has_lost_anchor()
    }

    /// Why it has not started, or did not.
    pub(crate) fn obstacle(&self) -> Option<Failure> {
        let warning = self.warning.as_ref().filter(|_| self.has(Stage::Waiting));
        let passing = |words| Failure { may_pass: true, ..Failure::new(words) };
        self.failure.clone().or(warning.map(passing))
    }

    pub(super) fn ask_to_end(
        &mut self,
        request: &Request,
        grace: Option<Duration>,
        now: Timestamp,
    ) {
        let grace = grace.unwrap_or(self.generation.grace());
        let intent = self.intent.get_or_insert(Intent { request: request.clone(), grace, at: now });
        intent.grace = intent.grace.min(grace);
        if self.uid.is_none() {
            self.give_up(now);
        }
    }

    /// Ends one whose Pod was never recorded. Whatever has been made of it is behind its gate for good.
    pub(crate) fn give_up(&mut self, now: Timestamp) {
        self.tasks.iter_mut().for_each(|task| task.stage = Stage::Failed);
        (self.failure, self.is_absent, self.clear_at) = (None, true, Some(now));
    }
}
