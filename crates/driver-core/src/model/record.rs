//! All that is stored about one sandbox.
//!
//! Its JSON is the store's format: a new field needs a default, and any other change a migration.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{
    AnchorSpec, Backoff, ContainerId, ContainerSpec, Desired, Error, Exit, Namespace, Remedy,
    Request, Result, Role, Rollback, SandboxId, SandboxSpec, Status,
};
use serde::{Deserialize, Serialize};

use super::TaskRecord;
use super::clock_step::ClockStep;
use super::event_log::EventLog;
use super::kernel::HOST_RUNTIMES;
use crate::backend::Endpoints;
use crate::backend::labels::ImageVolumes;
use crate::clock::Moment;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: SandboxId,
    pub current: Generation,
    pub desired: Desired,
    pub run: u64,
    pub exit: Option<Exit>,
    pub last_exit: Option<Exit>,
    /// Whether runs may have been missed before this one.
    pub gap_before: bool,
    /// Whether the end of this run was asked for, before or after the fact.
    pub acknowledged: bool,
    pub lease: Option<Lease>,
    pub pending: Option<Pending>,
    pub backoff: Option<Backoff>,
    /// The last serial given to a task, death, intent, lease or generation.
    pub serial: u64,
    /// A moment since which the wall clock has not been set.
    pub clock: Moment,
    /// Runtime stamps up to here cannot be ordered, because the wall clock was set.
    pub clock_doubt: Option<Timestamp>,
    /// The step of the wall clock behind that.
    #[serde(default)]
    pub clock_step: Option<ClockStep>,
    /// Whether the kernel has ever shown a pid from the runtime to be one of its tasks.
    #[serde(default)]
    pub witnessed: bool,
    /// When the runtime last answered for every member, to within a few seconds.
    pub confirmed: Timestamp,
    /// Why the last start failed, if it did.
    #[serde(default)]
    pub start_failure: Option<StartFailure>,
    /// The last replace, if it failed.
    #[serde(default)]
    pub rollback: Option<Rollback>,
    /// Every volume that one of its images has had.
    #[serde(default)]
    pub image_volumes: BTreeSet<String>,
    /// The volumes that hold its containers' mounted files, from before each is made.
    #[serde(default)]
    pub file_volumes: BTreeSet<String>,
    /// What was last published. `None` while the sandbox is being created.
    pub status: Option<Arc<Status>>,
}

/// A spec and the containers made from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub number: u64,
    pub spec: Arc<SandboxSpec>,
    /// The anchor first, then the workloads: the order in which they start.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StartFailure {
    /// The run and the generation that it left the sandbox in. It says nothing of any other.
    pub run: u64,
    pub generation: u64,
    /// The member that did not start, if it came to that.
    pub member: Option<String>,
    pub why: String,
    /// `Recover` if the member's own files are at fault.
    pub remedy: Remedy,
}

/// Where a container's mounted files are on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileSource {
    /// In this state folder, where they can be written again.
    #[default]
    Own,
    /// In this folder, which is in the state folder that it was adopted from.
    Foreign(PathBuf),
    /// Their place or their content went with a lost state folder.
    Lost,
    /// In a volume that the container mounts, and so keeps from being removed.
    Volume,
}

/// One container of a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub name: String,
    pub role: Role,
    /// The container's name and tag label, chosen before it exists.
    pub tag: String,
    pub container: Option<ContainerId>,
    /// An image with the files of this member's last container, to make the next one from.
    pub preserved: Option<String>,
    /// The name of the spec's image, or for an anchor that names none, of the driver's.
    #[serde(default)]
    pub image: Option<String>,
    /// The id that this name had for the member's first container, once it has had another.
    #[serde(default)]
    pub origin: Option<String>,
    /// The member as it was with a container that no longer starts, until the new one has started.
    #[serde(default)]
    pub fallback: Option<Box<Member>>,
    #[serde(default)]
    pub file_source: FileSource,
    /// `None` until its first container is made, and for a container of release 0.1.
    #[serde(default)]
    pub image_volumes: Option<ImageVolumes>,
    /// The parts of its spec that `adopt` could not bring back.
    #[serde(default)]
    pub lost: Vec<String>,
    /// The id of the container's image.
    #[serde(default)]
    pub image_id: Option<String>,
    /// Whether its tasks are processes of the host, by the daemon's default as it was made.
    #[serde(default)]
    pub on_host: Option<bool>,
    /// Where the live task can be reached.
    #[serde(default)]
    pub endpoints: Endpoints,
    pub absent: bool,
    pub task_missing: bool,
    /// Set while the runtime gives no usable answer.
    pub outage: Option<Outage>,
    /// Rises when an observation changes something, so that a slower observation knows that it is stale.
    pub epoch: u64,
    /// Set from the driver's start until the new task is seen.
    pub launched: Option<Launched>,
    #[serde(rename = "life")]
    pub task: Option<TaskRecord>,
    #[serde(rename = "journal")]
    pub event_log: EventLog,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outage {
    pub since: Moment,
    pub why: String,
    /// Whether the kernel can say what the runtime cannot.
    pub vouched: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launched {
    pub pid: Option<u32>,
    /// When the start began.
    #[serde(default)]
    pub at: Option<Moment>,
}

/// The right to change a sandbox. Every write of an operation checks its token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub holder: String,
    pub token: u64,
    pub renewed: Moment,
    pub ttl: Duration,
}

