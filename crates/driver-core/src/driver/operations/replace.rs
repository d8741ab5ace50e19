//! Replace, as a transaction. Its [`Stage`] is on disk before each step that depends on it, so
//! that any driver can finish it or roll it back.

use std::time::Duration;

use sandbox_driver_api::{
    Capability, Desired, Error, ErrorKind, LogOptions, Phase, Request, Result, Rollback,
    SandboxSpec,
};
use tokio::time::Instant;

use super::lease::Op;
use crate::clock::signed;
use crate::driver::records::{log_failure, published, require_answer};
use crate::model::deadlines::{PROGRESS_POLL, trial_left, trial_uptime};
use crate::model::{Generation, Member, Pending, Record, Stage, Swap};
use crate::parts::Excerpt;
use crate::store::Durability;

/// How much of a failed container's output is kept.
const LAST_LINES: u64 = 10;
const LAST_BYTES: usize = 2048;

impl Op {
    pub(super) async fn replace(
        &self,
        spec: SandboxSpec,
        request: Request,
        grace: Option<Duration>,
        ready: Duration,
    ) -> Result<()> {
        self.prepare().await?;
        let volumes = self.parts.volumes.claim(&spec).await?;
        self.change(Durability::Intent, |record| {
            let other = Generation::plan(record.next_serial(), spec.clone());
            record.has_egress_rules |= Generation::needs_egress_rules(&spec);
            record.revive(self.parts.records.now().wall);
            let (was_alive, was_desired) = (record.any_workload_alive(), record.desired);
            let mut pending = Pending::new(request.clone(), grace, record.run);
            pending.swap = Some(Swap {
                stage: Stage::Old,
                other,
                was_alive,
                was_desired,
                ready_timeout: ready,
                failed: false,
            });
            pending.volumes.clone_from(&volumes);
            record.pending = Some(pending);
        })
        .await?;

        match self.try_new(&request, grace, ready).await {
            Ok(()) => {
                self.commit().await?;
                let swept = self.sweep().await;
                self.release_guest_volumes().await;
                swept.map_err(|error| {
                    error.context("the replace is committed, but the old container remains")
                })
            }
            Err(error) => {
                let error = self.record_failure(error).await;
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
        let record = self.observe().await?;
        if let Some(swap) = record.swap().filter(|_| record.any_workload_alive()) {
            self.check_generation(&swap.other).await?;
            // A rollback needs them.
            self.parts.files.restore(&self.id, &record.current).await?;
        }
        self.halt(request, grace).await?;
        self.recreate_if_stuck().await?;
        self.carry_over_volumes().await?;
        self.change(Durability::Intent, |record| {
            (record.desired, record.backoff) = (Desired::Running, None);
            exchange(record, Stage::Trial);
            record.touch(self.parts.records.now().wall);
        })
        .await?;
        self.launch().await?;
        self.await_ready(ready, ready).await
    }

    /// Waits until the current generation has shown that it works. Each round checks its labels.
    async fn await_ready(&self, limit: Duration, left: Duration) -> Result<()> {
        let deadline = Instant::now() + left;
        loop {
            self.parts.prober.run_due(&self.id).await?;
            self.observe().await?;
            self.parts.observer.settle(&self.id).await?;
            let record = self.check().await?;
            require_answer(&record)?;
            let status = published(&record)?;
            let now = self.parts.records.now();
            let tried = record.current.workloads().all(|member| {
                let probed =
                    record.current.container_spec(member).is_some_and(|c| c.readiness.is_some());
                probed
                    || member
                        .alive()
                        .is_some_and(|task| now.since(task.born) >= signed(trial_uptime(limit)))
            });
            if status.ready && tried {
                return Ok(());
            }
            let ended = status.containers.iter().find_map(|container| container.exit.as_ref());
            let fault = status.conditions.iter().find(|condition| condition.kind.degrades());
            let why = match (status.exit.as_ref().or(ended), fault) {
                _ if status.phase == Phase::Running && Instant::now() < deadline => None,
                (Some(exit), _) => record.anchor_exit().or_else(|| {
                    let code = exit.code.map(|code| format!(", code {code}")).unwrap_or_default();
                    Some(format!("{} ended at once ({}{code})", exit.container, exit.cause))
                }),
                (None, Some(condition)) => Some(condition.message.clone()),
                (None, None) => {
                    let answer = record.current.workloads().find_map(unready_answer);
                    let answer = answer.map(|answer| format!(" ({answer})")).unwrap_or_default();
                    Some(format!("it was not ready within {limit:?}{answer}"))
                }
            };
            if let Some(why) = why {
                return Err(Error::new(
                    ErrorKind::StartFailed,
                    format!("the new container does not work: {why}"),
                ));
            }
            tokio::time::sleep(PROGRESS_POLL).await;
        }
    }

    /// Stores why the replace failed, and adds the new container's last lines to the error. The
    /// rollback is about to remove them with it.
    async fn record_failure(&self, error: Error) -> Error {
        let output = log_failure(&self.id, self.last_lines().await).unwrap_or_default();
        let noted = self.change(Durability::Intent, |record| {
            let mut rollback =
                Rollback::new(self.parts.records.now().wall, record.run, error.message());
            rollback.output.clone_from(&output);
            record.rollback = Some(rollback);
            record.swap_mut().into_iter().for_each(|swap| swap.failed = true);
        });
        log_failure(&self.id, noted.await);
        if output.is_empty() || error.kind() != ErrorKind::StartFailed {
            return error;
        }
        Error::new(error.kind(), format!("{error}; its last lines:\n  {}", output.join("\n  ")))
    }

    /// The end of the log of the workload that failed its trial.
    async fn last_lines(&self) -> Result<Vec<String>> {
        let (record, parts) = (self.check().await?, &self.parts);
        let on_trial = record.may_roll_back();
        let workloads = record.current.workloads().filter(|member| member.task.is_some());
        let culprit = workloads.min_by_key(|m| (m.alive().is_some(), unready_answer(m).is_none()));
        let container = culprit.and_then(|member| member.container.as_ref());
        let Some(container) = container.filter(|_| on_trial && parts.link.can(Capability::Logs))
        else {
            return Ok(Vec::new());
        };
        let (mut said, options) =
            (Excerpt::new(LAST_BYTES), LogOptions::default().tail(LAST_LINES));
        parts
            .link
            .query(async { said.read(parts.link.backend().logs(container, &options).await?).await })
            .await?;
        Ok(said.lines())
    }

    async fn commit(&self) -> Result<()> {
        self.change(Durability::Intent, |record| {
            let (now, ttl) = (self.parts.records.now().wall, record.current.spec.ttl);
            match record.committed().spec.ttl == ttl {
                true => _ = record.touch(now),
                false => record.renew(ttl, now),
            }
            record.rollback = None;
            record.swap_mut().into_iter().for_each(|swap| swap.stage = Stage::Committed);
            record.pending.iter_mut().for_each(|pending| pending.volumes.clear());
        })
        .await
    }

    async fn roll_back(&self) -> Result<()> {
        let Some(pending) = self.observe().await?.pending.clone() else { return Ok(()) };
        let Some(swap) = pending.swap else { return Ok(()) };
        if swap.stage == Stage::Trial {
            self.halt(&pending.request, pending.grace).await?;
            self.change(Durability::Intent, |record| exchange(record, Stage::Old)).await?;
        }
        self.change(Durability::Intent, |record| {
            record.desired = swap.was_desired;
            record.forget_spare_host_ports();
        })
        .await?;
        self.tidy(&pending.volumes).await?;

        // An old task that was told to stop is going to, so its stop is seen through first.
        let record = self.observe().await?;
        let tasks = record.members().iter().filter_map(|member| member.task.as_ref());
        let began = record.swap().map_or(0, |swap| swap.other.number);
        if tasks.flat_map(|task| &task.intents).any(|intent| intent.stops && intent.serial > began)
        {
            self.halt(&pending.request, pending.grace).await?;
        }
        let relaunch = swap.was_alive && !self.check().await?.any_workload_alive();
        let outcome = if relaunch { self.launch().await } else { Ok(()) };
        if !outcome.as_ref().is_err_and(Error::is_retryable) {
            self.change(Durability::Intent, |record| record.pending = None).await?;
        }
        outcome
    }

    /// Ends a replace that its driver abandoned: forwards if the new containers work in time.
    pub(super) async fn resolve_swap(&self) -> Result<()> {
        let record = self.check().await?;
        let cut_short = |why| Error::new(ErrorKind::StartFailed, why);
        let Some(swap) = record.swap() else { return Ok(()) };
        let tried = match swap.stage {
            Stage::Committed => Ok(()),
            Stage::Old => Err(cut_short("the old containers had not been replaced")),
            Stage::Trial => {
                // The trial may have run for days, so its volumes may hold somebody's work.
                self.amend(Durability::Intent, |pending| pending.volumes.clear()).await?;
                let tasks = record.current.workloads().filter_map(Member::alive);
                let now = self.parts.records.now();
                match tasks.map(|task| now.since(task.born).unsigned_abs()).min() {
                    None => Err(cut_short("the new container was not running")),
                    Some(age) => {
                        // A `stop` does not wait for what it is about to end.
                        let wanted = record.desired == Desired::Running;
                        let limit = if wanted { swap.ready_timeout } else { Duration::ZERO };
                        self.freeze(false).await?;
                        let left = trial_left(limit, age);
                        self.await_ready(limit.max(left), left).await
                    }
                }
            }
        };
        match tried {
            Err(error) if error.kind() == ErrorKind::StartFailed => {
                if !swap.failed {
                    self.record_failure(error.context("its caller was cut short")).await;
                }
                return self.roll_back().await;
            }
            tried => tried?,
        }
        self.commit().await?;
        self.tidy(&[]).await
    }
}

/// The last answer of a readiness probe that does not pass.
fn unready_answer(member: &Member) -> Option<&str> {
    member.alive()?.readiness.last_answer()
}

/// Makes the other generation the current one.
fn exchange(record: &mut Record, stage: Stage) {
    if let Some(swap) = record.pending.as_mut().and_then(|pending| pending.swap.as_mut()) {
        std::mem::swap(&mut record.current, &mut swap.other);
        swap.stage = stage;
    }
}
