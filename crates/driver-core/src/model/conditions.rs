//! The conditions that a record shows.

use sandbox_driver_api::{Cause, Condition, ConditionKind, Desired, Remedy, Role};

use super::windows::MISMATCH_AFTER;
use super::{Member, Record, TaskRecord};
use crate::backend::EventKind;
use crate::clock::Moment;

/// How many failures in a row make a crash loop.
const CRASH_LOOP: u32 = 3;

impl Record {
    /// The conditions that make a live sandbox degraded.
    pub(super) fn faults(&self, now: Moment) -> Vec<Condition> {
        let mut faults = Vec::new();
        if !self.any_workload_alive() {
            return faults;
        }
        let anchor = self.current.anchor().and_then(Member::alive).map(|task| task.serial);
        for member in self.members() {
            let name = &member.name;
            let mut add =
                |kind, message: String| faults.push(Condition::new(kind, message).container(name));
            let Some(task) = member.alive() else {
                match member.role {
                    Role::Anchor => {
                        let dead = || "the anchor is dead".to_owned();
                        add(ConditionKind::AnchorDead, self.anchor_exit().unwrap_or_else(dead));
                    }
                    _ => add(ConditionKind::ContainerDead, format!("{name} is not running")),
                }
                continue;
            };
            if member.role == Role::Workload && anchor.is_some() && task.anchor != anchor {
                let message =
                    format!("the anchor was restarted, and {name} is in its old namespaces");
                add(ConditionKind::AnchorReplaced, message);
            }
            if task.monitor_death().is_some() {
                add(
                    ConditionKind::MonitorDead,
                    format!("the process that waits on {name} is dead"),
                );
            }
            if let Some(why) = task.liveness.failing() {
                add(ConditionKind::LivenessFailed, format!("the liveness probe of {name}: {why}"));
            }
            if task.denied.is_some_and(|since| now.since(since) > MISMATCH_AFTER) {
                let message = format!("the runtime has lost {name}, but its process is alive");
                add(ConditionKind::StateMismatch, message);
            }
        }
        faults
    }

    /// The conditions that are worth knowing and break nothing.
    pub(super) fn remarks(&self) -> Vec<Condition> {
        let outage = self.outage().map(|outage| &outage.why);
        let mut remarks: Vec<_> = outage
            .map(|why| Condition::new(ConditionKind::RuntimeUnreachable, why))
            .into_iter()
            .collect();
        for member in self.members() {
            let name = &member.name;
            if !member.lost.is_empty() {
                let lost = member.lost.join(", ");
                let message = format!(
                    "adopt could not bring back {lost} of {name}: replace it with its whole spec"
                );
                remarks
                    .push(Condition::new(ConditionKind::SpecIncomplete, message).container(name));
            }
            let Some(task) = &member.task else { continue };
            if let Some(why) = task.readiness.not_passing().filter(|_| task.is_alive()) {
                let message = format!("the readiness probe of {name}: {why}");
                remarks
                    .push(Condition::new(ConditionKind::ReadinessFailed, message).container(name));
            }
            if task.contradicted_for() >= Some(MISMATCH_AFTER) {
                let message = format!("the runtime says that {name} is running, but it is dead");
                remarks.push(Condition::new(ConditionKind::StateMismatch, message).container(name));
            }
            if survived_an_oom(member, task) {
                let message = format!("a process in {name} was killed for lack of memory");
                remarks.push(Condition::new(ConditionKind::OomEvent, message).container(name));
            }
        }
        remarks
    }

    /// The conditions that say why it is not running, or not gone, though that is wanted.
    pub(super) fn obstacles(&self) -> Vec<Condition> {
        let start = self.failed_start().map(|failure| {
            let advice = match failure.remedy {
                Remedy::Recover => {
                    "; recover makes the container again from its image, and keeps only its volumes"
                }
                _ => "",
            };
            let mut condition =
                Condition::new(ConditionKind::StartFailed, format!("{}{advice}", failure.why));
            condition.container.clone_from(&failure.member);
            condition
        });
        let removal = self.pending.as_ref().and_then(|pending| pending.removal_failure.as_ref());
        let removal = removal.map(|why| Condition::new(ConditionKind::RemovalFailed, why));
        [start, self.crash_loop(), removal].into_iter().flatten().collect()
    }

    fn crash_loop(&self) -> Option<Condition> {
        let backoff = self.backoff.filter(|b| b.run == self.run && b.attempt >= CRASH_LOOP)?;
        let exit = self
            .exit
            .as_ref()
            .filter(|exit| self.desired == Desired::Running && !exit.cause.is_requested())?;
        let code = exit.code.map(|code| format!(", code {code}")).unwrap_or_default();
        let message = format!(
            "{} keeps ending soon after its start, {} times in a row ({}{code}): its logs may say why",
            exit.container, backoff.attempt, exit.cause
        );
        Some(Condition::new(ConditionKind::CrashLoop, message).container(&exit.container))
    }

    /// Says so if the anchor ended by itself, which is the fault of its image.
    pub(crate) fn anchor_exit(&self) -> Option<String> {
        let anchor = self.current.anchor()?;
        let exit =
            anchor.task.as_ref()?.verdict.as_ref().filter(|exit| exit.cause == Cause::Exited)?;
        let image =
            self.current.image_of(anchor).map(|name| format!(" {name}")).unwrap_or_default();
        let code = exit.code.map(|code| format!(" with code {code}")).unwrap_or_default();
        Some(format!(
            "the anchor's image{image} exited{code}, and an anchor needs one that runs until it is stopped"
        ))
    }
}

fn survived_an_oom(member: &Member, task: &TaskRecord) -> bool {
    if task.kernel.and_then(|kernel| kernel.survived_ooms) > Some(0) {
        return task.verdict.as_ref().is_none_or(|exit| exit.cause != Cause::OomKilled);
    }
    let reported =
        task.oom_flag || member.event_log.of(task).iter().any(|entry| entry.kind == EventKind::Oom);
    let kernel_knows_better = task.kernel.is_some_and(|kernel| kernel.survived_ooms.is_some());
    reported
        && match &task.verdict {
            Some(exit) => !matches!(exit.cause, Cause::OomKilled | Cause::Unknown),
            None => task.is_alive() && !kernel_knows_better,
        }
}
