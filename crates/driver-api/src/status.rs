//! The status of a sandbox.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::Time;
use crate::{
    Condition, ConditionKind, ContainerId, Exit, Operation, Port, Protocol, RestartPolicy,
    SandboxId,
};

/// Whether a sandbox is alive, why it ended, and what brings it back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Status {
    /// The name that the caller gave it.
    pub name: String,
    /// Its identity, for as long as it is not deleted.
    pub id: SandboxId,
    /// Rises with every change, across drivers and processes. Drop a snapshot with a lower one.
    pub revision: u64,
    /// How many runs have been seen: 0 until the first start, whoever starts it.
    pub run: u64,
    /// What the caller last asked for.
    pub desired: Desired,
    /// What is so.
    pub phase: Phase,
    /// Whether to send it work. True only in [`Phase::Running`], once readiness probes pass.
    pub ready: bool,
    /// What brings it back.
    pub remedy: Remedy,
    /// The end of the current run, once its cause is settled.
    pub exit: Option<Exit>,
    /// The end of the run before.
    pub last_exit: Option<Exit>,
    /// What is wrong or worth knowing.
    pub conditions: Vec<Condition>,
    /// The workloads in the order of the spec, then the anchor.
    pub containers: Vec<ContainerStatus>,
    /// In [`Phase::Unknown`], the phase before.
    #[serde(default)]
    pub last_known: Option<LastKnown>,
    /// When the current run started.
    #[serde(default)]
    #[schemars(with = "Option<Time>")]
    pub started_at: Option<Timestamp>,
    /// The operation that is under way or was cut short.
    #[serde(default)]
    pub operation: Option<InFlight>,
    /// The spec's restart policy.
    #[serde(default, deserialize_with = "crate::lenient::policy")]
    pub restart: RestartPolicy,
    /// A supervisor's count of restarts in a row, and the time of the next.
    #[serde(default)]
    pub backoff: Option<Backoff>,
    /// The spec's labels, as `label` has left them.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Its addresses on a bridged network, while it lives.
    #[serde(default)]
    pub addresses: Vec<IpAddr>,
    /// Its published ports, each with the host port that it got, while it lives.
    #[serde(default, deserialize_with = "crate::lenient::ports")]
    pub ports: Vec<Port>,
    /// The last `replace`, if it failed.
    #[serde(default)]
    pub rollback: Option<Rollback>,
    /// When it expires, unless it is renewed or used before. A time in the past is overdue, as while
    /// no supervisor runs. `None` if it has no deadline, or was stopped for the last one.
    #[serde(default)]
    #[schemars(with = "Option<Time>")]
    pub expires_at: Option<Timestamp>,
}

impl Status {
    /// The status of a sandbox that has never been started and has no containers.
    pub fn new(name: impl Into<String>, id: SandboxId) -> Self {
        Self {
            name: name.into(),
            id,
            revision: 0,
            run: 0,
            desired: Desired::Stopped,
            phase: Phase::Created,
            ready: false,
            remedy: Remedy::Start,
            exit: None,
            last_exit: None,
            conditions: Vec::new(),
            containers: Vec::new(),
            last_known: None,
            started_at: None,
            operation: None,
            restart: RestartPolicy::Never,
            backoff: None,
            labels: BTreeMap::new(),
            addresses: Vec::new(),
            ports: Vec::new(),
            rollback: None,
            expires_at: None,
        }
    }

    /// Whether a condition of this kind holds.
    pub fn has(&self, kind: ConditionKind) -> bool {
        self.conditions.iter().any(|condition| condition.kind == kind)
    }

    /// The container with this name.
    pub fn container(&self, name: &str) -> Option<&ContainerStatus> {
        self.containers.iter().find(|container| container.name == name)
    }

    /// Where on the host this TCP port of the sandbox is published.
    pub fn published(&self, port: u16) -> Option<SocketAddr> {
        self.ports.iter().find(|p| (p.port, p.protocol) == (port, Protocol::Tcp)).map(Port::host)
    }

    /// The anchor, if the sandbox has one.
    pub fn anchor(&self) -> Option<&ContainerStatus> {
        self.containers.iter().find(|container| container.role == Role::Anchor)
    }
}

words! {
    /// What the caller last asked for. Restart policies act only on `running`.
    Desired("a desired state") else Unknown {
        /// The last call was start, restart, recover or replace.
        Running = "running",
        /// It was never started, or was stopped or killed since.
        Stopped = "stopped",
        /// A state from a later release.
        Unknown = "unknown",
    }
}

words! {
    /// Where a sandbox is in its life.
    Phase("a phase") else Unknown {
        /// Never started.
        Created = "created",
        /// Every task is alive.
        Running = "running",
        /// Something is alive, but the sandbox is broken. The conditions say how.
        Degraded = "degraded",
        /// Frozen.
        Paused = "paused",
        /// A stop is under way, or a death was seen and its cause is not settled yet.
        Stopping = "stopping",
        /// Ended on this driver's request, or `stop` was called after it ended.
        Stopped = "stopped",
        /// Ended any other way.
        Exited = "exited",
        /// The runtime says that a container no longer exists, and this driver did not delete it.
        Gone = "gone",
        /// The runtime cannot be asked and the kernel cannot vouch.
        Unknown = "unknown",
        /// The next run has been asked for, and not all of its tasks have started. Only a driver
        /// without the capability `synchronous_start` shows it.
        Starting = "starting",
    }
}

