//! Docker's facts, from the Engine API.

mod client;
mod create;
mod drafts;
mod events;
mod facts;
mod files;
mod images;
mod log_files;
mod logs;
mod stats;
mod volumes;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bollard::models::{ContainerSummaryStateEnum, VolumeCreateRequest};
use bollard::query_parameters::{
    KillContainerOptions, ListContainersOptions, RemoveContainerOptions, RemoveImageOptions,
    RemoveVolumeOptions,
};
use futures::stream::BoxStream;
use sandbox_driver_api::{
    Capability, ContainerId, Error, ErrorKind, ExecRequest, ImageInfo, ImageSummary, LogOptions,
    OutputStream, PullOptions, Reader, Result, Signal, Stats,
};
use sandbox_driver_core::backend::snapshot::{DRAFT_IMAGES, SnapshotConfig};
use sandbox_driver_core::backend::{
    self, Backend, ContainerConfig, Delivery, Files, Label, Labels, Launch, Listed, Pong,
    Reference, RuntimeEvent, RuntimeInfo, Snapshot, Spawned, socket,
};

pub use crate::client::DockerBackend;
use crate::client::{filter, status};

const DAEMON: &str = "dockerd";

#[async_trait]
impl Backend for DockerBackend {
    fn name(&self) -> &str {
        "docker"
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
        let system = self.client().await?.info().await.map_err(|e| self.error(e))?;
        // Daemons on one host may share an id, and daemons on different hosts a root.
        let (id, root) =
            (system.id.unwrap_or_default(), system.docker_root_dir.unwrap_or_default());
        let mut info =
            RuntimeInfo::new(system.server_version.unwrap_or_default(), format!("{id} in {root}"));
        (info.kernel, info.default_runtime) = (system.kernel_version, system.default_runtime);
        info.capabilities.extend([Capability::Pause, Capability::Exec, Capability::Volumes]);
        info.capabilities.extend([
            Capability::Logs,
            Capability::Copy,
            Capability::Images,
            Capability::Networks,
            Capability::Stats,
            Capability::Snapshots,
        ]);
        // Without root its bridges lead to a program that connects for it, where no rule sees the host.
        let is_rootless =
            system.security_options.iter().flatten().any(|own| own == "name=rootless");
        info.capabilities.extend((!is_rootless).then_some(Capability::Egress));
        info.traits.restart_ends_tasks = system.live_restore_enabled != Some(true);
        info.traits.kills_orphans = true;
        info.traits.records_kills = true;
        info.traits.records_stops = true;
        info.traits.reports_oom = true;
        info.traits.reaps_monitors = true;
        info.traits.signals_through_monitor = true;
        Ok(info)
    }

