//! A record as a status.
//!
//! A stored revision rises in steps. Those between are for what a driver must say before it can
//! write, or while it cannot: that the tasks have died, and that the cluster cannot be asked.

use jiff::Timestamp;
use sandbox_driver_api::{
    Cause, Condition, ConditionKind, ContainerId, ContainerStatus, Desired, InFlight, LastKnown,
    Phase, Presence, Remedy, Role, Status, TaskState,
};

use super::attempt::{Attempt, Stage, Task};
use super::generation::Workload;
use super::record::Record;

pub(crate) const REVISION_STEP: u64 = 4;
const DYING: u64 = 1;
const BLIND: u64 = 2;
const UNREADABLE: u64 = 3;
/// How many restarts in a row make a crash loop.
const CRASH_LOOP: u32 = 3;

/// Why a driver cannot say how a sandbox is, and since when.
#[derive(Clone, Debug)]
pub(crate) struct Blindness {
    pub why: String,
    pub since: Timestamp,
}

impl Record {
    pub(crate) fn status(&self) -> Status {
        let mut status = Status::new(&self.name, self.id.clone());
        if let Some(why) = &self.unreadable {
            status.revision = self.revision + UNREADABLE;
            status.conditions.push(Condition::new(ConditionKind::RecordUnreadable, why));
            return unknown(status, LastKnown::new(Phase::Unknown, Timestamp::UNIX_EPOCH));
        }
        (status.revision, status.run, status.desired) = (self.revision, self.run, self.desired);
        let exit_of =
            |run| self.exits.iter().rev().take(2).find(|exit| Some(exit.run) == run).cloned();
        (status.exit, status.last_exit) =
            (exit_of(Some(self.run)), exit_of(self.run.checked_sub(1)));
        (status.started_at, status.expires_at) = (self.started_at, self.expires_at());
        (status.restart, status.backoff) = (self.current.restart, self.backoff);
        (status.labels, status.rollback) = (self.labels.clone(), self.rollback.clone());
        status.operation = self
            .pending
            .as_ref()
            .map(|own| InFlight::new(own.request.operation, own.held_until.is_none()));
        let attempt = self.attempt.as_ref();
        let containers = self.shown().workloads.iter().enumerate();
        status.containers = containers.map(|(place, own)| container(own, attempt, place)).collect();
        status.addresses = attempt.map(|own| own.addresses.clone()).unwrap_or_default();
        status.conditions = attempt.map(conditions).unwrap_or_default();
        if let Some(failure) =
            attempt.and_then(Attempt::obstacle).filter(|_| self.desired == Desired::Running)
        {
            let mut condition = Condition::new(ConditionKind::StartFailed, failure.message);
            condition.container = failure.container;
            status.conditions.push(condition);
        }
        if let Some(backoff) =
            self.backoff.filter(|own| own.attempt >= CRASH_LOOP && own.next_at.is_some())
        {
            let message = format!("it has ended {} times in a row", backoff.attempt);
            status.conditions.push(Condition::new(ConditionKind::CrashLoop, message));
        }
        status.phase = self.phase(&status);
        let is_ready = |(task, workload): (&Task, &Workload)| {
            !workload.has_readiness || task.readiness.has_passed && !task.readiness.is_failing
        };
        status.ready =
            status.phase == Phase::Running && attempt.is_some_and(|own| tasks(own).all(is_ready));
        status.remedy = self.remedy(&status);
        match attempt.and_then(|own| own.silence.zip(own.node.as_ref())) {
            Some((last_known, node)) => {
                let message =
                    format!("its node {node} has stopped reporting, so it may or may not run");
                status.conditions.push(Condition::new(ConditionKind::RuntimeUnreachable, message));
                unknown(status, last_known)
            }
            None => status,
        }
    }

    /// The status once its Pod shows every task ended, until that has been recorded.
    pub(crate) fn status_while_dying(&self) -> Status {
        let mut status = self.status();
        (status.phase, status.ready, status.remedy) = (Phase::Stopping, false, Remedy::Wait);
        (status.revision, status.last_known) = (self.revision + DYING, None);
        status.conditions.retain(|condition| condition.kind != ConditionKind::RuntimeUnreachable);
        status.containers.iter_mut().for_each(|container| container.task = TaskState::Exited);
        status
    }

    pub(crate) fn status_while_blind(&self, Blindness { why, since }: &Blindness) -> Status {
        let mut status = self.status();
        status.revision = status.revision.max(self.revision + BLIND);
        status.conditions.push(Condition::new(ConditionKind::RuntimeUnreachable, why));
        status.containers.iter_mut().for_each(|container| container.presence = Presence::Unknown);
        let last_known = status.last_known.unwrap_or(LastKnown::new(status.phase, *since));
        unknown(status, last_known)
    }

