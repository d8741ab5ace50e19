//! Replace, as a transaction. Its [`Stage`] is on disk before each step that depends on it, so
//! that any driver can finish it or roll it back.

use std::time::Duration;

use sandbox_driver_api::{Desired, Error, ErrorKind, Phase, Request, Result, SandboxSpec};
use tokio::time::Instant;

use super::engine::{published, require_answer};
use super::lease::Op;
use crate::clock::signed;
use crate::model::{Generation, Pending, Record, Stage, Swap};
use crate::store::Durability;

/// How long new containers without a readiness probe must stay up to count as working.
const TRIAL: Duration = Duration::from_secs(1);
const TRIAL_POLL: Duration = Duration::from_millis(50);

impl Op {
    pub(super) async fn replace(
        &self,
        spec: SandboxSpec,
        request: Request,
        grace: Option<Duration>,
        ready: Duration,
    ) -> Result<()> {
        self.prepare().await?;
        let volumes = self.engine.new_volumes(&spec).await?;
        self.change(Durability::Intent, |record| {
            let other = Generation::plan(record.next_serial(), spec.clone());
            let (was_alive, was_desired) = (record.any_workload_alive(), record.desired);
            let mut pending = Pending::new(request.clone(), grace, record.run);
            pending.swap = Some(Swap { stage: Stage::Old, other, was_alive, was_desired });
            pending.volumes.clone_from(&volumes);
            record.pending = Some(pending);
        })
        .await?;

        match self.try_new(&request, grace, ready).await {
            Ok(()) => {
                self.commit().await?;
                let swept = self.sweep().await;
                swept.map_err(|error| {
                    error.context("the replace is committed, but the old container remains")
                })
            }
            Err(error) => {
                match self.roll_back().await {
                    Ok(()) => Err(error.context("the replace was rolled back")),
                    Err(stuck) => Err(stuck
                        .context(format!("the replace failed ({error}), and so did its rollback"))),
                }
            }
        }
    }

    async fn try_new(
        &self,
        request: &Request,
        grace: Option<Duration>,
        ready: Duration,
    ) -> Result<()> {
        self.build(|record| Some(&mut record.swap_mut()?.other)).await?;
        self.look().await?;
        self.halt(request, grace).await?;
        if !self.await_agreement().await? {
            self.refit().await?;
        }
        self.change(Durability::Intent, |record| {
            (record.desired, record.backoff) = (Desired::Running, None);
            exchange(record, Stage::Trial);
        })
        .await?;
        self.launch().await?;
        self.await_ready(ready).await
    }

    /// Waits until the current generation has shown that it works. Each look checks its labels.
    async fn await_ready(&self, limit: Duration) -> Result<()> {
        let deadline = Instant::now() + limit;
        loop {
            self.engine.run_due_probes(&self.id).await?;
            self.look().await?;
            self.engine.settle(&self.id).await?;
            let record = self.check().await?;
            require_answer(&record)?;
            let status = published(&record)?;
            let now = self.engine.clock.now();
            let tried = record.current.workloads().all(|member| {
                let probed =
                    record.current.container_spec(member).is_some_and(|c| c.readiness.is_some());
                probed
                    || member
                        .alive()
                        .is_some_and(|life| now.since(life.born) >= signed(TRIAL.min(limit / 2)))
            });
            if status.ready && tried {
                return Ok(());
            }
            let why = match (&status.exit, status.conditions.first()) {
                _ if status.phase == Phase::Running && Instant::now() < deadline => None,
                (Some(exit), _) => {
                    let code = exit.code.map(|code| format!(", code {code}")).unwrap_or_default();
                    Some(format!("{} ended at once ({}{code})", exit.container, exit.cause))
                }
                (None, Some(condition)) => Some(condition.message.clone()),
                (None, None) => Some(format!("it was not ready within {limit:?}")),
            };
            if let Some(why) = why {
                return Err(Error::new(
                    ErrorKind::StartFailed,
                    format!("the new container does not work: {why}"),
                ));
            }
            tokio::time::sleep(TRIAL_POLL).await;
        }
    }

    async fn commit(&self) -> Result<()> {
        self.amend(Durability::Intent, |pending| {
            pending.swap.iter_mut().for_each(|swap| swap.stage = Stage::Committed);
            pending.volumes.clear();
        })
        .await
    }

    async fn roll_back(&self) -> Result<()> {
        let Some(pending) = self.look().await?.pending.clone() else { return Ok(()) };
        let Some(swap) = pending.swap else { return Ok(()) };
        if swap.stage == Stage::Trial {
            self.halt(&pending.request, pending.grace).await?;
            self.change(Durability::Intent, |record| exchange(record, Stage::Old)).await?;
        }
        self.change(Durability::Intent, |record| record.desired = swap.was_desired).await?;
        self.tidy(&pending.volumes).await?;

        // An old task that was told to stop is going to, so its stop is seen through first.
        let record = self.look().await?;
        let lives = record.members().iter().filter_map(|member| member.life.as_ref());
        let began = record.swap().map_or(0, |swap| swap.other.number);
        if lives.flat_map(|life| &life.asks).any(|ask| ask.stops && ask.serial > began) {
            self.halt(&pending.request, pending.grace).await?;
        }
        let relaunch = swap.was_alive && !self.check().await?.any_workload_alive();
        let outcome = if relaunch { self.launch().await } else { Ok(()) };
        if !outcome.as_ref().is_err_and(Error::is_retryable) {
            self.change(Durability::Intent, |record| record.pending = None).await?;
        }
        outcome
    }

    /// Ends a replace that its driver abandoned: forwards if the new containers work already.
    pub(super) async fn resolve_swap(&self) -> Result<()> {
        let record = self.check().await?;
        let works = match record.swap().map(|swap| swap.stage) {
            Some(Stage::Trial) => {
                // The trial may have run for days, so its volumes may hold somebody's work.
                self.amend(Durability::Intent, |pending| pending.volumes.clear()).await?;
                record.any_workload_alive()
                    && match self.freeze(false).await.and(self.await_ready(TRIAL * 2).await) {
                        Err(error) if error.kind() == ErrorKind::StartFailed => false,
                        tried => tried.map(|()| true)?,
                    }
            }
            stage => stage == Some(Stage::Committed),
        };
        if !works {
            return self.roll_back().await;
        }
        self.commit().await?;
        self.tidy(&[]).await
    }
}

/// Makes the other generation the current one.
fn exchange(record: &mut Record, stage: Stage) {
    if let Some(swap) = record.pending.as_mut().and_then(|pending| pending.swap.as_mut()) {
        std::mem::swap(&mut record.current, &mut swap.other);
        swap.stage = stage;
    }
}
