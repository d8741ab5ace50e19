//! A harness on a daemon that has other work to do.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use sandbox_driver::backend::{Labels, socket};
use sandbox_driver::{
    ContainerId, Detector, DriverConfig, Endpoint, OwnerId, SandboxDriver, WitnessSource,
};
use sandbox_driver_conformance::{
    Behaviour, Fault, FoundContainer, Harness, Host, LinkFault, NotApplicable, Reach, Setup, scaled,
};
use tempfile::TempDir;

use crate::client::{self, ExternalClient, STRANGER};
use crate::faults::{FaultInjector, OWNER};
use crate::process::Processes;
use crate::proxy::Proxy;
use crate::sync::until;
use crate::{IMAGE, drivers, image};

const CLEARING: Duration = Duration::from_secs(120);

/// A harness on a daemon that is already running on this host.
///
/// It touches only the containers and volumes of its own drivers, and adds the two test images,
/// which stay. It signals its own containers' processes, so it needs root or a rootless runtime.
/// Call [`reset`](Harness::reset) if a scenario is cut short.
pub struct Existing {
    name: String,
    url: String,
    /// The same URL, with the proxy's socket.
    faulty_url: String,
    behaviour: Behaviour,
    client: Box<dyn ExternalClient>,
    processes: Processes,
    proxy: Proxy,
    drivers: drivers::Drivers,
    /// Every owner of its drivers begins with this, and it is its impostors' mark.
    prefix: String,

    resets: AtomicU32,
    control: Option<PathBuf>,
    folder: TempDir,
}

impl Existing {
    /// Reaches the runtime at a URL, and loads the test images.
    pub async fn connect(url: &str) -> Result<Self> {
        let url = Detector::new([url])
            .timeout(scaled(std::time::Duration::from_secs(10)))
            .detect()
            .await?;
        let endpoint: Endpoint = url.parse()?;
        let name = endpoint.scheme();
        let upstream = endpoint.socket().with_context(|| {
            format!("the suite needs a runtime's socket: --backend {name} starts a private one")
        })?;
        let own = rustix::process::geteuid();
        let peer = socket::connect(upstream).await?.peer_cred()?;
        ensure!(
            own.is_root() || own.as_raw() == peer.uid(),
            "the suite signals its containers' processes, which needs root or a rootless runtime"
        );
        ensure!(peer.pid() != Some(0), "the runtime's processes cannot be seen from here");

        let (client, folder) = (client::for_url(&url)?, tempfile::tempdir()?);
        let (archive, relay) = (folder.path().join("images.tar"), folder.path().join("proxy.sock"));
        image::write_archive(&archive).context("cannot build the test images")?;
        client.backend().load_image(&archive).await?;
        let (traits, mut behaviour) = (client.backend().info().await?.traits, Behaviour::default());
        behaviour.restart_ends_tasks = traits.restart_ends_tasks;
        behaviour.kills_orphans = traits.kills_orphans;
        behaviour.signals_through_monitor = name != "podman";
        behaviour.crash_stalls_exec = name == "docker";
        let options = url.find('?').map_or("", |at| &url[at..]);
        let existing = Self {
            name: name.to_owned(),
            faulty_url: socket::url(name, &relay) + options,
            behaviour,
            client,
            processes: Processes(String::new()),
            proxy: Proxy::start(relay, upstream.to_owned(), name == "containerd")?,
            drivers: drivers::Drivers::default(),
            prefix: format!("conformance-{:016x}-", fastrand::u64(..)),

            resets: AtomicU32::new(0),
            control: None,
            folder,
            url,
        };
        std::fs::create_dir_all(existing.scratch("shared"))?;
        Ok(existing)
    }

    /// Also runs the scenarios that stop the daemon, **which disturbs its other containers**.
    ///
    /// `program` gets one argument. After `stop` (SIGTERM) and `crash` (SIGKILL) the daemon must be
    /// gone, and stay away until `start`. `log` prints the end of its log.
    #[must_use]
    pub fn daemon_control(self, program: impl Into<PathBuf>) -> Self {
        Self { control: Some(program.into()), ..self }
    }

    /// Has its drivers' witness do without these sources. Without `pidfd_info` it is as on a
    /// kernel before 6.15.
    #[must_use]
    pub fn witness_without(mut self, sources: impl IntoIterator<Item = WitnessSource>) -> Self {
        self.drivers.witness_without.extend(sources);
        self
    }

