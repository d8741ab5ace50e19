//! What `podman` does.

use std::path::Path;

use anyhow::{Context, Result};
use async_trait::async_trait;
use podman_api::models::Namespace;
use podman_api::opts::{ContainerCreateOpts, ContainerListOpts};
use sandbox_driver::backend::Backend;
use sandbox_driver::{ContainerId, PodmanBackend};
use sandbox_driver_conformance::FoundContainer;

use super::docker::Docker;
use super::{ExternalClient, STRANGER};

pub(super) struct Podman {
    client: podman_api::Podman,
    backend: PodmanBackend,
    /// Podman also speaks Docker's API, where the timeout of a stop is not lost on the way.
    compatible: Docker,
}

impl Podman {
    pub(super) fn new(socket: &Path) -> Self {
        Self {
            client: podman_api::Podman::unix(socket),
            backend: PodmanBackend::new(socket),
            compatible: Docker::new(socket),
        }
    }
}

#[async_trait]
impl ExternalClient for Podman {
    fn backend(&self) -> &dyn Backend {
        &self.backend
    }

    async fn stop(&self, id: &ContainerId, grace_seconds: u32) -> Result<()> {
        self.compatible.stop(id, grace_seconds).await
    }

    async fn restart(&self, id: &ContainerId) -> Result<()> {
        Ok(self.client.containers().get(id.as_str()).restart_with_timeout(10).await?)
    }

    async fn impersonate(&self, id: &ContainerId, mark: &str) -> Result<()> {
        let name = self
            .client
            .containers()
            .get(id.as_str())
            .inspect()
            .await?
            .name
            .context("it has no name")?;
        self.backend.remove(id).await?;
        let network = Namespace { nsmode: Some("none".to_owned()), value: None };
        let options = ContainerCreateOpts::builder()
            .name(name)
            .image(crate::IMAGE)
            .net_namespace(network)
            .labels([(STRANGER, mark)]);
        let created = self.client.containers().create(&options.build()).await?;
        Ok(self.backend.start(&ContainerId::new(created.id)).await?)
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let listed =
            self.client.containers().list(&ContainerListOpts::builder().all(true).build()).await?;
        let found = listed.into_iter().map(|container| {
            let running =
                matches!(container.state.as_deref(), Some("running" | "paused" | "stopping"));
            let labels = container.labels.into_iter().flatten().collect();
            FoundContainer::new(ContainerId::new(container.id.unwrap_or_default()), labels, running)
        });
        Ok(found.collect())
    }

    async fn describe(&self, id: &ContainerId) -> Result<String> {
        Ok(serde_json::to_string(&self.client.containers().get(id.as_str()).inspect().await?)?)
    }

    async fn create_network(&self, name: &str, subnets: &[&str]) -> Result<()> {
        self.compatible.create_network(name, subnets).await
    }

    async fn stored(&self) -> Result<Vec<String>> {
        let images = self.client.images().list(&Default::default()).await?;
        Ok(images
            .iter()
            .map(|image| format!("the image {:?} {:?}", image.id, image.repo_tags))
            .collect())
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        self.compatible.volumes().await
    }
}
