//! Tasks: the processes of containers.

use containerd_client::services::v1::snapshots::MountsRequest;
use containerd_client::services::v1::{
    Container, CreateTaskRequest, DeleteTaskRequest, GetRequest, PauseTaskRequest,
    ResumeTaskRequest, StartRequest, UpdateContainerRequest, WaitRequest,
};
use containerd_client::tonic::Code;
use containerd_client::types::v1::{Process, Status};
use sandbox_driver_api::{ContainerId, Error, ErrorKind, Result, Signal};
use sandbox_driver_core::backend::start_failed;

use crate::container::ANCHOR;
use crate::{ContainerdBackend, oci};

const CLEARING_POLL: std::time::Duration = std::time::Duration::from_millis(20);

impl ContainerdBackend {
    pub(crate) async fn task(&self, id: &ContainerId) -> Result<Option<Process>> {
        let (client, request) =
            (&self.client, GetRequest { container_id: id.to_string(), ..Default::default() });
        let found =
            client.unless(Code::NotFound, client.api.tasks().get(client.request(request)).await)?;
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
        let (data, spec) = (self.data().await?, oci::decode(&container)?);
        data.furnish(id, spec.hostname().as_deref().unwrap_or_default()).await?;
        if let Some(anchor) = container.labels.get(ANCHOR) {
            self.point_at(ContainerId::new(anchor), id, spec).await?;
        }
        let request =
            MountsRequest { snapshotter: container.snapshotter, key: container.snapshot_key };
        let rootfs =
            client.answer(client.api.snapshots().mounts(client.request(request)).await)?.mounts;
        // The shim writes to the file itself, so the workload never waits for a reader.
        let log = url::Url::from_file_path(data.container(id).join("output.log"));
        let log = log
            .map_err(|()| Error::invalid("the data folder must be an absolute path"))?
            .to_string();
        let request = CreateTaskRequest {
            container_id: id.to_string(),
            rootfs,
            stdout: log.clone(),
            stderr: log,
            ..Default::default()
        };
        loop {
            match client.api.tasks().create(client.request(request.clone())).await {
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
                created => return Ok(Some(client.answer(created).map_err(start_failed)?.pid)),
            }
        }
    }

    /// Makes the container's spec name the namespaces of the anchor's present task.
    async fn point_at(
        &self,
        anchor: ContainerId,
        id: &ContainerId,
        mut spec: oci_spec::runtime::Spec,
    ) -> Result<()> {
        let task = self.task(&anchor).await?.filter(|task| task.status() == Status::Running);
        let task =
            task.ok_or_else(|| Error::new(ErrorKind::StartFailed, "its anchor is not running"))?;
        oci::join(&mut spec, task.pid);
        let request = UpdateContainerRequest {
            container: Some(Container {
                id: id.to_string(),
                spec: Some(oci::encode(&spec)?),
                ..Default::default()
            }),
            update_mask: Some(prost_types::FieldMask { paths: vec!["spec".to_owned()] }),
        };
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
            _ => Ok(()),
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
            let request = self
                .client
                .request(WaitRequest { container_id: id.to_string(), ..Default::default() });
            self.client.unless(Code::NotFound, self.client.api.tasks().wait(request).await)?;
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
        self.client.unless(Code::NotFound, self.client.api.tasks().delete(request).await).map(drop)
    }
}
