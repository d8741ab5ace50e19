//! What the suite needs of a runtime: a driver for it, and faults to inject into it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use futures::future::BoxFuture;
use sandbox_driver_api::{ContainerId, Credentials, ImageInfo, OwnerId, SandboxDriver};

use crate::puppet::Act;
use crate::{Access, Host, Outside, PushedImage, Reach, RealisticImage};

/// One runtime under test. Everything but [`open`](Self::open) goes behind the driver's back.
#[async_trait]
pub trait Harness: Send + Sync {
    /// The backend's name in reports.
    fn name(&self) -> &str;

    /// What this runtime does to tasks, which decides the right answer in some scenarios.
    fn behaviour(&self) -> Behaviour {
        Behaviour::default()
    }

    /// How much the suite may disturb. Scenarios that reach further are left out.
    fn reach(&self) -> Reach {
        Reach::Host
    }

    /// A loaded image that has the [puppet](crate::puppet), and whose own command waits for ever.
    fn image(&self) -> &str;

    /// Opens a driver that watches. Dropping it must have the effect of its process dying.
    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>>;

    /// Whether dropping a driver has that effect. If not, as for a client of a server that the
    /// harness cannot end, the scenarios that are about a driver's death are not applicable.
    fn can_kill_drivers(&self) -> bool {
        true
    }

    /// Applies restart policies over `driver` until the future is dropped. The delay before a
    /// restart doubles from `first_delay`, less at most a quarter.
    ///
    /// A harness that has no supervisor returns `None`.
    fn supervise(
        &self,
        driver: Arc<dyn SandboxDriver>,
        first_delay: Duration,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        let _ = (driver, first_delay);
        None
    }

    /// Injects a fault, and returns once it has taken effect. Fails with [`NotApplicable`] if
    /// this runtime has no such fault.
    async fn inject(&self, fault: Fault) -> Result<()>;

    /// Whether [`inject`](Self::inject) knows [`Fault::FreezeDrivers`] and the slow kinds of
    /// [`LinkFault`]. If not, the scenarios that need them are not applicable.
    fn has_load_faults(&self) -> bool {
        false
    }

    /// Whether a [`LinkFault::HoldChange`] has caught its call.
    fn is_holding(&self) -> bool {
        false
    }

    /// The last lines of the daemon's log, to show with a failure.
    async fn daemon_log(&self) -> Option<String> {
        None
    }

    /// Every container of the runtime, but for any that the harness keeps for itself.
    async fn containers(&self) -> Result<Vec<FoundContainer>>;

    /// Lifts every fault and clears what a scenario left. Fails if a driver has touched a
    /// container of the harness's own.
    async fn reset(&self) -> Result<()>;

    /// The runtime's host. `None` if containers are not real, so that nothing can be seen inside.
    fn host(&self) -> Option<Host> {
        None
    }

    /// All that the runtime's own inspect shows of a container, in any form.
    async fn describe(&self, container: &ContainerId) -> Result<String> {
        let _ = container;
        Err(NotApplicable("the harness cannot describe a container".to_owned()).into())
    }

    /// Each address that is leased to a container, and each rule that forwards a port, in words
    /// that include the container's address.
    async fn network_holdings(&self) -> Result<Vec<String>> {
        Err(NotApplicable("the harness cannot list addresses and ports".to_owned()).into())
    }

    /// Sets up hosts for a sandbox to reach, or to be kept from.
    async fn outside(&self) -> Result<Outside> {
        Err(NotApplicable("the harness has no hosts beyond the runtime's".to_owned()).into())
    }

    /// The bytes that the runtime and its containers take up on disk.
    async fn disk_usage(&self) -> Result<u64> {
        Err(NotApplicable("the harness cannot measure the disk".to_owned()).into())
    }

    /// Loads an image like those that people run. The feature scenarios run on it as well.
    async fn realistic_image(&self) -> Result<RealisticImage> {
        Err(NotApplicable("the harness has no realistic image".to_owned()).into())
    }

    /// Puts a new image in a registry of the harness's own: the files of [`image`](Self::image)
    /// and a stamp, with this config.
    ///
    /// Until the next reset, a push to the same repository moves the same tag. After it, the
    /// runtime must not have an image of that name.
    async fn push_image(
        &self,
        repository: &str,
        config: &ImageInfo,
        access: Access,
    ) -> Result<PushedImage> {
        let _ = (repository, config, access);
        Err(NotApplicable("the harness has no registry".to_owned()).into())
    }
}

/// What a runtime does to tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Behaviour {
    /// A restart of the daemon ends every task.
    pub restart_ends_tasks: bool,
    /// A task is killed when its monitor dies.
    pub kills_orphans: bool,
    /// The runtime has a task's monitor send the signals that a client asks for.
    pub signals_through_monitor: bool,
    /// If the daemon is killed just as a command starts, the next one waits for that container.
    pub crash_stalls_exec: bool,
}

