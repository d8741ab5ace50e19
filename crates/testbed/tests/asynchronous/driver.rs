//! A driver in the manner of a cluster's, over the simulated one. Its starts return before the
//! task runs, each run has new containers and a fresh root, and its watch lags and skips.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use sandbox_driver::*;
use tokio::task::JoinSet;

use crate::store::Store;

/// What one such driver does, and what it says that it does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Profile {
    /// The promises that it declares and keeps. It refuses the calls of any other.
    pub keeps: &'static [Capability],
    /// One that it declares and does not keep.
    pub claims: Option<Capability>,
    /// The containers that it refuses as unsupported.
    pub refuses: fn(&ContainerSpec) -> bool,
    /// How far its watch is behind. A start waits twice as long.
    pub lag: Duration,
}

pub(crate) struct Asynchronous {
    inner: Arc<dyn SandboxDriver>,
    store: Arc<Store>,
    profile: Profile,
    tasks: Mutex<JoinSet<()>>,
}

/// Ends a start in the store, also when its driver dies.
struct Starting(Arc<Store>, SandboxId);

impl Drop for Starting {
    fn drop(&mut self) {
        self.0.set_starting(&self.1, None);
    }
}

impl Asynchronous {
    pub(crate) async fn open(
        inner: Arc<dyn SandboxDriver>,
        store: Arc<Store>,
        profile: Profile,
    ) -> Result<Self> {
        let (mut events, mut tasks, published) =
            (inner.watch().await?, JoinSet::new(), store.clone());
        tasks.spawn(async move {
            while let Some(event) = events.next().await {
                match event {
                    Event::Status { status, .. } => drop(published.publish(*status)),
                    Event::Deleted(deleted) => published.delete(&deleted),
                    _ => {}
                }
            }
        });
        Ok(Self { inner, store, profile, tasks: Mutex::new(tasks) })
    }

    fn require(&self, promise: Capability) -> Result<()> {
        if self.profile.keeps.contains(&promise) {
            Ok(())
        } else {
            Err(Error::unsupported(promise))
        }
    }

    /// Takes the id out of a call's options, and checks it if this driver keeps that promise.
    async fn check_id(&self, name: &str, if_id: &mut Option<SandboxId>) -> Result<()> {
        match if_id.take().filter(|_| self.profile.keeps.contains(&Capability::IfId)) {
            Some(id) => Error::check_id(name, &self.status(name).await?.id, Some(&id)),
            None => Ok(()),
        }
    }

    /// Makes a call that changes a sandbox, once its start is over.
    async fn change(
        &self,
        name: &str,
        call: impl Future<Output = Result<Status>>,
    ) -> Result<Status> {
        self.store.idle(name).await;
        Ok(self.store.publish(call.await?))
    }

    /// Accepts a call that starts a sandbox, and makes it later.
    async fn later(
        &self,
        name: &str,
        operation: Operation,
        call: impl Future<Output = Result<Status>> + Send + 'static,
    ) -> Result<Status> {
        let now = self.change(name, self.inner.status(name)).await?;
        if operation != Operation::Restart && now.phase == Phase::Running {
            return self.change(name, call).await;
        }
        self.store.idle(name).await;
        let accepted = self.store.set_starting(&now.id, Some(operation));
        let (inner, delay) = (self.inner.clone(), self.profile.lag * 2);
        let starting = Starting(self.store.clone(), now.id);
        self.tasks.lock().expect("no panic").spawn(async move {
            tokio::time::sleep(delay).await;
            // The status has the failure, as the condition `start_failed`.
            drop(call.await);
            if let Ok(status) = inner.status(&now.name).await {
                starting.0.publish(status);
            }
            drop(starting);
        });
        Ok(accepted)
    }
}

impl std::fmt::Debug for Asynchronous {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.profile.fmt(f)
    }
}

#[async_trait]
impl SandboxDriver for Asynchronous {
    async fn info(&self) -> Result<DriverInfo> {
        let mut info = self.inner.info().await?;
        // The words for a runtime's features and evidence come first.
        let features = info.capabilities.iter().filter(|word| *word <= Capability::KernelSender);
        let promises = self.profile.keeps.iter().copied().chain(self.profile.claims);
        info.capabilities = features.chain(promises).collect();
        Ok(info)
    }

