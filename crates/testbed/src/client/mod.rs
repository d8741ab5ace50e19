//! Another client of the runtime, such as a person at its command line.

mod connect;
mod containerd;
mod docker;
mod podman;

use std::net::IpAddr;

use anyhow::Result;
use async_trait::async_trait;
pub(crate) use connect::for_url;
use sandbox_driver::ContainerId;
use sandbox_driver::backend::{Backend, Labels};
use sandbox_driver_conformance::FoundContainer;

/// The key of an impostor's label.
pub(crate) const STRANGER: &str = "conformance.stranger";

type Wanted<'a> = &'a (dyn Fn(&Labels) -> bool + Sync);

#[async_trait]
pub(crate) trait ExternalClient: Send + Sync {
    /// For the calls that are the same whoever makes them: start, signal, pause and remove.
    fn backend(&self) -> &dyn Backend;

    /// The runtime's own stop.
    async fn stop(&self, id: &ContainerId, grace_seconds: u32) -> Result<()>;

    /// The runtime's own restart.
    async fn restart(&self, id: &ContainerId) -> Result<()>;

    /// Removes the container, and runs another under its name, with `mark` as its only label.
    async fn impersonate(&self, id: &ContainerId, mark: &str) -> Result<()>;

    async fn containers(&self) -> Result<Vec<FoundContainer>>;

    /// The containers with the `wanted` labels. No other is asked anything.
    async fn containers_with(&self, wanted: Wanted<'_>) -> Result<Vec<FoundContainer>> {
        let mut found = self.containers().await?;
        found.retain(|container| wanted(&container.labels));
        Ok(found)
    }

    /// Everything that the runtime's own inspect shows.
    async fn describe(&self, id: &ContainerId) -> Result<String>;

    /// The names of all its volumes.
    async fn volumes(&self) -> Result<Vec<String>>;

    /// Names its images, and any leases and blobs that it keeps.
    async fn stored(&self) -> Result<Vec<String>>;

    /// Makes a bridged network, if the daemon keeps networks.
    async fn create_network(&self, _name: &str, _subnets: &[&str]) -> Result<()> {
        Ok(())
    }

    /// The addresses that the daemon has leased, if it does so without CNI.
    async fn addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(Vec::new())
    }
}
