//! What `ctr` does. containerd has no stop or restart of its own, so they are made of kills.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use containerd_client::services::v1::{
    Container, CreateRequest, DeleteRequest, GetContainerRequest, ListContainersRequest,
    ListContentRequest, ListRequest, UpdateContainerRequest,
};
use containerd_client::tonic::Request;
use prost::Message;
use sandbox_driver::backend::{Backend, Task};
use sandbox_driver::{ContainerId, ContainerdBackend, ContainerdOptions, Endpoint, Signal};
use sandbox_driver_conformance::FoundContainer;

use super::{ExternalClient, STRANGER, Wanted};
use crate::sync::until;

pub(super) struct Containerd {
    socket: PathBuf,
    namespace: String,
    backend: ContainerdBackend,
}

impl Containerd {
    pub(super) fn new(socket: &Path, endpoint: &Endpoint) -> Result<Self> {
        let mut options = ContainerdOptions::new(socket);
        options.namespace = endpoint.option("namespace").map_or(options.namespace, Into::into);
        options.data_dir = endpoint.option("data").map(Into::into);
        options.snapshotter =
            endpoint.option("snapshotter").map_or(options.snapshotter, Into::into);
        let (socket, namespace) = (socket.to_owned(), options.namespace.clone());
        Ok(Self { socket, namespace, backend: ContainerdBackend::new(options)? })
    }

    fn request<T>(&self, body: T) -> Result<Request<T>> {
        let mut request = Request::new(body);
        request.metadata_mut().insert("containerd-namespace", self.namespace.parse()?);
        Ok(request)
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
impl ExternalClient for Containerd {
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
    async fn impersonate(&self, id: &ContainerId, mark: &str) -> Result<()> {
        self.stop(id, 0).await?;
        self.backend.release(id).await?;
        let mut containers = self.client().await?.containers();
        let found =
            containers.get(self.request(GetContainerRequest { id: id.to_string() })?).await?;
        let container = Container {
            labels: [(STRANGER.to_owned(), mark.to_owned())].into(),
            ..found.into_inner().container.context("it is gone")?
        };
        let request = UpdateContainerRequest { container: Some(container), update_mask: None };
        containers.update(self.request(request)?).await?;
        Ok(self.backend.start(id).await?)
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        self.containers_with(&|_| true).await
    }

    async fn containers_with(&self, wanted: Wanted<'_>) -> Result<Vec<FoundContainer>> {
        let request = self.request(ListContainersRequest::default())?;
        let mut found = Vec::new();
        for container in
            self.client().await?.containers().list(request).await?.into_inner().containers
        {
            let (id, labels) =
                (ContainerId::new(container.id), container.labels.into_iter().collect());
            if wanted(&labels) {
                let task =
                    self.backend.inspect(&id).await?.map_or(Task::Missing, |found| found.task);
                found.push(FoundContainer::new(id, labels, task.is_alive()));
            }
        }
        Ok(found)
    }

    async fn describe(&self, id: &ContainerId) -> Result<String> {
        let request = self.request(GetContainerRequest { id: id.to_string() })?;
        let found = self.client().await?.containers().get(request).await?.into_inner();
        Ok(String::from_utf8_lossy(&found.encode_to_vec()).into_owned())
    }

    async fn stored(&self) -> Result<Vec<String>> {
        let client = self.client().await?;
        // The deletion of a lease is the one call that waits for the garbage collector.
        let id = format!("collect-{:016x}", fastrand::u64(..));
        let lease = CreateRequest { id: id.clone(), ..Default::default() };
        client.leases().create(self.request(lease)?).await?;
        client.leases().delete(self.request(DeleteRequest { id, sync: true })?).await?;

        let leases = client.leases().list(self.request(ListRequest::default())?).await?;
        let leases = leases.into_inner().leases.into_iter();
        let mut found: Vec<_> = leases.map(|lease| format!("the lease {}", lease.id)).collect();
        let request = self.request(ListContentRequest::default())?;
        let mut blobs = client.content().list(request).await?.into_inner();
        while let Some(some) = blobs.message().await? {
            found.extend(some.info.iter().map(|blob| format!("the blob {}", blob.digest)));
        }
        Ok(found)
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        let folder = self.backend.data_dir().await?.join("volumes");
        let entries = std::fs::read_dir(folder).into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
    }
}