    async fn ping(&self) -> Result<Pong> {
        // Each daemon makes the default bridge anew, so its id names the instance even behind a
        // proxy. With live-restore it may be kept, and with `--bridge=none` there is none.
        // Inspecting it would go through all its containers, and wait for each that is ending.
        let reply = self.negotiate("/networks", ("filters", r#"{"name":["bridge"]}"#)).await?;
        let peer = reply.peer_pid;
        let networks = match reply.status() {
            403 | 404 => serde_json::Value::Null,
            _ => reply.accepted().await?.json().await?,
        };
        let bridge = networks.as_array().into_iter().flatten().find(|own| own["Name"] == "bridge");
        let bridge = bridge.and_then(|bridge| bridge["Id"].as_str()).map(String::from);
        Ok(Pong::new(bridge.or_else(|| socket::daemon_instance(peer, DAEMON)), peer))
    }

    async fn serving_process(&self) -> Option<String> {
        socket::serving_process(&self.socket, DAEMON).await
    }

    async fn daemon_pid(&self) -> Option<u32> {
        socket::serving_pid(&self.socket, DAEMON).await
    }

    async fn create(&self, config: &ContainerConfig) -> Result<ContainerId> {
        let client = self.client().await?;
        // Docker would look for the network only at the start.
        if let Some(name) = config.named_network() {
            let found = self.unless(&[404], client.inspect_network(name, None).await)?;
            let found = found.ok_or_else(|| backend::network_not_found(name))?;
            if config.mac_address().is_some() && found.driver.as_deref() != Some("bridge") {
                return Err(backend::not_a_bridge(name));
            }
        }
        let body = create::body(config, self.host(config).await?).await?;
        self.fill_volumes(config).await?;
        let created = self.send_create(config, body).await?;
        let created = created.map_err(|failure| match status(&failure) {
            Some(404) => backend::image_not_found(config.image()),
            Some(400)
                if failure.to_string().to_lowercase().contains("runtime")
                    && config.runtime.is_some() =>
            {
                backend::not_on_this_host("runtime").context(self.error(failure).message())
            }
            Some(400) => Error::invalid(self.error(failure).message()),
            _ => self.error(failure),
        })?;
        let id = ContainerId::new(created.id);
        // Docker drops a limit that the host cannot enforce, with only a warning.
        if let Some(field) = config.dropped_limit(&created.warnings) {
            self.remove(&id).await?;
            return Err(backend::not_on_this_host(field));
        }
        if !self.keeps_mac_address(&id, config).await? {
            self.remove(&id).await?;
            return Err(Error::unsupported(
                "`egress` on a Docker that drops a container's MAC address",
            ));
        }
        Ok(id)
    }

    async fn start(&self, id: &ContainerId) -> Result<()> {
        let started = self.client().await?.start_container(id.as_str(), None).await;
        self.unless(&[304], started).map(drop).map_err(|error| {
            // Docker before 23 gives every capability that it knows, even one that its host lacks.
            match error.message().contains("unable to apply caps") {
                true => Error::unsupported(
                    "`privileged` or `cap_add` on a host that lacks one of the capabilities",
                ),
                false => backend::start_failed(error),
            }
        })
    }

    async fn signal(&self, id: &ContainerId, signal: Signal) -> Result<Delivery> {
        let options = KillContainerOptions { signal: signal.number().to_string() };
        let sent = self.client().await?.kill_container(id.as_str(), Some(options)).await;
        Ok(self.unless(&[404, 409], sent)?.map_or(Delivery::NotRunning, |()| Delivery::Sent))
    }

    async fn remove(&self, id: &ContainerId) -> Result<()> {
        let Some(container) = self.describe(id).await? else { return Ok(()) };
        let client = self.client().await?;
        // `v` removes anonymous volumes only. A 409 means that a removal is already under way.
        let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
        self.unless(&[404, 409], client.remove_container(id.as_str(), Some(options)).await)?;
        let config = container.config.unwrap_or_default();
        let image = config
            .image
            .filter(|_| !backend::is_draft(&config.labels.into_iter().flatten().collect()));
        if let Some(image) = image.filter(|image| backend::is_preserved(image)) {
            self.unless(
                &[404, 409],
                client.remove_image(&image, None::<RemoveImageOptions>, None).await,
            )?;
        }
        Ok(())
    }

    async fn clear_drafts(&self) -> Result<()> {
        self.remove_drafts().await
    }

    async fn inspect(&self, id: &ContainerId) -> Result<Option<Snapshot>> {
        self.describe(id).await?.map(facts::snapshot).transpose()
    }

    async fn list(&self, (key, value): Label<'_>) -> Result<Vec<Listed>> {
        let filters = filter("label", format!("{key}={value}"));
        let options = ListContainersOptions { all: true, filters, ..Default::default() };
        let listed =
            self.client().await?.list_containers(Some(options)).await.map_err(|e| self.error(e))?;
        let entries = listed.into_iter().filter_map(|container| {
            let running = container.state == Some(ContainerSummaryStateEnum::RUNNING);
            Some(Listed::new(
                ContainerId::new(container.id?),
                container.labels?.into_iter().collect(),
                running,
            ))
        });
        Ok(entries.collect())
    }

    async fn running(&self, (key, value): Label<'_>) -> Result<Vec<ContainerId>> {
        /// A watcher of a thousand containers would spend most of its time on reading the rest.
        #[derive(serde::Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Brief {
            id: String,
            state: String,
        }
        let filters = serde_json::json!(filter("label", format!("{key}={value}")));
        let listed =
            self.api().get("/containers/json").query("filters", filters).accepted().await?;
        let listed = listed.json::<Vec<Brief>>().await?.into_iter();
        Ok(listed
            .filter(|own| own.state == "running")
            .map(|own| ContainerId::new(own.id))
            .collect())
    }

    async fn events(&self, label: Label<'_>) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
        self.follow_events(label).await
    }

    async fn recent_events(&self, id: &ContainerId) -> Result<Vec<RuntimeEvent>> {
        self.replay_events(id).await
    }

    async fn set_paused(&self, id: &ContainerId, paused: bool) -> Result<()> {
        let client = self.client().await?;
        let changed = match paused {
            true => client.pause_container(id.as_str()).await,
            false => client.unpause_container(id.as_str()).await,
        };
        changed.map_err(|e| self.error(e))
    }

    async fn stats(&self, id: &ContainerId) -> Result<Stats> {
        let api = self.api();
        let call = api
            .get(&format!("/containers/{id}/stats"))
            .query("stream", false)
            .query("one-shot", true);
        stats::read(&call.accepted().await?.json().await?)
    }

    async fn spawn(&self, id: &ContainerId, request: &ExecRequest) -> Result<Spawned> {
        self.api().exec(id, request).await
    }

    async fn logs(&self, id: &ContainerId, options: &LogOptions) -> Result<OutputStream> {
        self.read_log(id, options).await
    }

    async fn files(&self, id: &ContainerId, _: bool) -> Result<Option<Arc<dyn Files>>> {
        let container = self.describe(id).await?.ok_or_else(|| backend::container_gone(id))?;
        Ok(Some(Arc::new(files::DockerFiles::new(self.clone(), id.clone(), container))))
    }

    async fn is_folder(&self, id: &ContainerId, path: &str) -> Result<bool> {
        self.api().is_folder(id, path).await
    }

    async fn copy_in(&self, id: &ContainerId, folder: &str, archive: Reader) -> Result<()> {
        self.api().copy_in(id, folder, archive).await
    }

    async fn copy_out(&self, id: &ContainerId, path: &str) -> Result<Reader> {
        self.api().copy_out(id, path).await
    }

    async fn inspect_image(&self, image: &str) -> Result<Option<ImageInfo>> {
        self.describe_image(image).await
    }

    async fn pull_image(&self, image: &Reference, options: &PullOptions) -> Result<()> {
        let api = self.api();
        api.post("/images/create").query("fromImage", image).pull(options, facts::progress).await
    }

    async fn list_images(&self) -> Result<Vec<ImageSummary>> {
        self.api().list_images().await
    }

    async fn remove_image(&self, image: &str) -> Result<()> {
        self.api().remove_image(image).await
    }

    async fn save_snapshot(&self, id: &ContainerId, config: &SnapshotConfig) -> Result<()> {
        let base = self.whole_image(&config.base).await?;
        let base = base.ok_or_else(|| backend::image_not_found(&config.base))?;
        self.commit(id, (DRAFT_IMAGES, &config.draft_tag), true).await?;
        self.load(self.api().snapshot_archive(config, base).await?).await.map(drop)
    }

    async fn inspect_volume(&self, name: &str) -> Result<Option<Labels>> {
        let volume = self.unless(&[404], self.client().await?.inspect_volume(name).await)?;
        Ok(volume.map(|volume| volume.labels.into_iter().collect()))
    }

    async fn volume_folder(&self, name: &str) -> Result<Option<PathBuf>> {
        let volume = self.unless(&[404], self.client().await?.inspect_volume(name).await)?;
        Ok(volume.map(|volume| volume.mountpoint.into()))
    }

    async fn create_volume(&self, name: &str, (key, value): Label<'_>) -> Result<()> {
        let labels = Some(HashMap::from([(key.to_owned(), value.to_owned())]));
        let request =
            VolumeCreateRequest { name: Some(name.to_owned()), labels, ..Default::default() };
        self.client().await?.create_volume(request).await.map(drop).map_err(|e| self.error(e))
    }

    async fn remove_volume(&self, name: &str) -> Result<()> {
        match self.client().await?.remove_volume(name, None::<RemoveVolumeOptions>).await {
            Err(failure) if status(&failure) == Some(409) => {
                Err(Error::new(ErrorKind::Conflict, self.error(failure).message()))
            }
            removed => self.unless(&[404], removed).map(drop),
        }
    }

    fn wants_plain_archives(&self) -> bool {
        true
    }

    async fn load_image(&self, archive: &Path) -> Result<Vec<String>> {
        self.load(Box::pin(backend::open_archive(archive).await?)).await
    }

    async fn preserve(&self, id: &ContainerId) -> Result<Option<String>> {
        self.commit(id, (backend::PRESERVED_IMAGES, id.as_str()), false).await?;
        Ok(Some(backend::preserved_image(id)))
    }

    async fn inspect_launch(&self, id: &ContainerId) -> Result<Launch> {
        let found = self.describe(id).await?.and_then(|found| Some((found.config?, found.mounts)));
        let (config, mounts) = found.ok_or_else(|| backend::container_gone(id))?;
        let argv = config.entrypoint.into_iter().chain(config.cmd).flatten().collect();
        let mut launch = Launch::new(argv, config.env.unwrap_or_default());
        for mount in mounts.into_iter().flatten() {
            let Some(target) = mount.destination else { continue };
            launch.volumes.extend(mount.name.map(|name| (target.clone(), name)));
            launch.binds.extend(mount.source.map(|source| (target, source.into())));
        }
        Ok(launch)
    }
}
