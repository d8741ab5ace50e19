//! What `docker` does.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result};
use async_trait::async_trait;
use bollard::models::{
    ContainerCreateBody, ContainerSummaryStateEnum as State, HostConfig, NetworkCreateRequest,
};
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, ListImagesOptions, ListVolumesOptions,
    StopContainerOptions,
};
use sandbox_driver::backend::Backend;
use sandbox_driver::{ContainerId, DockerBackend};
use sandbox_driver_conformance::FoundContainer;

use super::{ExternalClient, STRANGER};

pub(super) struct Docker {
    socket: String,
    backend: DockerBackend,
}

impl Docker {
    pub(super) fn new(socket: &Path) -> Self {
        Self { socket: socket.display().to_string(), backend: DockerBackend::new(socket) }
    }

    fn client(&self) -> Result<bollard::Docker> {
        Ok(bollard::Docker::connect_with_unix(
            &self.socket,
            crate::sync::wait_timeout().as_secs(),
            bollard::API_DEFAULT_VERSION,
        )?)
    }
}

#[async_trait]
impl ExternalClient for Docker {
    fn backend(&self) -> &dyn Backend {
        &self.backend
    }

    async fn stop(&self, id: &ContainerId, grace_seconds: u32) -> Result<()> {
        let options = StopContainerOptions { t: Some(grace_seconds.try_into()?), signal: None };
        Ok(self.client()?.stop_container(id.as_str(), Some(options)).await?)
    }

    async fn restart(&self, id: &ContainerId) -> Result<()> {
        Ok(self.client()?.restart_container(id.as_str(), None).await?)
    }

    async fn impersonate(&self, id: &ContainerId, mark: &str) -> Result<()> {
        let name = self
            .client()?
            .inspect_container(id.as_str(), None)
            .await?
            .name
            .context("it has no name")?;
        self.backend.remove(id).await?;
        let options = CreateContainerOptions { name: Some(name), ..Default::default() };
        let host_config =
            Some(HostConfig { network_mode: Some("none".to_owned()), ..Default::default() });
        let body = ContainerCreateBody {
            image: Some(crate::IMAGE.to_owned()),
            labels: Some([(STRANGER.to_owned(), mark.to_owned())].into()),
            host_config,
            ..Default::default()
        };
        let created = self.client()?.create_container(Some(options), body).await?;
        Ok(self.backend.start(&ContainerId::new(created.id)).await?)
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let listed = self
            .client()?
            .list_containers(Some(ListContainersOptions { all: true, ..Default::default() }))
            .await?;
        let found = listed.into_iter().map(|container| {
            let running = matches!(container.state, Some(State::RUNNING | State::PAUSED));
            let labels = container.labels.into_iter().flatten().collect();
            FoundContainer::new(ContainerId::new(container.id.unwrap_or_default()), labels, running)
        });
        Ok(found.collect())
    }

    async fn describe(&self, id: &ContainerId) -> Result<String> {
        Ok(serde_json::to_string(&self.client()?.inspect_container(id.as_str(), None).await?)?)
    }

    async fn create_network(&self, name: &str, subnets: &[&str]) -> Result<()> {
        let mut request = NetworkCreateRequest { name: name.to_owned(), ..Default::default() };
        if !subnets.is_empty() {
            let subnets =
                Vec::from_iter(subnets.iter().map(|subnet| serde_json::json!({"Subnet": subnet})));
            request.ipam = Some(serde_json::from_value(serde_json::json!({"Config": subnets}))?);
            request.enable_ipv6 = Some(true);
        }
        Ok(self.client()?.create_network(request).await.map(drop)?)
    }

    async fn addresses(&self) -> Result<Vec<IpAddr>> {
        let mut addresses = Vec::new();
        for network in ["bridge", crate::runtime::NETWORK] {
            let network = self.client()?.inspect_network(network, None).await?;
            for (_, endpoint) in network.containers.into_iter().flatten() {
                let with_prefix = endpoint.ipv4_address.unwrap_or_default();
                addresses
                    .extend(with_prefix.split('/').find_map(|text| text.parse::<IpAddr>().ok()));
            }
        }
        Ok(addresses)
    }

    async fn stored(&self) -> Result<Vec<String>> {
        let images = self.client()?.list_images(None::<ListImagesOptions>).await?;
        Ok(images
            .iter()
            .map(|image| format!("the image {} {:?}", image.id, image.repo_tags))
            .collect())
    }

    async fn volumes(&self) -> Result<Vec<String>> {
        let listed = self.client()?.list_volumes(None::<ListVolumesOptions>).await?;
        Ok(listed.volumes.into_iter().flatten().map(|volume| volume.name).collect())
    }
}
