//! Moving a sandbox to a new spec, and back if that does not work.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{
    Desired, Error, ErrorKind, LogOptions, Request, Result, Rollback, SandboxSpec,
};
use sandbox_driver_core::parts::Excerpt;
use tokio::time::Instant;

use super::launch::{Launch, is_hopeless, start_error};
use super::lease::Op;
use crate::driver::transfer::{open_log, silent_node};
use crate::model::{Attempt, Record, Replacement, Stage, Step};

/// A workload with no readiness probe must stay up for 1 s, and its kubelet looks once a second.
const TRIAL: Duration = Duration::from_millis(2500);
/// The pause before a Pod that a quota kept out is tried again.
const RETRY: Duration = Duration::from_secs(1);
const LAST_LINES: u64 = 10;
const LAST_BYTES: usize = 2048;

fn set_step(record: &mut Record, step: Step) {
    let replacement = record.pending.as_mut().and_then(|pending| pending.replacement.as_mut());
    replacement.into_iter().for_each(|own| own.step = step);
}

impl Op {
    /// Makes the next generation's objects while the old run goes on, and then asks that to end.
    pub(super) async fn prepare(&self, spec: &SandboxSpec) -> Result<()> {
        let (stored, pending) = self.check()?;
        let Some(Replacement { next, grace, .. }) = &pending.replacement else { return Ok(()) };
        self.parts.provide(&stored, next, spec).await?;
        self.parts.preflight(&stored, next).await?;
        let switch = |record: &mut Record| {
            set_step(record, Step::Switching);
            record.ask_to_end(&pending.request, *grace, Timestamp::now());
            record.want_running(Timestamp::now());
            Ok(())
        };
        self.change(switch).await.map(drop)
    }

    /// Goes on from the stored step. One that was still being prepared has changed nothing.
    pub(super) async fn replace(&self) -> Result<()> {
        let pending = self.check()?.1;
        let Some(plan) = &pending.replacement else { return Ok(()) };
        let failure = match plan.step {
            Step::Preparing => return Ok(()),
            Step::RollingBack => return self.roll_back(plan).await,
            Step::Switching => match self.try_out(plan.ready_timeout).await {
                Ok(Ok(())) => return self.commit().await,
                Err(error) if error.is_retryable() => return Err(error),
                Ok(Err(failure)) | Err(failure) => failure,
            },
        };
        let output = self.last_lines(plan).await.unwrap_or_default();
        self.begin_rollback(&pending.request, plan, (&failure, &output)).await?;
        self.roll_back(plan)
            .await
            .map_err(|error| error.context(format!("{failure}, and going back has failed too")))?;
        let lines: String = output.iter().map(|line| format!("\n  {line}")).collect();
        let told = if lines.is_empty() { "" } else { "; its last lines:" };
        Err(Error::new(failure.kind(), format!("{failure}{told}{lines}")))
    }

    /// The inner error says why the new Pod is no good.
    async fn try_out(&self, patience: Duration) -> Result<Result<()>> {
        let (observer, sandbox) = (&self.parts.observer, &self.sandbox);
        let mut launch = self.launch().await?;
        let deadline = Instant::now() + patience;
        let left = || deadline.saturating_duration_since(Instant::now());
        let has_failed = |record: &Record| self.trouble(record).map(Err);
        while launch == Launch::Blocked && !left().is_zero() {
            if let Some(failed) = observer.until(sandbox, RETRY, has_failed).await? {
                return Ok(failed);
            }
            launch = self.launch().await?;
        }
        let has_started = |record: &Record| {
            has_failed(record)
                .or(record.active().filter(|own| !own.has(Stage::Waiting)).map(|_| Ok(())))
        };
        let is_ready =
            |record: &Record| has_failed(record).or(record.status().ready.then_some(Ok(())));
        let mut verdict = observer.until(sandbox, left(), has_started).await?;
        let (started, stored) = (Instant::now(), self.check()?.0);
        if matches!(verdict, Some(Ok(()))) {
            self.parts.prober.start(&stored);
            verdict = observer.until(sandbox, left(), is_ready).await?;
        }
        if matches!(verdict, Some(Ok(())))
            && stored.record.shown().workloads.iter().any(|own| !own.has_readiness)
        {
            verdict = observer
                .until(sandbox, TRIAL.saturating_sub(started.elapsed()), has_failed)
                .await?
                .or(verdict);
        }
        let record = self.check()?.0.record;
        if let Some(attempt) = record.attempt.as_ref().filter(|own| own.silence.is_some()) {
            return Err(silent_node(&sandbox.name, attempt).with_outcome_unknown());
        }
        Ok(verdict.unwrap_or_else(|| {
            let why: String =
                record.status().conditions.iter().map(|own| format!("; {}", own.message)).collect();
            let message = format!(
                "the new containers of {} were not ready within {patience:?}{why}",
                sandbox.name
            );
            Err(Error::new(ErrorKind::StartFailed, message))
        }))
    }

