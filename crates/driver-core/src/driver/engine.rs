//! The state that a driver's calls and background tasks share.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandbox_driver_api::{Error, ErrorKind, Result, SandboxId, Status};
use tokio::sync::OnceCell;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::holds::Holds;
use super::runtime::Runtime;
use super::tend::Tender;
use crate::backend::Backend;
use crate::clock::Clock;
use crate::model::Record;
use crate::store::{Durability, Store};
use crate::timeout::in_time;
use crate::witness::Kernel;
use crate::{DriverConfig, telemetry};

/// What a driver takes from the machine that it runs on, or from a simulation.
pub(crate) struct Host {
    pub store: Store,
    pub clock: Arc<dyn Clock>,
    pub kernel: Option<Arc<dyn Kernel>>,
}

pub(super) struct Engine {
    pub backend: Arc<dyn Backend>,
    pub config: DriverConfig,
    pub store: Store,
    pub clock: Arc<dyn Clock>,
    pub kernel: Option<Arc<dyn Kernel>>,
    pub runtime: Mutex<Arc<Runtime>>,
    pub holds: Mutex<Holds>,
    /// The sandboxes that a task is looking after.
    pub tenders: Mutex<HashMap<SandboxId, Tender>>,
    /// The sandboxes whose probes a task is running.
    pub probers: Mutex<HashSet<SandboxId>>,
    /// Set once the watch loop has looked at every sandbox.
    pub started: OnceCell<()>,
    pub watching: AtomicBool,
    /// Whether the event stream is connected, and nothing has been missed.
    pub continuous: AtomicBool,
    /// Whether the event stream is open at this instant.
    pub listening: AtomicBool,
    closed: CancellationToken,
}

impl Engine {
    pub(super) async fn open(
        backend: Arc<dyn Backend>,
        config: DriverConfig,
        host: Host,
    ) -> Result<Arc<Self>> {
        let intervals = [config.relist_interval, config.read_timeout, config.lease_ttl];
        if intervals.iter().any(Duration::is_zero) {
            return Err(Error::invalid(
                "relist_interval, read_timeout and lease_ttl must not be 0",
            ));
        }
        let config = config.bounded();
        telemetry::describe();
        let Host { store, clock, kernel } = host;
        let runtime = Runtime::open(&*backend, &store, &config).await?;
        Ok(Arc::new(Self {
            backend,
            config,
            store,
            clock,
            kernel,
            runtime: Mutex::new(Arc::new(runtime)),
            holds: Mutex::default(),
            tenders: Mutex::default(),
            probers: Mutex::default(),
            started: OnceCell::new(),
            watching: AtomicBool::new(false),
            continuous: AtomicBool::new(false),
            listening: AtomicBool::new(false),
            closed: CancellationToken::new(),
        }))
    }

    pub(super) fn close(&self) {
        self.closed.cancel();
        self.store.close();
    }

    /// Starts a task that ends, at the latest, when the driver is dropped.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let closed = self.closed.clone();
        let task = crate::freezer::subject_to(self.config.freezer.clone(), Box::pin(task));
        tokio::spawn(async move {
            tokio::select! {
                biased;
                () = closed.cancelled() => None,
                value = task => Some(value),
            }
        })
    }

    /// Runs `task` to its end even if the caller stops waiting for it.
    pub(super) async fn detached<T: Send + 'static>(
        &self,
        task: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        match self.spawn(task).await {
            Ok(Some(result)) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            _ => Err(Error::runtime("the driver was shut down").with_outcome_unknown()),
        }
    }

    /// Asks the runtime a question, which it must answer in time.
    pub(super) async fn query<T>(&self, question: impl Future<Output = Result<T>>) -> Result<T> {
        in_time(self.config.read_timeout, question).await
    }

    /// The record with this name, as every process last left it.
    pub(super) async fn find(&self, name: &str) -> Result<Arc<Record>> {
        self.store.sync().await?;
        self.store.named(name).ok_or_else(|| Error::no_such_sandbox(name))
    }

    /// Changes a record and publishes the result.
    pub(super) async fn change<T>(
        &self,
        id: &SandboxId,
        durability: Durability,
        mut change: impl FnMut(&mut Record) -> Result<T>,
    ) -> Result<(T, Arc<Record>)> {
        self.store
            .update(id, durability, |record| {
                record.check_clock(self.clock.now());
                let value = change(record)?;
                record.publish(self.clock.now());
                Ok(value)
            })
            .await
    }

    /// Records something that was seen, from a task that has nobody to report a failure to.
    pub(super) async fn note(&self, id: &SandboxId, mut note: impl FnMut(&mut Record)) {
        let noted = self.change(id, Durability::Observation, |record| {
            note(record);
            Ok(())
        });
        log_failure(id, noted.await);
    }

    /// Keeps looking until the record satisfies `done`. Returns whether it did within `limit`.
    pub(super) async fn until(
        self: &Arc<Self>,
        id: &SandboxId,
        limit: Duration,
        done: impl Fn(&Record) -> bool,
    ) -> Result<bool> {
        let deadline = Instant::now() + limit;
        let mut pause = Duration::from_millis(10);
        let mut next_look = Instant::now() + pause;
        let mut changes = self.store.changes();
        loop {
            if done(&*self.store.get(id)?) {
                return Ok(true);
            }
            if Instant::now() >= deadline {
                return Ok(false);
            }
            if tokio::time::timeout_at(next_look.min(deadline), changes.changed()).await.is_err() {
                self.nudge(id);
                pause = (pause * 3 / 2).min(Duration::from_millis(250));
                next_look = Instant::now() + pause;
            }
        }
    }
}

/// The record's status. One that is still being created has none, and does not exist yet.
pub(super) fn published(record: &Record) -> Result<Status> {
    record.status.as_deref().cloned().ok_or_else(|| Error::no_such_sandbox(record.name()))
}

/// Fails unless the last observation got an answer for every member.
pub(super) fn require_answer(record: &Record) -> Result<()> {
    record.outage().map_or(Ok(()), |outage| Err(Error::new(ErrorKind::Unreachable, &outage.why)))
}

/// Logs the failure of background work, unless the sandbox has merely been deleted.
pub(super) fn log_failure<T>(id: &SandboxId, result: Result<T>) -> Option<T> {
    let log = |error: &Error| {
        if error.kind() != ErrorKind::NotFound {
            tracing::warn!(sandbox = %id, %error, "background work failed");
        }
    };
    result.inspect_err(log).ok()
}

/// Treats a sandbox that does not exist, or no longer does, as `None`.
pub(super) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
