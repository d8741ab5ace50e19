//! Tasks: the processes of containers.

use containerd_client::services::v1::snapshots::MountsRequest;
use containerd_client::services::v1::{
    Container, CreateTaskRequest, DeleteTaskRequest, GetRequest, PauseTaskRequest,
    ResumeTaskRequest, StartRequest, UpdateContainerRequest, WaitRequest,
};
use containerd_client::tonic::Code;
use containerd_client::types::Mount;
use containerd_client::types::v1::{Process, Status};
use oci_spec::runtime::Spec;
use sandbox_driver_api::{ContainerId, Error, ErrorKind, Result, Signal};
use sandbox_driver_core::backend::{socket, start_failed};

use crate::container::ANCHOR;
use crate::data::file_error;
use crate::network::names;
use crate::settings::Settings;
use crate::{ContainerdBackend, oci, programs, task_files};

const CLEARING_POLL: std::time::Duration = std::time::Duration::from_millis(20);

/// Whether a new task's folder was removed under it. containerd clears up twice after a create
/// whose client died, and the second time may come after the next create has begun.
fn lost_its_bundle(message: &str, id: &ContainerId) -> bool {
    let in_bundle =
        message.contains("failed to start shim") || message.contains(&format!("/{id}/"));
    in_bundle && message.contains("no such file or directory")
}

/// The one change that is ever made to a container's record. It names the spec alone, so the
/// settings keep whatever a later release has put in them.
fn spec_update(id: &ContainerId, spec: &Spec) -> Result<UpdateContainerRequest> {
    Ok(UpdateContainerRequest {
        container: Some(Container {
            id: id.to_string(),
            spec: Some(oci::encode(spec)?),
            ..Default::default()
        }),
        update_mask: Some(prost_types::FieldMask { paths: vec!["spec".to_owned()] }),
    })
}

impl ContainerdBackend {
    pub(crate) async fn task(&self, id: &ContainerId) -> Result<Option<Process>> {
        let (client, request) =
            (&self.client, GetRequest { container_id: id.to_string(), ..Default::default() });
        let reply = self.unblocked(id, client.api.tasks().get(client.request(request))).await;
        let found = client.unless(Code::NotFound, reply)?;
        found
            .map(|reply| {
                reply.process.ok_or_else(|| Error::runtime("containerd's reply has no task"))
            })
            .transpose()
    }

    /// Makes a new task and returns its pid, unless one is alive.
    pub(crate) async fn create_task(&self, id: &ContainerId) -> Result<Option<u32>> {
        let client = &self.client;
        match self.task(id).await?.map(|task| task.status()) {
            Some(Status::Stopped | Status::Created) => self.delete_task(id).await?,
            Some(_) => return Ok(None),
            None => {}
        }
        let container = self.existing(id).await?;
        let (settings, mut spec) = (Settings::of(&container)?, oci::decode(&container)?);
        let data = self.data().await?;
        let hostname = spec.hostname().clone().unwrap_or_default();
        let daemon = socket::peer_pid(&self.options.socket).await?;
        task_files::write(data, id, &settings, &hostname, daemon).await?;
        let terminal = oci::process(&mut spec)?.terminal() == Some(true);
        self.complete_spec(&container, &settings, spec).await?;
        // The shim starts the helper, so the workload never waits for a driver to read its output.
        let log = url::Url::from_file_path(data.helper().await?);
        let mut log =
            log.map_err(|()| Error::invalid("the data folder must be an absolute path"))?;
        let size_and_folder = format!("{}:{}", settings.log_bytes, data.log(id).display());
        log.query_pairs_mut().append_pair("log", &size_and_folder);
        let log = log.as_str().replacen("file", "binary", 1);
        let request = CreateTaskRequest {
            container_id: id.to_string(),
            rootfs: self.rootfs(&container).await?,
            stdout: log.clone(),
            stderr: log,
            terminal,
            ..Default::default()
        };
        let mut swept = 0;
        let pid = loop {
            self.end_orphans(id).await?;
            let creating = self.expect_shim(id).await?;
            let created = client.api.tasks().create(client.request(request.clone())).await;
            drop(creating);
            match created {
                Err(status)
                    if status.code() == Code::AlreadyExists
                        || status.message().ends_with("file exists") =>
                {
                    if self.task(id).await?.is_some() {
                        return Ok(None);
                    }
                    self.clear_remains(id).await;
                    tokio::time::sleep(CLEARING_POLL).await;
                }
                Err(status) if swept < 2 && lost_its_bundle(status.message(), id) => swept += 1,
                Err(status) if settings.is_bridged() => {
                    let why = self.networks().await?.failure(id).await;
                    let error = start_failed(client.error(&status));
                    return Err(if error.message().contains(&why) {
                        error
                    } else {
                        error.context(why)
                    });
                }
                created => break client.answer(created).map_err(start_failed)?.pid,
            }
        };
        // It has its address by now, and its command has not begun.
        if settings.is_bridged() {
            let addresses = self.networks().await?.endpoints(id).await.addresses;
            let file = data.container(id).join("hosts");
            let written =
                tokio::fs::write(&file, names::hosts(&settings, &hostname, &addresses).await);
            written.await.map_err(|error| file_error(&file, &error))?;
        }
        Ok(Some(pid))
    }

