//! Finding the runtime that a host has.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use sandbox_driver_api::{
    Capabilities, Capability, DriverInfo, Error, ErrorKind, Result, WitnessSource,
};
use sandbox_driver_core::backend::Backend;
use sandbox_driver_core::{DriverConfig, Mode};

use crate::{Candidate, Endpoint, Registry, builtin};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

/// The URL of this host's runtime, for [`connect`](crate::connect).
///
/// If `DOCKER_HOST` (or else `DOCKER_CONTEXT`), `CONTAINER_HOST` or `CONTAINERD_ADDRESS` is set,
/// only the runtimes that they name are tried, in that order. If none is, a context that
/// `docker context use` has chosen comes first, if it is on a Unix socket. Then it is the first of Docker, Podman
/// and containerd that answers on a usual socket, rootful or rootless. [`Detector`] has the options.
pub async fn detect() -> Result<String> {
    Detector::from_env().detect().await
}

/// Chooses among the places where a runtime may be.
///
/// ```no_run
/// use sandbox_driver::{Capability, Detector};
///
/// # async fn choose() -> sandbox_driver::Result<()> {
/// let url = Detector::from_env().require([Capability::Networks]).detect().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Detector {
    registry: Registry,
    candidates: Vec<Candidate>,
    required: Capabilities,
    witness: bool,
    witness_without: BTreeSet<WitnessSource>,
    timeout: Duration,
}

/// What a [survey](Detector::survey) found at one candidate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// Where it looked.
    pub candidate: Candidate,
    /// The runtime there, or why there is none.
    pub runtime: Result<Detected>,
}

/// A runtime that answers.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Detected {
    /// Its full URL. Podman has a `podman` one, even behind a Docker socket.
    pub url: String,
    /// The backend's name, such as `docker`.
    pub backend: String,
    /// The runtime's version.
    pub version: String,
    /// What a driver in this process can do and know there.
    pub capabilities: Capabilities,
    /// The [required](Detector::require) capabilities that it lacks.
    pub lacks: Vec<Capability>,
    /// What the kernel witness would read there, besides pidfds and cgroups.
    pub witness_sources: Vec<WitnessSource>,
    /// Why the kernel witness is off or incomplete. `None` if it is whole.
    pub witness_limit: Option<String>,
}

impl Detector {
    /// Tries these candidates in their order, and nothing else.
    pub fn new(candidates: impl IntoIterator<Item = impl Into<Candidate>>) -> Self {
        Self {
            registry: Registry::default(),
            candidates: candidates.into_iter().map(Into::into).collect(),
            required: Capabilities::default(),
            witness: true,
            witness_without: BTreeSet::new(),
            timeout: DEFAULT_TIMEOUT,
        }
    }

    /// Tries what [`detect`] tries, as far as its backends are compiled in.
    pub fn from_env() -> Self {
        Self::new(builtin::candidates(&Registry::default(), &builtin::variable))
    }

    /// Takes the candidates' schemes from this registry. The default has the built-in backends.
    #[must_use]
    pub fn registry(mut self, registry: Registry) -> Self {
        self.registry = registry;
        self
    }

    /// Passes over a runtime that lacks any of these. To learn what a runtime has, a driver is
    /// opened there on a temporary state folder. It makes no container.
    #[must_use]
    pub fn require(mut self, capabilities: impl IntoIterator<Item = Capability>) -> Self {
        self.required.extend(capabilities);
        self
    }

    /// Whether the kernel witness counts, as in [`DriverConfig::witness`]. The default is true.
    #[must_use]
    pub fn witness(mut self, witness: bool) -> Self {
        self.witness = witness;
        self
    }

    /// Sources that do not count, as in [`DriverConfig::witness_without`].
    #[must_use]
    pub fn witness_without(mut self, sources: impl IntoIterator<Item = WitnessSource>) -> Self {
        self.witness_without.extend(sources);
        self
    }

