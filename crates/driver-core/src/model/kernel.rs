//! What the kernel has shown of one task.

use jiff::SignedDuration;
use sandbox_driver_api::{Sender, Signal, Usage};
use serde::{Deserialize, Serialize};

use crate::clock::Moment;

/// The OCI runtimes whose tasks are processes of the host.
pub(super) const HOST_RUNTIMES: [&str; 3] = ["runc", "crun", "youki"];
/// Parts of the names of the other programs that may signal a task for a runtime.
const DAEMONS: [&str; 5] = ["docker", "containerd", "podman", "conmon", "runsc"];

/// A process, told from any other that gets its pid by its start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

impl Process {
    /// The length of a clock tick in microseconds, which is part of Linux's ABI.
    pub(crate) const TICK: i64 = 10_000;
}

impl Proof {
    /// When the task's process was made, if that is known and was in the boot of `now`.
    pub(crate) fn forked(&self, now: Moment) -> Option<Moment> {
        let age = now.tick - self.task.started.cast_signed() * Process::TICK;
        let known = self.task.started > 0 && self.boot == now.boot;
        known.then(|| now.earlier_by(SignedDuration::from_micros(age)))
    }
}

/// The kernel's account of a task so far. Facts are only ever added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KernelState {
    pub proof: Proof,
    pub death: Option<KernelDeath>,
    pub monitor_death: Option<MonitorDeath>,
    /// OOM kills that the task outlived. `None` if its cgroup cannot be watched.
    pub survived_ooms: Option<u64>,
    /// When it was read, if the task had by then died or begun to exit. That can take long for the
    /// init of a pid namespace.
    #[serde(skip)]
    pub exiting: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KernelDeath {
    /// When it was noticed.
    pub at: Moment,
    /// Whether the watcher was running steadily, so that `at` is close to the time of death.
    pub prompt: bool,
    /// The kernel's own stamp of the exit.
    #[serde(default)]
    pub stamp: Option<Moment>,
    pub wait: Option<WaitStatus>,
    /// Whether a wait status is still going to come.
    pub wait_expected: bool,
    /// The sending of the signal in its wait status or, without a status, of SIGKILL.
    #[serde(default)]
    pub fatal: Option<Sent>,
    /// The last signal other than SIGKILL that reached it through its monitor.
    #[serde(default)]
    pub relayed: Option<Sent>,
    /// Since when its signals were traced.
    #[serde(default)]
    pub traced_since: Option<Moment>,
    /// Whether the OOM killer took it. `None` without evidence either way.
    pub oom: Option<bool>,
    /// Whether its cgroup had an OOM kill that it was not seen to outlive, and that may be a child's.
    #[serde(default)]
    pub oom_unclear: bool,
    /// Whether the monitor was still there half a second later.
    pub monitor_lingered: bool,
    /// What its cgroup had counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

impl KernelDeath {
    /// A task that was found dead at `at`.
    pub(crate) const fn unwatched(at: Moment) -> Self {
        Self {
            at,
            prompt: false,
            stamp: None,
            wait: None,
            wait_expected: false,
            fatal: None,
            relayed: None,
            traced_since: None,
            oom: None,
            oom_unclear: false,
            monitor_lingered: false,
            usage: None,
        }
    }

    /// When the kernel says that its end began, however late that was noticed.
    pub(crate) fn stamped(&self) -> Option<Moment> {
        self.fatal.filter(|_| self.wait.is_some()).map(|sent| sent.at).or(self.stamp)
    }

    /// The time of death, if it is known.
    pub(crate) fn time(&self) -> Option<Moment> {
        self.stamped().or(self.prompt.then_some(self.at))
    }
}

/// One signal, as the kernel queued it for a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Sent {
    pub signal: Signal,
    pub at: Moment,
    pub origin: Origin,
    /// The process that sent it, or on whose behalf the kernel was working.
    pub pid: u32,
    pub uid: u32,
    /// That process's name, padded with zeroes.
    pub name: [u8; 16],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Origin {
    /// A fault, a limit, the OOM killer, or the end of a pid namespace.
    Kernel,
    /// The task's monitor, or a program that the monitor ran.
    Monitor,
    /// Any other process.
    Process,
}

impl Sent {
    pub(crate) fn sender(&self) -> Option<Sender> {
        let name = self.name.split(|byte| *byte == 0).next().unwrap_or_default();
        let sender = || Sender::new(self.pid, &String::from_utf8_lossy(name), self.uid);
        (self.origin != Origin::Kernel).then(sender)
    }

    /// Whether the sender has a name that an OCI runtime may have. Podman runs those itself, and
    /// not through the monitor.
    pub(crate) fn may_be_from_oci_runtime(&self) -> bool {
        self.sender().is_some_and(|Sender { name, .. }| {
            // One that runs a sealed copy of itself can be named after the copy's descriptor.
            let is_copy = name == "exe" || name.parse::<u32>().is_ok();
            is_copy || HOST_RUNTIMES.iter().any(|known| name.contains(known))
        })
    }

    /// Whether its sender is a process whose name is like none of the runtime's programs.
    pub(crate) fn is_strangers(&self) -> bool {
        let is_daemon = |sender: Sender| DAEMONS.iter().any(|known| sender.name.contains(known));
        self.origin == Origin::Process
            && !self.may_be_from_oci_runtime()
            && !self.sender().is_some_and(is_daemon)
    }

    /// A name as the kernel keeps it.
    pub(crate) fn pad(name: &[u8]) -> [u8; 16] {
        std::array::from_fn(|index| name.get(index).copied().unwrap_or(0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WaitStatus {
    Exited(i32),
    Signaled(Signal),
}

impl WaitStatus {
    pub(crate) const fn signal(self) -> Option<Signal> {
        match self {
            Self::Signaled(signal) => Some(signal),
            Self::Exited(_) => None,
        }
    }

    /// The code that a runtime gives for it.
    pub(crate) const fn code(self) -> i32 {
        match self {
            Self::Exited(code) => code,
            Self::Signaled(signal) => signal.exit_code(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MonitorDeath {
    /// When it died if the kernel says, and else when that was noticed.
    pub at: Moment,
    pub order: Order,
    /// Whether a signal ended it, if the kernel says.
    pub killed: Option<bool>,
    /// The pid that sent it SIGKILL, if that was traced.
    #[serde(default)]
    pub killer: Option<u32>,
}

/// When a monitor died, relative to its task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    Before,
    After,
    /// Both were found dead at once, and no stamps order them.
    Unknown,
}

impl KernelState {
    /// A task that is alive, with nothing else known.
    pub(crate) const fn new(proof: Proof) -> Self {
        Self { proof, death: None, monitor_death: None, survived_ooms: None, exiting: None }
    }

    /// A task that was dead before it was looked at.
    pub(crate) fn found_dead(proof: Proof, monitor_is_dead: bool, at: Moment) -> Self {
        let monitor_death = MonitorDeath { at, order: Order::Unknown, killed: None, killer: None };
        Self {
            death: Some(KernelDeath::unwatched(at)),
            exiting: Some(at),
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
                // A first thread that leaves early gives 0, whatever ends its process later.
                let overruled = mine.wait == Some(WaitStatus::Exited(0))
                    && theirs.wait.is_some_and(|wait| wait.code() != 0);
                let (best, other) = match mine.wait.is_none() && theirs.wait.is_some() || overruled
                {
                    true => (theirs, mine),
                    false => (mine, theirs),
                };
                let agrees =
                    |sent: &Sent| best.wait.is_none_or(|w| w.signal() == Some(sent.signal));
                let traced = [mine.traced_since, theirs.traced_since];
                Some(KernelDeath {
                    stamp: best.stamp.or(other.stamp.filter(|_| !overruled)),
                    wait: best.wait,
                    wait_expected: mine.wait_expected || theirs.wait_expected,
                    fatal: best.fatal.or(other.fatal.filter(agrees)),
                    relayed: mine.relayed.or(theirs.relayed),
                    traced_since: traced.into_iter().flatten().min_by_key(|since| since.tick),
                    oom: mine.oom.or(theirs.oom),
                    oom_unclear: mine.oom_unclear || theirs.oom_unclear,
                    monitor_lingered: mine.monitor_lingered || theirs.monitor_lingered,
                    usage: [mine.usage, theirs.usage]
                        .into_iter()
                        .flatten()
                        .max_by_key(|own| (!own.partial, own.cpu_time)),
                    ..first
                })
            }
            (mine, theirs) => mine.or(theirs),
        };
        self.monitor_death = match (self.monitor_death, other.monitor_death) {
            (Some(mine), Some(theirs)) => {
                let better = mine.order == Order::Unknown && theirs.order != Order::Unknown;
                let first = if better { theirs } else { mine };
                let (killed, killer) =
                    (mine.killed.or(theirs.killed), mine.killer.or(theirs.killer));
                Some(MonitorDeath { killed, killer, ..first })
            }
            (mine, theirs) => mine.or(theirs),
        };
    }
}
