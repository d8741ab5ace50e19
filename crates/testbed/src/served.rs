//! Any harness, with a server between the suite and each of its drivers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use sandbox_driver::server::{Allow, Caller, Listen, Server, Tokens};
use sandbox_driver::{ContainerId, ImageInfo, RemoteDriver, RemoteOptions, SandboxDriver};
use sandbox_driver_conformance::{
    Access, Behaviour, Fault, FoundContainer, Harness, Host, Outside, PushedImage, Reach,
    RealisticImage, Setup,
};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::drivers::Supervising;

/// How long a dead server's blocking calls are waited for. Its other tasks end at once.
const LAST_CALLS: Duration = Duration::from_millis(500);

/// A harness whose drivers are remote ones. Each has a server of its own on loopback, with a token,
/// in front of a driver of the other harness. Dropping the remote driver kills both.
pub struct Served {
    name: String,
    inner: Arc<dyn Harness>,
}

impl Served {
    /// Serves the drivers of `inner`.
    pub fn new(inner: Arc<dyn Harness>) -> Self {
        Self { name: format!("remote {}", inner.name()), inner }
    }
}

/// The threads of a server and its driver. Ending them ends every task and closes every
/// connection, as the death of a process would.
struct Process(Option<Runtime>);

impl Drop for Process {
    fn drop(&mut self) {
        // Tokio does not let one runtime's thread wait for another's end.
        if let Some(runtime) = self.0.take() {
            std::thread::spawn(move || runtime.shutdown_timeout(LAST_CALLS)).join().ok();
        }
    }
}

async fn serve(harness: Arc<dyn Harness>, setup: Setup, token: String) -> Result<String> {
    let mut tokens = Tokens::default();
    tokens.add(&token, Caller::operator())?;
    // The suite's volumes are its drivers' own, which the server must be able to tell.
    let allowed = Allow::all().filter(|allow| *allow != Allow::ForeignVolumes);
    let server = Server::new(harness.open(&setup).await?).tokens(tokens).allow(allowed);
    let listening = server.bind(Listen::new("127.0.0.1:0")?).await?;
    let url = listening.url().to_owned();
    tokio::spawn(listening.run(std::future::pending()));
    Ok(url)
}

/// A token that nobody else on this host can guess.
fn token() -> Result<String> {
    let mut bytes = [0; 16];
    std::io::Read::read_exact(&mut std::fs::File::open("/dev/urandom")?, &mut bytes)?;
    Ok(hex::encode(bytes))
}

#[async_trait]
impl Harness for Served {
    fn name(&self) -> &str {
        &self.name
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let own =
            (!setup.on_this_runtime).then(|| Builder::new_multi_thread().enable_all().build());
        let (process, token) = (Process(own.transpose()?), token()?);
        let tokio = process.0.as_ref().map_or_else(Handle::current, |own| own.handle().clone());
        let url = tokio.spawn(serve(self.inner.clone(), setup.clone(), token.clone()));
        let driver = RemoteDriver::new(&url.await??, RemoteOptions::default().token(token))?;
        Ok(Arc::new(driver.keeping(process)))
    }

    fn behaviour(&self) -> Behaviour {
        self.inner.behaviour()
    }

    fn reach(&self) -> Reach {
        self.inner.reach()
    }

    fn image(&self) -> &str {
        self.inner.image()
    }

    fn can_kill_drivers(&self) -> bool {
        self.inner.can_kill_drivers()
    }

    fn supervise(&self, driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Supervising {
        self.inner.supervise(driver, first_delay)
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        self.inner.inject(fault).await
    }

    fn has_load_faults(&self) -> bool {
        self.inner.has_load_faults()
    }

    fn is_holding(&self) -> bool {
        self.inner.is_holding()
    }

    async fn daemon_log(&self) -> Option<String> {
        self.inner.daemon_log().await
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        self.inner.containers().await
    }

    async fn reset(&self) -> Result<()> {
        self.inner.reset().await
    }

    fn host(&self) -> Option<Host> {
        self.inner.host()
    }

    async fn describe(&self, container: &ContainerId) -> Result<String> {
        self.inner.describe(container).await
    }

    async fn network_holdings(&self) -> Result<Vec<String>> {
        self.inner.network_holdings().await
    }

    async fn outside(&self) -> Result<Outside> {
        self.inner.outside().await
    }

    async fn disk_usage(&self) -> Result<u64> {
        self.inner.disk_usage().await
    }

    async fn realistic_image(&self) -> Result<RealisticImage> {
        self.inner.realistic_image().await
    }

    async fn push_image(
        &self,
        repository: &str,
        config: &ImageInfo,
        access: Access,
    ) -> Result<PushedImage> {
        self.inner.push_image(repository, config, access).await
    }
}

impl std::fmt::Debug for Served {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Served").field("name", &self.name).finish_non_exhaustive()
    }
}