    /// How long a candidate gets to answer a question. The default is 5 s.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// The candidates, in the order in which they are tried.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// The full URL of the first candidate that answers and has the required capabilities.
    ///
    /// A malformed candidate gives `InvalidInput` when its turn comes. If none will do, the error
    /// says why for each. It is `Unsupported` if one lacked a capability, else `PermissionDenied`
    /// if a socket is closed to this user, and else `Unreachable`.
    pub async fn detect(&self) -> Result<String> {
        let mut failures = Vec::new();
        for candidate in &self.candidates {
            match self.accept(&candidate.url).await {
                Ok(url) => return Ok(url),
                Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error),
                Err(error) => failures.push(error),
            }
        }
        if failures.is_empty() {
            return Err(Error::invalid("there is no candidate for a runtime"));
        }
        let kind = [ErrorKind::Unsupported, ErrorKind::PermissionDenied]
            .into_iter()
            .find(|kind| failures.iter().any(|failure| failure.kind() == *kind));
        let reasons: Vec<_> = failures.iter().map(Error::message).collect();
        let message = format!("found no runtime to use: {}", reasons.join("; "));
        Err(Error::new(kind.unwrap_or(ErrorKind::Unreachable), message))
    }

    /// Asks every candidate at once, and tells what each is, in their order.
    pub async fn survey(&self) -> Vec<Finding> {
        join_all(self.candidates.iter().map(|candidate| self.examine(candidate))).await
    }

    async fn examine(&self, candidate: &Candidate) -> Finding {
        let runtime = async { self.describe(&self.reach(&candidate.url).await?).await };
        Finding { candidate: candidate.clone(), runtime: runtime.await }
    }

    async fn accept(&self, url: &str) -> Result<String> {
        let url = self.reach(url).await?;
        if self.required == Capabilities::default() && self.registry.can_ping(&url.parse()?) {
            return Ok(url);
        }
        let Detected { url, lacks, .. } = self.describe(&url).await?;
        if lacks.is_empty() {
            return Ok(url);
        }
        let lacks: Vec<_> = lacks.into_iter().map(Capability::as_str).collect();
        Err(Error::new(ErrorKind::Unsupported, format!("{url} lacks {}", lacks.join(", "))))
    }

    /// The full URL of what answers there. A scheme with no backend to ping is left as it is.
    async fn reach(&self, url: &str) -> Result<String> {
        let endpoint: Endpoint = url.parse()?;
        let Some(backend) = self.registry.backend(&endpoint).transpose()? else {
            return Ok(url.to_owned());
        };
        let full = endpoint.complete(&backend.endpoint()).unwrap_or_else(|| url.to_owned());
        let answer = self.ping(&*backend).await;
        let heard =
            answer.as_ref().map_or_else(|error| error.kind() == ErrorKind::Runtime, |()| true);
        // Podman speaks Docker's API too, but only its own tells the truth about its containers.
        if let Some(as_podman) = full.strip_prefix("docker:").map(|rest| format!("podman:{rest}"))
            && heard
            && let Some(Ok(podman)) = self.registry.backend(&as_podman.parse()?)
            && self.ping(&*podman).await.is_ok()
        {
            return Ok(as_podman);
        }
        answer.map(|()| full)
    }

    async fn ping(&self, backend: &dyn Backend) -> Result<()> {
        let silent = |_| {
            let message =
                format!("{} does not answer within {:?}", backend.endpoint(), self.timeout);
            Error::new(ErrorKind::Unreachable, message)
        };
        match tokio::time::timeout(self.timeout, backend.ping()).await.map_err(silent)? {
            Err(error) if error.kind() == ErrorKind::Runtime => {
                Err(error.context(backend.endpoint()))
            }
            answer => answer.map(drop),
        }
    }

    /// Opens the driver for a moment, in a state folder of its own if it needs one.
    async fn info(&self, url: &str) -> Result<DriverInfo> {
        if !self.registry.needs_state(url)? {
            return self.registry.open(url).await?.info().await;
        }
        let state =
            tempfile::Builder::new().prefix("sandbox-detect").tempdir().map_err(|error| {
                Error::new(
                    ErrorKind::Store,
                    format!("cannot make a temporary state folder: {error}"),
                )
            })?;
        let mut config = DriverConfig::new(state.path().join("state"));
        (config.mode, config.witness, config.read_timeout) =
            (Mode::OnDemand, self.witness, self.timeout);
        config.witness_without.clone_from(&self.witness_without);
        self.registry.connect(url, config).await?.info().await
    }

    async fn describe(&self, url: &str) -> Result<Detected> {
        let DriverInfo { backend, version, capabilities, witness_sources, witness_limit, .. } =
            self.info(url).await?;
        let lacks = self.required.iter().filter(|wanted| !capabilities.has(*wanted)).collect();
        Ok(Detected {
            url: url.to_owned(),
            backend,
            version,
            capabilities,
            lacks,
            witness_sources,
            witness_limit,
        })
    }
}
