//! All that is stored about one sandbox.
//!
//! Its JSON is the store's format: a new field needs a default, and any other change a migration.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use sandbox_driver_api::{
    Backoff, Cause, ContainerId, Desired, Exit, Operation, Remedy, Rollback, SandboxId, Status,
};
use serde::{Deserialize, Serialize};

use super::member::Outage;
use super::stored::is_default;
use super::{Generation, Lease, Member, Pending, Stage, Swap, TaskRecord};
use crate::backend::Endpoints;
use crate::clock::Moment;
use crate::parts::Lifetime;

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
    #[serde(default, skip_serializing_if = "is_default")]
    pub lifetime: Lifetime,
    /// The host ports that its containers have had.
    #[serde(default, skip_serializing_if = "is_default", with = "super::stored::endpoints")]
    pub host_ports: Endpoints,
    /// Whether files were copied in while its host ports could still change.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_uploads: bool,
    /// Set before the first egress rules are loaded for it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_egress_rules: bool,
    /// The token of the lease under which a snapshot was begun, until its draft is removed.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshot: Option<u64>,
    /// What was last published. `None` while the sandbox is being created.
    pub status: Option<Arc<Status>>,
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

/// A step of the wall clock.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClockStep {
    /// When it was noticed. It may have come at any time since the clock was last checked.
    pub noticed: Moment,
    /// Whether the clock went back, so that stamps repeat. A step forwards keeps their order, and
    /// only makes gaps look longer.
    pub back: bool,
}

impl Record {
    pub(crate) fn new(id: SandboxId, current: Generation, now: Moment) -> Self {
        Self {
            id,
            serial: current.number,
            lifetime: Lifetime::new(current.spec.ttl, current.spec.idle_timeout, now.wall),
            host_ports: Endpoints::default(),
            has_uploads: false,
            has_egress_rules: Generation::needs_egress_rules(&current.spec),
            snapshot: None,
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

    /// Reads a stored record.
    pub(crate) fn from_json(stored: &[u8]) -> serde_json::Result<Self> {
        let mut record: Self = serde_json::from_slice(stored)?;
        let reads_unknown = |task: &TaskRecord| task.verdict.is_some() && task.is_open();
        if record.members().iter().filter_map(|member| member.task.as_ref()).any(reads_unknown) {
            let json: serde_json::Value = serde_json::from_slice(stored)?;
            for (index, member) in record.current.members.iter_mut().enumerate() {
                if let Some(task) = member.task.as_mut().filter(|task| reads_unknown(task)) {
                    let cause = &json["current"]["members"][index]["life"]["verdict"]["cause"];
                    task.has_unfamiliar_cause = cause != Cause::Unknown.as_str();
                }
            }
        }
        Ok(record)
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

    /// Whether a replace has not been committed yet.
    pub(crate) fn may_roll_back(&self) -> bool {
        self.swap().is_some_and(|swap| swap.stage == Stage::Trial)
    }

    /// The generation whose spec is the sandbox's. One that is on trial is not until it is committed.
    pub(crate) fn committed(&self) -> &Generation {
        self.swap().filter(|_| self.may_roll_back()).map_or(&self.current, |swap| &swap.other)
    }

    pub(crate) fn is_saving_snapshot(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| Some(lease.token) == self.snapshot)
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

    /// Cancels the start that an abandoned operation still has in store, since a later `kill` wins.
    pub(crate) fn cancel_start(&mut self) {
        use Operation::{Recover, Restart, Start};
        if let Some(swap) = self.swap_mut() {
            (swap.was_alive, swap.was_desired) = (false, Desired::Stopped);
            self.desired = Desired::Stopped;
        }
        if self
            .pending
            .take_if(|p| matches!(p.request.operation, Start | Restart | Recover))
            .is_some()
        {
            self.desired = Desired::Stopped;
        }
    }

    /// Whether the record is all that is left of a create or a delete that was abandoned.
    pub(crate) fn is_leftover(&self) -> bool {
        self.pending.as_ref().is_some_and(|pending| {
            pending.abandoned
                && matches!(pending.request.operation, Operation::Create | Operation::Delete)
        })
    }

    /// Whether the sandbox needs this container, now or for a rollback.
    pub(crate) fn needs(&self, container: &ContainerId) -> bool {
        // Until preserved files are in a container on record, any other may be their last holder.
        if self.members().iter().any(|m| m.container.is_none() && m.preserved.is_some()) {
            return true;
        }
        self.needed_members().any(|m| m.container.as_ref() == Some(container))
    }

    /// Its members, and those that it may go back to.
    pub(crate) fn needed_members(&self) -> impl Iterator<Item = &Member> {
        let fallback = self.swap().filter(|_| self.may_roll_back());
        let fallback = fallback.into_iter().flat_map(|swap| &swap.other.members);
        let members = self.members().iter().chain(fallback);
        members.flat_map(|m| [Some(m), m.fallback.as_deref()]).flatten()
    }

    /// The drivers that are waiting for a signal to be confirmed.
    pub(crate) fn callers(&self) -> impl Iterator<Item = &String> {
        let tasks = self.members().iter().filter_map(|member| member.task.as_ref());
        tasks.flat_map(|task| &task.intents).filter_map(|intent| intent.caller.as_ref())
    }

    /// Notes that these drivers have died. Their requests may still be on their way.
    pub(crate) fn forget_callers(&mut self, dead: &[String]) {
        let tasks = self.current.members.iter_mut().filter_map(|member| member.task.as_mut());
        for intent in tasks.flat_map(|task| &mut task.intents) {
            intent.caller.take_if(|caller| dead.contains(caller));
        }
    }
}