    /// A path that no earlier scenario has used.
    fn scratch(&self, name: &str) -> PathBuf {
        self.folder.path().join(self.resets.load(Ordering::SeqCst).to_string()).join(name)
    }

    fn injector(&self) -> FaultInjector<'_> {
        FaultInjector { client: &*self.client, processes: &self.processes }
    }

    async fn control(&self, verb: &str) -> Result<String> {
        let barred = || NotApplicable("the harness may not stop the daemon".to_owned());
        let program = self.control.as_ref().ok_or_else(barred)?;
        let output = tokio::process::Command::new(program).arg(verb).kill_on_drop(true).output();
        let output = output.await.with_context(|| format!("cannot run {}", program.display()))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} {verb} failed: {complaint}", program.display());
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    async fn start_daemon(&self) -> Result<()> {
        self.control("start").await?;
        until("the daemon to answer", || async { self.client.backend().ping().await.ok() })
            .await
            .map(drop)
    }
}

#[async_trait]
impl Harness for Existing {
    fn name(&self) -> &str {
        &self.name
    }

    fn behaviour(&self) -> Behaviour {
        self.behaviour
    }

    fn reach(&self) -> Reach {
        if self.control.is_some() { Reach::Daemon } else { Reach::Containers }
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let state = DriverConfig::new(self.scratch(&format!("state-{}", setup.state)));
        let mut config = drivers::configure(state, &self.drivers, setup);
        let resets = self.resets.load(Ordering::SeqCst);
        config
            .owner
            .get_or_insert(OwnerId::new(format!("{}{resets}-{}", self.prefix, setup.state)));
        let url = if setup.faulty_link { &self.faulty_url } else { &self.url };
        Ok(sandbox_driver::connect(url, config).await?)
    }

    fn supervise(&self, driver: Arc<dyn SandboxDriver>, delay: Duration) -> drivers::Supervising {
        drivers::supervise(driver, delay)
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::StopDaemon => _ = self.control("stop").await?,
            Fault::CrashDaemon => _ = self.control("crash").await?,
            Fault::StartDaemon => self.start_daemon().await?,
            Fault::FreezeDrivers(frozen) => self.drivers.freezer.set_frozen(frozen),
            Fault::Link(fault) => self.proxy.set(fault),
            Fault::Impostor(id) => self.client.impersonate(&id, &self.prefix).await?,
            fault => self.injector().inject(&fault).await?,
        }
        Ok(())
    }

    fn has_load_faults(&self) -> bool {
        true
    }

    fn is_holding(&self) -> bool {
        self.proxy.is_holding()
    }

    async fn daemon_log(&self) -> Option<String> {
        self.control("log").await.ok()
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let is_own = |labels: &Labels| {
            let mut marks = [OWNER, STRANGER].into_iter().filter_map(|key| labels.get(key));
            marks.any(|mark| mark.starts_with(&self.prefix))
        };
        self.client.containers_with(&is_own).await
    }

    async fn reset(&self) -> Result<()> {
        self.drivers.freezer.set_frozen(false);
        self.proxy.set(LinkFault::None);
        self.resets.fetch_add(1, Ordering::SeqCst);
        std::fs::create_dir_all(self.scratch("shared"))?;
        if self.control.is_some() {
            self.start_daemon().await?;
        }
        let is_own = |owner: &str| owner.starts_with(&self.prefix);
        // A call that was under way when a scenario was cut short may still make a container.
        let clear = async {
            loop {
                let found = self.containers().await?;
                let is_last = found.is_empty();
                self.injector().clear(found, is_own).await?;
                if is_last {
                    return Ok(());
                }
            }
        };
        let cleared = tokio::time::timeout(scaled(CLEARING), clear).await;
        cleared.with_context(|| format!("containers of the owners {}* may be left", self.prefix))?
    }

    fn host(&self) -> Option<Host> {
        Some(drivers::host(self.scratch("shared")))
    }

    async fn describe(&self, container: &ContainerId) -> Result<String> {
        self.client.describe(container).await
    }
}

impl std::fmt::Debug for Existing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Existing").field("url", &self.url).finish_non_exhaustive()
    }
}
