//! What `ctr` does. containerd has no stop or restart of its own, so they are made of kills.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use containerd_client::services::v1::{
    Container, GetContainerRequest, ListContainersRequest, UpdateContainerRequest,
};
use containerd_client::tonic::Request;
use containerd_client::with_namespace;
use prost::Message;
use sandbox_driver::backend::{Backend, Task};
use sandbox_driver::{ContainerId, ContainerdBackend, ContainerdOptions, Signal};
use sandbox_driver_conformance::FoundContainer;

use super::Operator;
use crate::until;

pub(crate) const NAMESPACE: &str = "testbed";

pub(super) struct Containerd {
    socket: PathBuf,
    backend: ContainerdBackend,
}

impl Containerd {
    pub(super) fn new(socket: &Path) -> Result<Self> {
        let mut options = ContainerdOptions::new(socket);
        options.namespace = NAMESPACE.to_owned();
        Ok(Self { socket: socket.to_owned(), backend: ContainerdBackend::new(options)? })
    }

    async fn client(&self) -> Result<containerd_client::Client> {
        Ok(containerd_client::Client::from_path(&self.socket).await?)
    }

    async fn ended(&self, id: &ContainerId) -> Result<()> {
        until("a task to end", || async {
            self.backend.inspect(id).await.ok()?.is_none_or(|c| !c.task.is_alive()).then_some(())
        })
        .await
    }
}

#[async_trait]
impl Operator for Containerd {
    fn backend(&self) -> &dyn Backend {
        &self.backend
    }

    async fn stop(&self, id: &ContainerId, grace_seconds: u32) -> Result<()> {
        self.backend.signal(id, Signal::TERM).await?;
        if tokio::time::timeout(Duration::from_secs(grace_seconds.into()), self.ended(id))
            .await
            .is_err()
        {
            self.backend.signal(id, Signal::KILL).await?;
        }
        self.ended(id).await
    }

    async fn restart(&self, id: &ContainerId) -> Result<()> {
        self.stop(id, 10).await?;
        self.backend.release(id).await?;
        Ok(self.backend.start(id).await?)
    }

    /// A container's name is its id here, so the stranger's gets that. The record is rewritten
    /// without its labels, which a client cannot tell from a new one.
    async fn impersonate(&self, id: &ContainerId) -> Result<()> {
        self.stop(id, 0).await?;
        self.backend.release(id).await?;
        let mut containers = self.client().await?.containers();
        let found = containers
            .get(with_namespace!(GetContainerRequest { id: id.to_string() }, NAMESPACE))
            .await?;
        let container = Container {
            labels: Default::default(),
            ..found.into_inner().container.context("it is gone")?
        };
        let request = UpdateContainerRequest { container: Some(container), update_mask: None };
        containers.update(with_namespace!(request, NAMESPACE)).await?;
        Ok(self.backend.start(id).await?)
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let request = with_namespace!(ListContainersRequest::default(), NAMESPACE);
        let mut found = Vec::new();
        for container in
            self.client().await?.containers().list(request).await?.into_inner().containers
        {
            let id = ContainerId::new(container.id);
            let task = self.backend.inspect(&id).await?.map_or(Task::Missing, |found| found.task);
            found.push(FoundContainer::new(
                id,
                container.labels.into_iter().collect(),
                task.is_alive(),
            ));
        }
        Ok(found)
    }

    async fn describe(&self, id: &ContainerId) -> Result<String> {
        let request = with_namespace!(GetContainerRequest { id: id.to_string() }, NAMESPACE);
        let found = self.client().await?.containers().get(request).await?.into_inner();
        Ok(String::from_utf8_lossy(&found.encode_to_vec()).into_owned())
    }

    async fn remove_volumes(&self) -> Result<()> {
        let volumes = self
            .socket
            .with_file_name("containerd")
            .join("sandbox-driver")
            .join(NAMESPACE)
            .join("volumes");
        for volume in std::fs::read_dir(volumes).into_iter().flatten() {
            self.backend.remove_volume(&volume?.file_name().to_string_lossy()).await?;
        }
        Ok(())
    }
}