    async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        if spec.anchor.is_some() || spec.containers.len() > 1 {
            self.require(Capability::Anchors)?;
        }
        if spec.containers.iter().any(self.profile.refuses) {
            return Err(Error::unsupported("such a container"));
        }
        Ok(self.store.publish(self.inner.create(spec).await?))
    }

    async fn start(&self, name: &str) -> Result<Status> {
        let (inner, owned) = (self.inner.clone(), name.to_owned());
        self.later(name, Operation::Start, async move { inner.start(&owned).await }).await
    }

    async fn restart(&self, name: &str, mut options: StopOptions) -> Result<Status> {
        self.check_id(name, &mut options.if_id).await?;
        let (inner, owned) = (self.inner.clone(), name.to_owned());
        let call = async move { inner.restart(&owned, options).await };
        self.later(name, Operation::Restart, call).await
    }

    async fn recover(&self, name: &str, mut options: RecoverOptions) -> Result<Status> {
        self.check_id(name, &mut options.if_id).await?;
        if let Some(revision) = &mut options.if_revision {
            self.require(Capability::Supervision)?;
            *revision = self.store.inner_revision(name, *revision)?;
        }
        let (inner, owned) = (self.inner.clone(), name.to_owned());
        let call = async move { inner.recover(&owned, options).await };
        self.later(name, Operation::Recover, call).await
    }

    async fn stop(&self, name: &str, mut options: StopOptions) -> Result<Status> {
        self.check_id(name, &mut options.if_id).await?;
        self.change(name, self.inner.stop(name, options)).await
    }

    async fn kill(&self, name: &str, mut options: KillOptions) -> Result<Status> {
        self.check_id(name, &mut options.if_id).await?;
        Ok(self.store.publish(self.inner.kill(name, options).await?))
    }

    async fn pause(&self, name: &str) -> Result<Status> {
        self.change(name, self.inner.pause(name)).await
    }

    async fn resume(&self, name: &str) -> Result<Status> {
        self.change(name, self.inner.resume(name)).await
    }

    async fn replace(&self, spec: SandboxSpec, mut options: ReplaceOptions) -> Result<Status> {
        self.check_id(&spec.name, &mut options.if_id).await?;
        self.require(Capability::Replace)?;
        self.change(&spec.name.clone(), self.inner.replace(spec, options)).await
    }

    async fn delete(&self, name: &str, mut options: DeleteOptions) -> Result<Option<Deleted>> {
        self.check_id(name, &mut options.if_id).await?;
        self.store.idle(name).await;
        Ok(self.inner.delete(name, options).await?.inspect(|deleted| self.store.delete(deleted)))
    }

    async fn status(&self, name: &str) -> Result<Status> {
        Ok(self.store.publish(self.inner.status(name).await?))
    }

    async fn list(&self) -> Result<Vec<Status>> {
        Ok(self.inner.list().await?.into_iter().map(|status| self.store.publish(status)).collect())
    }

    async fn watch(&self) -> Result<EventStream> {
        self.list().await?;
        Ok(self.store.watch(self.profile.lag))
    }

    async fn history(&self, name: &str) -> Result<Vec<Exit>> {
        self.inner.history(name).await
    }

    async fn spec(&self, name: &str) -> Result<SandboxSpec> {
        self.inner.spec(name).await
    }

    /// A later run finds no file of an earlier one, but in the volume at `/work`.
    async fn spawn(&self, name: &str, mut request: ExecRequest) -> Result<Exec> {
        self.check_id(name, &mut request.if_id).await?;
        let run = self.status(name).await?.run;
        if let [_, verb, path, ..] = &mut request.command[..]
            && ["read", "write"].contains(&verb.as_str())
            && !path.starts_with("/work/")
            && run > 1
        {
            *path = format!("/run-{run}{path}");
        }
        self.inner.spawn(name, request).await
    }

    async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        self.require(Capability::Gc)?;
        self.inner.gc(options).await
    }

    async fn adopt(&self) -> Result<Vec<Status>> {
        self.require(Capability::Adopt)?;
        Ok(self.inner.adopt().await?.into_iter().map(|status| self.store.publish(status)).collect())
    }

    async fn finish(&self, name: &str) -> Result<()> {
        self.require(Capability::Supervision)?;
        self.inner.finish(name).await
    }

    async fn set_backoff(&self, name: &str, revision: u64, backoff: Backoff) -> Result<Status> {
        self.require(Capability::Supervision)?;
        let revision = self.store.inner_revision(name, revision)?;
        Ok(self.store.publish(self.inner.set_backoff(name, revision, backoff).await?))
    }
}
