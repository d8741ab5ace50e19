//! Images, and pulling them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An image that the runtime has.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ImageInfo {
    /// The digest of its config, like `sha256:…`.
    pub id: String,
    /// The user that it runs as, if it names one.
    pub user: Option<String>,
    /// Its working directory, if it names one.
    pub workdir: Option<String>,
    /// Its entrypoint.
    pub entrypoint: Vec<String>,
    /// Its command.
    pub command: Vec<String>,
    /// Its environment.
    pub env: crate::Env,
    /// Its labels.
    pub labels: BTreeMap<String, String>,
    /// The absolute paths that it declares as volumes, in order.
    #[serde(default)]
    pub volumes: Vec<String>,
}

/// One entry of a list of images.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct ImageSummary {
    /// Its [id](ImageInfo::id).
    pub id: String,
    /// Its names in full, like `docker.io/library/busybox:latest`. It may have none.
    pub names: Vec<String>,
    /// Its bytes as the runtime counts them, the layers that it shares included.
    pub size: u64,
    /// When it was built, if it says.
    #[schemars(with = "Option<crate::written::Time>")]
    pub created_at: Option<crate::Timestamp>,
}

impl ImageSummary {
    /// An image that does not say when it was built.
    pub fn new(id: impl Into<String>, names: Vec<String>, size: u64) -> Self {
        Self { id: id.into(), names, size, created_at: None }
    }
}

/// A login at a registry. `Debug` leaves the secrets out, and its JSON has them.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Credentials {
    /// The user's name.
    pub username: String,
    /// The password, or an access token.
    pub password: String,
    /// An OAuth refresh token, in place of the password.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub identity_token: Option<String>,
    /// A bearer token that goes to the registry as it is, in place of any other login.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub registry_token: Option<String>,
}

impl Credentials {
    /// A name and a password.
    pub fn new(username: impl Into<String>, password: impl Into<String>) -> Self {
        let (username, password) = (username.into(), password.into());
        Self { username, password, identity_token: None, registry_token: None }
    }

    setter!(identity_token: Option<impl Into<String>>);
    setter!(registry_token: Option<impl Into<String>>);
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// How far one layer of a pull has come.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct PullProgress {
    /// The layer's digest, or the start of it.
    pub layer: String,
    /// The bytes of it that have arrived.
    pub done: u64,
    /// Its size, if the runtime says.
    pub total: Option<u64>,
}

impl PullProgress {
    /// The progress of one layer.
    pub fn new(layer: impl Into<String>, done: u64, total: Option<u64>) -> Self {
        Self { layer: layer.into(), done, total }
    }
}

/// Options of `pull_image`.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PullOptions {
    /// The login. The default is the driver's for that registry, or else Docker's config file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
    #[serde(skip)]
    progress: Option<Arc<dyn Fn(PullProgress) + Send + Sync>>,
}

impl PullOptions {
    setter!(credentials: Option<Credentials>);

    /// Has `listener` told of each step. It must not block.
    #[must_use]
    pub fn on_progress(mut self, listener: impl Fn(PullProgress) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(listener));
        self
    }

    /// Whether anybody listens. For drivers.
    pub fn has_listener(&self) -> bool {
        self.progress.is_some()
    }

    /// Tells the listener, if there is one. For drivers.
    pub fn report(&self, progress: PullProgress) {
        if let Some(listener) = &self.progress {
            listener(progress);
        }
    }
}

impl fmt::Debug for PullOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PullOptions")
            .field("credentials", &self.credentials)
            .finish_non_exhaustive()
    }
}
