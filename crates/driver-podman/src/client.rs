//! Reaching the service, with errors in the driver's terms.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use podman_api::api::Container;
use podman_api::{Error as Failure, Podman, conn};
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::http::Api;
use sandbox_driver_core::backend::socket;

use crate::{direct, facts};

const CLEANUP_POLL: Duration = Duration::from_millis(10);
/// A cleanup that was killed never comes, and then the mount and the network stay.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

/// The [`Backend`](sandbox_driver_core::backend::Backend) for a Podman API service on a Unix socket.
#[derive(Clone, Debug)]
pub struct PodmanBackend {
    pub(crate) socket: PathBuf,
    pub(crate) client: Podman,
    pub(crate) api: Api,
}

impl PodmanBackend {
    /// A backend for this socket. It connects on each call, so the service need not be up yet.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        let socket = socket.into();
        Self {
            client: Podman::unix(&socket),
            api: Api::new(&socket, direct::PREFIX, "Podman"),
            socket,
        }
    }

    pub(crate) fn container(&self, id: &ContainerId) -> Container {
        self.client.containers().get(id.as_str())
    }

    /// Takes the failure apart. It must never be cloned: that overflows the stack.
    pub(crate) fn error(&self, failure: Failure) -> Error {
        match (&failure, fault(&failure)) {
            (_, Some((_, message))) => Error::runtime(format!("Podman says: {message}")),
            (Failure::Error(conn::Error::Hyper(error)), _) => {
                socket::transport_error(&self.socket, error)
            }
            (Failure::Error(conn::Error::IO(error)) | Failure::IO(error), _) => {
                socket::transport_error(&self.socket, error)
            }
            _ => Error::runtime(format!("Podman's reply makes no sense: {failure}")),
        }
    }

    /// Treats the given HTTP statuses as answers, which give `None`.
    pub(crate) fn unless<T>(
        &self,
        statuses: &[u16],
        result: Result<T, Failure>,
    ) -> Result<Option<T>> {
        match result {
            Err(failure) if fault(&failure).is_some_and(|(code, _)| statuses.contains(&code)) => {
                Ok(None)
            }
            other => other.map(Some).map_err(|failure| self.error(failure)),
        }
    }

    pub(crate) async fn describe(&self, id: &ContainerId) -> Result<Option<facts::Container>> {
        let found = direct::inspect(&self.api, id).await?;
        // Podman also finds a container whose name is the id that was asked for.
        Ok(found.filter(|container| container.id == id.as_str()))
    }

    /// Describes it, and first waits for the cleanup after its task if that `matters` for it.
    pub(crate) async fn describe_after_cleanup(
        &self,
        id: &ContainerId,
        matters: fn(&facts::Container) -> bool,
    ) -> Result<Option<facts::Container>> {
        let deadline = Instant::now() + CLEANUP_TIMEOUT;
        loop {
            match self.describe(id).await? {
                Some(own) if own.awaits_cleanup() && matters(&own) && Instant::now() < deadline => {
                    tokio::time::sleep(CLEANUP_POLL).await;
                }
                found => return Ok(found),
            }
        }
    }

    pub(crate) async fn volume(&self, name: &str) -> Result<Option<facts::Volume>> {
        let reply = self.api.get(&format!("/volumes/{name}/json")).send().await?;
        if reply.status() == 404 {
            return Ok(None);
        }
        // Podman also finds a volume by a prefix of its name.
        Ok(Some(reply.accepted().await?.json::<facts::Volume>().await?)
            .filter(|volume| volume.name == name))
    }
}

fn fault(failure: &Failure) -> Option<(u16, &str)> {
    match failure {
        Failure::Fault { code, message } | Failure::Error(conn::Error::Fault { code, message }) => {
            Some((code.as_u16(), message))
        }
        _ => None,
    }
}

/// Podman 4 answers 500 to many things, and only the words tell them apart.
pub(crate) fn says(failure: &Failure, words: &str) -> bool {
    fault(failure).is_some_and(|(_, message)| message.contains(words))
}
