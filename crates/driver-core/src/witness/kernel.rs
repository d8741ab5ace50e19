//! What the driver asks of a kernel, real or simulated.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use sandbox_driver_api::{ContainerId, Signal, Stats, WitnessSource};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::model::{KernelState, Proof};

/// A host's kernel, real or simulated.
#[async_trait]
pub(crate) trait Kernel: Send + Sync {
    fn abilities(&self) -> &Abilities;

    /// Begins to trace the signals of attached tasks. It is for a driver that stays, since the kernel
    /// takes milliseconds to end a trace.
    fn start_tracing(&self);

    /// Why signals are not traced, or could not be.
    fn no_sender(&self) -> Option<String>;

    /// Attaches to a task, after proving that it is this container's.
    fn attach(&self, task: &Candidate<'_>) -> Result<Arc<dyn TaskHandle>, Refusal>;

    /// Attaches to a task that was proven before, or finds that it is gone. `None` if the proof
    /// means nothing in this process.
    fn reattach(&self, proof: &Proof, task: &Candidate<'_>) -> Option<Arc<dyn TaskHandle>>;

    /// Announces that all of these are about to be reattached, which may make that cheaper.
    fn expect(&self, _proofs: &[Proof]) {}

    /// A stand-in for a task that ended before anyone could attach to it.
    fn missed(&self, pid: u32) -> Arc<dyn TaskHandle>;

    /// Kills the container's processes that are in the session which `leader` began, as each command
    /// of an exec does, or have `mark` in their environment. Returns whether there were any, and
    /// all are on their way out.
    fn kill_command(&self, leader: &Candidate<'_>, mark: &str) -> bool;

    /// Connects to a port on the loopback address of a task's network.
    async fn dial(
        &self,
        task: &Candidate<'_>,
        port: u16,
    ) -> Result<io::Result<Connection>, Refusal>;
}

/// A pid that a runtime says is a container's.
pub(crate) struct Candidate<'a> {
    pub container: &'a ContainerId,
    pub pid: u32,
    /// Whether the task is an init, which outlives an OOM kill of its workload by a moment.
    pub is_init: bool,
    /// Whether the task is an anchor, whose exit may end others before it is complete.
    pub is_anchor: bool,
}

/// What a kernel can show. Each `no_` field says why it cannot, or is `None`.
#[derive(Debug, Default)]
pub(crate) struct Abilities {
    /// Its release, to compare with the runtime's.
    pub release: Option<String>,
    /// The sources that are open, but for the signal trace.
    pub sources: Vec<WitnessSource>,
    pub no_liveness: Option<String>,
    pub no_wait_status: Option<String>,
    pub no_stamps: Option<String>,
    pub no_victims: Option<String>,
    pub no_oom: Option<String>,
    pub no_dial: Option<String>,
    /// Whether the cgroups that count usage are mounted.
    pub reads_usage: bool,
}

/// Why a pid was not accepted.
#[derive(Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) enum Refusal {
    NoSuchProcess,
    /// There is such a process, but it is not in the container's cgroup.
    Stranger,
    /// The kernel could not be asked, for instance for lack of file descriptors.
    Failed(String),
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
pub(crate) type Connection = Box<dyn Stream>;

/// A handle on one task and its monitor, which no reuse of their pids can fool.
#[async_trait]
pub(crate) trait TaskHandle: Send + Sync {
    /// Everything seen so far, brought up to this instant.
    fn read(&self) -> KernelState;

    /// Whether the task and its monitor are alive at this instant. It costs far less than `read`.
    fn is_sound(&self) -> bool {
        let seen = self.read();
        seen.death.is_none() && seen.monitor_death.is_none()
    }

    /// The same as of the last reading, which costs nothing.
    fn was_sound(&self) -> bool {
        self.is_sound()
    }

    /// Returns whether the task is dead at this instant. If so, it keeps the evidence that may be gone by the next `read`.
    fn secure_death(&self) -> bool;

    /// What its cgroups have counted. The last answer stands in for one that comes too late at its death.
    fn stats(&self) -> Option<Stats> {
        None
    }

    /// The same, but the last answer again if the task has used no CPU time since.
    fn sample(&self) -> Option<Stats> {
        self.stats()
    }

    /// Waits until `read` may have more to say. Returns false once it never will.
    async fn changed(&self) -> bool;

    /// Signals the task itself, for when its runtime cannot. Returns whether it was there.
    fn signal(&self, signal: Signal) -> bool;
}

/// A handle on a task that is gone and has left nothing more to learn.
pub(crate) struct Gone(pub KernelState);

#[async_trait]
impl TaskHandle for Gone {
    fn read(&self) -> KernelState {
        self.0
    }

    fn secure_death(&self) -> bool {
        true
    }

    async fn changed(&self) -> bool {
        false
    }

    fn signal(&self, _: Signal) -> bool {
        false
    }
}
