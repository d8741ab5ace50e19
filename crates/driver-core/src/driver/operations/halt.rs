//! Ending a sandbox's tasks, in order and with their grace periods.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use sandbox_driver_api::{Operation, Request, Result, Role, Signal};

use super::lease::Op;
use super::resources::{SignalRequest, Target};
use crate::driver::records::require_answer;
use crate::model::deadlines::{DEATH_TIMEOUT, DEFAULT_GRACE};
use crate::model::{Record, TaskRecord};
use crate::store::Durability;

impl Op {
    /// Ends every task, the workloads before the anchor, and waits for the causes.
    pub(super) async fn halt(&self, request: &Request, grace: Option<Duration>) -> Result<()> {
        self.end_all(request, grace).await?;
        while request.operation == Operation::Replace && !self.retire().await? {
            self.end_all(request, grace).await?;
        }
        Ok(())
    }

    /// Closes the current generation to new tasks. Returns false if one has begun already.
    async fn retire(&self) -> Result<bool> {
        self.change(Durability::Lease, |record| {
            let at_rest = record.members().iter().all(|member| member.alive().is_none());
            if let Some(pending) = &mut record.pending {
                pending.retired = at_rest.then_some(record.current.number);
            }
            at_rest
        })
        .await
    }

    async fn end_all(&self, request: &Request, grace: Option<Duration>) -> Result<()> {
        // Another client may start a member again meanwhile.
        while self.check().await?.members().iter().any(|member| member.alive().is_some()) {
            for role in [Role::Workload, Role::Anchor] {
                let record = self.check().await?;
                let members = record.members().iter().filter(|member| member.role == role);
                let targets = members.filter_map(|member| Target::new(&record, member));
                let ends = targets.map(|target| self.end(target, request, grace));
                join_all(ends).await.into_iter().collect::<Result<()>>()?;
            }
            self.parts.observer.settle(&self.id).await?;
        }
        self.parts.observer.settle(&self.id).await?;
        require_answer(&*self.check().await?)
    }

    async fn end(
        &self,
        target: Target<'_>,
        request: &Request,
        grace: Option<Duration>,
    ) -> Result<()> {
        let (parts, guard) = (&self.parts, |record: &Record| self.holds(record));
        let is_workload = target.member.role == Role::Workload;
        let spec = parts.records.store().get(&self.id)?.current.spec.clone();
        let own = spec.containers.iter().find(|container| container.name == target.member.name);
        let grace = grace.or(own.and_then(|own| own.stop_grace)).unwrap_or(DEFAULT_GRACE);
        let gentle = is_workload && !grace.is_zero();
        self.effects.signalled.store(true, Ordering::Relaxed);
        parts.signals.thaw(target.member).await?;
        if gentle {
            let signal = target.member.alive().map_or(Signal::TERM, |task| task.stop_signal);
            parts
                .signals
                .send(
                    target,
                    SignalRequest { request, signal, grace: Some(grace), forced: false },
                    guard,
                )
                .await?;
            if parts.observer.until(&self.id, grace, |record| target.is_dead(record)).await? {
                return Ok(());
            }
        }
        let grace = (!gentle).then_some(Duration::ZERO);
        parts
            .signals
            .send(
                target,
                SignalRequest { request, signal: Signal::KILL, grace, forced: is_workload },
                guard,
            )
            .await?;
        parts.signals.await_death(target).await
    }

    /// Waits for the runtime to admit every death, and frees what the dead tasks hold. Returns
    /// false if it never will, so that a container has to be made again.
    pub(super) async fn await_agreement(&self) -> Result<bool> {
        let kills_orphans = self.parts.link.traits().kills_orphans;
        let tasks = |record: &Record| -> Vec<TaskRecord> {
            record
                .members()
                .iter()
                .filter_map(|m| m.task.clone())
                .filter(TaskRecord::awaits_report)
                .collect()
        };
        let decided = |record: &Record| {
            record.outage().is_some()
                || tasks(record).iter().all(|task| task.is_stuck(kills_orphans))
        };
        self.parts.observer.until(&self.id, DEATH_TIMEOUT, decided).await?;
        let record = self.check().await?;
        require_answer(&record)?;
        for member in
            record.members().iter().filter(|member| !member.absent && !member.task_missing)
        {
            let admitted =
                member.task.as_ref().is_some_and(|task| !task.is_alive() && !task.awaits_report());
            if let Some(container) = member.container.as_ref().filter(|_| admitted) {
                self.parts.link.backend().release(container).await?;
            }
        }
        Ok(tasks(&record).is_empty())
    }
}
