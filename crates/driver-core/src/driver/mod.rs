//! The async shell around the model: it asks, stores and acts, and decides nothing itself.

mod admit;
mod adopt;
mod build;
mod create;
mod engine;
mod excerpt;
mod exec;
mod files;
mod gc;
mod halt;
mod holds;
mod images;
mod launch;
mod lease;
mod lifecycle;
mod logins;
mod look;
mod placed;
mod preflight;
mod probes;
mod remove;
mod replace;
mod runtime;

mod tend;
mod volumes;
mod watch;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use engine::Engine;
pub(crate) use engine::Host;
use lifecycle::Recovery;
use sandbox_driver_api::{
    Backoff, CopyOptions, DeleteOptions, Deleted, DriverInfo, Error, ErrorKind, EventStream, Exec,
    ExecRequest, Exit, GcOptions, ImageInfo, KillOptions, Leftover, LogOptions, Operation,
    OutputStream, PullOptions, Reader, RecoverOptions, ReplaceOptions, Request, Result,
    SandboxDriver, SandboxSpec, Status, StopOptions, limits,
};

use crate::backend::Backend;
use crate::clock::SystemClock;
use crate::model::Stage;
use crate::store::{Durability, Store};
use crate::{DriverConfig, Mode, witness};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// No grace period.
const AT_ONCE: Option<Duration> = Some(Duration::ZERO);
const DEFAULT_READY_TIMEOUT: Duration = Duration::from_secs(60);

/// A [`SandboxDriver`] over one [`Backend`] and one state folder.
///
/// It needs a Tokio runtime. Dropping it ends its watches and abandons its operations, as the
/// death of its process would; the sandboxes run on.
pub struct Driver<B: Backend> {
    backend: Arc<B>,
    engine: Arc<Engine>,
}

impl<B: Backend> Driver<B> {
    /// Opens the state folder and binds it to the backend's runtime.
    ///
    /// A folder that is bound to another runtime is refused. The runtime may be unreachable only
    /// if the folder was last used with the same endpoint.
    pub async fn open(backend: B, config: DriverConfig) -> Result<Self> {
        let clock = Arc::new(SystemClock::new(config.boot_id.as_deref()));
        let store = Store::open(&config.state_dir, config.owner.clone()).await?;
        let kernel = witness::host(clock.clone(), &config);
        Self::open_on(backend, config, Host { store, kernel, clock }).await
    }

    pub(crate) async fn open_on(backend: B, config: DriverConfig, host: Host) -> Result<Self> {
        let (backend, mode) = (Arc::new(backend), config.mode);
        let driver = Self { engine: Engine::open(backend.clone(), config, host).await?, backend };
        if mode == Mode::Watching {
            driver.engine.start_watching().await?;
        }
        Ok(driver)
    }

    /// The backend, for what is particular to its runtime.
    pub fn backend(&self) -> &B {
        &self.backend
    }
}

impl Engine {
    /// How long stopping the named sandbox may take.
    async fn stop_time(&self, name: &str, grace: Option<Duration>) -> Result<Duration> {
        Ok(longest_grace(&self.find(name).await?.current.spec, grace))
    }
}

impl<B: Backend> Drop for Driver<B> {
    fn drop(&mut self) {
        self.engine.close();
    }
}

impl<B: Backend> fmt::Debug for Driver<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").field("endpoint", &self.backend.endpoint()).finish_non_exhaustive()
    }
}

fn request(operation: Operation, reason: Option<String>) -> Result<Request> {
    if reason.as_ref().is_some_and(|reason| reason.len() > limits::REASON_BYTES) {
        return Err(Error::invalid(format!(
            "the reason is longer than {} bytes",
            limits::REASON_BYTES
        )));
    }
    Ok(Request::new(operation).with_reason(reason))
}

fn bounded(what: &str, wait: Duration) -> Result<Duration> {
    if wait > limits::LONGEST_WAIT {
        return Err(Error::invalid(format!("the {what} is longer than 7 days")));
    }
    Ok(wait)
}

fn grace(given: Option<Duration>) -> Result<Option<Duration>> {
    given.map(|grace| bounded("grace period", grace)).transpose()
}

/// The longest that any of a spec's workloads gets to stop.
fn longest_grace(spec: &SandboxSpec, given: Option<Duration>) -> Duration {
    let own = spec.containers.iter().map(|container| container.stop_grace.unwrap_or(DEFAULT_GRACE));
    given.or(own.max()).unwrap_or_default()
}

#[async_trait]
impl<B: Backend> SandboxDriver for Driver<B> {
    async fn info(&self) -> Result<DriverInfo> {
        self.engine.info().await
    }

