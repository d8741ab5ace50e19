//! The status that a record shows.

use std::sync::Arc;

use sandbox_driver_api::{
    ContainerStatus, Desired, Exit, InFlight, LastKnown, Namespace, Operation, Phase, Presence,
    Remedy, Role, Status, TaskState,
};

use super::{Member, Record, TaskRecord};
use crate::clock::Moment;

impl Record {
    /// Brings the published status up to date, under a new revision if it differs.
    pub(crate) fn publish(&mut self, now: Moment) {
        let creating = self.pending.as_ref().is_some_and(|pending| {
            pending.request.operation == Operation::Create && !pending.abandoned
        });
        if creating && self.status.is_none() {
            return;
        }
        let mut status = self.project(now);
        self.keep_host_ports(&status.ports);
        if self.status.as_deref() != Some(&status) {
            status.revision += 1;
            self.status = Some(Arc::new(status));
        }
    }

    fn project(&self, now: Moment) -> Status {
        let spec = &self.current.spec;
        let mut status = Status::new(&spec.name, self.id.clone());
        let faults = self.faults(now);
        status.revision = self.status.as_ref().map_or(0, |before| before.revision);
        status.run = self.run;
        status.desired = self.desired;
        status.phase = self.phase(!faults.is_empty());
        status.ready = status.phase == Phase::Running && self.passes_readiness();
        status.remedy = self.remedy(&status);
        status.exit = self.exit.clone();
        status.last_exit = self.last_exit.clone();
        status.conditions = faults;
        status.conditions.extend(self.obstacles().into_iter().chain(self.remarks()));
        let members = self.current.workloads().chain(self.current.anchor());
        status.containers = members.map(|member| self.container(member)).collect();
        if status.phase == Phase::Unknown {
            status.last_known = self.status.as_ref().and_then(|before| match before.phase {
                Phase::Unknown => before.last_known,
                phase => Some(LastKnown::new(phase, self.confirmed)),
            });
        }
        let tasks = self.current.workloads().filter_map(|member| member.task.as_ref());
        let tasks = tasks.filter(|task| task.run == self.run);
        status.started_at = tasks.map(|task| task.started_at.unwrap_or(task.born.wall)).min();
        status.operation =
            self.pending.as_ref().map(|p| InFlight::new(p.request.operation, p.abandoned));
        status.restart = spec.restart;
        status.backoff = self.backoff;
        status.rollback.clone_from(&self.rollback);
        status.labels.clone_from(self.current.labels());
        status.expires_at = self.expires_at();
        if self.any_workload_alive() {
            for member in self.members().iter().filter(|member| member.alive().is_some()) {
                // Podman shows an anchor's address and ports for each container that joins it.
                if member.role == Role::Anchor || !self.current.shares(Namespace::Net) {
                    status.addresses.extend(&member.endpoints.addresses);
                    status.ports.extend_from_slice(&member.endpoints.ports);
                }
            }
            status.ports.sort_by_key(|port| (port.port, port.protocol, port.host()));
        }
        status
    }

    fn remedy(&self, status: &Status) -> Remedy {
        let pending = self.pending.as_ref();
        let (wanted, busy) =
            (self.desired == Desired::Running, pending.is_some_and(|p| !p.abandoned));
        match (status.phase, self.failed_start().map(|failure| failure.remedy)) {
            (Phase::Unknown, _) => Remedy::Wait,
            _ if pending.is_some_and(|pending| pending.removal_failure.is_some()) => Remedy::Delete,
            (Phase::Running, _) if status.ready => Remedy::None,
            (Phase::Paused, _) => Remedy::None,
            (Phase::Gone, Some(Remedy::Replace)) => Remedy::Replace,
            (Phase::Degraded | Phase::Gone, _) => Remedy::Recover,
            (Phase::Stopped, _) if wanted && busy => Remedy::Wait,
            (Phase::Created | Phase::Stopped | Phase::Exited, Some(remedy)) => remedy,
            (Phase::Stopped, _) if !wanted => Remedy::None,
            (Phase::Exited, _) if self.exit.as_ref().is_some_and(Exit::is_success) => Remedy::None,
            (Phase::Created | Phase::Stopped | Phase::Exited, _) => Remedy::Start,
            _ => Remedy::Wait,
        }
    }

    fn phase(&self, faulty: bool) -> Phase {
        let alive: Vec<&TaskRecord> = self.current.workloads().filter_map(Member::alive).collect();
        let blind = |member: &Member| member.outage.as_ref().is_some_and(|outage| !outage.vouched);
        let blind_anchor = self.current.anchor().is_some_and(blind);
        if self.current.workloads().any(blind) || blind_anchor && !alive.is_empty() {
            Phase::Unknown
        } else if !alive.is_empty() {
            let halting =
                self.pending.is_some() && alive.iter().any(|task| task.is_being_stopped());
            if halting || self.lost_shared_pids() {
                Phase::Stopping
            } else if faulty {
                Phase::Degraded
            } else if alive.iter().any(|task| task.paused) {
                Phase::Paused
            } else {
                Phase::Running
            }
        } else if self.run > 0 && self.exit.is_none() {
            Phase::Stopping
        } else if self.members().iter().any(|member| member.absent) && !self.is_recreating() {
            Phase::Gone
        } else if self.run == 0 {
            Phase::Created
        } else if self.acknowledged {
            Phase::Stopped
        } else {
            Phase::Exited
        }
    }

    /// Whether the driver itself is removing or remaking the containers that are absent.
    fn is_recreating(&self) -> bool {
        let was_gone = self.status.as_ref().is_some_and(|status| status.phase == Phase::Gone);
        self.pending.as_ref().is_some_and(|pending| !pending.abandoned) && !was_gone
    }

    /// Whether the workloads must be dead with their anchor, though nobody has said so yet.
    fn lost_shared_pids(&self) -> bool {
        self.current.shares(Namespace::Pid)
            && self.current.anchor().is_some_and(|anchor| anchor.alive().is_none())
    }

    fn passes_readiness(&self) -> bool {
        self.current.workloads().all(|member| {
            let probed = self.current.container_spec(member).is_some_and(|c| c.readiness.is_some());
            let state = member.task.as_ref().map(|task| &task.readiness);
            !probed || state.is_some_and(|state| state.passed && state.failure.is_none())
        })
    }

    fn container(&self, member: &Member) -> ContainerStatus {
        let mut status = ContainerStatus::new(&member.name, member.role, member.container.clone());
        status.image = self.current.image_of(member).cloned();
        status.image_id.clone_from(&member.image_id);
        status.presence = match member.outage {
            Some(_) => Presence::Unknown,
            None if member.absent => Presence::Absent,
            None => Presence::Present,
        };
        let blind = member.outage.as_ref().is_some_and(|outage| !outage.vouched);
        status.task = match &member.task {
            _ if blind => TaskState::Unknown,
            Some(task) if task.is_alive() && task.paused => TaskState::Paused,
            Some(task) if task.is_alive() => TaskState::Running,
            _ if member.absent => TaskState::Missing,
            Some(_) if member.task_missing && !self.acknowledged => TaskState::Missing,
            Some(_) => TaskState::Exited,
            None => TaskState::NotStarted,
        };
        status.pid = member.alive().filter(|_| !blind).and_then(|task| task.pid);
        status.exit = member.task.as_ref().and_then(|task| task.verdict.clone());
        status
    }
}