    /// Waits until the container has no live task.
    pub(crate) fn end_of_task(&self, id: &ContainerId) -> impl Future<Output = Result<()>> + use<> {
        let (client, container_id) = (self.client.clone(), id.to_string());
        async move {
            let request = client.request(WaitRequest { container_id, ..Default::default() });
            client.unless(Code::NotFound, client.api.tasks().wait(request).await).map(drop)
        }
    }

    pub(crate) async fn rootfs(&self, container: &Container) -> Result<Vec<Mount>> {
        let (snapshotter, key) = (container.snapshotter.clone(), container.snapshot_key.clone());
        let request = self.client.request(MountsRequest { snapshotter, key });
        Ok(self.client.answer(self.client.api.snapshots().mounts(request).await)?.mounts)
    }

    /// Stores what is known only now: the user's ids and limits, the network's hooks, and the anchor's task.
    async fn complete_spec(
        &self,
        container: &Container,
        settings: &Settings,
        stored: Spec,
    ) -> Result<()> {
        let (id, mut spec) = (ContainerId::new(&container.id), stored.clone());
        let user = self.user(container, &settings.user).await?;
        let process = oci::process(&mut spec)?;
        oci::run_as(process, user);
        oci::limit_open_files(process, socket::peer_pid(&self.options.socket).await?)?;
        if process.apparmor_profile().as_deref() == Some(oci::apparmor::DEFAULT) {
            oci::apparmor::load_default().await?;
        }
        let is_runc = programs::is_plain_runc(container);
        if let Some(hooks) = self.networks().await?.hooks(&id, settings, is_runc).await? {
            spec.set_hooks(Some(oci::typed(hooks)?));
        }
        if let Some(anchor) = container.labels.get(ANCHOR) {
            let task = self.task(&ContainerId::new(anchor)).await?;
            let task = task.filter(|task| task.status() == Status::Running);
            let dead = || Error::new(ErrorKind::StartFailed, "its anchor is not running");
            oci::join(&mut spec, task.ok_or_else(dead)?.pid);
        }
        if spec == stored {
            return Ok(());
        }
        let request = spec_update(&id, &spec)?;
        let mut containers = self.client.api.containers().max_decoding_message_size(usize::MAX);
        self.client.answer(containers.update(self.client.request(request)).await).map(drop)
    }

    pub(crate) async fn start_task(&self, id: &ContainerId) -> Result<()> {
        let prepared = self.task(id).await?.is_some_and(|task| task.status() == Status::Created);
        if !prepared && self.create_task(id).await?.is_none() {
            return Ok(());
        }
        let (client, request) =
            (&self.client, StartRequest { container_id: id.to_string(), ..Default::default() });
        let started = client.answer(client.api.tasks().start(client.request(request)).await);
        if started.as_ref().is_err_and(|error| error.kind() == ErrorKind::Runtime) {
            self.destroy_task(id).await?;
        }
        started.map(drop).map_err(start_failed)
    }

    pub(crate) async fn pause_task(&self, id: &ContainerId, paused: bool) -> Result<()> {
        let (client, container_id) = (&self.client, id.to_string());
        client.answer(match paused {
            true => {
                client.api.tasks().pause(client.request(PauseTaskRequest { container_id })).await
            }
            false => {
                client.api.tasks().resume(client.request(ResumeTaskRequest { container_id })).await
            }
        })
    }

    /// An ended task keeps its shim and its mounts until it is deleted.
    pub(crate) async fn delete_ended_task(&self, id: &ContainerId) -> Result<()> {
        match self.task(id).await? {
            Some(task) if task.status() == Status::Stopped => self.delete_task(id).await,
            Some(_) => Ok(()),
            None => self.networks().await?.forget(id).await,
        }
    }

    /// Deletes a task in any state.
    pub(crate) async fn destroy_task(&self, id: &ContainerId) -> Result<()> {
        let Some(task) = self.task(id).await? else {
            self.clear_remains(id).await;
            return Ok(());
        };
        if task.status() == Status::Paused {
            self.pause_task(id, false).await?;
        }
        if task.status() != Status::Stopped {
            self.client.kill(id, "", Signal::KILL).await?;
            self.end_of_task(id).await?;
        }
        self.delete_task(id).await
    }

    /// A task is "not found" and still in the way while containerd clears up after its dead shim,
    /// and for good if a delete was cut short by its client's death. Another delete ends the latter.
    async fn clear_remains(&self, id: &ContainerId) {
        if let Err(error) = self.delete_task(id).await {
            tracing::debug!(%id, %error, "containerd is clearing the task by itself");
        }
    }

    async fn delete_task(&self, id: &ContainerId) -> Result<()> {
        let request = self.client.request(DeleteTaskRequest { container_id: id.to_string() });
        match self.client.unless(Code::NotFound, self.client.api.tasks().delete(request).await)? {
            Some(_) => self.shim_ended(id).await,
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_update_leaves_the_settings_as_they_are_stored() {
        let request = spec_update(&ContainerId::new("c1"), &Spec::default()).unwrap();
        assert_eq!(request.update_mask.unwrap().paths, ["spec"]);
        assert!(request.container.unwrap().extensions.is_empty());
    }

    #[test]
    fn a_missing_program_is_not_a_lost_bundle() {
        let lost = |message| lost_its_bundle(message, &ContainerId::new("c1"));
        assert!(lost("error creating fifo /run/task/default/c1/log: no such file or directory"));
        assert!(!lost(r#"exec: "/bin/app": stat /bin/app: no such file or directory"#));
    }
}