    fn phase(&self, status: &Status) -> Phase {
        match (self.active(), &status.exit) {
            (Some(attempt), _) if attempt.is_stopping() => Phase::Stopping,
            (Some(attempt), _) if attempt.has(Stage::Waiting) => Phase::Starting,
            (Some(_), _) if status.conditions.iter().any(|own| own.kind.degrades()) => {
                Phase::Degraded
            }
            (Some(_), _) => Phase::Running,
            (None, None) => Phase::Created,
            (None, Some(exit)) if self.is_gone(&exit.cause) => Phase::Gone,
            (None, Some(exit)) if exit.cause.is_requested() || self.is_stopped => Phase::Stopped,
            (None, Some(_)) => Phase::Exited,
        }
    }

    /// Whether somebody else removed the Pod of this run while it ran. The cluster's own removals
    /// leave it `exited`, where a restart policy takes them for interruptions.
    fn is_gone(&self, cause: &Cause) -> bool {
        let is_removed = |attempt: &Attempt| match cause {
            Cause::ExternalRequest => attempt.is_deleted,
            Cause::Unknown => attempt.has_vanished,
            _ => false,
        };
        self.attempt
            .as_ref()
            .is_some_and(|attempt| attempt.run == Some(self.run) && is_removed(attempt))
    }

    fn remedy(&self, status: &Status) -> Remedy {
        let is_in_hand = status.operation.is_some_and(|operation| !operation.abandoned);
        let is_refused =
            self.attempt.as_ref().is_some_and(|attempt| attempt.uid.is_none() || attempt.is_lookup);
        match status.phase {
            Phase::Running if status.ready => Remedy::None,
            Phase::Starting if is_refused && !is_in_hand => Remedy::Start,
            Phase::Degraded | Phase::Gone => Remedy::Recover,
            Phase::Stopped if status.desired != Desired::Running => Remedy::None,
            Phase::Stopped if is_in_hand => Remedy::Wait,
            Phase::Exited
                if status.exit.as_ref().is_some_and(|exit| exit.is_success())
                    && !status.has(ConditionKind::StartFailed) =>
            {
                Remedy::None
            }
            Phase::Created | Phase::Stopped | Phase::Exited => Remedy::Start,
            _ => Remedy::Wait,
        }
    }
}

fn unknown(mut status: Status, last_known: LastKnown) -> Status {
    (status.phase, status.ready, status.remedy) = (Phase::Unknown, false, Remedy::Wait);
    status.last_known = Some(last_known);
    let live =
        status.containers.iter_mut().filter(|container| container.task == TaskState::Running);
    live.for_each(|container| container.task = TaskState::Unknown);
    status
}

fn tasks(attempt: &Attempt) -> impl Iterator<Item = (&Task, &Workload)> {
    attempt.tasks.iter().zip(&attempt.generation.workloads)
}

fn container(workload: &Workload, attempt: Option<&Attempt>, place: usize) -> ContainerStatus {
    let mut status = ContainerStatus::new(&workload.name, Role::Workload, None);
    (status.image, status.presence) = (Some(workload.image.clone()), Presence::Absent);
    let Some(attempt) = attempt.filter(|attempt| !attempt.is_lookup) else { return status };
    let task = &attempt.tasks[place];
    (status.id, status.image_id) = (task.id.as_ref().map(ContainerId::new), task.image_id.clone());
    status.exit.clone_from(&task.exit);
    status.task = match task.stage {
        Stage::Waiting | Stage::Failed => TaskState::NotStarted,
        Stage::Running => TaskState::Running,
        Stage::Ended => TaskState::Exited,
    };
    if task.stage == Stage::Running || task.stage == Stage::Ended && !attempt.is_deleted {
        status.presence = Presence::Present;
    }
    status
}

fn conditions(attempt: &Attempt) -> Vec<Condition> {
    let mut all = Vec::new();
    let is_serving = attempt.has(Stage::Running) && !attempt.is_stopping();
    if is_serving && attempt.has_lost_anchor() {
        let message = "its pause process has died, and the kubelet is ending its workloads";
        all.push(Condition::new(ConditionKind::AnchorDead, message));
    }
    for (task, workload) in tasks(attempt) {
        let mut add = |kind, message: String| {
            all.push(Condition::new(kind, message).container(&workload.name))
        };
        if task.had_oom && task.exit.as_ref().is_some_and(|exit| exit.cause != Cause::OomKilled) {
            add(
                ConditionKind::OomEvent,
                format!("a process of {} was killed for lack of memory", workload.name),
            );
        }
        match (task.stage, &task.exit) {
            _ if !is_serving => {}
            (Stage::Running, _) => {
                let (ready, live) = (&task.readiness, &task.liveness);
                if let Some(answer) =
                    ready.answer.clone().filter(|_| ready.is_failing || !ready.has_passed)
                {
                    add(ConditionKind::ReadinessFailed, answer);
                }
                if let Some(answer) = live.answer.clone().filter(|_| live.is_failing) {
                    add(ConditionKind::LivenessFailed, answer);
                }
            }
            (Stage::Waiting, _) => {}
            (_, Some(exit)) => add(
                ConditionKind::ContainerDead,
                format!("{} has ended: {}", workload.name, exit.cause),
            ),
            (_, None) => {
                add(ConditionKind::ContainerDead, format!("{} could not start", workload.name))
            }
        }
    }
    all
}
