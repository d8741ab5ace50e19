//! Sandboxes on Docker, Podman, containerd or Kubernetes, with a status that tells the truth: is it alive, why
//! did it end, and what brings it back.
//!
//! [`detect`] finds a runtime, [`connect`] gives a [`SandboxDriver`] for its URL, [`Supervisor`]
//! applies restart policies over that, and [`archive`] copies files in and out. The cargo features
//! `docker`, `podman`, `containerd` and `remote` are on by default. The feature `kubernetes` adds that
//! driver, `server` serves any driver over HTTP, and `memory` adds a simulated runtime for tests.

mod builtin;
mod candidate;
mod context;
mod detect;
mod endpoint;
mod registry;

use std::sync::Arc;

pub use candidate::Candidate;
pub use detect::{Detected, Detector, Finding, detect};
pub use endpoint::Endpoint;
pub use registry::Registry;
pub use sandbox_driver_api::*;
#[cfg(feature = "containerd")]
pub use sandbox_driver_containerd::{ContainerdBackend, ContainerdOptions};
#[cfg(feature = "memory")]
pub use sandbox_driver_core::memory;
pub use sandbox_driver_core::{
    Driver, DriverConfig, Freezer, Mode, Supervisor, archive, backend, parts,
};
#[cfg(feature = "docker")]
pub use sandbox_driver_docker::DockerBackend;
#[cfg(feature = "kubernetes-unversioned")]
pub use sandbox_driver_kubernetes as kubernetes;
#[cfg(feature = "podman")]
pub use sandbox_driver_podman::PodmanBackend;
#[cfg(feature = "remote")]
pub use sandbox_driver_remote::{RemoteDriver, RemoteOptions};
#[cfg(feature = "server")]
pub use sandbox_driver_server as server;

/// Opens a driver for a URL such as `docker:///run/docker.sock`, with the built-in backends.
///
/// A bare `docker`, `podman` or `containerd` means the socket in that runtime's usual variable
/// (`DOCKER_HOST`, `CONTAINER_HOST`, `CONTAINERD_ADDRESS`), or else its usual socket. A
/// `containerd` URL takes the options `namespace`, `snapshotter`, `data`, `init`, `cni-config`,
/// `cni-bin` and `subnet`.
///
/// `kubernetes://[CONTEXT][?namespace=NS]` names a cluster, which is found as kubectl finds it. It keeps
/// no state folder, and takes only the mode and the times from `config`.
///
/// `http://HOST:PORT`, `https://HOST:PORT` and `http+unix:///path` name a server. Its token is in
/// `SANDBOX_TOKEN`, and `config` is not used.
pub async fn connect(url: &str, config: DriverConfig) -> Result<Arc<dyn SandboxDriver>> {
    Registry::default().connect(url, config).await
}

/// Compiles the README's example.
#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

/// Compiles the gateway guide's examples.
#[cfg(all(doctest, feature = "memory"))]
#[doc = include_str!("../gateway.md")]
struct Guide;
