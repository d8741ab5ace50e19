//! One operation at a time on each sandbox, across processes.
//!
//! An operation holds the sandbox's lease and renews it. Each of its writes checks the lease's
//! token, so one that was frozen and lost it commits nothing.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sandbox_driver_api::{Error, ErrorKind, Operation, Result, SandboxId, Status};
use tokio::time::Instant;
use tracing::Instrument;

use super::engine::{Engine, published};
use crate::clock::signed;
use crate::model::{Lease, Pending, Record};
use crate::store::Durability;
use crate::telemetry;

/// How often a waiting operation checks whether the lease has come free.
const QUEUE_POLL: Duration = Duration::from_millis(25);

/// An operation that holds a sandbox's lease.
#[derive(Clone)]
pub(super) struct Op {
    pub engine: Arc<Engine>,
    pub id: SandboxId,
    pub kind: Operation,
    pub token: u64,
    pub effects: Arc<Effects>,
}

/// What an operation has asked the runtime to do, in case it turns out to have done so late.
#[derive(Default)]
pub(super) struct Effects {
    pub signalled: AtomicBool,
    pub started: AtomicBool,
    /// Whether it has started, frozen, thawed or removed a container of the sandbox.
    pub changed: AtomicBool,
    /// Whether it removed the sandbox's record.
    pub removed: AtomicBool,
}

impl Effects {
    /// Whether the sandbox may be other than it was. What was made and removed again is no change.
    fn may_show(&self) -> bool {
        self.signalled.load(Ordering::Relaxed) || self.changed.load(Ordering::Relaxed)
    }
}

impl Engine {
    /// Runs `body` under the named sandbox's lease and a deadline, and returns the status after.
    pub(super) async fn operate<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        kind: Operation,
        extra_time: Duration,
        body: impl FnOnce(Op) -> F + Send + 'static,
    ) -> Result<Status> {
        let id = self.operate_quietly(name, kind, extra_time, body).await?;
        published(&*self.store.get(&id)?)
    }

    /// The same, for operations after which there may be no status.
    pub(super) async fn operate_quietly<F: Future<Output = Result<()>> + Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        kind: Operation,
        extra_time: Duration,
        body: impl FnOnce(Op) -> F + Send + 'static,
    ) -> Result<SandboxId> {
        let record = self.find(name).await?;
        let inherited = record.pending.as_ref().map_or(Duration::ZERO, |pending| {
            let trial = pending.swap.as_ref().map(|swap| swap.ready_timeout).unwrap_or_default();
            super::longest_grace(&record.current.spec, pending.grace) + trial
        });
        let deadline = Instant::now() + self.config.operation_timeout + extra_time + inherited;
        let (engine, id) = (self.clone(), record.id.clone());
        self.measured(name, kind, async move {
            engine.acquire(&id, kind, deadline).await?.run(deadline, body).await?;
            Ok(id)
        })
        .await
    }

    /// Runs an operation detached from its caller, in a span, and records how long it took.
    pub(super) async fn measured<T: Send + 'static>(
        &self,
        name: &str,
        kind: Operation,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let span = tracing::info_span!("operation", %kind, sandbox = name);
        let timed = async move {
            let began = Instant::now();
            let result = operation.await;
            telemetry::operation(kind, began.elapsed(), result.as_ref().err().map(Error::kind));
            result
        };
        self.detached(timed.instrument(span)).await
    }

    /// The record's lease, if its holder is dead or has stopped renewing it.
    pub(super) async fn lapsed_lease(&self, record: &Record) -> Result<Option<Lease>> {
        let Some(lease) = &record.lease else { return Ok(None) };
        let expired = self.clock.now().since(lease.renewed) > signed(lease.ttl);
        Ok((expired || !self.store.is_present(&lease.holder).await?).then(|| lease.clone()))
    }

    pub(super) fn grant(&self, record: &mut Record, holder: &str) -> u64 {
        let (token, ttl) = (record.next_serial(), self.config.lease_ttl);
        record.lease =
            Some(Lease { holder: holder.to_owned(), token, renewed: self.clock.now(), ttl });
        token
    }

    pub(super) async fn acquire(
        self: &Arc<Self>,
        id: &SandboxId,
        kind: Operation,
        deadline: Instant,
    ) -> Result<Op> {
        let holder = self.store.holder().await?;
        loop {
            let record = self.store.get(id)?;
            let lapsed = self.lapsed_lease(&record).await?;
            let granted = self.change(id, Durability::Lease, |record| {
                record.revoke(lapsed.as_ref());
                Ok(record.lease.is_none().then(|| self.grant(record, &holder)))
            });
            if let (Some(token), _) = granted.await? {
                return Ok(Op {
                    engine: self.clone(),
                    id: id.clone(),
                    kind,
                    token,
                    effects: Arc::default(),
                });
            }
            if Instant::now() >= deadline {
                let other =
                    record.pending.as_ref().map_or("operation", |p| p.request.operation.as_str());
                let message = format!("{} is busy with another {other}", record.name());
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            tokio::time::sleep(QUEUE_POLL).await;
            self.store.sync().await?;
        }
    }
}

