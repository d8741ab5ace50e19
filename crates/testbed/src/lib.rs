//! Private Docker, Podman and containerd daemons, each with a
//! [`Harness`](sandbox_driver_conformance::Harness) for the conformance suite.
//!
//! A [`Testbed`] needs root. Its daemons run in a temporary folder, in network, mount and cgroup
//! namespaces of their own, and never meet a daemon that the host already runs. A keeper process
//! removes all of it when the program ends, however it ends.
//!
//! [`Existing`] is a harness on a daemon that is not private, and [`Simulated`] one on no daemon.
//!
//! A program that starts a testbed calls [`run_helper_if_asked`] first thing in `main`.

mod bystander;
mod daemon;
mod existing;
mod faults;
mod footprint;
mod harness;
mod host;
mod image;
mod operator;
mod process;
mod proxy;
mod realistic;
mod registry;
mod simulated;
mod traces;
mod trials;

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub use bystander::run_helper_if_asked;
pub use existing::Existing;
use host::Host;
pub use image::{CONFIGURED_IMAGE, CustomImage, IMAGE};
use operator::Operator;
use proxy::Proxy;
pub use realistic::REALISTIC_IMAGE;
use registry::Registry;
use sandbox_driver::WitnessSource;
pub use simulated::Simulated;
use tokio::sync::OnceCell;
#[doc(hidden)]
pub use trials::{LiveTest, run_live_tests};

/// A bridged network that every testbed has, beside its runtime's default one.
pub(crate) const NETWORK: &str = "testnet";

/// How long a daemon or a process gets to do what it was told.
fn patience() -> Duration {
    sandbox_driver_conformance::scaled(Duration::from_secs(90))
}

/// A runtime that a testbed can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Runtime {
    /// dockerd, with a containerd of its own.
    Docker,
    /// The same, with live-restore.
    DockerLiveRestore,
    /// The same without live-restore, and with containerd's image store. It needs Docker 25 or later.
    DockerContainerdStore,
    /// Podman's API service.
    Podman,
    /// containerd.
    Containerd,
}

impl Runtime {
    /// The three runtimes as they come.
    pub const DEFAULTS: &'static [Self] = &[Self::Docker, Self::Podman, Self::Containerd];
    /// Every runtime.
    pub const ALL: &'static [Self] = &[
        Self::Docker,
        Self::DockerLiveRestore,
        Self::DockerContainerdStore,
        Self::Podman,
        Self::Containerd,
    ];

    /// Its name in reports and on the command line.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::DockerLiveRestore => "docker-live-restore",
            Self::DockerContainerdStore => "docker-containerd-store",
            Self::Podman => "podman",
            Self::Containerd => "containerd",
        }
    }

    fn url(self, socket: &Path) -> String {
        match self {
            Self::Docker | Self::DockerLiveRestore | Self::DockerContainerdStore => {
                format!("docker://{}", socket.display())
            }
            Self::Podman => format!("podman://{}", socket.display()),
            Self::Containerd => {
                let (namespace, cni) =
                    (operator::NAMESPACE, socket.with_file_name(daemon::CNI_CONFIG));
                format!(
                    "containerd://{}?cni-config={}&namespace={namespace}",
                    socket.display(),
                    cni.display()
                )
            }
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

/// One private runtime, with the test images loaded. Dropping it removes every trace of it.
pub struct Testbed {
    runtime: Runtime,
    name: String,
    operator: Box<dyn Operator>,
    proxy: Proxy,
    drivers: harness::Drivers,
    bystander: Mutex<Option<bystander::Bystander>>,
    boots: AtomicU32,
    resets: AtomicU32,
    /// Without and with a password. Each starts when it is first needed.
    registries: [OnceCell<Registry>; 2],
    /// Set once the realistic image is loaded, which takes seconds.
    realistic: OnceCell<()>,
    host: Host,
}

impl Testbed {
    /// Starts the runtime. The error names whatever is missing: root, or a program.
    pub async fn start(runtime: Runtime) -> Result<Self> {
        Self::launch(runtime, None).await
    }

    /// Starts another version of the runtime, whose programs are sought in this folder first. Its
    /// name in reports has its version, and that of an OCI runtime in the folder.
    pub async fn start_from(runtime: Runtime, programs: &Path) -> Result<Self> {
        let daemon = programs.join(daemon::front(runtime));
        ensure!(daemon.is_file(), "{} does not exist", daemon.display());
        let mut testbed = Self::launch(runtime, Some(&programs.canonicalize()?)).await?;
        let version = testbed.operator.backend().info().await?.version;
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
        daemon::configure(&host, runtime)?;
        let socket = daemon::socket(&host, runtime);
        let testbed = Self {
            // Only the daemon's configuration tells its image store.
            runtime: if runtime == Runtime::DockerContainerdStore {
                Runtime::Docker
            } else {
                runtime
            },
            name: runtime.to_string(),
            operator: operator::for_url(&runtime.url(&socket))?,
            proxy: Proxy::start(host.path("proxy.sock"), socket, runtime == Runtime::Containerd)?,
            drivers: harness::Drivers::default(),
            bystander: Mutex::default(),
            boots: AtomicU32::new(0),
            resets: AtomicU32::new(0),
            registries: Default::default(),
            realistic: OnceCell::new(),
            host,
        };
        testbed.start_daemons().await?;
        image::write_archive(&testbed.image_archive()).context("cannot build the test images")?;
        testbed.operator.backend().load_image(&testbed.image_archive()).await?;
        if runtime == Runtime::DockerContainerdStore {
            // An older daemon ignores the feature, and would pass for one that has it.
            let store = testbed.host.path("containerd/io.containerd.content.v1.content/blobs");
            ensure!(store.exists(), "this Docker has no containerd image store");
        }
        testbed.operator.create_network(NETWORK).await?;
        testbed.start_bystander().await?;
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

    /// The pids of its daemons that are running.
    pub fn daemon_pids(&self) -> Vec<u32> {
        let daemons = daemon::daemons(self.runtime).iter();
        daemons.filter_map(|name| Some(self.host.daemon(name)?.pid)).collect()
    }

    /// A path for a test's own files. It is cleared at each reset.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.host.path("scratch").join(name)
    }

    /// A `docker save` archive of [`IMAGE`] and [`CONFIGURED_IMAGE`].
    pub fn image_archive(&self) -> PathBuf {
        self.host.path("images.tar")
    }

    /// The testbed's network namespace, which is the "host" network of its containers.
    pub fn network_namespace(&self) -> PathBuf {
        self.host.network_namespace()
    }
}

impl fmt::Debug for Testbed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Testbed").field("url", &self.url()).finish_non_exhaustive()
    }
}

/// Waits until `probe` finds something.
async fn until<T, F: Future<Output = Option<T>>>(
    what: &str,
    mut probe: impl FnMut() -> F,
) -> Result<T> {
    let deadline = tokio::time::Instant::now() + patience();
    loop {
        match tokio::time::timeout_at(deadline, probe()).await {
            Ok(Some(found)) => return Ok(found),
            _ if tokio::time::Instant::now() >= deadline => bail!("gave up waiting for {what}"),
            _ => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
