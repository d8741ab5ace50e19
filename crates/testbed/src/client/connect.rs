//! Choosing the client for a URL.

use anyhow::{Context, Result, bail};
use sandbox_driver::Endpoint;

use super::{ExternalClient, containerd, docker, podman};

/// A client at a URL that names its socket.
pub(crate) fn for_url(url: &str) -> Result<Box<dyn ExternalClient>> {
    let endpoint: Endpoint = url.parse()?;
    let socket = endpoint.socket().context("the URL names no socket")?;
    Ok(match endpoint.scheme() {
        "docker" => Box::new(docker::Docker::new(socket)),
        "podman" => Box::new(podman::Podman::new(socket)),
        "containerd" => Box::new(containerd::Containerd::new(socket, &endpoint)?),
        other => bail!("the suite has no harness for {other}"),
    })
}
