//! Which backend serves which URL scheme.

use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;

use sandbox_driver_api::{Error, Result, SandboxDriver};
use sandbox_driver_core::backend::Backend;
use sandbox_driver_core::{Driver, DriverConfig};

use crate::Endpoint;

type Opening = Pin<Box<dyn Future<Output = Result<Arc<dyn SandboxDriver>>> + Send>>;
type Maker = Arc<dyn Fn(&Endpoint) -> Result<Box<dyn Backend>> + Send + Sync>;

#[derive(Clone)]
enum Opener {
    Stateful(Arc<dyn Fn(Endpoint, DriverConfig) -> Opening + Send + Sync>),
    /// It gets the settings, if there are any, and makes no use of their state folder.
    Stateless(Arc<dyn Fn(Endpoint, Option<DriverConfig>) -> Opening + Send + Sync>),
}

/// Opens drivers by URL. The default has the built-in backends, and other crates add theirs.
///
/// ```no_run
/// use sandbox_driver::{DockerBackend, DriverConfig, Registry};
///
/// # async fn open() -> sandbox_driver::Result<()> {
/// let mut registry = Registry::default();
/// registry.register_backend("desktop", |_| Ok(DockerBackend::new("/run/desktop/docker.sock")));
/// let driver = registry.connect("desktop", DriverConfig::new("/var/lib/gateway")).await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Registry {
    openers: BTreeMap<String, Opener>,
    /// For the schemes that have one, the backend alone, to ping without a state folder.
    backends: BTreeMap<String, Maker>,
}

impl Registry {
    /// A registry with no scheme at all.
    pub fn empty() -> Self {
        Self { openers: BTreeMap::new(), backends: BTreeMap::new() }
    }

    /// Serves a scheme with a [`Backend`] under the shared [`Driver`], in place of any earlier one.
    pub fn register_backend<B: Backend>(
        &mut self,
        scheme: &str,
        backend: impl Fn(&Endpoint) -> Result<B> + Send + Sync + 'static,
    ) -> &mut Self {
        let (make, key) = (Arc::new(backend), scheme.to_ascii_lowercase());
        let backend = make.clone();
        self.register(scheme, move |endpoint, config| {
            let backend = backend(&endpoint);
            async move { Ok(Arc::new(Driver::open(backend?, config).await?) as Arc<dyn SandboxDriver>) }
        });
        self.backends.insert(key, Arc::new(move |endpoint| Ok(Box::new(make(endpoint)?))));
        self
    }

    /// Serves a scheme with any driver, in place of any earlier one.
    pub fn register<F>(
        &mut self,
        scheme: &str,
        open: impl Fn(Endpoint, DriverConfig) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        F: Future<Output = Result<Arc<dyn SandboxDriver>>> + Send + 'static,
    {
        let open = Arc::new(move |endpoint, config| Box::pin(open(endpoint, config)) as Opening);
        self.insert(scheme, Opener::Stateful(open))
    }

    /// Serves a scheme with a driver that keeps no state folder, such as one that calls a server.
    pub fn register_stateless<F>(
        &mut self,
        scheme: &str,
        open: impl Fn(Endpoint) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        F: Future<Output = Result<Arc<dyn SandboxDriver>>> + Send + 'static,
    {
        self.register_configured(scheme, move |endpoint, _| open(endpoint))
    }

    /// The same for one that can use the other settings.
    pub(crate) fn register_configured<F>(
        &mut self,
        scheme: &str,
        open: impl Fn(Endpoint, Option<DriverConfig>) -> F + Send + Sync + 'static,
    ) -> &mut Self
    where
        F: Future<Output = Result<Arc<dyn SandboxDriver>>> + Send + 'static,
    {
        let open = Arc::new(move |endpoint, config| Box::pin(open(endpoint, config)) as Opening);
        self.insert(scheme, Opener::Stateless(open))
    }

    fn insert(&mut self, scheme: &str, opener: Opener) -> &mut Self {
        self.backends.remove(&scheme.to_ascii_lowercase());
        self.openers.insert(scheme.to_ascii_lowercase(), opener);
        self
    }

    /// The schemes that are served, in alphabetical order.
    pub fn schemes(&self) -> impl Iterator<Item = &str> {
        self.openers.keys().map(String::as_str)
    }

    /// Opens a driver for a URL. One that keeps no state folder ignores that of `config`.
    pub async fn connect(&self, url: &str, config: DriverConfig) -> Result<Arc<dyn SandboxDriver>> {
        match self.opener(url)? {
            (endpoint, Opener::Stateful(open)) => open(endpoint, config).await,
            (endpoint, Opener::Stateless(open)) => open(endpoint, Some(config)).await,
        }
    }

    /// Opens a driver that keeps no state folder. Any other gives `InvalidInput`.
    pub async fn open(&self, url: &str) -> Result<Arc<dyn SandboxDriver>> {
        match self.opener(url)? {
            (endpoint, Opener::Stateless(open)) => open(endpoint, None).await,
            (endpoint, Opener::Stateful(_)) => Err(Error::invalid(format!(
                "the scheme {:?} needs a state folder: connect with a DriverConfig",
                endpoint.scheme()
            ))),
        }
    }

    /// Whether the driver for a URL keeps a state folder.
    pub fn needs_state(&self, url: &str) -> Result<bool> {
        Ok(matches!(self.opener(url)?.1, Opener::Stateful(_)))
    }

    fn opener(&self, url: &str) -> Result<(Endpoint, &Opener)> {
        let endpoint: Endpoint = url.parse()?;
        let Some(opener) = self.openers.get(endpoint.scheme()) else {
            let known = self.schemes().collect::<Vec<_>>().join(", ");
            return Err(Error::invalid(format!(
                "no backend serves the scheme {:?}: use one of {known}",
                endpoint.scheme()
            )));
        };
        Ok((endpoint, opener))
    }

    /// Whether the scheme has a backend, and not only a driver.
    pub(crate) fn can_ping(&self, endpoint: &Endpoint) -> bool {
        self.backends.contains_key(endpoint.scheme())
    }

    pub(crate) fn backend(&self, endpoint: &Endpoint) -> Option<Result<Box<dyn Backend>>> {
        self.backends.get(endpoint.scheme()).map(|make| make(endpoint))
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.schemes()).finish()
    }
}
