//! Restart policies and expiries, applied over any driver.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join;
use sandbox_driver_api::{
    Backoff, Error, ErrorKind, Event, RecoverOptions, Result, SandboxDriver, Status,
    SupervisorOptions, Timestamp, WatchOptions, limits,
};
use tokio::task::{AbortHandle, JoinSet};

use crate::config::FOREVER;
use crate::telemetry;

/// How long to wait before trying again after the driver itself failed.
const RETRY: Duration = Duration::from_secs(1);
/// How often a deadline is asked about again, since a timer does not follow a step of the clock.
const RECHECK: Duration = Duration::from_secs(60);

/// Recovers sandboxes as their [`RestartPolicy`](sandbox_driver_api::RestartPolicy) asks, ends those
/// that have expired, and finishes operations that a dead driver abandoned.
///
/// It keeps no state of its own: the backoff is in each status, and every step names the id and
/// the revision that it was decided on. So it can be restarted at any time, and several can
/// share a store.
///
/// ```no_run
/// # use std::sync::Arc;
/// # fn supervise(driver: Arc<dyn sandbox_driver_api::SandboxDriver>) {
/// tokio::spawn(sandbox_driver_core::Supervisor::new(driver).run());
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Supervisor {
    driver: Arc<dyn SandboxDriver>,
    first_delay: Duration,
    max_delay: Duration,
    reset_after: Duration,
    grace: Option<Duration>,
}

impl Supervisor {
    /// A supervisor whose delay doubles from 500 ms to 60 s, and starts over after a run of 60 s.
    pub fn new(driver: Arc<dyn SandboxDriver>) -> Self {
        let minute = Duration::from_secs(60);
        let first_delay = Duration::from_millis(500);
        Self { driver, first_delay, max_delay: minute, reset_after: minute, grace: None }
    }

    /// Sets the first and the longest delay. Each delay is cut by up to a quarter, at random.
    #[must_use]
    pub fn backoff(mut self, first: Duration, max: Duration) -> Self {
        (self.first_delay, self.max_delay) = (first, max.min(FOREVER));
        self
    }

    /// Sets how long a run must last for the delay to start over.
    #[must_use]
    pub fn reset_after(mut self, lasted: Duration) -> Self {
        self.reset_after = lasted;
        self
    }

