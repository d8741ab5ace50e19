//! What is wrong with a sandbox, or worth knowing.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Something wrong or worth knowing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Condition {
    /// What it is.
    pub kind: ConditionKind,
    /// The container that it is about, unless it is about the whole sandbox.
    #[serde(default)]
    pub container: Option<String>,
    /// The details, for people.
    pub message: String,
}

impl Condition {
    /// A condition of the whole sandbox.
    pub fn new(kind: ConditionKind, message: impl Into<String>) -> Self {
        Self { kind, container: None, message: message.into() }
    }

    /// Names the container that the condition is about.
    #[must_use]
    pub fn container(mut self, container: impl Into<String>) -> Self {
        self.container = Some(container.into());
        self
    }
}

words! {
    /// The kinds of [`Condition`].
    ConditionKind("a condition") else Other {
        /// The anchor is dead while a workload lives.
        AnchorDead = "anchor_dead",
        /// The anchor was restarted, so a workload is in namespaces that it no longer holds.
        AnchorReplaced = "anchor_replaced",
        /// One workload is dead while another lives.
        ContainerDead = "container_dead",
        /// A task's shim or conmon is dead.
        MonitorDead = "monitor_dead",
        /// A liveness probe reached its failure threshold.
        LivenessFailed = "liveness_failed",
        /// The kernel killed a child process for lack of memory. No failure in itself.
        OomEvent = "oom_event",
        /// The runtime gave no usable answer.
        RuntimeUnreachable = "runtime_unreachable",
        /// The runtime and the kernel disagree. The status follows the kernel.
        StateMismatch = "state_mismatch",
        /// A kind from a later release.
        Other = "other",
        /// A readiness probe does not pass. The message has its last answer.
        ReadinessFailed = "readiness_failed",
        /// It is wanted running, and its last start failed.
        StartFailed = "start_failed",
        /// A supervisor has restarted it several times in a row, and it has failed again.
        CrashLoop = "crash_loop",
        /// The runtime could not remove all of it, so it still holds its name.
        RemovalFailed = "removal_failed",
        /// `adopt` could not bring back a file or a probe of its spec.
        SpecIncomplete = "spec_incomplete",
        /// Its stored record is damaged, or from a later release, so nothing is known of it.
        RecordUnreadable = "record_unreadable",
    }
}

impl ConditionKind {
    /// Whether it makes a sandbox that is alive [degraded](crate::Phase::Degraded).
    pub const fn degrades(self) -> bool {
        matches!(
            self,
            Self::AnchorDead
                | Self::AnchorReplaced
                | Self::ContainerDead
                | Self::MonitorDead
                | Self::LivenessFailed
                | Self::StateMismatch
        )
    }
}
