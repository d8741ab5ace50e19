//! One private runtime, from its start to its removal.

mod footprint;
mod harness;
mod traces;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use sandbox_driver::WitnessSource;
use tokio::sync::OnceCell;

use crate::bystander::Bystander;
use crate::client::{self, ExternalClient};
use crate::drivers::Drivers;
use crate::host::{self, Host};
use crate::outside;
use crate::proxy::Proxy;
use crate::registry::Registry;
use crate::runtime::{NETWORK, Runtime};
use crate::{daemon, image};

/// One private runtime, with the test images loaded. Dropping it removes every trace of it.
pub struct Testbed {
    runtime: Runtime,
    name: String,
    client: Box<dyn ExternalClient>,
    proxy: Proxy,
    drivers: Drivers,
    bystander: Bystander,
    boots: AtomicU32,
    resets: AtomicU32,
    /// Without and with a password. Each starts when it is first needed.
    registries: [OnceCell<Registry>; 2],
    /// Set once the realistic image is loaded, which takes seconds.
    realistic: OnceCell<()>,
    outside: OnceCell<outside::Hosts>,
    host: Host,
}

impl Testbed {
    /// Starts the runtime. The error names whatever is missing: root, or a program.
    pub async fn start(runtime: Runtime) -> Result<Self> {
        Self::launch(runtime, None).await
    }

    /// Starts another version of the runtime, whose programs are sought in this folder first. Its
    /// name in reports has its version, and that of an OCI runtime in the folder. If the folder has
    /// `runsc`, specs can name gVisor.
    pub async fn start_from(runtime: Runtime, programs: &Path) -> Result<Self> {
        let daemon = programs.join(daemon::front(runtime));
        ensure!(daemon.is_file(), "{} does not exist", daemon.display());
        let mut testbed = Self::launch(runtime, Some(&programs.canonicalize()?)).await?;
        let version = testbed.client.backend().info().await?.version;
        testbed.name =
            format!("{runtime} {}", version.split(['+', '~']).next().unwrap_or(&version));
        if let Ok(about) =
            tokio::process::Command::new(programs.join("runc")).arg("--version").output().await
            && let [name, _, version, ..] =
                String::from_utf8_lossy(&about.stdout).split_whitespace().collect::<Vec<_>>()[..]
        {
            testbed.name += &format!(" {name} {version}");
        }
        Ok(testbed)
    }

    async fn launch(runtime: Runtime, programs: Option<&Path>) -> Result<Self> {
        host::require(daemon::programs(runtime), programs)?;
        let host = Host::start(programs).await?;
        daemon::configure(&host, runtime, programs)?;
        let socket = daemon::socket(&host, runtime);
        let testbed = Self {
            // Only the daemon's configuration tells its image store.
            runtime: if runtime == Runtime::DockerContainerdStore {
                Runtime::Docker
            } else {
                runtime
            },
            name: runtime.to_string(),
            client: client::for_url(&runtime.url(&socket))?,
            proxy: Proxy::start(host.path("proxy.sock"), socket, runtime == Runtime::Containerd)?,
            drivers: Drivers::default(),
            bystander: Bystander::default(),
            boots: AtomicU32::new(0),
            resets: AtomicU32::new(0),
            registries: Default::default(),
            realistic: OnceCell::new(),
            outside: OnceCell::new(),
            host,
        };
        testbed.start_daemons().await?;
        image::write_archive(&testbed.image_archive()).context("cannot build the test images")?;
        testbed.client.backend().load_image(&testbed.image_archive()).await?;
        if runtime == Runtime::DockerContainerdStore {
            // An older daemon ignores the feature, and would pass for one that has it.
            let store = testbed.host.path("containerd/io.containerd.content.v1.content/blobs");
            ensure!(store.exists(), "this Docker has no containerd image store");
        }
        testbed.client.create_network(NETWORK, &[]).await?;
        if runtime != Runtime::Containerd {
            testbed.bystander.start(&testbed.host, &testbed.socket()).await?;
        }
        Ok(testbed)
    }

    /// Has its drivers' witness do without these sources. Without `pidfd_info` it is as on a
    /// kernel before 6.15.
    #[must_use]
    pub fn witness_without(mut self, sources: impl IntoIterator<Item = WitnessSource>) -> Self {
        self.drivers.witness_without.extend(sources);
        self
    }

    /// Which runtime it is. Docker is [`Runtime::Docker`] with either image store.
    pub fn runtime(&self) -> Runtime {
        self.runtime
    }

    /// The URL at which a driver reaches it.
    pub fn url(&self) -> String {
        self.runtime.url(&daemon::socket(&self.host, self.runtime))
    }

    /// Its socket.
    pub fn socket(&self) -> PathBuf {
        daemon::socket(&self.host, self.runtime)
    }

    /// Its backend, with no driver above it.
    pub fn backend(&self) -> &dyn sandbox_driver::backend::Backend {
        self.client.backend()
    }

    /// The pids of its daemons that are running.
    pub fn daemon_pids(&self) -> Vec<u32> {
        let daemons = daemon::daemons(self.runtime).iter();
        daemons.filter_map(|name| Some(self.host.daemon(name)?.pid)).collect()
    }

    /// A path for a test's own files. It is cleared at each reset.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.host.path("scratch").join(name)
    }

    /// A `docker save` archive of [`IMAGE`](crate::IMAGE) and
    /// [`CONFIGURED_IMAGE`](crate::CONFIGURED_IMAGE).
    pub fn image_archive(&self) -> PathBuf {
        self.host.path("images.tar")
    }

    /// The testbed's network namespace, which is the "host" network of its containers.
    pub fn network_namespace(&self) -> PathBuf {
        self.host.network_namespace()
    }

    /// Runs a shell script of this machine in that namespace, and gives what it prints.
    pub async fn on_its_network(&self, script: &str) -> Result<String> {
        host::run_in_network(&self.network_namespace(), script).await
    }

    /// How this program reaches an absolute path as the daemons see it. They have their own `/run`.
    pub fn path_inside(&self, path: &str) -> PathBuf {
        self.host.path_inside(path)
    }

    /// Restarts Docker or Podman with a default OCI runtime whose name no driver knows.
    pub async fn restart_with_other_default_runtime(&self) -> Result<()> {
        daemon::configure_other_default_runtime(&self.host, self.runtime)?;
        self.end_daemon(Signal::TERM).await?;
        self.start_daemons().await
    }

    async fn start_daemons(&self) -> Result<()> {
        daemon::start(&self.host, self.runtime, &*self.client).await
    }

    async fn end_daemon(&self, signal: Signal) -> Result<()> {
        daemon::end(&self.host, self.runtime, signal).await
    }
}

impl fmt::Debug for Testbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Testbed").field("url", &self.url()).finish_non_exhaustive()
    }
}