/// How to open a driver.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Setup {
    /// Drivers with the same number share their state, until the next reset.
    pub state: u32,
    /// Whether the driver may use the kernel as a witness.
    pub witness: bool,
    /// Whether it reaches the runtime through the link that a [`LinkFault`] acts on.
    pub faulty_link: bool,
    /// How often it relists for changes that no event announced, if not at its usual rate.
    pub relist_interval: Option<Duration>,
    /// How long it keeps a lease while frozen, if not for its usual time.
    pub lease_ttl: Option<Duration>,
    /// Whether all of its work must be on the Tokio runtime that opens it, which the suite is going
    /// to freeze and then end.
    pub on_this_runtime: bool,
    /// The owner of a new state.
    pub owner: Option<OwnerId>,
    /// Its own logins, by registry.
    pub credentials: BTreeMap<String, Credentials>,
    /// The Docker config that has its other logins. Without one it must read none.
    pub docker_config: Option<PathBuf>,
}

/// Something that happens behind the driver's back.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The puppet in this container does something. It works while the daemon is down.
    Tell(ContainerId, Act),
    /// The runtime's own start. The suite waits until [`Harness::containers`] shows the task ended.
    Start(ContainerId),
    /// The runtime's own stop, with this grace period.
    Stop(ContainerId, Duration),
    /// The runtime's own restart.
    Restart(ContainerId),
    /// The runtime's own kill, with SIGKILL.
    Kill(ContainerId),
    /// The runtime's own kill, with SIGHUP.
    Hangup(ContainerId),
    /// The runtime's own pause, or with `false` its unpause.
    Pause(ContainerId, bool),
    /// The runtime's own forced remove.
    Remove(ContainerId),
    /// The container is removed, and a stranger's takes its name and runs.
    Impostor(ContainerId),
    /// The task is killed and deleted, and the container stays.
    DeleteTask(ContainerId),
    /// SIGKILL to the task's pid.
    KillTask(ContainerId),
    /// SIGKILL to the child of the task, which is an init.
    KillUnderInit(ContainerId),
    /// SIGKILL to the task's shim or conmon.
    KillMonitor(ContainerId),
    /// SIGTERM to the daemon, which then ends.
    StopDaemon,
    /// SIGKILL to the daemon.
    CrashDaemon,
    /// The daemon is started again.
    StartDaemon,
    /// SIGKILL to the daemons, then to the monitor and the task of this container.
    PowerLoss(ContainerId),
    /// Drivers that are opened from now on see another boot id.
    NewBoot,
    /// Something happens to the faulty link.
    Link(LinkFault),
    /// Every driver stops running, as after SIGSTOP. With `false` they go on.
    FreezeDrivers(bool),
    /// Something that happens only on a cluster, where the daemon is the API server.
    Cluster(ClusterFault),
}

/// Something that happens to a cluster, or to the Pod or the node of a container.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClusterFault {
    /// SIGKILL to the Pod's pause process.
    KillPause(ContainerId),
    /// The Pod is deleted with its grace period. [`Fault::Remove`] deletes it by force.
    Delete(ContainerId),
    /// The Pod is evicted, as by a drain.
    Evict(ContainerId),
    /// A Pod of a higher priority takes the CPU that this one has requested.
    Preempt(ContainerId),
    /// The node runs on with no link to the others, and the cluster has missed it.
    CutOffNode(ContainerId),
    /// The node dies, it is deleted from the cluster, and the cluster has given up on the Pod.
    RemoveNode(ContainerId),
    /// SIGKILL to every kubelet.
    KillKubelets,
    /// A quota keeps every new Pod out.
    ExhaustQuota,
    /// Every node, kubelet and link is back, and the quota is lifted.
    Repair,
}

impl Fault {
    /// Whether only a harness with [load faults](Harness::has_load_faults) knows it.
    pub(crate) const fn is_load(&self) -> bool {
        use LinkFault::{SlowReplies, SlowSignals};
        matches!(self, Self::FreezeDrivers(_) | Self::Link(SlowReplies(_) | SlowSignals(_)))
    }
}

/// A fault between a driver and its runtime. Each takes the place of the one before.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkFault {
    /// The link is sound, and whatever was held goes through.
    #[default]
    None,
    /// Event streams are dropped, and new ones too.
    CutEvents,
    /// Event streams stay open and deliver nothing.
    StallEvents,
    /// Replies about this container are held.
    HoldReplies(ContainerId),
    /// Replies about this container have an unknown state.
    UnknownState(ContainerId),
    /// Replies about this container lack their state.
    NullState(ContainerId),
    /// While the daemon is away, connections hang until it is back, as under socket activation.
    HangWhileDown,
    /// The call that changes something after `skip` such calls is held: before it reaches the
    /// runtime, or with `applied` before its reply comes back. A held request stays on its way
    /// even if its sender dies.
    HoldChange {
        /// How many such calls go through first.
        skip: usize,
        /// Whether the runtime acts on it first.
        applied: bool,
    },
    /// Each reply and each event is this late.
    SlowReplies(Duration),
    /// Each request to send a signal is this late, and then so is its reply.
    SlowSignals(Duration),
}

/// A container, as the runtime's own client sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FoundContainer {
    /// Its full id.
    pub id: ContainerId,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// Whether its task is running or paused.
    pub alive: bool,
}

impl FoundContainer {
    /// Describes a container.
    pub fn new(id: ContainerId, labels: BTreeMap<String, String>, alive: bool) -> Self {
        Self { id, labels, alive }
    }
}

/// The error of a harness that has no such fault or fixture, with the reason.
#[derive(Debug)]
pub struct NotApplicable(pub String);

impl fmt::Display for NotApplicable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NotApplicable {}