impl Op {
    /// Runs `body`, gives the lease back, and repairs any late call if the lease was lost. Then it
    /// frees what the backend had reserved for containers that are gone.
    pub(super) async fn run<F: Future<Output = Result<()>>>(
        self,
        deadline: Instant,
        body: impl FnOnce(Self) -> F,
    ) -> Result<()> {
        let (result, kept) = self.clone().attempt(deadline, body).await;
        if !kept {
            let deadline = Instant::now() + self.engine.config.operation_timeout;
            let effects = self.effects.clone();
            let repaired = match self.engine.acquire(&self.id, self.kind, deadline).await {
                Ok(op) => {
                    op.attempt(deadline, |op| async move { op.repair(&effects).await }).await.0
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    self.engine.remove_containers(&self.id, |_| true).await
                }
                Err(error) => Err(error),
            };
            super::engine::log_failure(&self.id, repaired);
        }
        if !result.as_ref().is_err_and(Error::is_retryable) && self.kind != Operation::Stop {
            let own = (crate::labels::SANDBOX, self.id.as_str());
            let freed = self.engine.cancel_spare_reservations(own, false).await;
            super::engine::log_failure(&self.id, freed);
        }
        result.map_err(|e| if self.effects.may_show() { e.with_outcome_unknown() } else { e })
    }

    /// Returns the result, and whether the lease was held to the end.
    async fn attempt<F: Future<Output = Result<()>>>(
        self,
        deadline: Instant,
        body: impl FnOnce(Self) -> F,
    ) -> (Result<()>, bool) {
        let work = tokio::time::timeout_at(deadline, Box::pin(body(self.clone())));
        let result = tokio::select! {
            outcome = work => outcome.unwrap_or_else(|_| {
                let message = format!("{} did not finish before its deadline", self.kind);
                Err(Error::new(ErrorKind::Timeout, message).with_outcome_unknown())
            }),
            never = self.heartbeat() => match never {},
        };
        let unfinished =
            result.as_ref().err().map(|e| e.is_retryable() || e.kind() == ErrorKind::Store);
        let released = self.change(Durability::Observation, |record| {
            record.lease = None;
            if let Some(pending) = record.pending.as_mut().filter(|pending| !pending.abandoned) {
                let leaves_containers = pending.swap.is_some()
                    || matches!(pending.request.operation, Operation::Create | Operation::Delete);
                pending.abandoned =
                    unfinished.is_some_and(|retryable| retryable || leaves_containers);
                record.pending.take_if(|pending| !pending.abandoned);
            }
        });
        match released.await {
            Ok(()) => (result, true),
            Err(error) if error.kind() == ErrorKind::Store => (result.and(Err(error)), true),
            // The operation itself deleted the sandbox, or found that it was to be deleted.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && self.effects.removed.load(Ordering::Relaxed) =>
            {
                (result, true)
            }
            Err(error) => (result.and(Err(error)), false),
        }
    }

    /// Renews the lease. A loss is left to the operation's next write: a call that is under way
    /// must be seen to its end, or it could not be repaired.
    async fn heartbeat(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(self.engine.config.lease_ttl / 4).await;
            let renewed = self.change(Durability::Lease, |record| {
                if let Some(lease) = &mut record.lease {
                    lease.renewed = self.engine.clock.now();
                }
            });
            if let Err(error) = renewed.await {
                tracing::debug!(%error, "the lease was not renewed");
            }
        }
    }

    /// Changes the record, if the lease is still this operation's.
    pub(super) async fn change<T>(
        &self,
        durability: Durability,
        mut change: impl FnMut(&mut Record) -> T,
    ) -> Result<T> {
        let guarded = |record: &mut Record| {
            self.holds(record)?;
            Ok(change(record))
        };
        Ok(self.engine.change(&self.id, durability, guarded).await?.0)
    }

    /// The record, if the lease is still this operation's. Call it before acting on the runtime.
    pub(super) async fn check(&self) -> Result<Arc<Record>> {
        self.engine.store.sync().await?;
        let record = self.engine.store.get(&self.id)?;
        self.holds(&record)?;
        Ok(record)
    }

    pub(super) fn holds(&self, record: &Record) -> Result<()> {
        match &record.lease {
            Some(lease) if lease.token == self.token => Ok(()),
            _ => Err(self.lost(record.name())),
        }
    }

    pub(super) fn lost(&self, name: &str) -> Error {
        let message = format!("this {} was too slow, and lost its lease on {name}", self.kind);
        Error::new(ErrorKind::Conflict, message).with_outcome_unknown()
    }

    /// Looks at the sandbox, and fails unless the runtime answers.
    pub(super) async fn look(&self) -> Result<Arc<Record>> {
        let record = self.engine.look(&self.id).await?;
        self.holds(&record)?;
        super::engine::require_answer(&record)?;
        Ok(record)
    }

    /// Changes the pending operation, if there is one.
    pub(super) async fn amend(
        &self,
        durability: Durability,
        change: impl Fn(&mut Pending),
    ) -> Result<()> {
        self.change(durability, |record| record.pending.iter_mut().for_each(&change)).await
    }
}
