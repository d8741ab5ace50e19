//! One request, and what its refusal means.

use http::{Method, Request, header};
use sandbox_driver_api::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use crate::quote;

/// A kind of object in the namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Pod,
    ConfigMap,
    Secret,
    Claim,
    Policy,
    Event,
}

impl Kind {
    pub(super) fn path(self, namespace: &str) -> String {
        let group = if self == Self::Policy { "apis/networking.k8s.io/v1" } else { "api/v1" };
        format!("/{group}/namespaces/{namespace}/{}", self.resource())
    }

    pub(super) const fn resource(self) -> &'static str {
        match self {
            Self::Pod => "pods",
            Self::ConfigMap => "configmaps",
            Self::Secret => "secrets",
            Self::Claim => "persistentvolumeclaims",
            Self::Policy => "networkpolicies",
            Self::Event => "events",
        }
    }
}

pub(super) struct Call {
    pub method: Method,
    path: String,
    query: Vec<(&'static str, String)>,
    body: Vec<u8>,
    pub accept: &'static str,
    /// Its verb and resource, for errors.
    pub doing: String,
}

impl Call {
    /// The path's names must be valid ones, which need no escaping.
    pub(super) fn new(method: Method, path: String, doing: String) -> Self {
        Self {
            method,
            path,
            query: Vec::new(),
            body: Vec::new(),
            accept: "application/json, */*",
            doing,
        }
    }

    pub(super) fn query(mut self, key: &'static str, value: impl ToString) -> Self {
        self.query.push((key, value.to_string()));
        self
    }

    pub(super) fn body(mut self, body: &impl Serialize) -> Self {
        // Only a map with keys that are not text could fail.
        self.body = serde_json::to_vec(body).unwrap_or_default();
        self
    }

    pub(super) fn request(&self) -> Result<Request<Vec<u8>>, Refusal> {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        let content = match self.method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let request = Request::builder()
            .method(self.method.clone())
            .uri(format!("{}?{query}", self.path))
            .header(header::ACCEPT, self.accept)
            .header(header::CONTENT_TYPE, content)
            .header(header::USER_AGENT, concat!("sandbox-driver/", env!("CARGO_PKG_VERSION")));
        let built = request.body(self.body.clone());
        built.map_err(|why| self.failed(ErrorKind::InvalidInput, why))
    }

    /// A failure that is no answer of the API server's.
    pub(super) fn failed(&self, kind: ErrorKind, why: impl std::fmt::Display) -> Refusal {
        let error = Error::new(kind, format!("cannot {}: {why}", self.doing));
        let may_be_applied = self.method != Method::GET && kind != ErrorKind::InvalidInput;
        let error = if may_be_applied { error.with_outcome_unknown() } else { error };
        Refusal { code: 0, reason: String::new(), error }
    }

    /// What an answer with this HTTP status means. `login` says where the login comes from.
    pub(super) fn refused(&self, code: u16, body: &[u8], login: &str) -> Refusal {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Status {
            kind: String,
            reason: String,
            message: String,
        }
        let status =
            serde_json::from_slice(body).ok().filter(|said: &Status| said.kind == "Status");
        let Status { reason, message, .. } = status.unwrap_or_else(|| Status {
            message: format!("HTTP status {code} {}", String::from_utf8_lossy(body)),
            ..Status::default()
        });
        let (kind, why) = match code {
            401 => (
                ErrorKind::PermissionDenied,
                format!("the cluster refuses the login in {login}, which may have expired"),
            ),
            403 => (ErrorKind::PermissionDenied, quote(&message)),
            429 | 500.. => (ErrorKind::Unreachable, quote(&message)),
            // Something other than an API server has answered.
            _ if reason.is_empty() && code != 400 => (ErrorKind::Unreachable, quote(&message)),
            409 => (ErrorKind::Conflict, quote(&message)),
            400 | 404 | 413 | 422 => (ErrorKind::InvalidInput, quote(&message)),
            _ => (ErrorKind::Runtime, quote(&message)),
        };
        let error = match code {
            500.. => self.failed(kind, why).error,
            _ => Error::new(kind, format!("cannot {}: {why}", self.doing)),
        };
        Refusal { code, reason, error }
    }
}

/// A request that failed.
#[derive(Clone, Debug)]
pub(crate) struct Refusal {
    /// The HTTP status, or 0 if there was no answer.
    pub code: u16,
    reason: String,
    pub error: Error,
}

impl Refusal {
    /// Only the API server's own word says that something does not exist.
    pub(crate) fn is_not_found(&self) -> bool {
        self.code == 404 && self.reason == "NotFound"
    }

    /// The name is taken, or the object is not the one or the version that the request names.
    pub(crate) fn is_conflict(&self) -> bool {
        self.code == 409
    }

    /// Whether a quota or an admission rule keeps this object out, as it may not for ever.
    pub(crate) fn is_admission(&self) -> bool {
        let message = self.error.message().to_ascii_lowercase();
        match self.code {
            403 => !message.contains("cannot create resource"),
            400 | 422 => message.contains("admission"),
            _ => false,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        refusal.error
    }
}