    /// What shows that the new Pod will not become ready.
    fn trouble(&self, record: &Record) -> Option<Error> {
        let attempt = record.attempt.as_ref()?;
        if let Some(exit) = attempt.tasks.iter().find_map(|task| task.exit.as_ref()) {
            let code = exit.code.map(|code| format!(", with code {code}")).unwrap_or_default();
            let message = format!(
                "the new container {} of {} ended: {}{code}",
                exit.container, record.name, exit.cause
            );
            return Some(Error::new(ErrorKind::StartFailed, message));
        }
        let is_stuck = is_hopeless(attempt) || attempt.obstacle().is_some_and(|why| !why.may_pass);
        (is_stuck || attempt.is_stopping()).then(|| start_error(&self.sandbox, attempt))
    }

    /// The end of the log of the workload that failed its trial.
    async fn last_lines(&self, plan: &Replacement) -> Result<Vec<String>> {
        let record = self.check()?.0.record;
        let is_new = |own: &&Attempt| own.generation.key == plan.next.key;
        let tasks = record
            .attempt
            .iter()
            .filter(is_new)
            .flat_map(|own| own.tasks.iter().zip(&own.generation.workloads));
        let culprit = tasks
            .min_by_key(|(task, _)| (task.stage != Stage::Ended, task.readiness.answer.is_none()));
        let Some((_, workload)) = culprit else { return Ok(Vec::new()) };
        let (mut said, options) = (
            Excerpt::new(LAST_BYTES),
            LogOptions::default().container(&workload.name).tail(LAST_LINES),
        );
        let reading =
            async { said.read(open_log(&self.parts.observer, &record.name, options).await?).await };
        let _ = tokio::time::timeout(self.parts.options.read_timeout, reading).await;
        Ok(said.lines())
    }

    async fn commit(&self) -> Result<()> {
        let mut next = Record::clone(&self.check()?.0.record);
        let labels = self.parts.records.spec(next.wanted()).await?.labels;
        let commit = |record: &mut Record| {
            let Some(plan) = record.pending.as_mut().and_then(|pending| pending.replacement.take())
            else {
                return Ok(());
            };
            let old = std::mem::replace(&mut record.current, plan.next);
            if old.ttl != record.current.ttl {
                record.lifetime.renew(record.current.ttl, Timestamp::now());
            }
            record.touch(Timestamp::now());
            record.retired.push(old);
            (record.labels, record.rollback) = (labels.clone(), None);
            Ok(())
        };
        self.change(commit).await.map(drop)
    }

    async fn begin_rollback(
        &self,
        request: &Request,
        plan: &Replacement,
        (why, output): (&Error, &[String]),
    ) -> Result<()> {
        let begin = |record: &mut Record| {
            set_step(record, Step::RollingBack);
            record.ask_to_end(request, plan.grace, Timestamp::now());
            let mut rollback = Rollback::new(Timestamp::now(), record.run, why.message());
            rollback.output = output.to_vec();
            record.rollback = Some(rollback);
            if record.desired == Desired::Running {
                record.desired = plan.was_desired;
            }
            Ok(())
        };
        self.change(begin).await.map(drop)
    }

    async fn roll_back(&self, plan: &Replacement) -> Result<()> {
        let record = self.check()?.0.record;
        if plan.was_alive && record.desired == Desired::Running {
            return match self.launch().await? {
                Launch::Released => {
                    self.parts
                        .await_start(&self.sandbox, self.parts.options.operation_timeout)
                        .await
                }
                Launch::Blocked => {
                    // What is left is a start, which any other call may take the place of.
                    self.end().await?;
                    Err(Error::new(ErrorKind::Timeout, "the cluster keeps its old Pod out for now"))
                }
            };
        }
        self.clear().await?;
        let forget = |record: &mut Record| {
            record.attempt.take_if(|own| own.is_over());
            Ok(())
        };
        self.change(forget).await.map(drop)
    }
}
