//! Another client of the runtime, such as a person at its command line.

mod containerd;
mod docker;
mod podman;

use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
pub(crate) use containerd::NAMESPACE;
use sandbox_driver::ContainerId;
use sandbox_driver::backend::Backend;
use sandbox_driver_conformance::FoundContainer;

use crate::Runtime;

#[async_trait]
pub(crate) trait Operator: Send + Sync {
    /// For the calls that are the same whoever makes them: start, signal, pause and remove.
    fn backend(&self) -> &dyn Backend;

    /// The runtime's own stop.
    async fn stop(&self, id: &ContainerId, grace_seconds: u32) -> Result<()>;

    /// The runtime's own restart.
    async fn restart(&self, id: &ContainerId) -> Result<()>;

    /// Removes the container, and runs an unlabelled one under its name.
    async fn impersonate(&self, id: &ContainerId) -> Result<()>;

    async fn containers(&self) -> Result<Vec<FoundContainer>>;

    /// Everything that the runtime's own inspect shows.
    async fn describe(&self, id: &ContainerId) -> Result<String>;

    async fn remove_volumes(&self) -> Result<()>;

    /// Makes a bridged network, if the daemon keeps networks.
    async fn create_network(&self, _name: &str) -> Result<()> {
        Ok(())
    }

    /// The addresses that the daemon has leased, if it does so without CNI.
    async fn addresses(&self) -> Result<Vec<IpAddr>> {
        Ok(Vec::new())
    }
}

pub(crate) fn for_runtime(runtime: Runtime, socket: &Path) -> Result<Box<dyn Operator>> {
    Ok(match runtime {
        Runtime::Docker | Runtime::DockerLiveRestore => Box::new(docker::Docker::new(socket)),
        Runtime::Podman => Box::new(podman::Podman::new(socket)),
        Runtime::Containerd => Box::new(containerd::Containerd::new(socket)?),
    })
}