words! {
    /// What brings a sandbox back.
    Remedy("a remedy") else Wait {
        /// Nothing is wrong.
        None = "none",
        /// Call `start`.
        Start = "start",
        /// Call `recover`.
        Recover = "recover",
        /// Do nothing yet: the status is about to change, or cannot be known.
        Wait = "wait",
        /// Call `replace`: its containers cannot be started or made again as they were.
        Replace = "replace",
        /// Remove the obstacle that a condition names, and call `delete` again.
        Delete = "delete",
    }
}

/// One container of a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ContainerStatus {
    /// Its name within the sandbox.
    pub name: String,
    /// Workload or anchor.
    pub role: Role,
    /// The runtime's full id. `None` after a create that was cut short, and on a cluster until it starts.
    pub id: Option<ContainerId>,
    /// The name of its image, as the spec gives it.
    #[serde(default)]
    pub image: Option<String>,
    /// The id of the image that it was made from, whatever has become of that image's name.
    #[serde(default)]
    pub image_id: Option<String>,
    /// Whether the runtime has a record of it.
    pub presence: Presence,
    /// The state of its process.
    pub task: TaskState,
    /// The task's pid on the runtime's host, while it lives.
    pub pid: Option<u32>,
    /// The end of its task, once the cause is settled.
    #[serde(default)]
    pub exit: Option<Exit>,
}

impl ContainerStatus {
    /// A container that exists and has never been started.
    pub fn new(name: impl Into<String>, role: Role, id: Option<ContainerId>) -> Self {
        Self {
            name: name.into(),
            role,
            id,
            image: None,
            image_id: None,
            presence: Presence::Present,
            task: TaskState::NotStarted,
            pid: None,
            exit: None,
        }
    }
}

words! {
    /// What a container is for.
    Role("a role") else Other {
        /// It runs the user's command.
        Workload = "workload",
        /// The pause container, which holds the shared namespaces.
        Anchor = "anchor",
        /// One from a later release.
        Other = "other",
    }
}

words! {
    /// Whether the runtime has a record of a container.
    Presence("a presence") else Unknown {
        /// It has.
        Present = "present",
        /// It said that it has not.
        Absent = "absent",
        /// It could not be asked.
        Unknown = "unknown",
    }
}

words! {
    /// The state of a container's process.
    TaskState("a task state") else Unknown {
        /// There has never been one.
        NotStarted = "not_started",
        /// It is alive.
        Running = "running",
        /// It is frozen.
        Paused = "paused",
        /// It has ended.
        Exited = "exited",
        /// There was one, and the runtime has no trace of it.
        Missing = "missing",
        /// Nobody can say.
        Unknown = "unknown",
    }
}

/// The phase before [`Phase::Unknown`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct LastKnown {
    /// That phase.
    pub phase: Phase,
    /// When it was last confirmed.
    #[schemars(with = "Time")]
    pub at: Timestamp,
}

impl LastKnown {
    /// A phase and when it was last confirmed.
    pub const fn new(phase: Phase, at: Timestamp) -> Self {
        Self { phase, at }
    }

    /// How old the knowledge is at `now`.
    pub fn age(&self, now: Timestamp) -> Duration {
        now.duration_since(self.at).try_into().unwrap_or_default()
    }
}

/// An operation that has begun and not ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct InFlight {
    /// Which one.
    pub kind: Operation,
    /// Whether nobody is working on it. The next call that changes the sandbox finishes it.
    pub abandoned: bool,
}

impl InFlight {
    /// An operation, and whether its caller is gone.
    pub const fn new(kind: Operation, abandoned: bool) -> Self {
        Self { kind, abandoned }
    }
}

/// A supervisor's progress with a sandbox that keeps failing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Backoff {
    /// The run whose failure it answers.
    pub run: u64,
    /// Restarts in a row, the one that is due included.
    pub attempt: u32,
    /// When the next restart is due. `None` once it has been made.
    #[schemars(with = "Option<Time>")]
    pub next_at: Option<Timestamp>,
}

impl Backoff {
    /// Restart number `attempt`, after the failure of `run`, due at `next_at`.
    pub const fn new(run: u64, attempt: u32, next_at: Timestamp) -> Self {
        Self { run, attempt, next_at: Some(next_at) }
    }
}

/// A `replace` that failed, after which the sandbox went back to its old containers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Rollback {
    /// When it failed.
    #[schemars(with = "Time")]
    pub at: Timestamp,
    /// The sandbox's run at that time.
    pub run: u64,
    /// Why, for people.
    pub reason: String,
    /// The last lines that the new container wrote, with control characters spelt out.
    pub output: Vec<String>,
}

impl Rollback {
    /// A rollback with no output.
    pub fn new(at: Timestamp, run: u64, reason: impl Into<String>) -> Self {
        Self { at, run, reason: reason.into(), output: Vec::new() }
    }
}