    async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        self.engine.create(spec).await
    }

    async fn start(&self, name: &str) -> Result<Status> {
        self.engine
            .operate(name, Operation::Start, Duration::ZERO, |op| async move { op.start().await })
            .await
    }

    async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        let (request, grace) = (request(Operation::Stop, options.reason)?, grace(options.grace)?);
        let stop = move |op: lease::Op| async move { op.stop(request, grace).await };
        self.engine
            .operate(name, Operation::Stop, self.engine.stop_time(name, grace).await?, stop)
            .await
    }

    async fn restart(&self, name: &str, options: StopOptions) -> Result<Status> {
        let (request, grace) =
            (request(Operation::Restart, options.reason)?, grace(options.grace)?);
        let restart = move |op: lease::Op| async move { op.restart(request, grace).await };
        self.engine
            .operate(name, Operation::Restart, self.engine.stop_time(name, grace).await?, restart)
            .await
    }

    async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        let request = request(Operation::Kill, options.reason)?;
        self.engine.kill(name, request, options.signal, options.container).await
    }

    async fn pause(&self, name: &str) -> Result<Status> {
        let pause = |op: lease::Op| async move { op.set_paused(true).await };
        self.engine.operate(name, Operation::Pause, Duration::ZERO, pause).await
    }

    async fn resume(&self, name: &str) -> Result<Status> {
        let resume = |op: lease::Op| async move { op.set_paused(false).await };
        self.engine.operate(name, Operation::Resume, Duration::ZERO, resume).await
    }

    async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status> {
        let (request, grace) =
            (request(Operation::Recover, options.reason)?, grace(options.grace)?);
        let by = options.if_revision.map_or(Recovery::Caller, Recovery::Supervisor);
        let recover = move |op: lease::Op| async move { op.recover(request, grace, by).await };
        self.engine
            .operate(name, Operation::Recover, self.engine.stop_time(name, grace).await?, recover)
            .await
    }

    async fn delete(&self, name: &str, options: DeleteOptions) -> Result<Option<Deleted>> {
        let grace = grace(options.grace.or(AT_ONCE))?;
        self.engine.delete(name, grace, options.volumes).await
    }

    async fn status(&self, name: &str) -> Result<Status> {
        self.engine.status(name).await
    }

    async fn list(&self) -> Result<Vec<Status>> {
        self.engine.list().await
    }

    async fn watch(&self) -> Result<EventStream> {
        self.engine.start_watching().await?;
        self.engine.store.sync().await?;
        Ok(self.engine.statuses())
    }

    async fn history(&self, name: &str) -> Result<Vec<Exit>> {
        self.engine.store.history(&self.status(name).await?.id).await
    }

    async fn spec(&self, name: &str) -> Result<SandboxSpec> {
        let record = self.engine.find(name).await?;
        // A spec that is on trial is not the sandbox's until it is committed.
        let committed =
            record.swap().filter(|swap| swap.stage == Stage::Trial).map(|swap| &swap.other);
        Ok(SandboxSpec::clone(&committed.unwrap_or(&record.current).spec))
    }

    async fn replace(&self, spec: SandboxSpec, options: ReplaceOptions) -> Result<Status> {
        let (request, grace) =
            (request(Operation::Replace, options.reason)?, grace(options.grace)?);
        let ready =
            bounded("ready timeout", options.ready_timeout.unwrap_or(DEFAULT_READY_TIMEOUT))?;
        let spec = self.engine.admit(spec).await?;
        let name = spec.name.clone();
        let time = self.engine.stop_time(&name, grace).await? + longest_grace(&spec, grace) + ready;
        self.engine.pull_for(&spec).await?;
        let replace =
            move |op: lease::Op| async move { op.replace(spec, request, grace, ready).await };
        self.engine.operate(&name, Operation::Replace, time, replace).await
    }

    async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        self.engine.exec(name, request).await
    }

    async fn logs(&self, name: &str, options: LogOptions) -> Result<OutputStream> {
        self.engine.logs(name, options).await
    }

    async fn copy_in(
        &self,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        self.engine.copy_in(name, folder, archive, options).await
    }

    async fn copy_out(&self, name: &str, path: &str, options: CopyOptions) -> Result<Reader> {
        self.engine.copy_out(name, path, options).await
    }

    async fn pull_image(&self, image: &str, options: PullOptions) -> Result<ImageInfo> {
        self.engine.pull_image(image, options).await
    }

    async fn inspect_image(&self, image: &str) -> Result<ImageInfo> {
        self.engine.inspect_image(image).await
    }

    async fn load_image(&self, archive: &Path) -> Result<Vec<String>> {
        self.engine.load_image(archive).await
    }

    async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        self.engine.gc(options.dry_run).await
    }

    async fn adopt(&self) -> Result<Vec<Status>> {
        self.engine.adopt().await
    }

    async fn finish(&self, name: &str) -> Result<()> {
        self.engine.finish(name).await
    }

    async fn set_backoff(&self, name: &str, revision: u64, backoff: Backoff) -> Result<Status> {
        let id = self.engine.find(name).await?.id.clone();
        let changed = self.engine.change(&id, Durability::Observation, |record| {
            if engine::published(record)?.revision != revision {
                return Err(Error::new(ErrorKind::Conflict, format!("{name} has changed since")));
            }
            record.backoff = Some(backoff);
            Ok(())
        });
        engine::published(&changed.await?.1)
    }
}
