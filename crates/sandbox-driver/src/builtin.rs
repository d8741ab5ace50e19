//! The built-in backends, and where each looks for its socket when the URL names none.
#![cfg_attr(not(all(feature = "docker", feature = "podman")), allow(unused))]

use std::path::{Path, PathBuf};

use sandbox_driver_api::{Error, Result};

use crate::endpoint::not_local;
use crate::{Endpoint, Registry};

pub(crate) fn register(registry: &mut Registry) {
    #[cfg(feature = "docker")]
    registry.register_backend("docker", |endpoint| {
        endpoint.allow_options(&[])?;
        socket(endpoint, "DOCKER_HOST", "/var/run/docker.sock", Some("docker.sock"))
            .map(crate::DockerBackend::new)
    });
    #[cfg(feature = "podman")]
    registry.register_backend("podman", |endpoint| {
        endpoint.allow_options(&[])?;
        let rootless = Some("podman/podman.sock");
        socket(endpoint, "CONTAINER_HOST", "/run/podman/podman.sock", rootless)
            .map(crate::PodmanBackend::new)
    });
    #[cfg(feature = "containerd")]
    registry.register_backend("containerd", |endpoint| {
        endpoint.allow_options(&["namespace", "snapshotter", "data", "init"])?;
        let path = socket(endpoint, "CONTAINERD_ADDRESS", "/run/containerd/containerd.sock", None)?;
        let mut options = crate::ContainerdOptions::new(path);
        let option = |key| endpoint.option(key).map(String::from);
        let inherited = || variable("CONTAINERD_NAMESPACE").filter(|_| endpoint.socket().is_none());
        options.namespace = option("namespace").or_else(inherited).unwrap_or(options.namespace);
        options.snapshotter = option("snapshotter").unwrap_or(options.snapshotter);
        (options.data_dir, options.init) =
            (option("data").map(Into::into), option("init").map(Into::into));
        crate::ContainerdBackend::new(options)
    });
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The URL's socket, else the variable's, else the rootful one, else the rootless one if it exists.
fn socket(
    endpoint: &Endpoint,
    name: &str,
    rootful: &str,
    rootless: Option<&str>,
) -> Result<PathBuf> {
    if let Some(path) = endpoint.socket() {
        return Ok(path.to_owned());
    }
    if let Some(address) = variable(name) {
        return match address.split_once("://") {
            Some(("unix", path)) => Ok(path.into()),
            Some((scheme, _)) => Err(not_local(scheme).context(name)),
            None if address.starts_with('/') => Ok(address.into()),
            None => Err(Error::invalid(format!(
                "{name} must name a Unix socket, like unix:///run/x.sock"
            ))),
        };
    }
    let rootless = variable("XDG_RUNTIME_DIR")
        .zip(rootless)
        .map(|(folder, file)| Path::new(&folder).join(file));
    Ok(rootless
        .filter(|path| path.exists() && !Path::new(rootful).exists())
        .unwrap_or_else(|| rootful.into()))
}
