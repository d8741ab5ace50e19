//! Which runtime is answering, and whether it is the one that the store belongs to.

use sandbox_driver_api::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::DriverConfig;
use crate::backend::{Backend, RuntimeInfo};
use crate::store::{Store, json};
use crate::timeout::in_time;

/// The runtime that a store is bound to, as it was last seen. It is stored, so that a driver can
/// open while the runtime is down, and need not ask a slow runtime to describe itself again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Runtime {
    pub backend: String,
    pub endpoint: String,
    pub instance: Option<String>,
    /// The process that gave `info`. With live-restore, a new one may keep the same `instance`.
    #[serde(default)]
    process: Option<String>,
    /// Whether the socket's other end is in a pid namespace that this process cannot see.
    #[serde(skip)]
    pub hidden: bool,
    pub info: RuntimeInfo,
}

impl Runtime {
    pub(super) async fn open(
        backend: &dyn Backend,
        store: &Store,
        config: &DriverConfig,
    ) -> Result<Self> {
        match Self::identify(backend, store, config).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                let known = Self::stored(store).await?.map(|(_, known)| known);
                known.filter(|known| known.endpoint == backend.endpoint()).ok_or(error)
            }
            found => found,
        }
    }

    async fn stored(store: &Store) -> Result<Option<(String, Self)>> {
        let Some(json) = store.runtime().await? else { return Ok(None) };
        let known = serde_json::from_str(&json).map_err(|error| {
            Error::new(ErrorKind::Store, format!("the store's runtime entry is corrupt: {error}"))
        })?;
        Ok(Some((json, known)))
    }

    /// Asks who is answering, and checks that it is the store's runtime.
    pub(super) async fn identify(
        backend: &dyn Backend,
        store: &Store,
        config: &DriverConfig,
    ) -> Result<Self> {
        let pong = in_time(config.read_timeout, backend.ping()).await?;
        let process = tokio::time::timeout(config.read_timeout, backend.serving_process()).await;
        let process = process.ok().flatten();
        let (name, endpoint) = (backend.name().to_owned(), backend.endpoint());
        let hidden = pong.peer_pid == Some(0);
        loop {
            let (stored, known) = Self::stored(store).await?.unzip();
            if let Some(known) = &known
                && (pong.instance.is_some() || process.is_some())
                && (&known.instance, &known.process) == (&pong.instance, &process)
                && known.endpoint == endpoint
            {
                return Ok(Self { hidden, ..known.clone() });
            }
            let info = in_time(config.read_timeout * 2, backend.info()).await?;
            if let Some(known) =
                known.filter(|k| (&k.backend, &k.info.identity) != (&name, &info.identity))
            {
                let message = format!(
                    "the state folder {} belongs to another runtime ({} at {}, {}), and {endpoint} is {}",
                    config.state_dir.display(),
                    known.backend,
                    known.endpoint,
                    known.info.identity,
                    info.identity,
                );
                return Err(Error::new(ErrorKind::Store, message));
            }
            let (backend, instance) = (name.clone(), pong.instance.clone());
            let (endpoint, process) = (endpoint.clone(), process.clone());
            let found = Self { backend, endpoint, instance, process, hidden, info };
            let after = json::rewrite(stored.as_deref(), &found)
                .map_err(|error| {
                    Error::new(
                        ErrorKind::Store,
                        format!("cannot store the runtime's description: {error}"),
                    )
                })?
                .text;
            if stored.as_ref() == Some(&after) || store.set_runtime(stored, after).await? {
                return Ok(found);
            }
        }
    }
}
