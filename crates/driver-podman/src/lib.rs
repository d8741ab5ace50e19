//! Podman's facts, from its own libpod API.

mod client;
mod create;
mod direct;
mod drafts;
mod facts;
mod files;
mod load;
#[cfg(target_os = "linux")]
mod local_files;
mod logs;
#[cfg(target_os = "linux")]
mod terminal;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use futures::TryStreamExt;
use futures::stream::BoxStream;
use podman_api::opts::{ContainerListFilter, ContainerListOpts, VolumeCreateOpts};
use sandbox_driver_api::{
    Capability, ContainerId, Error, ErrorKind, ExecRequest, ImageInfo, ImageSummary, LogOptions,
    OutputStream, PullOptions, Reader, Result, Signal, Stats,
};
use sandbox_driver_core::backend::snapshot::{DRAFT_IMAGES, SnapshotConfig};
use sandbox_driver_core::backend::{
    self, Backend, ContainerConfig, Delivery, Files, Label, Labels, Launch, Listed, Pong,
    Reference, RuntimeEvent, RuntimeInfo, Snapshot, Spawned, socket,
};
use sandbox_driver_core::copy::Copier;

pub use crate::client::PodmanBackend;
use crate::client::says;

/// A replay begins this long before a container's first stamp. That covers a kill which came just
/// after the clock was set back, and before the exit that it caused was stamped.
const REPLAY_MARGIN_SECS: i64 = 3600;

#[async_trait]
impl Backend for PodmanBackend {
    fn name(&self) -> &str {
        "podman"
    }

    fn endpoint(&self) -> String {
        socket::url(self.name(), &self.socket)
    }

    fn fields(&self) -> &[&str] {
        backend::FIELDS
    }

    fn takes_guest(&self) -> bool {
        true
    }

    async fn info(&self) -> Result<RuntimeInfo> {
        let system = direct::info(&self.api).await?;
        let mut info = RuntimeInfo::new(
            system.version.version,
            format!("storage in {}", system.store.graph_root),
        );
        info.kernel = Some(system.host.kernel);
        info.default_runtime = system.host.oci_runtime.map(|runtime| runtime.name);
        info.capabilities.extend([Capability::Pause, Capability::Exec, Capability::Volumes]);
        info.capabilities.extend([
            Capability::Logs,
            Capability::Copy,
            Capability::Images,
            Capability::Networks,
            Capability::Stats,
            Capability::Snapshots,
        ]);
        // Without root its bridges are in another network namespace than the service.
        info.capabilities.extend((!system.host.security.rootless).then_some(Capability::Egress));
        info.traits.records_kills = system.host.event_logger != "none";
        Ok(info)
    }

    async fn ping(&self) -> Result<Pong> {
        let peer = direct::ping(&self.api).await?;
        Ok(Pong::new(socket::daemon_instance(peer, "podman"), peer))
    }

    async fn serving_process(&self) -> Option<String> {
        socket::serving_process(&self.socket, "podman").await
    }

    async fn daemon_pid(&self) -> Option<u32> {
        socket::serving_pid(&self.socket, "podman").await
    }

    async fn create(&self, config: &ContainerConfig) -> Result<ContainerId> {
        let mut config = config.clone();
        if self.shares_host().await {
            config.labels.insert(logs::SIZE.to_owned(), config.log_bytes().to_string());
        }
        let create::Created { id, warnings } = match config.seccomp_profile().await? {
            Some(profile) => self.create_with_profile(&config, profile).await?,
            None => create::send(&self.api, &config, None).await?,
        };
        // Podman drops a limit that the host cannot enforce, with only a warning.
        if let Some(field) = config.dropped_limit(&warnings.unwrap_or_default()) {
            self.remove(&id).await?;
            return Err(backend::not_on_this_host(field));
        }
        // Podman up to 5.8 ignores the OCI runtime that a request names.
        if let Some(wanted) = &config.runtime
            && self.describe(&id).await?.is_none_or(|made| made.oci_runtime != *wanted)
        {
            self.remove(&id).await?;
            return Err(Error::unsupported(format_args!(
                "the `runtime` {wanted:?} here: this Podman uses only its default one"
            )));
        }
        if config.mac_address().is_some() {
            // Only now is it known which network is the default one.
            let made = self.describe(&id).await?.ok_or_else(|| backend::container_gone(&id))?;
            let network = made.networks().next().map_or("bridge", String::as_str);
            if made.networks().count() != 1 || !direct::is_bridge(&self.api, network).await? {
                self.remove(&id).await?;
                return Err(backend::not_a_bridge(network));
            }
        }
        Ok(id)
    }

