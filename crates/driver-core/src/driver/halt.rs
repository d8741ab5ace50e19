//! Ending tasks: each signal is stored as an intent before it is sent.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use sandbox_driver_api::{
    Error, ErrorKind, Operation, Request, Result, Role, SandboxId, Signal, Status,
};

use super::engine::{Engine, published, require_answer};
use super::lease::Op;
use crate::backend::Delivery;
use crate::model::{
    ANSWER_TIMEOUT, KILL_WINDOW, Member, Outcome, Record, SignalIntent, TaskRecord,
};
use crate::store::Durability;
use crate::timeout::in_time;

/// How long a task gets to die of SIGKILL.
const DEATH_TIMEOUT: Duration = Duration::from_secs(30);

/// One task of one member.
#[derive(Clone, Copy)]
struct Target<'a> {
    id: &'a SandboxId,
    member: &'a Member,
    serial: u64,
}

impl<'a> Target<'a> {
    fn new(record: &'a Record, member: &'a Member) -> Option<Self> {
        Some(Self { id: &record.id, member, serial: member.alive()?.serial })
    }

    fn is_dead(&self, record: &Record) -> bool {
        record
            .tagged(&self.member.tag)
            .and_then(Member::alive)
            .is_none_or(|task| task.serial != self.serial)
    }
}

/// A signal to send, and what it is to explain.
struct SignalRequest<'a> {
    request: &'a Request,
    signal: Signal,
    /// For the first signal of a stop, the grace period.
    grace: Option<Duration>,
    forced: bool,
}

