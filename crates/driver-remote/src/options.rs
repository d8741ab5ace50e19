//! What a remote driver needs besides a URL.

use std::fmt;
use std::path::PathBuf;

/// The settings of a [`RemoteDriver`](crate::RemoteDriver). `Debug` leaves the token out.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct RemoteOptions {
    /// The bearer token.
    pub token: Option<String>,
    /// A PEM file of the only certificates to trust: authorities', or the server's own. The default
    /// is what the system trusts.
    pub ca_file: Option<PathBuf>,
}

impl RemoteOptions {
    /// The token in `SANDBOX_TOKEN`, and the file in `SANDBOX_CA_FILE` or else `SSL_CERT_FILE`.
    pub fn from_env() -> Self {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        Self {
            token: variable("SANDBOX_TOKEN").map(|token| token.to_string_lossy().into_owned()),
            ca_file: variable("SANDBOX_CA_FILE").or(variable("SSL_CERT_FILE")).map(Into::into),
        }
    }

    /// Sets [`token`](field@Self::token).
    #[must_use]
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Sets [`ca_file`](field@Self::ca_file).
    #[must_use]
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }
}

impl fmt::Debug for RemoteOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteOptions").field("ca_file", &self.ca_file).finish_non_exhaustive()
    }
}
