//! A driver that makes a [`Mistake`], on the simulation.

use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use sandbox_driver::backend::{Backend, EventKind};
use sandbox_driver::memory::{Flavor, MemoryBackend};
use sandbox_driver::*;
use sandbox_driver_conformance::{Behaviour, Fault, FoundContainer, Harness, Setup};
use sandbox_driver_testbed::Simulated;
use tokio::task::JoinSet;

use crate::mistakes::{Expiry, Memory, Mistake};

/// Longer than the simulated runtime takes to send an event.
const EVENT_LAG: Duration = Duration::from_millis(10);

#[derive(Clone)]
struct Distorter {
    mistake: Mistake,
    memory: Arc<Mutex<Memory>>,
}

impl Distorter {
    fn memory(&self) -> MutexGuard<'_, Memory> {
        self.memory.lock().expect("no panic")
    }

    fn show(&self, mut status: Status) -> Status {
        let mut memory = self.memory();
        (self.mistake.distort)(&mut status, &mut memory);
        memory.shown.insert(status.name.clone(), status.clone());
        status
    }

    fn hear_death(&self, container: ContainerId) {
        let mut memory = self.memory();
        let stopped = |status: &Status| {
            status.phase == Phase::Stopped && status.containers[0].id.as_ref() == Some(&container)
        };
        if memory.shown.values().any(stopped) {
            memory.heard_late.insert(container.clone());
        }
        memory.heard.insert(container);
    }
}

pub(crate) struct WrongHarness {
    right: Arc<Simulated>,
    distorter: Distorter,
}

impl WrongHarness {
    pub(crate) fn new(flavor: Flavor, mistake: Mistake) -> Self {
        Self {
            right: Arc::new(Simulated::new(flavor)),
            distorter: Distorter { mistake, memory: Arc::default() },
        }
    }
}

#[async_trait]
impl Harness for WrongHarness {
    fn name(&self) -> &str {
        "wrong"
    }

    fn behaviour(&self) -> Behaviour {
        self.right.behaviour()
    }

    fn image(&self) -> &str {
        self.right.image()
    }

    async fn open(&self, setup: &Setup) -> anyhow::Result<Arc<dyn SandboxDriver>> {
        let (right, distorter) = (self.right.driver(setup).await?, self.distorter.clone());
        distorter.memory().first_revision = None;
        distorter.memory().made.clear();
        let (mut listener, hearer) = (JoinSet::new(), distorter.clone());
        if let Ok(mut events) = right.backend().events(("", "")).await {
            listener.spawn(async move {
                while let Some(Ok(event)) = events.next().await {
                    if matches!(event.kind, EventKind::Died(_)) {
                        hearer.hear_death(event.container);
                    }
                }
            });
        }
        Ok(Arc::new(Wrong { right, distorter, runtime: self.right.clone(), _listener: listener }))
    }

    fn supervise(
        &self,
        driver: Arc<dyn SandboxDriver>,
        delay: Duration,
    ) -> Option<futures::future::BoxFuture<'static, anyhow::Result<()>>> {
        self.right.supervise(driver, delay)
    }

    async fn inject(&self, fault: Fault) -> anyhow::Result<()> {
        self.right.inject(fault).await
    }

    fn is_holding(&self) -> bool {
        self.right.is_holding()
    }

    async fn containers(&self) -> anyhow::Result<Vec<FoundContainer>> {
        self.right.containers().await
    }

    async fn reset(&self) -> anyhow::Result<()> {
        *self.distorter.memory() = Memory::default();
        self.right.reset().await
    }
}

struct Wrong {
    right: Driver<MemoryBackend>,
    distorter: Distorter,
    runtime: Arc<Simulated>,
    _listener: JoinSet<()>,
}

impl std::fmt::Debug for Wrong {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a wrong driver")
    }
}

#[async_trait]
impl SandboxDriver for Wrong {
    async fn info(&self) -> Result<DriverInfo> {
        let mut info = self.right.info().await?;
        info.supervised = None;
        let is_forwarded =
            |capability: &_| !matches!(capability, Capability::Adopt | Capability::Supervision);
        let forwarded = info.capabilities.iter().filter(is_forwarded);
        info.capabilities = forwarded.filter(self.distorter.mistake.declares).collect();
        Ok(info)
    }

