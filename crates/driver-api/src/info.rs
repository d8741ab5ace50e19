//! What a driver is connected to, and what it can do there.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::OwnerId;

/// A driver's runtime and capabilities.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DriverInfo {
    /// The backend's name, such as `docker`.
    pub backend: String,
    /// The runtime's version.
    pub version: String,
    /// The release of the kernel that the runtime runs on, if it says.
    #[serde(default)]
    pub kernel: Option<String>,
    /// Where the runtime is reached.
    pub endpoint: String,
    /// The owner of this driver's containers. Keep it: `adopt` needs it if the state folder is lost.
    pub owner: OwnerId,
    /// What the driver can do and know here.
    pub capabilities: Capabilities,
    /// What the kernel witness reads here, besides pidfds and cgroups.
    #[serde(default)]
    pub witness_sources: Vec<WitnessSource>,
    /// Why the kernel witness is off or incomplete, and what would give more. `None` if it is whole.
    pub witness_limit: Option<String>,
    /// Whether a supervisor is at work on this driver's sandboxes. `None` if it cannot tell.
    #[serde(default)]
    pub supervised: Option<bool>,
    /// Whether this is a simulation, which runs no real container.
    pub simulated: bool,
}

impl DriverInfo {
    /// The description of a real runtime, with no capabilities yet.
    pub fn new(
        backend: impl Into<String>,
        version: impl Into<String>,
        endpoint: impl Into<String>,
        owner: OwnerId,
    ) -> Self {
        Self {
            backend: backend.into(),
            version: version.into(),
            kernel: None,
            endpoint: endpoint.into(),
            owner,
            capabilities: Capabilities::default(),
            witness_sources: Vec::new(),
            witness_limit: None,
            supervised: None,
            simulated: false,
        }
    }
}

words! {
    /// Something that a driver can do, or a kind of evidence that it has.
    Capability("a capability") {
        /// `pause` and `resume`.
        Pause = "pause",
        /// `exec`, and probes that run a command.
        Exec = "exec",
        /// Named volumes and bind mounts.
        Volumes = "volumes",
        /// `logs`.
        Logs = "logs",
        /// `copy_in`, `copy_out`, and a spec's `files`.
        Copy = "copy",
        /// `pull_image` and `inspect_image`.
        Images = "images",
        /// The default bridge, named networks and published ports.
        Networks = "networks",
        /// TCP and HTTP probes.
        NetworkProbes = "network_probes",
        /// The kernel says whether each task and monitor lives.
        KernelLiveness = "kernel_liveness",
        /// The kernel gives each task's true wait status.
        KernelWaitStatus = "kernel_wait_status",
        /// The kernel says when each OOM kill happens.
        KernelOom = "kernel_oom",
        /// The runtime reports OOM kills.
        RuntimeOom = "runtime_oom",
        /// The runtime records other clients' kill requests.
        KillRecords = "kill_records",
        /// The runtime records other clients' stop requests.
        StopRecords = "stop_records",
        /// The kernel says who sent the signal that ended a task.
        KernelSender = "kernel_sender",
        /// `start`, `restart` and `recover` return once the tasks have started, or fail with the
        /// reason. Without it they may return earlier, and a failure, even that of a missing image,
        /// may come later as the condition `start_failed`.
        SynchronousStart = "synchronous_start",
        /// A container outlasts its runs, with its id, its root file system and its log. Without it
        /// each run may have new containers, and only volumes are kept.
        PersistentRoot = "persistent_root",
        /// Sandboxes outlast the driver, and several drivers may work on them at once.
        SharedState = "shared_state",
        /// A watch that keeps up gives every revision that this driver's calls return or pass
        /// through. Without it, several changes may arrive as one.
        CompleteWatch = "complete_watch",
        /// An anchor that is a container of its own in the status, and several workloads behind it.
        Anchors = "anchors",
        /// `replace`.
        Replace = "replace",
        /// `gc`.
        Gc = "gc",
        /// `adopt`.
        Adopt = "adopt",
        /// What a supervisor needs: `finish`, `set_backoff`, and `if_revision` in `recover`.
        Supervision = "supervision",
        /// `if_id` is honoured on every call that has it.
        IfId = "if_id",
        /// The guest, a program inside each workload: signals, true wait statuses and typed errors
        /// for commands, detached commands, `read_file` and its like, copies as a user, and `dial`.
        Guest = "guest",
        /// `egress` and `egress_allow` on a bridged network.
        Egress = "egress",
        /// `ttl`, `idle_timeout`, `on_expiry`, `renew`, and for a supervisor `expire`.
        Expiry = "expiry",
        /// `stats`.
        Stats = "stats",
        /// A watching driver gives each exit its `usage`.
        ExitUsage = "exit_usage",
        /// `label`.
        Relabel = "relabel",
        /// `snapshot`, `list_images` and `remove_image`.
        Snapshots = "snapshots",
        /// A host port that the driver chose stays the same for as long as the sandbox exists.
        StablePorts = "stable_ports",
        /// Each run is a Pod on one of several nodes, and a spec may have `pod`. Several workloads share an
        /// anchor that is the cluster's own, and whose death ends the run. There are no bind mounts, a
        /// log has one stream, and only a container of root's runs commands as another user.
        Cluster = "cluster",
    }
}

words! {
    /// An interface of the kernel that the witness reads where the host allows it.
    WitnessSource("a source of the witness") else Other {
        /// `PIDFD_GET_INFO`, from Linux 6.15: the wait status.
        PidfdInfo = "pidfd_info",
        /// The netlink process connector: the wait status, and the time of each death.
        ProcessEvents = "process_events",
        /// The tracepoint `signal_generate`: who sent each signal, and when.
        SignalTrace = "signal_trace",
        /// `/dev/kmsg`: whom the OOM killer chose.
        KernelLog = "kernel_log",
        /// One from a later release.
        Other = "other",
    }
}

/// A set of [`Capability`] values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Capabilities(BTreeSet<Capability>);

/// Leaves out the capabilities of a later release.
impl<'de> Deserialize<'de> for Capabilities {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let words = Vec::<String>::deserialize(deserializer)?;
        Ok(words.iter().filter_map(|word| word.parse().ok()).collect())
    }
}

impl Capabilities {
    /// Whether the set holds `capability`.
    pub fn has(&self, capability: Capability) -> bool {
        self.0.contains(&capability)
    }

    /// The capabilities, in a fixed order.
    pub fn iter(&self) -> impl Iterator<Item = Capability> + '_ {
        self.0.iter().copied()
    }
}

impl FromIterator<Capability> for Capabilities {
    fn from_iter<I: IntoIterator<Item = Capability>>(capabilities: I) -> Self {
        Self(capabilities.into_iter().collect())
    }
}

impl Extend<Capability> for Capabilities {
    fn extend<I: IntoIterator<Item = Capability>>(&mut self, capabilities: I) {
        self.0.extend(capabilities);
    }
}
