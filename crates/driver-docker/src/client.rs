//! Reaching the daemon in an API version that both sides know, with errors in the driver's terms.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bollard::errors::Error as Failure;
use bollard::{API_DEFAULT_VERSION, Docker};
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::http::{Api, Reply};
use sandbox_driver_core::backend::socket;

/// The driver has its own deadlines, and loading an image may take very long.
const CLIENT_TIMEOUT_SECS: u64 = 24 * 3600;
/// The newest API that bollard's types describe.
const KNOWN_API: &str = "/v1.53";

/// The [`Backend`](sandbox_driver_core::backend::Backend) for a Docker daemon on a Unix socket.
#[derive(Clone, Debug)]
pub struct DockerBackend {
    pub(crate) socket: PathBuf,
    /// Whether the daemon's API is newer than the one that this crate is written for.
    is_newer: Arc<AtomicBool>,
}

impl DockerBackend {
    /// A backend for this socket. It connects on each call, so the daemon need not be up yet.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self { socket: socket.into(), is_newer: Arc::default() }
    }

    pub(crate) async fn describe(
        &self,
        id: &ContainerId,
    ) -> Result<Option<bollard::models::ContainerInspectResponse>> {
        match self.client().await?.inspect_container(id.as_str(), None).await {
            // A proxy's own 404 says nothing about the container.
            Err(Failure::DockerResponseServerError { status_code: 404, message })
                if message.to_lowercase().contains("no such container") =>
            {
                Ok(None)
            }
            // Docker also finds a container whose name is the id that was asked for.
            found => Ok(Some(found.map_err(|e| self.error(e))?)
                .filter(|c| c.id.as_deref().is_none_or(|own| own == id.as_str()))),
        }
    }

    /// Sends a request without a version, and notes the daemon's own from the reply.
    pub(crate) async fn negotiate(&self, path: &str, (key, value): (&str, &str)) -> Result<Reply> {
        let reply = Api::new(&self.socket, "", "Docker").get(path).query(key, value).send().await?;
        let theirs =
            reply.header("Api-Version").and_then(|text| version(str::from_utf8(text).ok()?));
        self.is_newer.store(theirs > version(KNOWN_API), Ordering::Relaxed);
        Ok(reply)
    }

    /// Without a version a daemon speaks its newest, which is right unless that is newer than ours.
    fn prefix(&self) -> &'static str {
        if self.is_newer.load(Ordering::Relaxed) { KNOWN_API } else { "" }
    }

    pub(crate) fn api(&self) -> Api {
        Api::new(&self.socket, self.prefix(), "Docker")
    }

    pub(crate) async fn client(&self) -> Result<Docker> {
        let path = self.socket.to_string_lossy();
        match Docker::connect_with_unix(&path, CLIENT_TIMEOUT_SECS, API_DEFAULT_VERSION) {
            // bollard drops the version that it is given from each URL.
            Ok(client) if self.prefix().is_empty() => Ok(client),
            Ok(client) => Ok(client.with_request_modifier(|mut request| {
                let uri = request.uri();
                let versioned = format!(
                    "{}://{}{KNOWN_API}{}",
                    uri.scheme_str().unwrap_or_default(),
                    uri.host().unwrap_or_default(),
                    uri.path_and_query().map_or("/", |target| target.as_str()),
                );
                if let Ok(versioned) = versioned.parse() {
                    *request.uri_mut() = versioned;
                }
                request
            })),
            // bollard says "not found" of a socket in a folder that is closed to this user, too.
            Err(failure) => {
                Err(socket::connect(&self.socket).await.err().unwrap_or(self.error(failure)))
            }
        }
    }

    pub(crate) fn error(&self, failure: Failure) -> Error {
        match failure {
            Failure::DockerResponseServerError { message, .. }
            | Failure::DockerStreamError { error: message } => {
                Error::runtime(format!("Docker says: {message}"))
            }
            // The undecodable reply itself stays out of the error, since it holds the environment.
            Failure::JsonDataError { message, .. } => {
                Error::runtime(format!("Docker's reply makes no sense: {message}"))
            }
            Failure::JsonSerdeError { err } => {
                Error::runtime(format!("Docker's reply makes no sense: {err}"))
            }
            Failure::IOError { err } => socket::transport_error(&self.socket, &err),
            other => socket::transport_error(&self.socket, &other),
        }
    }

    /// Treats the given HTTP statuses as answers, which give `None`.
    pub(crate) fn unless<T>(
        &self,
        statuses: &[u16],
        result: Result<T, Failure>,
    ) -> Result<Option<T>> {
        match result {
            Err(failure) if status(&failure).is_some_and(|code| statuses.contains(&code)) => {
                Ok(None)
            }
            other => other.map(Some).map_err(|failure| self.error(failure)),
        }
    }
}

fn version(text: &str) -> Option<(usize, usize)> {
    let (major, minor) = text.trim_start_matches("/v").split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

pub(crate) fn status(failure: &Failure) -> Option<u16> {
    match failure {
        Failure::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

pub(crate) fn filter(key: &str, value: String) -> Option<HashMap<String, Vec<String>>> {
    Some(HashMap::from([(key.to_owned(), vec![value])]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_known_api_is_no_newer_than_bollards() {
        let bollards = (API_DEFAULT_VERSION.major_version, API_DEFAULT_VERSION.minor_version);
        assert!(version(KNOWN_API).is_some_and(|known| known <= bollards));
    }
}