    async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        self.distorter.memory().made.insert(spec.name.clone());
        Ok(self.distorter.show(self.right.create(spec).await?))
    }

    async fn start(&self, name: &str) -> Result<Status> {
        Ok(self.distorter.show(self.right.start(name).await?))
    }

    async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.stop(name, options).await?))
    }

    async fn restart(&self, name: &str, options: StopOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.restart(name, options).await?))
    }

    async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.kill(name, options).await?))
    }

    async fn pause(&self, name: &str) -> Result<Status> {
        Ok(self.distorter.show(self.right.pause(name).await?))
    }

    async fn resume(&self, name: &str) -> Result<Status> {
        Ok(self.distorter.show(self.right.resume(name).await?))
    }

    async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.recover(name, options).await?))
    }

    async fn replace(&self, spec: SandboxSpec, options: ReplaceOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.replace(spec, options).await?))
    }

    async fn status(&self, name: &str) -> Result<Status> {
        Ok(self.distorter.show(self.right.status(name).await?))
    }

    async fn delete(&self, name: &str, options: DeleteOptions) -> Result<Option<Deleted>> {
        let deleted = self.right.delete(name, options).await?;
        if self.distorter.mistake.deletes_by_name {
            // The only container without labels is the one that took the name.
            let found = self.runtime.containers().await.expect("a list");
            for namesake in found.iter().filter(|found| found.labels.is_empty()) {
                self.right.backend().remove(&namesake.id).await?;
            }
        }
        Ok(deleted)
    }

    async fn list(&self) -> Result<Vec<Status>> {
        Ok(self.right.list().await?.into_iter().map(|status| self.distorter.show(status)).collect())
    }

    async fn watch(&self) -> Result<EventStream> {
        let distorter = self.distorter.clone();
        let shown = self.right.watch().await?.then(move |event| {
            let distorter = distorter.clone();
            async move {
                let Event::Status { status, .. } = event else { return event };
                if status.phase == Phase::Exited {
                    tokio::time::sleep(EVENT_LAG).await;
                }
                distorter.show(*status).into()
            }
        });
        Ok(shown.boxed())
    }

    async fn watch_with(&self, options: WatchOptions) -> Result<WatchStream> {
        let (by_prefix, selector) =
            (self.distorter.mistake.watches_by_prefix, options.selector.clone());
        let fits = move |event: &Event| {
            ready(event.name().zip(options.name.as_deref()).is_none_or(|(name, wanted)| {
                name == wanted || by_prefix && name.starts_with(wanted)
            }))
        };
        Ok(selector.narrow(self.watch().await?.filter(fits).map(Ok).boxed()))
    }

    async fn history(&self, name: &str) -> Result<Vec<Exit>> {
        let (mut history, status) = (self.right.history(name).await?, self.status(name).await?);
        for shown in status.exit.iter().chain(&status.last_exit) {
            history
                .iter_mut()
                .filter(|exit| exit.run == shown.run)
                .for_each(|e| e.clone_from(shown));
        }
        Ok(history)
    }

    async fn spec(&self, name: &str) -> Result<SandboxSpec> {
        self.right.spec(name).await
    }

    async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        self.right.spawn(name, request).await
    }

    async fn label(&self, name: &str, options: LabelOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.label(name, options).await?))
    }

    async fn renew(&self, name: &str, options: RenewOptions) -> Result<Status> {
        Ok(self.distorter.show(self.right.renew(name, options).await?))
    }

    async fn set_backoff(&self, name: &str, revision: u64, backoff: Backoff) -> Result<Status> {
        Ok(self.distorter.show(self.right.set_backoff(name, revision, backoff).await?))
    }

    async fn expire(&self, name: &str, options: SupervisorOptions) -> Result<Option<Duration>> {
        let (mistake, status) = (self.distorter.mistake.expiry, self.right.status(name).await?);
        if mistake == Expiry::InMemory && !self.distorter.memory().made.contains(name) {
            return Ok(None);
        }
        // A short ttl is the only one that the scenario lets run out.
        let is_soon = status.expires_at < status.started_at.map(|at| at + Duration::from_secs(60));
        if let Some(container) =
            status.containers[0].id.as_ref().filter(|_| mistake == Expiry::ByKill && is_soon)
        {
            return self.right.backend().signal(container, Signal::KILL).await.map(|_| None);
        }
        let left = self.right.expire(name, options).await?;
        let (Some(left), Expiry::Unmoved) = (left, mistake) else { return Ok(left) };
        let now = tokio::time::Instant::now();
        let first = *self.distorter.memory().deadlines.entry(name.to_owned()).or_insert(now + left);
        if first > now || self.right.spec(name).await?.idle_timeout.is_none() {
            return Ok(Some(left));
        }
        self.right.stop(name, StopOptions::default().reason(Request::EXPIRED)).await.map(|_| None)
    }

    async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        self.right.gc(options).await
    }
}