    async fn prepare(&self, id: &ContainerId) -> Result<Option<u32>> {
        if let Some(container) = self.describe(id).await? {
            container.await_log_helper().await;
        }
        match self.unless(&[304], self.container(id).init().await) {
            // It leaves its ports forwarded. The start fails alike, and does clear up.
            Err(error) if error.kind() == ErrorKind::Runtime => Ok(None),
            Err(error) => Err(error),
            Ok(_) => {
                let Some(container) = self.describe(id).await? else { return Ok(None) };
                container.start_log_helper().await;
                Ok(container.pid())
            }
        }
    }

    async fn start(&self, id: &ContainerId) -> Result<()> {
        self.unless(&[304], self.container(id).start(None).await)
            .map(drop)
            .map_err(backend::start_failed)
    }

    async fn signal(&self, id: &ContainerId, signal: Signal) -> Result<Delivery> {
        match self.container(id).send_signal(signal.number().to_string()).await {
            Err(failure) if says(&failure, "state improper") => Ok(Delivery::NotRunning),
            sent => Ok(self
                .unless(&[404, 409], sent)?
                .map_or(Delivery::NotRunning, |()| Delivery::Sent)),
        }
    }

    async fn release(&self, id: &ContainerId) -> Result<()> {
        // netavark has some of a host port's rules once for all containers. A late cleanup would
        // take them from the next one on that port, which loopback then never reaches.
        self.describe_after_cleanup(id, facts::Container::publishes_ports).await.map(drop)
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        let Some(container) = self.describe(id).await? else { return Ok(()) };
        // Podman fails to remove a folder that is still being written to.
        container.await_log_helper().await;
        // It would also remove a nameless volume of release 0.1 that is mounted by its name.
        let removed =
            direct::remove(&self.api, id, !backend::has_image_volumes(&container.labels())).await;
        // Without a conmon, Podman reports that it could not stop what it then removed.
        if removed.is_err() && self.describe(id).await?.is_some() {
            return removed;
        }
        if backend::is_preserved(&container.image_name) && !backend::is_draft(&container.labels()) {
            self.unless(
                &[404, 409],
                self.client.images().get(container.image_name).delete().await,
            )?;
        }
        Ok(())
    }

    async fn inspect(&self, id: &ContainerId) -> Result<Option<Snapshot>> {
        self.describe(id).await?.map(facts::Container::snapshot).transpose()
    }

    async fn list(&self, (key, value): Label<'_>) -> Result<Vec<Listed>> {
        let filter = ContainerListFilter::LabelKeyVal(key.to_owned(), value.to_owned());
        let options = ContainerListOpts::builder().all(true).filter([filter]).build();
        let listed = self.client.containers().list(&options).await.map_err(|e| self.error(e))?;
        let entries = listed.into_iter().filter_map(|container| {
            let running = container.state.as_deref() == Some("running");
            Some(Listed::new(
                ContainerId::new(container.id?),
                container.labels?.into_iter().collect(),
                running,
            ))
        });
        Ok(entries.collect())
    }

    async fn events(&self, _: Label<'_>) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
        // Podman answers before it has begun to follow its log, so `since` has to cover the gap.
        direct::events(&self.api, direct::time(&self.api).await?.as_second() - 1, None).await
    }

    async fn recent_events(&self, id: &ContainerId) -> Result<Vec<RuntimeEvent>> {
        // Podman reads the system's journal from `since` on, so that is as late as it can be.
        let first = self.describe(id).await?.and_then(|container| container.first_stamp());
        let since = first.map_or(1, |at| (at.as_second() - REPLAY_MARGIN_SECS).max(1));
        let events: Vec<RuntimeEvent> =
            direct::events(&self.api, since, Some(id)).await?.try_collect().await?;
        Ok(events.into_iter().filter(|event| event.container == *id).collect())
    }

    async fn set_paused(&self, id: &ContainerId, paused: bool) -> Result<()> {
        let container = self.container(id);
        let changed = if paused { container.pause().await } else { container.unpause().await };
        changed.map_err(|e| self.error(e))
    }

    async fn stats(&self, id: &ContainerId) -> Result<Stats> {
        direct::stats(&self.api, id).await
    }

