//! What a sandbox is made of.

mod file;
pub mod limits;
mod mount;
mod policy;
mod probe;
mod size;
mod validate;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::FromStr;

pub use mount::{Mount, MountSource};
pub use policy::RestartPolicy;
pub use probe::{Check, Probe};
use serde::{Deserialize, Serialize};
pub use size::ByteSize;

use crate::{Error, Result};

/// One or more workload containers under a name.
///
/// ```
/// use sandbox_driver_api::{ByteSize, ContainerSpec, SandboxSpec};
///
/// let main = ContainerSpec::new("busybox").command(["sleep", "60"]).memory(ByteSize::mib(64));
/// SandboxSpec::new("web", main).label("tenant", "acme").validate()?;
/// # Ok::<(), sandbox_driver_api::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "file::SpecFile")]
#[non_exhaustive]
pub struct SandboxSpec {
    /// Letters, digits, `_`, `.` and `-`, starting with a letter or digit. Unique for the owner.
    pub name: String,
    /// Labels for the status and for every container. Not the place for secrets.
    pub labels: BTreeMap<String, String>,
    /// The network. The default is none.
    pub network: Network,
    /// When a supervisor brings it back.
    pub restart: RestartPolicy,
    /// Settings for the anchor. A sandbox with several containers has one even without them.
    pub anchor: Option<AnchorSpec>,
    /// The workloads, started in this order.
    pub containers: Vec<ContainerSpec>,
}

impl SandboxSpec {
    /// A sandbox with one workload.
    pub fn new(name: impl Into<String>, container: ContainerSpec) -> Self {
        Self {
            name: name.into(),
            labels: BTreeMap::new(),
            network: Network::default(),
            restart: RestartPolicy::default(),
            anchor: None,
            containers: vec![container],
        }
    }

    /// Adds a workload.
    #[must_use]
    pub fn container(mut self, container: ContainerSpec) -> Self {
        self.containers.push(container);
        self
    }

    /// Adds a label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Sets the network.
    #[must_use]
    pub fn network(mut self, network: Network) -> Self {
        self.network = network;
        self
    }

    /// Sets the restart policy.
    #[must_use]
    pub fn restart(mut self, restart: RestartPolicy) -> Self {
        self.restart = restart;
        self
    }

    /// Gives the sandbox an anchor.
    #[must_use]
    pub fn anchor(mut self, anchor: AnchorSpec) -> Self {
        self.anchor = Some(anchor);
        self
    }

    /// The anchor that the sandbox gets, whether it asks for one or only needs one.
    pub fn effective_anchor(&self) -> Option<AnchorSpec> {
        self.anchor.clone().or_else(|| (self.containers.len() > 1).then(AnchorSpec::default))
    }
}

/// One workload container.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ContainerSpec {
    /// Its name within the sandbox. The default is `main`.
    #[serde(default = "ContainerSpec::default_name")]
    pub name: String,
    /// An image that the runtime already has.
    pub image: String,
    /// Takes the place of the image's entrypoint, and of its command too.
    pub entrypoint: Option<Vec<String>>,
    /// Takes the place of the image's command.
    pub command: Option<Vec<String>>,
    /// Added to the image's environment.
    #[serde(default)]
    pub env: Env,
    /// The memory limit, with no swap on top.
    pub memory: Option<ByteSize>,
    /// Run the command under an init process that forwards signals and reaps children.
    #[serde(default)]
    pub init: bool,
    /// Named volumes and bind mounts.
    #[serde(default)]
    pub volumes: Vec<Mount>,
    /// The sandbox is not ready until this passes.
    pub readiness: Option<Probe>,
    /// The sandbox is degraded while this fails.
    pub liveness: Option<Probe>,
}

impl ContainerSpec {
    fn default_name() -> String {
        "main".to_owned()
    }

    /// A container named `main` that runs the image's own command.
    pub fn new(image: impl Into<String>) -> Self {
        Self {
            name: Self::default_name(),
            image: image.into(),
            entrypoint: None,
            command: None,
            env: Env::default(),
            memory: None,
            init: false,
            volumes: Vec::new(),
            readiness: None,
            liveness: None,
        }
    }

    /// Sets the name.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Sets the entrypoint.
    #[must_use]
    pub fn entrypoint(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.entrypoint = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Sets the command.
    #[must_use]
    pub fn command(mut self, words: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.command = Some(words.into_iter().map(Into::into).collect());
        self
    }

    /// Adds an environment variable.
    #[must_use]
    pub fn env(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    /// Sets the memory limit.
    #[must_use]
    pub fn memory(mut self, limit: ByteSize) -> Self {
        self.memory = Some(limit);
        self
    }

    /// Sets whether an init process runs the command.
    #[must_use]
    pub fn init(mut self, init: bool) -> Self {
        self.init = init;
        self
    }

    /// Adds a named volume or a bind mount.
    #[must_use]
    pub fn volume(mut self, mount: Mount) -> Self {
        self.volumes.push(mount);
        self
    }

    /// Sets the readiness probe.
    #[must_use]
    pub fn readiness(mut self, probe: Probe) -> Self {
        self.readiness = Some(probe);
        self
    }

    /// Sets the liveness probe.
    #[must_use]
    pub fn liveness(mut self, probe: Probe) -> Self {
        self.liveness = Some(probe);
        self
    }
}

/// Environment variables. `Debug` shows only their names, since values are often secrets.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Env(BTreeMap<String, String>);

impl std::ops::Deref for Env {
    type Target = BTreeMap<String, String>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl std::ops::DerefMut for Env {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl fmt::Debug for Env {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

/// The pause container that holds the namespaces which the workloads share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AnchorSpec {
    /// An image whose own command waits for ever. The default is the driver's anchor image.
    pub image: Option<String>,
    /// What the workloads share. The default is net and ipc.
    pub share: BTreeSet<Namespace>,
}

impl Default for AnchorSpec {
    fn default() -> Self {
        Self { image: None, share: BTreeSet::from([Namespace::Net, Namespace::Ipc]) }
    }
}

impl AnchorSpec {
    /// The anchor's name among a sandbox's containers. No workload may have it.
    pub const NAME: &'static str = "anchor";

    /// Sets the image.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets what the workloads share.
    #[must_use]
    pub fn share(mut self, share: impl IntoIterator<Item = Namespace>) -> Self {
        self.share = share.into_iter().collect();
        self
    }
}

words! {
    /// A namespace that workloads can share through the anchor.
    Namespace("a namespace") {
        /// Interfaces and ports.
        Net = "net",
        /// System V IPC, message queues and `/dev/shm`.
        Ipc = "ipc",
        /// Processes. The anchor's death then kills every workload.
        Pid = "pid",
    }
}

/// The network that a sandbox is on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Network {
    /// Loopback only.
    #[default]
    None,
    /// The network of the runtime's host.
    Host,
}

impl FromStr for Network {
    type Err = Error;

    fn from_str(word: &str) -> Result<Self> {
        match word {
            "none" => Ok(Self::None),
            "host" => Ok(Self::Host),
            _ => {
                Err(Error::invalid(format!("network {word:?} is not supported: use none or host")))
            }
        }
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Host => "host",
        })
    }
}

impl TryFrom<String> for Network {
    type Error = Error;

    fn try_from(word: String) -> Result<Self> {
        word.parse()
    }
}

impl From<Network> for String {
    fn from(network: Network) -> Self {
        network.to_string()
    }
}
