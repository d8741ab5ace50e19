//! Why a run ended.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::Time;
use crate::{ConditionKind, Signal, Usage};

/// The end of a run, or of one container in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Exit {
    /// The run that ended.
    pub run: u64,
    /// The container whose end this is.
    pub container: String,
    /// What ended the task. Act on this, never on `code`.
    #[serde(flatten)]
    pub cause: Cause,
    /// The exit code, or 128 plus the signal. `None` if it is not known or the runtime made it up.
    pub code: Option<i32>,
    /// The signal that the kernel says ended the task. It is never guessed from `code`.
    pub signal: Option<Signal>,
    /// The process that sent that signal. `None` if the kernel raised it, or nobody traced it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sender: Option<Sender>,
    /// Whether a stop's grace period ran out.
    pub forced: bool,
    /// When the task ended, or else when that was first seen.
    #[schemars(with = "Time")]
    pub at: Timestamp,
    /// When the task started, if that is known.
    #[serde(default)]
    #[schemars(with = "Option<Time>")]
    pub started_at: Option<Timestamp>,
    /// Whether runs may have come and gone unseen between the run before and this one.
    #[serde(default)]
    pub gap_before: bool,
    /// What it had used. For a run, that is the sum over its workloads. `None` if nobody read it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    /// What the verdict rests on.
    pub evidence: Vec<Evidence>,
}

impl Exit {
    /// An exit with no code, signal or evidence.
    pub fn new(run: u64, container: impl Into<String>, cause: Cause, at: Timestamp) -> Self {
        Self {
            run,
            container: container.into(),
            cause,
            code: None,
            signal: None,
            sender: None,
            forced: false,
            at,
            started_at: None,
            gap_before: false,
            usage: None,
            evidence: Vec::new(),
        }
    }

    /// Whether the task ended by itself with code 0.
    pub fn is_success(&self) -> bool {
        self.cause == Cause::Exited && self.code == Some(0)
    }

    /// Whether the task neither succeeded nor ended on this driver's request.
    pub fn is_failure(&self) -> bool {
        !self.is_success() && !self.cause.is_requested()
    }
}

/// The process that sent the signal which ended a task, as the host sees it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Sender {
    /// The pid that it had.
    pub pid: u32,
    /// Its name, which a process chooses for itself: up to 15 characters.
    pub name: String,
    /// Its real user id.
    pub uid: u32,
}

impl Sender {
    /// Describes a sender. Control characters in its name are replaced.
    pub fn new(pid: u32, name: &str, uid: u32) -> Self {
        Self { pid, name: name.replace(char::is_control, "\u{fffd}"), uid }
    }
}

impl fmt::Display for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "pid {} ({}), uid {}", self.pid, self.name, self.uid)
    }
}

/// What ended a task. The first variant that fits wins.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "cause", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Cause {
    /// An operation of this driver, or of another on the same state folder.
    Requested(Request),
    /// The task was alive when the host went down.
    HostRestart,
    /// The kernel killed the task for lack of memory.
    OomKilled,
    /// The anchor died and took the shared pid namespace along.
    AnchorDied,
    /// The runtime killed the task on losing its shim or conmon.
    MonitorDied,
    /// The daemon's shutdown or start ended the task, or both were lost together.
    RuntimeRestart,
    /// Another client of the runtime stopped, restarted, killed or removed the container.
    ExternalRequest,
    /// A signal ended the task, and no request is on record.
    Signaled,
    /// The task ended by itself.
    Exited,
    /// The cluster took the sandbox off its node: an eviction, a preemption or the node's shutdown.
    Evicted,
    /// The cluster gave up on the sandbox's node.
    NodeLost,
    /// The evidence proves none of the above. Later evidence may still name a cause.
    #[serde(other)]
    Unknown,
}

impl Cause {
    /// The word that stands for this cause in JSON.
    pub const fn as_str(&self) -> &'static str {
        match self {
            Self::Requested(_) => "requested",
            Self::HostRestart => "host_restart",
            Self::OomKilled => "oom_killed",
            Self::AnchorDied => "anchor_died",
            Self::MonitorDied => "monitor_died",
            Self::RuntimeRestart => "runtime_restart",
            Self::ExternalRequest => "external_request",
            Self::Signaled => "signaled",
            Self::Exited => "exited",
            Self::Evicted => "evicted",
            Self::NodeLost => "node_lost",
            Self::Unknown => "unknown",
        }
    }

    /// The request that ended the task, if one did.
    pub const fn request(&self) -> Option<&Request> {
        match self {
            Self::Requested(request) => Some(request),
            _ => None,
        }
    }

    /// Whether this is [`Cause::Requested`].
    pub const fn is_requested(&self) -> bool {
        self.request().is_some()
    }

    /// Whether the platform failed under the workload: host, daemon, anchor, monitor or cluster.
    pub const fn is_interruption(&self) -> bool {
        matches!(
            self,
            Self::HostRestart
                | Self::RuntimeRestart
                | Self::AnchorDied
                | Self::MonitorDied
                | Self::Evicted
                | Self::NodeLost
        )
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// A caller's request, as it was stored before any signal was sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Request {
    /// The call that was made.
    pub operation: Operation,
    /// The caller's own words.
    pub reason: Option<String>,
    /// For `recover`, what was broken.
    pub condition: Option<ConditionKind>,
}

impl Request {
    /// The reason of the `stop` or `delete` that carries out an expiry.
    pub const EXPIRED: &'static str = "expired";

    /// A request with no reason.
    pub const fn new(operation: Operation) -> Self {
        Self { operation, reason: None, condition: None }
    }

    /// Sets the caller's reason.
    #[must_use]
    pub fn with_reason(mut self, reason: Option<String>) -> Self {
        self.reason = reason;
        self
    }
}

words! {
    /// A call that changes a sandbox.
    Operation("an operation") else Other {
        /// `create`.
        Create = "create",
        /// `start`. It ends a run only to undo a start that failed half way.
        Start = "start",
        /// `stop`.
        Stop = "stop",
        /// `restart`.
        Restart = "restart",
        /// `kill`.
        Kill = "kill",
        /// `pause`.
        Pause = "pause",
        /// `resume`.
        Resume = "resume",
        /// `recover`.
        Recover = "recover",
        /// `replace`.
        Replace = "replace",
        /// `delete`.
        Delete = "delete",
        /// One from a later release.
        Other = "other",
        /// `snapshot`.
        Snapshot = "snapshot",
    }
}

/// One fact behind a verdict.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Evidence {
    /// Who says so.
    pub source: Source,
    /// The fact, for people. Its wording may change between releases.
    pub fact: String,
}

impl Evidence {
    /// A fact and its source.
    pub fn new(source: Source, fact: impl Into<String>) -> Self {
        Self { source, fact: fact.into() }
    }
}

words! {
    /// Where a fact comes from.
    Source("a source of evidence") else Other {
        /// A stored request of the driver's caller.
        Intent = "intent",
        /// The kernel witness.
        Kernel = "kernel",
        /// The container runtime.
        Runtime = "runtime",
        /// The driver's own observation, such as a refused connection or a gap in the evidence.
        Driver = "driver",
        /// One from a later release.
        Other = "other",
    }
}
