//! What a sandbox is made of.

mod container;
mod cpus;
mod env;
mod file;
pub mod limits;
mod modes;
mod mount;
mod network;
mod placed;
mod policy;
mod probe;
mod security;
mod size;
mod validate;
mod written;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

pub use container::ContainerSpec;
pub use cpus::Cpus;
pub use env::Env;
pub use mount::{Mount, MountSource, Relabel, Tmpfs};
pub use network::{Network, Port, Protocol};
pub use placed::{Content, File};
pub use policy::RestartPolicy;
pub use probe::{Check, Probe};
use schemars::JsonSchema;
pub use security::{Device, Seccomp};
use serde::{Deserialize, Serialize};
pub use size::ByteSize;
pub use validate::validate_image_name;
pub(crate) use written::Scalar;
use written::is_default;

use crate::PullPolicy;

/// One or more workload containers under a name.
///
/// ```
/// use sandbox_driver_api::{ByteSize, ContainerSpec, SandboxSpec};
///
/// let main = ContainerSpec::new("busybox").command(["sleep", "60"]).memory(ByteSize::mib(64));
/// SandboxSpec::new("web", main).label("tenant", "acme").validate()?;
/// # Ok::<(), sandbox_driver_api::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "file::SpecFile")]
#[schemars(description = "One or more workload containers under a name.")]
#[non_exhaustive]
pub struct SandboxSpec {
    /// Letters, digits, `_`, `.` and `-`, starting with a letter or digit. Unique for the owner.
    pub name: String,
    /// Labels for the status and for every container. Not the place for secrets.
    pub labels: BTreeMap<String, String>,
    /// The network. The default is none.
    pub network: Network,
    /// Ports to publish on the host. They need a bridged network.
    #[serde(skip_serializing_if = "is_default")]
    pub ports: Vec<Port>,
    /// The host name. The default is the sandbox's name, or on the network `host` the host's.
    #[serde(skip_serializing_if = "is_default")]
    pub hostname: Option<String>,
    /// Names and their addresses, for `/etc/hosts`.
    #[serde(skip_serializing_if = "is_default")]
    pub extra_hosts: BTreeMap<String, IpAddr>,
    /// Name servers, in place of the host's.
    #[serde(skip_serializing_if = "is_default")]
    pub dns: Vec<IpAddr>,
    /// Search domains, in place of the host's.
    #[serde(skip_serializing_if = "is_default")]
    pub dns_search: Vec<String>,
    /// Another OCI runtime, such as `runsc`, by the name that the daemon knows.
    #[serde(skip_serializing_if = "is_default")]
    pub runtime: Option<String>,
    /// Whether to pull its images. The default is only those that are missing.
    #[serde(skip_serializing_if = "is_default")]
    pub pull: PullPolicy,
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
            ports: Vec::new(),
            hostname: None,
            extra_hosts: BTreeMap::new(),
            dns: Vec::new(),
            dns_search: Vec::new(),
            runtime: None,
            pull: PullPolicy::default(),
            restart: RestartPolicy::default(),
            anchor: None,
            containers: vec![container],
        }
    }

    /// Adds a label.
    #[must_use]
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Adds a line to `/etc/hosts`.
    #[must_use]
    pub fn extra_host(mut self, name: impl Into<String>, address: impl Into<IpAddr>) -> Self {
        self.extra_hosts.insert(name.into(), address.into());
        self
    }

    adder!(container => containers: ContainerSpec);
    setter!(network: Network);
    adder!(port => ports: Port);
    setter!(hostname: Option<impl Into<String>>);
    adder!(dns => dns: impl Into<IpAddr>);
    adder!(dns_search => dns_search: impl Into<String>);
    setter!(runtime: Option<impl Into<String>>);
    setter!(pull: PullPolicy);
    setter!(restart: RestartPolicy);
    setter!(anchor: Option<AnchorSpec>);

    /// The names of the optional fields that are set, here or in a container, for a driver to
    /// refuse by name.
    pub fn fields_in_use(&self) -> BTreeSet<&'static str> {
        let tmpfs = || self.containers.iter().flat_map(|container| &container.tmpfs);
        let own = [
            ("tmpfs.uid", tmpfs().all(|tmpfs| tmpfs.uid.is_none())),
            ("tmpfs.gid", tmpfs().all(|tmpfs| tmpfs.gid.is_none())),
            ("labels", self.labels.is_empty()),
            ("network", is_default(&self.network)),
            ("ports", self.ports.is_empty()),
            ("hostname", self.hostname.is_none()),
            ("extra_hosts", self.extra_hosts.is_empty()),
            ("dns", self.dns.is_empty()),
            ("dns_search", self.dns_search.is_empty()),
            ("runtime", self.runtime.is_none()),
            ("pull", is_default(&self.pull)),
            ("restart", is_default(&self.restart)),
            ("anchor", self.effective_anchor().is_none()),
        ];
        let own = own.into_iter().filter_map(|(field, unset)| (!unset).then_some(field));
        own.chain(self.containers.iter().flat_map(ContainerSpec::fields_in_use)).collect()
    }

    /// The anchor that the sandbox gets, whether it asks for one or only needs one.
    pub fn effective_anchor(&self) -> Option<AnchorSpec> {
        self.anchor.clone().or_else(|| (self.containers.len() > 1).then(AnchorSpec::default))
    }
}

/// The pause container that holds the namespaces which the workloads share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
