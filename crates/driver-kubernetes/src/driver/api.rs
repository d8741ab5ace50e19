//! [`KubernetesDriver`], which hands each call to the part that does it.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use sandbox_driver_api::{
    Backoff, ByteSize, Bytes, Capability, Connection, ContainerOptions, CopyOptions, DeleteOptions,
    Deleted, DetachedCommand, DriverInfo, Error, ErrorKind, EventStream, Exec, ExecRequest, Exit,
    FileInfo, FileOptions, GcOptions, ImageInfo, KillOptions, LabelOptions, Leftover, LogOptions,
    Operation, OutputStream, OwnerId, PullOptions, Reader, RecoverOptions, RenewOptions,
    ReplaceOptions, Result, SandboxDriver, SandboxSpec, StartOptions, Stats, Status, StopOptions,
    SupervisorOptions, VolumeInfo, WatchOptions, WatchStream, limits, validate_image_name,
};
use sandbox_driver_core::Mode;
use sandbox_driver_core::parts::{Spawner, count_operation};
use tokio::time::Instant;
use tracing::Instrument;

use super::observer::Observer;
use super::operations::{Operations, Parts, inspect_volume};
use super::probes::Prober;
use super::records::{Records, readable};
use super::transfer::{Commands, Inside, open_log};
use super::watcher::Watcher;
use crate::cluster::Api;
use crate::objects::{GuestParts, record_name};
use crate::{KubernetesOptions, Right};

/// Sandboxes as Pods in one namespace. Dropping it ends its watches and its calls, and no sandbox.
pub struct KubernetesDriver {
    parts: Arc<Parts>,
    inside: Inside,
    watcher: Arc<Watcher>,
    spawner: Spawner,
}

impl KubernetesDriver {
    /// Reads the login. It does not wait for the cluster, so it works while that is away.
    pub async fn open(options: KubernetesOptions) -> Result<Self> {
        let options = Arc::new(options.checked()?);
        let (api, spawner) =
            (Arc::new(Api::open(options.clone()).await?), Spawner::new(options.freezer.clone()));
        let records = Records { api: api.clone(), cache: Arc::default(), options: options.clone() };
        let observer = Observer { records: records.clone() };
        let commands = Commands::new(observer.clone(), spawner.clone());
        let prober = Prober::new(records.clone(), commands.clone(), spawner.clone());
        let watcher = Watcher::new(observer.clone(), prober.clone(), spawner.clone());
        if options.mode == Mode::Watching {
            watcher.start();
        }
        let inside = Inside::new(observer.clone(), commands.clone(), spawner.clone());
        Ok(Self {
            parts: Arc::new(Parts { api, options, records, observer, commands, prober }),
            inside,
            watcher,
            spawner,
        })
    }

    /// Those of the [`RIGHTS`](crate::RIGHTS) that the cluster says this login lacks.
    pub async fn missing_rights(&self) -> Result<Vec<Right>> {
        self.parts.api.missing_rights().await
    }

    /// The namespace that the sandboxes are in.
    pub fn namespace(&self) -> &str {
        &self.parts.api.namespace
    }

    /// Makes a call on a task of its own, so that it runs to its end even if its caller goes.
    async fn detached<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        name: &str,
        call: impl FnOnce(Operations, String) -> F,
    ) -> Result<T> {
        self.spawner
            .detached(call(Operations(self.parts.clone()), name.to_owned()).in_current_span())
            .await
    }

    async fn operate<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        kind: Operation,
        name: &str,
        call: impl FnOnce(Operations, String) -> F,
    ) -> Result<T> {
        let (began, span) =
            (Instant::now(), tracing::info_span!("operation", %kind, sandbox = name));
        let outcome = self.detached(name, call).instrument(span).await;
        count_operation(kind, began.elapsed(), outcome.as_ref().err().map(Error::kind));
        outcome
    }
}

impl Drop for KubernetesDriver {
    fn drop(&mut self) {
        self.spawner.close();
        self.parts.records.cache.close();
    }
}

