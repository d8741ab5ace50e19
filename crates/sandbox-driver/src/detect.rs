//! Finding the runtime that a host has.

use std::time::Duration;

use sandbox_driver_api::{Error, ErrorKind, Result};

use crate::Registry;

const PING_TIMEOUT: Duration = Duration::from_secs(5);

const RUNTIMES: [(&str, &str); 3] =
    [("docker", "DOCKER_HOST"), ("podman", "CONTAINER_HOST"), ("containerd", "CONTAINERD_ADDRESS")];

/// The URL of this host's runtime, for [`connect`](crate::connect).
///
/// If `DOCKER_HOST`, `CONTAINER_HOST` or `CONTAINERD_ADDRESS` is set, only the runtimes that they
/// name are tried. Otherwise it is the first of Docker, Podman and containerd that answers on its
/// usual socket.
pub async fn detect() -> Result<String> {
    let is_set = |variable| crate::builtin::variable(variable).is_some();
    let mut schemes: Vec<_> = RUNTIMES
        .iter()
        .filter(|(_, variable)| is_set(variable))
        .map(|(scheme, _)| *scheme)
        .collect();
    if schemes.is_empty() {
        schemes = RUNTIMES.map(|(scheme, _)| scheme).into();
    }
    Registry::default().first_that_answers(&schemes).await
}

impl Registry {
    /// The full URL of the first of `candidates` whose runtime answers. Podman behind a `docker`
    /// URL is recognised, and gets a `podman` one.
    pub async fn first_that_answers(&self, candidates: &[&str]) -> Result<String> {
        let mut failures = Vec::new();
        for candidate in candidates {
            match self.ping(candidate).await {
                Ok(url) => {
                    let as_podman =
                        url.strip_prefix("docker:").map(|rest| format!("podman:{rest}"));
                    return Ok(self
                        .ping(as_podman.as_deref().unwrap_or(&url))
                        .await
                        .unwrap_or(url));
                }
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => failures.push(error.to_string()),
            }
        }
        Err(Error::new(
            ErrorKind::Unreachable,
            format!("no runtime answers: {}", failures.join("; ")),
        ))
    }

    async fn ping(&self, url: &str) -> Result<String> {
        let backend = self.backend(&url.parse()?)?;
        let silent = |_| {
            Error::new(ErrorKind::Unreachable, format!("{} does not answer", backend.endpoint()))
        };
        tokio::time::timeout(PING_TIMEOUT, backend.ping()).await.map_err(silent)??;
        Ok(backend.endpoint())
    }
}