/// An operation that has begun, with what another driver needs to finish it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub request: Request,
    /// `None` gives each workload its own.
    pub grace: Option<Duration>,
    /// The run that it was asked of.
    pub run: u64,
    pub abandoned: bool,
    /// While the members start one by one, no new task is taken on: that would show as degraded.
    pub launching: bool,
    /// The generation that a replace has halted, until the next launch. No new task of it is taken
    /// on, since it is about to be swapped out, and nothing would see that run end.
    #[serde(default)]
    pub retired: Option<u64>,
    pub swap: Option<Swap>,
    /// Named volumes to remove with the sandbox.
    pub volumes: Vec<String>,
    /// Why the runtime did not remove the sandbox.
    #[serde(default)]
    pub removal_failure: Option<String>,
}

/// The progress of a replace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Swap {
    pub stage: Stage,
    /// The generation that is not current: the new one until the swap, then the old one.
    pub other: Generation,
    /// What a rollback restores.
    pub was_alive: bool,
    pub was_desired: Desired,
    /// How long the new containers get to become ready.
    #[serde(default)]
    pub ready_timeout: Duration,
    /// Whether its failure is on record.
    #[serde(default)]
    pub failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// The old generation is current: before the swap, or after a rollback.
    Old,
    /// The new generation is current, on trial.
    Trial,
    /// The new generation is current for good.
    Committed,
}

impl Pending {
    pub(crate) const fn new(request: Request, grace: Option<Duration>, run: u64) -> Self {
        Self {
            request,
            grace,
            run,
            abandoned: false,
            launching: false,
            retired: None,
            swap: None,
            volumes: Vec::new(),
            removal_failure: None,
        }
    }
}

impl Generation {
    /// Plans the containers of a spec. None of them exists yet.
    pub(crate) fn plan(number: u64, spec: SandboxSpec) -> Self {
        let anchor = spec.effective_anchor().map(|_| (AnchorSpec::NAME, Role::Anchor));
        let workloads = spec.containers.iter().map(|c| (c.name.as_str(), Role::Workload));
        let members = anchor.into_iter().chain(workloads);
        let members = members.map(|(name, role)| Member::plan(&spec.name, name, role)).collect();
        Self { number, spec: Arc::new(spec), members }
    }

    pub(crate) fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    pub(crate) fn anchor(&self) -> Option<&Member> {
        self.members.first().filter(|member| member.role == Role::Anchor)
    }

    pub(crate) fn workloads(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.role == Role::Workload)
    }

    /// A workload's spec. The anchor has none.
    pub(crate) fn container_spec(&self, member: &Member) -> Option<&ContainerSpec> {
        self.spec.containers.iter().find(|container| container.name == member.name)
    }

    /// The name of a member's image.
    pub(crate) fn image_of<'a>(&'a self, member: &'a Member) -> Option<&'a String> {
        let of_anchor = || self.spec.anchor.as_ref()?.image.as_ref();
        let named = self.container_spec(member).map(|spec| &spec.image).or_else(of_anchor);
        named.or(member.image.as_ref())
    }

    /// Whether a spec's tasks are processes of the host. Under gVisor or Kata the runtime's pid is
    /// the sandbox's own kernel, whose end says nothing of how the workload ended.
    pub(crate) fn is_host_runtime(spec: &SandboxSpec) -> bool {
        // As in `crun`, `/usr/bin/runc` and `io.containerd.runc.v2`, but not `crun-vm`.
        let known = |word: &str| HOST_RUNTIMES.contains(&word);
        spec.runtime
            .as_ref()
            .is_none_or(|name| name.rsplit('/').take(1).flat_map(|file| file.split('.')).any(known))
    }

    pub(crate) fn shares(&self, namespace: Namespace) -> bool {
        self.spec.effective_anchor().is_some_and(|anchor| anchor.share.contains(&namespace))
    }
}

