//! What the kernel has shown of one task.

use sandbox_driver_api::Signal;
use serde::{Deserialize, Serialize};

use crate::clock::Moment;

/// A process, told from any other that gets its pid by its start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: u32,
    /// Clock ticks since boot.
    pub started: u64,
}

/// A process that was shown to be in its container's cgroup. Another driver can find it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Proof {
    pub task: Process,
    /// The shim or conmon that waits on it.
    pub monitor: Option<Process>,
    pub boot: u64,
    /// The pid namespace in which these pids mean something.
    pub pid_namespace: u64,
}

/// The kernel's account of a task so far. Facts are only ever added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sighting {
    pub proof: Proof,
    pub death: Option<KernelDeath>,
    pub monitor_death: Option<MonitorDeath>,
    /// OOM kills that the task outlived. `None` if its cgroup cannot be watched.
    pub survived_ooms: Option<u64>,
    /// Whether the task has begun to exit, which can take long for the init of a pid namespace.
    #[serde(skip)]
    pub exiting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KernelDeath {
    pub at: Moment,
    /// Whether it was watched as it happened, so that `at` is the time of death.
    pub prompt: bool,
    pub wait: Option<WaitStatus>,
    /// Whether a wait status is going to come, once the parent has reaped the task.
    pub wait_expected: bool,
    /// Whether an OOM kill in its cgroup coincides with it. `None` without evidence either way.
    pub oom: Option<bool>,
    /// Whether the monitor was still there half a second later.
    pub monitor_lingered: bool,
}

impl KernelDeath {
    /// A task that was found dead at `at`.
    pub(crate) const fn unwatched(at: Moment) -> Self {
        Self {
            at,
            prompt: false,
            wait: None,
            wait_expected: false,
            oom: None,
            monitor_lingered: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WaitStatus {
    Exited(i32),
    Signaled(Signal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MonitorDeath {
    pub at: Moment,
    pub order: Order,
    /// Whether a signal ended it, if the kernel says.
    pub killed: Option<bool>,
}

/// When a monitor died, relative to its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    Before,
    After,
    /// Both were found dead at once.
    Unknown,
}

impl Sighting {
    /// A task that is alive, with nothing else known.
    pub(crate) const fn new(proof: Proof) -> Self {
        Self { proof, death: None, monitor_death: None, survived_ooms: None, exiting: false }
    }

    /// A task that was dead before it was looked at.
    pub(crate) fn found_dead(proof: Proof, monitor_is_dead: bool, at: Moment) -> Self {
        let monitor_death = MonitorDeath { at, order: Order::Unknown, killed: None };
        Self {
            death: Some(KernelDeath::unwatched(at)),
            monitor_death: proof.monitor.filter(|_| monitor_is_dead).map(|_| monitor_death),
            ..Self::new(proof)
        }
    }

    /// Adds what another witness of the same task saw, and keeps the better of two accounts.
    pub(super) fn merge(&mut self, other: &Self) {
        self.survived_ooms = self.survived_ooms.max(other.survived_ooms);
        self.death = match (self.death, other.death) {
            (Some(mine), Some(theirs)) => {
                let first = if theirs.prompt && !mine.prompt { theirs } else { mine };
                Some(KernelDeath {
                    wait: mine.wait.or(theirs.wait),
                    wait_expected: mine.wait_expected || theirs.wait_expected,
                    oom: mine.oom.or(theirs.oom),
                    monitor_lingered: mine.monitor_lingered || theirs.monitor_lingered,
                    ..first
                })
            }
            (mine, theirs) => mine.or(theirs),
        };
        self.monitor_death = match (self.monitor_death, other.monitor_death) {
            (Some(mine), Some(theirs)) => {
                let better = mine.order == Order::Unknown && theirs.order != Order::Unknown;
                let first = if better { theirs } else { mine };
                Some(MonitorDeath { killed: mine.killed.or(theirs.killed), ..first })
            }
            (mine, theirs) => mine.or(theirs),
        };
    }
}