impl std::fmt::Debug for KubernetesDriver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KubernetesDriver")
            .field("namespace", &self.namespace())
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl SandboxDriver for KubernetesDriver {
    async fn info(&self) -> Result<DriverInfo> {
        use Capability::*;
        let Parts { api, options, .. } = &*self.parts;
        let endpoint = format!(
            "kubernetes://{}?namespace={}",
            options.context.as_deref().unwrap_or_default(),
            api.namespace
        );
        let mut info = DriverInfo::new(
            "kubernetes",
            api.version().await?,
            endpoint,
            OwnerId::new(&api.namespace),
        );
        info.capabilities.extend([
            Cluster,
            Exec,
            Volumes,
            Logs,
            SharedState,
            Replace,
            Gc,
            Supervision,
            IfId,
            Expiry,
            Relabel,
        ]);
        info.capabilities.extend(
            GuestParts::get().into_iter().flat_map(|_| [Guest, Copy, NetworkProbes, Stats]),
        );
        info.capabilities.extend(options.policies_enforced.then_some(Egress));
        info.witness_limit = Some(
            "a cluster's API names no signal, and its nodes' kernels are out of reach".to_owned(),
        );
        Ok(info)
    }

    async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        self.operate(Operation::Create, &spec.name.clone(), |calls, _| async move {
            calls.create(spec).await
        })
        .await
    }

    async fn start(&self, name: &str) -> Result<Status> {
        self.start_with(name, StartOptions::default()).await
    }

    async fn start_with(&self, name: &str, options: StartOptions) -> Result<Status> {
        self.operate(Operation::Start, name, |calls, name| async move {
            calls.start(&name, options.if_id).await
        })
        .await
    }

    async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        self.operate(Operation::Stop, name, |calls, name| async move {
            calls.stop(&name, options).await
        })
        .await
    }

    async fn restart(&self, name: &str, options: StopOptions) -> Result<Status> {
        self.operate(Operation::Restart, name, |calls, name| async move {
            calls.restart(&name, options).await
        })
        .await
    }

    async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        self.operate(Operation::Kill, name, |calls, name| async move {
            calls.kill(&name, options).await
        })
        .await
    }

    async fn pause(&self, _: &str) -> Result<Status> {
        Err(Error::unsupported("`pause`: Kubernetes cannot freeze a Pod"))
    }

    async fn resume(&self, _: &str) -> Result<Status> {
        Err(Error::unsupported("`resume`: Kubernetes cannot freeze a Pod"))
    }

    async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status> {
        self.operate(Operation::Recover, name, |calls, name| async move {
            calls.recover(&name, options).await
        })
        .await
    }

    async fn replace(&self, spec: SandboxSpec, options: ReplaceOptions) -> Result<Status> {
        self.operate(Operation::Replace, &spec.name.clone(), |calls, _| async move {
            calls.replace(spec, options).await
        })
        .await
    }

    async fn delete(&self, name: &str, options: DeleteOptions) -> Result<Option<Deleted>> {
        self.operate(Operation::Delete, name, |calls, name| async move {
            calls.delete(&name, options).await
        })
        .await
    }

    async fn status(&self, name: &str) -> Result<Status> {
        let Parts { observer, prober, records, .. } = &*self.parts;
        match observer.fresh(name, None).await {
            Ok(stored) if !records.cache.is_live() => {
                // A watching driver does these all the time.
                let _ = tokio::join!(prober.run_once(&stored), observer.look_for_warnings(&stored));
                records.status(&(&stored).into())
            }
            Ok(stored) => records.status(&(&stored).into()),
            Err(error) => {
                let shown = records
                    .cache
                    .shown(&record_name(name))
                    .filter(|_| error.kind() == ErrorKind::Unreachable);
                shown.map(Arc::unwrap_or_clone).ok_or(error)
            }
        }
    }

    async fn list(&self) -> Result<Vec<Status>> {
        let cache = &self.parts.records.cache;
        match self.watcher.observe_all().await {
            Err(error) if error.kind() == ErrorKind::Unreachable && self.watcher.has_synced() => {
                cache.keys().iter().for_each(|key| cache.set_blind(key, Some(error.message())));
            }
            observed => observed?,
        }
        Ok(cache.all_shown())
    }

    async fn watch(&self) -> Result<EventStream> {
        let events = self.watch_with(WatchOptions::default()).await?;
        Ok(events.filter_map(|event| std::future::ready(event.ok())).boxed())
    }

    async fn watch_with(&self, options: WatchOptions) -> Result<WatchStream> {
        let (watcher, cache) = (&self.watcher, &self.parts.records.cache);
        let was_synced = watcher.has_synced();
        watcher.synced().await?;
        if was_synced && cache.is_live() {
            // Another driver's last call may have returned before its event came here.
            match &options.name {
                Some(name) => drop(self.parts.records.read(&record_name(name)).await),
                None => drop(self.parts.records.read_all().await),
            }
        }
        Ok(options.selector.narrow(cache.subscribe(options.name)))
    }

    async fn history(&self, name: &str) -> Result<Vec<Exit>> {
        Ok(self.parts.observer.current(name, None, |_| false).await?.record.exits.clone())
    }

    async fn spec(&self, name: &str) -> Result<SandboxSpec> {
        let records = &self.parts.records;
        let record = records
            .read(&record_name(name))
            .await?
            .ok_or_else(|| Error::no_such_sandbox(name))?
            .record;
        readable(&record)?;
        let mut spec = records.spec(&record.current).await?;
        spec.labels.clone_from(&record.labels);
        Ok(spec)
    }

    async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        self.detached("", |calls, _| async move { calls.gc(options.dry_run).await }).await
    }

    /// There is no state folder to lose, so there is never anything to take back.
    async fn adopt(&self) -> Result<Vec<Status>> {
        Ok(Vec::new())
    }

    async fn finish(&self, name: &str) -> Result<()> {
        self.finish_with(name, SupervisorOptions::default()).await
    }

    async fn finish_with(&self, name: &str, options: SupervisorOptions) -> Result<()> {
        self.detached(name, |calls, name| async move { calls.finish(&name, options.if_id).await })
            .await
    }

    async fn set_backoff(&self, name: &str, revision: u64, backoff: Backoff) -> Result<Status> {
        self.set_backoff_with(name, revision, backoff, SupervisorOptions::default()).await
    }

    async fn set_backoff_with(
        &self,
        name: &str,
        revision: u64,
        backoff: Backoff,
        options: SupervisorOptions,
    ) -> Result<Status> {
        self.detached(name, |calls, name| async move {
            calls.set_backoff(&name, revision, backoff, options.if_id).await
        })
        .await
    }

    async fn label(&self, name: &str, options: LabelOptions) -> Result<Status> {
        self.detached(name, |calls, name| async move { calls.label(&name, options).await }).await
    }

    async fn renew(&self, name: &str, options: RenewOptions) -> Result<Status> {
        self.detached(name, |calls, name| async move { calls.renew(&name, options).await }).await
    }

    async fn expire(&self, name: &str, options: SupervisorOptions) -> Result<Option<Duration>> {
        self.detached(name, |calls, name| async move { calls.expire(&name, options.if_id).await })
            .await
    }

    async fn inspect_volume(&self, volume: &str) -> Result<Option<VolumeInfo>> {
        inspect_volume(&self.parts.api, volume).await
    }

    async fn pull_image(&self, image: &str, _: PullOptions) -> Result<ImageInfo> {
        validate_image_name(image)?;
        Err(Error::unsupported(
            "pulling images: on Kubernetes, a Pod's node pulls them as it starts",
        ))
    }

    async fn logs(&self, name: &str, options: LogOptions) -> Result<OutputStream> {
        open_log(&self.parts.observer, name, options).await
    }

    async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        self.inside.spawn(name, request).await
    }

    async fn copy_in(
        &self,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        self.inside.copy_in(name, folder, archive, options).await
    }

    async fn copy_out(&self, name: &str, path: &str, options: CopyOptions) -> Result<Reader> {
        self.inside.copy_out(name, path, options).await
    }

    async fn stats(&self, name: &str, options: ContainerOptions) -> Result<Stats> {
        self.inside.stats(name, options).await
    }

    async fn spawn_detached(&self, name: &str, request: ExecRequest) -> Result<DetachedCommand> {
        self.inside.spawn_detached(name, request).await
    }

    async fn list_commands(
        &self,
        name: &str,
        options: ContainerOptions,
    ) -> Result<Vec<DetachedCommand>> {
        let (guests, _in_use) = self.inside.guests(name, &options).await?;
        guests.list_commands(self.parts.options.operation_timeout).await
    }

    async fn attach_command(
        &self,
        name: &str,
        id: &str,
        options: ContainerOptions,
    ) -> Result<(DetachedCommand, Exec)> {
        let (guests, in_use) = self.inside.guests(name, &options).await?;
        let (command, exec) =
            guests.about_command(id, |guest| async move { guest.attach_command(id).await }).await?;
        self.inside.use_until_end_of(&exec, in_use);
        Ok((command, exec))
    }

    async fn remove_command(&self, name: &str, id: &str, options: ContainerOptions) -> Result<()> {
        let (guests, _in_use) = self.inside.guests(name, &options).await?;
        guests.about_command(id, |guest| async move { guest.remove_command(id).await }).await
    }

    async fn read_file(&self, name: &str, path: &str, options: FileOptions) -> Result<Bytes> {
        let most = options.max_size.map_or(limits::READ_FILE_BYTES, ByteSize::bytes);
        self.inside
            .about_file(
                (name, path),
                &options,
                |guest| async move { guest.read_file(path, most).await },
            )
            .await
    }

    async fn write_file(
        &self,
        name: &str,
        path: &str,
        content: Bytes,
        options: FileOptions,
    ) -> Result<()> {
        let (content, mode) = (&content, options.mode);
        self.inside
            .about_file((name, path), &options, |guest| async move {
                guest.write_file(path, content.clone(), mode).await
            })
            .await
    }

    async fn stat(&self, name: &str, path: &str, options: FileOptions) -> Result<FileInfo> {
        let follows = options.follow_link;
        self.inside
            .about_file(
                (name, path),
                &options,
                |guest| async move { guest.stat(path, follows).await },
            )
            .await
    }

    async fn list_dir(
        &self,
        name: &str,
        path: &str,
        options: FileOptions,
    ) -> Result<Vec<FileInfo>> {
        self.inside
            .about_file((name, path), &options, |guest| async move { guest.list_dir(path).await })
            .await
    }

    async fn remove(&self, name: &str, path: &str, options: FileOptions) -> Result<()> {
        let is_deep = options.recursive;
        self.inside
            .about_file(
                (name, path),
                &options,
                |guest| async move { guest.remove(path, is_deep).await },
            )
            .await
    }

    async fn dial_with(
        &self,
        name: &str,
        port: u16,
        options: ContainerOptions,
    ) -> Result<Connection> {
        self.inside.dial(name, port, options).await
    }
}