impl Engine {
    /// Stores the intent, and then sends the signal. `guard` may forbid it.
    async fn send_signal(
        self: &Arc<Self>,
        target: Target<'_>,
        wanted: SignalRequest<'_>,
        guard: impl Fn(&Record) -> Result<()>,
    ) -> Result<()> {
        let Target { id, member, serial } = target;
        let Some(container) = &member.container else { return Ok(()) };
        let caller = self.store.holder().await?;
        let seen = self.kernel_states(id, member);
        let stored = self.change(id, Durability::Intent, |record| {
            guard(record)?;
            record.witness(|other| if other.tag == member.tag { &seen } else { &[] });
            if target.is_dead(record) {
                return Ok(None);
            }
            let intent = SignalIntent {
                serial: record.next_serial(),
                request: wanted.request.clone(),
                signal: wanted.signal,
                at: self.clock.now(),
                window: wanted.grace.unwrap_or_default() + KILL_WINDOW,
                stops: wanted.grace.is_some(),
                forced: wanted.forced,
                sent: false,
                outlived: false,
                caller: Some(caller.clone()),
                answered: None,
                inherited: false,
            };
            let number = intent.serial;
            record
                .task_mut(&member.tag, serial)
                .into_iter()
                .for_each(|task| task.add_intent(intent.clone()));
            Ok(Some(number))
        });
        let (Some(number), _) = stored.await? else { return Ok(()) };

        // With its monitor dead, a runtime may send the signal and then wait for ever for the exit.
        let unanswered = async {
            let orphaned = |record: &Record| {
                let task = record.tagged(&member.tag).and_then(|member| member.task.as_ref());
                target.is_dead(record) && task.is_none_or(|task| task.monitor_death().is_some())
            };
            let mut changes = self.store.changes();
            while !self.store.get(id).is_ok_and(|record| orphaned(&record))
                && changes.changed().await.is_ok()
            {}
            tokio::time::sleep(self.config.read_timeout / 10).await;
        };
        let sent = tokio::select! {
            sent = in_time(ANSWER_TIMEOUT, self.backend.signal(container, wanted.signal)) => sent.map(Some),
            () = unanswered => Ok(None),
        };
        let outcome = match &sent {
            Ok(Some(Delivery::Sent)) => Outcome::Reached,
            // The runtime may have lost a task that is still there.
            Ok(Some(Delivery::NotRunning)) => match self.hold_on(id, member) {
                Some(hold) if hold.signal(wanted.signal) => Outcome::Reached,
                _ => Outcome::Missed,
            },
            Ok(None) => Outcome::Unknown,
            Err(error) if error.is_outcome_unknown() => Outcome::Unknown,
            Err(_) => Outcome::Missed,
        };
        // A runtime can send a signal, and then fail as it waits for the exit.
        let perhaps = sent.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unreachable);
        let confirmed = self.change(id, Durability::Observation, |record| {
            let outcome =
                if perhaps && target.is_dead(record) { Outcome::Unknown } else { outcome };
            // By now the next task may have inherited the intent.
            let task = record.tagged_mut(&member.tag).and_then(|member| member.task.as_mut());
            task.into_iter().for_each(|task| task.conclude(number, outcome, self.clock.now()));
            Ok(())
        });
        let ((), record) = confirmed.await?;
        // The cause of a death that came first has waited for this.
        if target.is_dead(&record) {
            self.nudge(id);
        }
        sent.map(drop)
    }

    async fn await_death(self: &Arc<Self>, target: Target<'_>) -> Result<()> {
        let over =
            |record: &Record| target.is_dead(record) || record.outage().is_some_and(|o| !o.vouched);
        self.until(target.id, DEATH_TIMEOUT, over).await?;
        let record = self.store.get(target.id)?;
        if target.is_dead(&record) {
            return Ok(());
        }
        let message = format!("{} is still alive after SIGKILL", target.member.name);
        let error =
            require_answer(&record).err().unwrap_or(Error::new(ErrorKind::Timeout, message));
        Err(error.with_outcome_unknown())
    }

    /// A frozen task acts on no signal, and under cgroup v1 not even on SIGKILL.
    async fn thaw(&self, member: &Member) -> Result<()> {
        match (&member.container, member.alive()) {
            (Some(container), Some(task)) if task.paused => {
                self.backend.set_paused(container, false).await
            }
            _ => Ok(()),
        }
    }

    /// `kill` takes no lease, so that it can cut short another call's grace period.
    pub(super) async fn kill(
        self: &Arc<Self>,
        name: &str,
        request: Request,
        signal: Option<Signal>,
        container: Option<String>,
    ) -> Result<Status> {
        let (engine, id) = (self.clone(), self.find(name).await?.id.clone());
        let (signal, limit) = (signal.unwrap_or(Signal::KILL), self.config.operation_timeout);
        let kill = async move {
            let record = engine.look(&id).await?;
            require_answer(&record)?;
            let members: Vec<&Member> = match &container {
                Some(name) => vec![super::exec::member_named(&record, Some(name))?],
                None => record.current.workloads().collect(),
            };
            let spares_some = record.current.workloads().any(|workload| {
                workload.alive().is_some()
                    && (signal != Signal::KILL || members.iter().all(|m| m.tag != workload.tag))
            });
            let ends = signal == Signal::KILL || signal == Signal::TERM;
            if ends && !spares_some {
                engine.cancel_abandoned_start(&id).await?;
            }
            let targets = members.into_iter().filter_map(|member| Target::new(&record, member));
            let (engine, request) = (&engine, &request);
            let kills = targets.map(|target| async move {
                let wanted = SignalRequest { request, signal, grace: None, forced: false };
                if signal != Signal::KILL {
                    return engine.send_signal(target, wanted, |_| Ok(())).await;
                }
                engine.thaw(target.member).await?;
                engine.send_signal(target, wanted, |_| Ok(())).await?;
                engine.await_death(target).await
            });
            let sent = join_all(kills).await;
            let any_sent = sent.iter().any(Result::is_ok);
            let status = async {
                sent.into_iter().collect::<Result<()>>()?;
                engine.look(&id).await?;
                engine.settle(&id).await?;
                published(&*engine.store.get(&id)?)
            };
            status.await.map_err(|e| if any_sent { e.with_outcome_unknown() } else { e })
        };
        self.measured(name, Operation::Kill, in_time(limit, kill)).await
    }
}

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
            self.engine.settle(&self.id).await?;
        }
        self.engine.settle(&self.id).await?;
        require_answer(&*self.check().await?)
    }

    async fn end(
        &self,
        target: Target<'_>,
        request: &Request,
        grace: Option<Duration>,
    ) -> Result<()> {
        let (engine, guard) = (&self.engine, |record: &Record| self.holds(record));
        let is_workload = target.member.role == Role::Workload;
        let spec = engine.store.get(&self.id)?.current.spec.clone();
        let own = spec.containers.iter().find(|container| container.name == target.member.name);
        let grace = grace.or(own.and_then(|own| own.stop_grace)).unwrap_or(super::DEFAULT_GRACE);
        let gentle = is_workload && !grace.is_zero();
        self.effects.signalled.store(true, Ordering::Relaxed);
        engine.thaw(target.member).await?;
        if gentle {
            let signal = target.member.alive().map_or(Signal::TERM, |task| task.stop_signal);
            engine
                .send_signal(
                    target,
                    SignalRequest { request, signal, grace: Some(grace), forced: false },
                    guard,
                )
                .await?;
            if engine.until(&self.id, grace, |record| target.is_dead(record)).await? {
                return Ok(());
            }
        }
        let grace = (!gentle).then_some(Duration::ZERO);
        engine
            .send_signal(
                target,
                SignalRequest { request, signal: Signal::KILL, grace, forced: is_workload },
                guard,
            )
            .await?;
        engine.await_death(target).await
    }

    /// Waits for the runtime to admit every death, and frees what the dead tasks hold. Returns
    /// false if it never will, so that a container has to be made again.
    pub(super) async fn await_agreement(&self) -> Result<bool> {
        let kills_orphans = self.engine.traits().kills_orphans;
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
        self.engine.until(&self.id, DEATH_TIMEOUT, decided).await?;
        let record = self.check().await?;
        require_answer(&record)?;
        for member in
            record.members().iter().filter(|member| !member.absent && !member.task_missing)
        {
            let admitted =
                member.task.as_ref().is_some_and(|task| !task.is_alive() && !task.awaits_report());
            if let Some(container) = member.container.as_ref().filter(|_| admitted) {
                self.engine.backend.release(container).await?;
            }
        }
        Ok(tasks(&record).is_empty())
    }
}