impl Member {
    /// A member whose container is yet to be made, under a name that no other will have.
    pub(crate) fn plan(sandbox: &str, name: &str, role: Role) -> Self {
        let nonce = uuid::Uuid::new_v4().as_fields().0;
        Self {
            name: name.to_owned(),
            role,
            tag: format!("{sandbox}-{name}-{nonce:08x}"),
            container: None,
            preserved: None,
            image: None,
            origin: None,
            fallback: None,
            file_source: FileSource::Own,
            image_volumes: None,
            lost: Vec::new(),
            image_id: None,
            on_host: None,
            endpoints: Endpoints::default(),
            absent: true,
            task_missing: false,
            outage: None,
            epoch: 0,
            launched: None,
            task: None,
            event_log: EventLog::default(),
        }
    }

    /// The id of the image to make it from again. A preserved image goes with its container, and
    /// any image of the name will do for an anchor.
    pub(crate) fn pinned_image(&self) -> Option<&String> {
        let own = self.image_id.as_ref().filter(|_| self.preserved.is_none());
        self.origin.as_ref().or(own).filter(|_| self.role == Role::Workload)
    }

    pub(crate) fn existing(&self) -> Result<&ContainerId> {
        self.container.as_ref().ok_or_else(|| Error::runtime("it has no container"))
    }

    /// Its task, if that has not ended.
    pub(crate) fn alive(&self) -> Option<&TaskRecord> {
        self.task.as_ref().filter(|task| task.is_alive())
    }

    pub(crate) fn is_unsettled(&self) -> bool {
        self.task.as_ref().is_some_and(TaskRecord::is_unsettled)
    }
}

impl Record {
    pub(crate) fn new(id: SandboxId, current: Generation, now: Moment) -> Self {
        Self {
            id,
            serial: current.number,
            current,
            desired: Desired::Stopped,
            run: 0,
            exit: None,
            last_exit: None,
            gap_before: false,
            acknowledged: false,
            lease: None,
            pending: None,
            backoff: None,
            clock: now,
            clock_doubt: None,
            clock_step: None,
            witnessed: false,
            confirmed: now.wall,
            start_failure: None,
            rollback: None,
            image_volumes: BTreeSet::new(),
            file_volumes: BTreeSet::new(),
            status: None,
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.current.spec.name
    }

    pub(crate) fn members(&self) -> &[Member] {
        &self.current.members
    }

    /// The member with this tag, which names one container for good.
    pub(crate) fn tagged(&self, tag: &str) -> Option<&Member> {
        self.members().iter().find(|member| member.tag == tag)
    }

    pub(crate) fn tagged_mut(&mut self, tag: &str) -> Option<&mut Member> {
        self.current.members.iter_mut().find(|member| member.tag == tag)
    }

    /// A member's task, if it is still the one with this serial.
    pub(crate) fn task_mut(&mut self, tag: &str, serial: u64) -> Option<&mut TaskRecord> {
        self.tagged_mut(tag)?.task.as_mut().filter(|task| task.serial == serial)
    }

    pub(crate) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub(crate) fn any_workload_alive(&self) -> bool {
        self.current.workloads().any(|member| member.alive().is_some())
    }

    pub(crate) fn is_unsettled(&self) -> bool {
        self.members().iter().any(Member::is_unsettled)
    }

    /// Why the runtime gives no answer for some member, if it does not.
    pub(crate) fn outage(&self) -> Option<&Outage> {
        self.members().iter().find_map(|member| member.outage.as_ref())
    }

    /// Why it is not running though that is wanted, if a start has failed since it last ran.
    pub(crate) fn failed_start(&self) -> Option<&StartFailure> {
        let down = self.desired == Desired::Running && !self.any_workload_alive();
        let now = (self.run, self.current.number);
        self.start_failure
            .as_ref()
            .filter(|failure| down && (failure.run, failure.generation) == now)
    }

    pub(crate) fn swap(&self) -> Option<&Swap> {
        self.pending.as_ref()?.swap.as_ref()
    }

    pub(crate) fn swap_mut(&mut self) -> Option<&mut Swap> {
        self.pending.as_mut()?.swap.as_mut()
    }

    /// Takes away a lease whose holder is dead or frozen, unless it has been renewed since.
    pub(crate) fn revoke(&mut self, lapsed: Option<&Lease>) {
        if lapsed.is_some() && self.lease.as_ref() == lapsed {
            self.lease = None;
            if let Some(pending) = &mut self.pending {
                pending.abandoned = true;
            }
        }
    }

    /// Whether the sandbox needs this container, now or for a rollback.
    pub(crate) fn needs(&self, container: &ContainerId) -> bool {
        // Until preserved files are in a container on record, any other may be their last holder.
        if self.members().iter().any(|m| m.container.is_none() && m.preserved.is_some()) {
            return true;
        }
        let fallback = self.swap().filter(|swap| swap.stage == Stage::Trial);
        let fallback = fallback.into_iter().flat_map(|swap| &swap.other.members);
        let members = self.members().iter().chain(fallback);
        let mut members = members.flat_map(|m| [Some(m), m.fallback.as_deref()]).flatten();
        members.any(|m| m.container.as_ref() == Some(container))
    }
}
