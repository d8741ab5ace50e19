//! Readiness and liveness probes.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::Span;
use crate::{Error, Result};

/// A check that is repeated while a container lives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Written", into = "Written")]
#[non_exhaustive]
pub struct Probe {
    /// What to check.
    pub check: Check,
    /// The time between checks. The default is 2 s.
    pub period: Duration,
    /// How long one check may take before it counts as failed. The default is 1 s.
    pub timeout: Duration,
    /// Failures this soon after the start do not count, until a check has passed. The default is 0.
    pub start_period: Duration,
    /// Passes in a row that make the probe pass. The default is 1.
    pub success_threshold: u32,
    /// Failures in a row that make the probe fail. The default is 3.
    pub failure_threshold: u32,
}

/// What a [`Probe`] checks. Ports are on the loopback address of the container's own network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Check {
    /// A command in the container exits 0.
    Exec(Vec<String>),
    /// A port accepts a connection.
    Tcp(u16),
    /// A GET has a status from 200 to 399. Redirects are not followed.
    #[non_exhaustive]
    Http {
        /// The port.
        port: u16,
        /// The path and query, starting with `/`.
        path: String,
    },
}

impl Probe {
    fn new(check: Check) -> Self {
        Self {
            check,
            period: Duration::from_secs(2),
            timeout: Duration::from_secs(1),
            start_period: Duration::ZERO,
            success_threshold: 1,
            failure_threshold: 3,
        }
    }

    /// A probe that runs a command.
    pub fn exec(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::new(Check::Exec(command.into_iter().map(Into::into).collect()))
    }

    /// A probe that connects to a port.
    pub fn tcp(port: u16) -> Self {
        Self::new(Check::Tcp(port))
    }

    /// A probe that sends an HTTP GET.
    pub fn http(port: u16, path: impl Into<String>) -> Self {
        Self::new(Check::Http { port, path: path.into() })
    }

    setter!(period: Duration);
    setter!(timeout: Duration);
    setter!(start_period: Duration);
    setter!(success_threshold: u32);
    setter!(failure_threshold: u32);
}

/// A probe as it stands in a file.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Written {
    #[serde(skip_serializing_if = "Option::is_none")]
    exec: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tcp: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    http: Option<WrittenHttp>,
    period: Option<Span>,
    timeout: Option<Span>,
    start_period: Option<Span>,
    success_threshold: Option<u32>,
    failure_threshold: Option<u32>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct WrittenHttp {
    port: u16,
    path: Option<String>,
}

impl TryFrom<Written> for Probe {
    type Error = Error;

    fn try_from(written: Written) -> Result<Self> {
        let base = match (written.exec, written.tcp, written.http) {
            (Some(command), None, None) => Self::exec(command),
            (None, Some(port), None) => Self::tcp(port),
            (None, None, Some(http)) => Self::http(http.port, http.path.as_deref().unwrap_or("/")),
            _ => return Err(Error::invalid("a probe needs exactly one of exec, tcp and http")),
        };
        Ok(Self {
            period: written.period.map_or(base.period, |span| span.0),
            timeout: written.timeout.map_or(base.timeout, |span| span.0),
            start_period: written.start_period.map_or(base.start_period, |span| span.0),
            success_threshold: written.success_threshold.unwrap_or(base.success_threshold),
            failure_threshold: written.failure_threshold.unwrap_or(base.failure_threshold),
            check: base.check,
        })
    }
}

impl From<Probe> for Written {
    fn from(probe: Probe) -> Self {
        let mut written = Self {
            period: Some(Span(probe.period)),
            timeout: Some(Span(probe.timeout)),
            start_period: Some(Span(probe.start_period)),
            success_threshold: Some(probe.success_threshold),
            failure_threshold: Some(probe.failure_threshold),
            ..Self::default()
        };
        match probe.check {
            Check::Exec(command) => written.exec = Some(command),
            Check::Tcp(port) => written.tcp = Some(port),
            Check::Http { port, path } => {
                written.http = Some(WrittenHttp { port, path: Some(path) })
            }
        }
        written
    }
}