    /// Sets the grace period for what is still alive in a degraded sandbox, up to 7 days.
    #[must_use]
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = Some(grace.min(limits::LONGEST_WAIT));
        self
    }

    /// Supervises until the future is dropped. If the driver's watch ends first, this fails with the
    /// reason, and logs that as an error for a caller who spawned it and does not look.
    pub async fn run(self) -> Result<()> {
        let error = self.supervise().await.context("the supervisor has stopped");
        tracing::error!(%error, "no restart policy or expiry is applied any more");
        Err(error)
    }

    async fn supervise(&self) -> Error {
        let mut events =
            match self.driver.watch_with(WatchOptions::default().supervising(true)).await {
                Ok(events) => events,
                Err(error) => return error,
            };
        let mut failure = None;
        let mut tasks = JoinSet::new();
        let mut plans: HashMap<String, (AbortHandle, tokio::sync::watch::Sender<Status>)> =
            HashMap::new();
        loop {
            let event = tokio::select! {
                event = events.next() => event,
                Some(ended) = tasks.join_next() => match ended {
                    Err(error) if error.is_panic() => {
                        return Error::runtime(format!("it could not act on a sandbox: {error}"));
                    }
                    _ => continue,
                },
            };
            let Some(event) = event else { return failure.unwrap_or_else(Error::watch_ended) };
            failure = event.as_ref().err().cloned();
            match event {
                Ok(Event::Status { status, .. }) => match plans.get(&status.name) {
                    Some((_, latest)) => _ = latest.send_replace(*status),
                    None => {
                        let name = status.name.clone();
                        let (latest, statuses) = tokio::sync::watch::channel(*status);
                        let work = join(
                            self.clone().expire(statuses.clone()),
                            self.clone().follow(statuses),
                        );
                        plans.insert(name, (tasks.spawn(work), latest));
                    }
                },
                Ok(Event::Deleted(deleted)) => {
                    plans.remove(&deleted.name).iter().for_each(|(task, _)| task.abort())
                }
                Ok(_) => {}
                Err(error) => tracing::warn!(%error, "the supervisor may be missing changes"),
            }
        }
    }

    /// Acts on one sandbox's latest status, one step at a time.
    async fn follow(self, mut statuses: tokio::sync::watch::Receiver<Status>) {
        loop {
            let status = statuses.borrow_and_update().clone();
            let stepped = match self.due_in(&status) {
                Some(delay) if tokio::time::timeout(delay, statuses.changed()).await.is_ok() => {
                    continue;
                }
                Some(_) => self.recover(&status).await,
                None => self.plan(&status).await,
            };
            match stepped {
                Err(error) => {
                    if error.kind() != ErrorKind::Conflict {
                        tracing::warn!(sandbox = status.name, %error, "the supervisor could not act");
                    }
                    // A failed `finish` changes the status itself, so that is no reason to go on.
                    if status.operation.is_some() {
                        tokio::time::sleep(RETRY).await;
                    } else {
                        let _ = tokio::time::timeout(RETRY, statuses.changed()).await;
                    }
                }
                Ok(()) if statuses.changed().await.is_err() => return,
                Ok(()) => {}
            }
        }
    }

    /// Carries out one sandbox's expiry. The driver says how long is left, since its clock decides.
    async fn expire(self, mut statuses: tokio::sync::watch::Receiver<Status>) {
        loop {
            let Ok(status) = statuses
                .wait_for(|status| status.expires_at.is_some())
                .await
                .map(|own| own.clone())
            else {
                return;
            };
            let options = SupervisorOptions::default().if_id(status.id.clone());
            let pause = match self.driver.expire(&status.name, options).await {
                Ok(left) => left.map_or(RECHECK, |left| left.min(RECHECK)),
                Err(error) => {
                    tracing::warn!(sandbox = status.name, %error, "the supervisor could not end it");
                    tokio::time::sleep(RETRY).await;
                    continue;
                }
            };
            let moved = statuses.wait_for(|now| {
                (&now.id, now.expires_at, now.run) != (&status.id, status.expires_at, status.run)
            });
            if tokio::time::timeout(pause, moved).await.is_ok_and(|seen| seen.is_err()) {
                return;
            }
        }
    }

    fn wants_recovery(status: &Status) -> bool {
        status.operation.is_none() && status.restart.applies(status)
    }

    /// How long until the restart that is scheduled, if one is and it is still wanted.
    fn due_in(&self, status: &Status) -> Option<Duration> {
        let backoff = status.backoff.filter(|_| Self::wants_recovery(status))?;
        let left = backoff.next_at?.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        // A wall clock that was set back must not put it off.
        Some(self.delay(backoff.attempt).min(left))
    }

    fn delay(&self, attempt: u32) -> Duration {
        let doubled =
            self.first_delay.saturating_mul(2_u32.saturating_pow(attempt.saturating_sub(1)));
        doubled.min(self.max_delay)
    }

    /// Finishes an abandoned operation, or schedules the next restart.
    async fn plan(&self, status: &Status) -> Result<()> {
        let options = SupervisorOptions::default().if_id(status.id.clone());
        if status.operation.is_some_and(|operation| operation.abandoned) {
            let reachable = !status.has(sandbox_driver_api::ConditionKind::RuntimeUnreachable);
            return if reachable {
                self.driver.finish_with(&status.name, options).await
            } else {
                Ok(())
            };
        }
        if !Self::wants_recovery(status) {
            return Ok(());
        }
        let now = Timestamp::now();
        let ended = status.exit.as_ref().map_or(now, |exit| exit.at);
        let lasted = status.started_at.map(|started| ended.duration_since(started).unsigned_abs());
        // A restart that could not start anything leaves the old run showing, however long it was.
        let healthy =
            |backoff: &Backoff| backoff.run < status.run && lasted >= Some(self.reset_after);
        let attempt =
            status.backoff.filter(|b| !healthy(b)).map_or(1, |b| b.attempt.saturating_add(1));
        let delay = self.delay(attempt).mul_f64(1.0 - fastrand::f64() / 4.0);
        let backoff =
            Backoff::new(status.run, attempt, now.checked_add(delay).unwrap_or(Timestamp::MAX));
        self.driver
            .set_backoff_with(&status.name, status.revision, backoff, options)
            .await
            .map(drop)
    }

    async fn recover(&self, status: &Status) -> Result<()> {
        let reason = format!("restart policy {}", status.restart);
        let mut options = RecoverOptions::default().reason(reason).if_revision(status.revision);
        (options.grace, options.if_id) = (self.grace, Some(status.id.clone()));
        let recovered = self.driver.recover(&status.name, options).await;
        let failure = recovered.as_ref().err().map(|error| error.kind());
        if failure != Some(ErrorKind::Conflict) {
            telemetry::recovery(failure);
        }
        recovered.map(drop)
    }
}