    async fn spawn(&self, id: &ContainerId, request: &ExecRequest) -> Result<Spawned> {
        let spawned = self.api.exec(id, request).await?;
        #[cfg(target_os = "linux")]
        if request.tty.is_some() {
            let process = terminal::OnTerminal { container: id.clone(), process: spawned.process };
            return Ok(Spawned::new(spawned.stdin, spawned.output, process));
        }
        Ok(spawned)
    }

    async fn logs(&self, id: &ContainerId, options: &LogOptions) -> Result<OutputStream> {
        self.read_log(id, options).await
    }

    async fn files(&self, id: &ContainerId, _: bool) -> Result<Option<Arc<dyn Files>>> {
        Ok(Some(Arc::new(files::PodmanFiles::open(self, id).await?)))
    }

    async fn is_folder(&self, id: &ContainerId, path: &str) -> Result<bool> {
        self.api.is_folder(id, path).await
    }

    async fn copy_in(&self, id: &ContainerId, folder: &str, archive: Reader) -> Result<()> {
        self.api.copy_in(id, folder, archive).await
    }

    async fn copy_out(&self, id: &ContainerId, path: &str) -> Result<Reader> {
        let files = Arc::new(files::PodmanFiles::open(self, id).await?);
        let mounts = files.mounts();
        Copier::new(files, mounts, None).copy_out(path, false).await
    }

    async fn inspect_image(&self, image: &str) -> Result<Option<ImageInfo>> {
        self.api.inspect_image(image).await
    }

    async fn pull_image(&self, image: &Reference, options: &PullOptions) -> Result<()> {
        if options.credentials.as_ref().is_some_and(|own| {
            own.registry_token.is_some() && own.password.is_empty() && own.identity_token.is_none()
        }) {
            return Err(Error::unsupported(
                "a login that is only a `registrytoken`, which Podman's API has no place for",
            ));
        }
        let mut call = self.api.post("/images/pull").query("reference", image);
        if image.is_local() {
            call = call.query("tlsVerify", false);
        }
        call.pull(options, facts::progress).await
    }

    async fn list_images(&self) -> Result<Vec<ImageSummary>> {
        self.api.list_images().await
    }

    async fn remove_image(&self, image: &str) -> Result<()> {
        self.api.remove_image(image).await
    }

    async fn save_snapshot(&self, id: &ContainerId, config: &SnapshotConfig) -> Result<()> {
        let base = self.api.describe_image(&config.base).await?;
        let base = base.ok_or_else(|| backend::image_not_found(&config.base))?;
        direct::commit(&self.api, id, (DRAFT_IMAGES, &config.draft_tag), true).await?;
        load::load(&self.api, self.api.snapshot_archive(config, base).await?).await.map(drop)
    }

    async fn inspect_volume(&self, name: &str) -> Result<Option<Labels>> {
        Ok(self.volume(name).await?.map(|volume| volume.labels.unwrap_or_default()))
    }

    async fn volume_folder(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(self.volume(name).await?.map(|volume| volume.mountpoint))
    }

    async fn create_volume(&self, name: &str, label: Label<'_>) -> Result<()> {
        let options = VolumeCreateOpts::builder().name(name).labels([label]).build();
        match self.client.volumes().create(&options).await {
            Err(failure) if !says(&failure, "already exists") => Err(self.error(failure)),
            _ => Ok(()),
        }
    }

    async fn remove_volume(&self, name: &str) -> Result<()> {
        if self.inspect_volume(name).await?.is_none() {
            return Ok(());
        }
        match self.client.volumes().get(name).delete().await {
            Err(failure) if says(&failure, "being used") => {
                Err(Error::new(ErrorKind::Conflict, self.error(failure).message()))
            }
            removed => self.unless(&[404], removed).map(drop),
        }
    }

    fn wants_plain_archives(&self) -> bool {
        true
    }

    async fn load_image(&self, archive: &Path) -> Result<Vec<String>> {
        load::load(&self.api, Box::pin(backend::open_archive(archive).await?)).await
    }

    async fn preserve(&self, id: &ContainerId) -> Result<Option<String>> {
        direct::commit(&self.api, id, (backend::PRESERVED_IMAGES, id.as_str()), false).await?;
        Ok(Some(backend::preserved_image(id)))
    }

    async fn inspect_launch(&self, id: &ContainerId) -> Result<Launch> {
        let container = self.describe(id).await?;
        Ok(container.ok_or_else(|| backend::container_gone(id))?.launch())
    }
}
