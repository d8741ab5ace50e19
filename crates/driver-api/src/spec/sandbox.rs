//! A whole sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::file::SpecFile;
use super::{
    AnchorSpec, ContainerSpec, Egress, EgressRule, Network, OnExpiry, PodSettings, Port, Profile,
    PullPolicy, RestartPolicy,
};
use crate::written::{is_default, span};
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "SpecFile")]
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
    /// Whether its workloads get the guest. The default is yes, where the driver has one.
    #[serde(skip_serializing_if = "is_default")]
    pub guest: Option<bool>,
    /// When a supervisor brings it back.
    pub restart: RestartPolicy,
    /// A set of defaults. Whatever the spec itself sets wins.
    #[serde(skip_serializing_if = "is_default")]
    pub profile: Option<Profile>,
    /// Where it may connect to. The default is `all`, or with an allow list `none`.
    #[serde(skip_serializing_if = "is_default")]
    pub egress: Option<Egress>,
    /// Where it may connect to on top of that.
    #[serde(skip_serializing_if = "is_default")]
    pub egress_allow: Vec<EgressRule>,
    /// How long after its creation it expires, unless it is renewed.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub ttl: Option<Duration>,
    /// How long it may go without a command, a connection or a copy before it expires.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub idle_timeout: Option<Duration>,
    /// What a supervisor does then. The default is to stop it.
    #[serde(skip_serializing_if = "is_default")]
    pub on_expiry: OnExpiry,
    /// On Kubernetes, where it runs and as whom.
    #[serde(skip_serializing_if = "is_default")]
    pub pod: PodSettings,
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
            guest: None,
            restart: RestartPolicy::default(),
            profile: None,
            egress: None,
            egress_allow: Vec::new(),
            ttl: None,
            idle_timeout: None,
            on_expiry: OnExpiry::default(),
            pod: PodSettings::default(),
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
    setter!(guest: Option<bool>);
    setter!(restart: RestartPolicy);
    setter!(anchor: Option<AnchorSpec>);
    setter!(profile: Option<Profile>);
    setter!(egress: Option<Egress>);
    adder!(egress_allow => egress_allow: EgressRule);
    setter!(ttl: Option<Duration>);
    setter!(idle_timeout: Option<Duration>);
    setter!(on_expiry: OnExpiry);
    setter!(pod: PodSettings);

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
            ("guest", self.guest.is_none()),
            ("restart", is_default(&self.restart)),
            ("profile", self.profile.is_none()),
            ("egress", self.egress.is_none()),
            ("egress_allow", self.egress_allow.is_empty()),
            ("ttl", self.ttl.is_none()),
            ("idle_timeout", self.idle_timeout.is_none()),
            ("on_expiry", is_default(&self.on_expiry)),
            ("pod", is_default(&self.pod)),
            ("anchor", self.effective_anchor().is_none()),
        ];
        let own = own.into_iter().filter_map(|(field, unset)| (!unset).then_some(field));
        own.chain(self.containers.iter().flat_map(ContainerSpec::fields_in_use)).collect()
    }

    /// The policy beneath its allow list, whether it names one or not.
    pub fn effective_egress(&self) -> Egress {
        self.egress.unwrap_or(if self.egress_allow.is_empty() { Egress::All } else { Egress::None })
    }

    /// The anchor that the sandbox gets, whether it asks for one or only needs one.
    pub fn effective_anchor(&self) -> Option<AnchorSpec> {
        self.anchor.clone().or_else(|| (self.containers.len() > 1).then(AnchorSpec::default))
    }
}

impl TryFrom<SpecFile> for SandboxSpec {
    type Error = Error;

    fn try_from(mut file: SpecFile) -> Result<Self> {
        Ok(Self {
            containers: file.take_containers()?,
            name: file.name,
            labels: file.labels,
            network: file.network,
            ports: file.ports,
            hostname: file.hostname,
            extra_hosts: file.extra_hosts,
            dns: file.dns,
            dns_search: file.dns_search,
            runtime: file.runtime,
            pull: file.pull,
            guest: file.guest,
            restart: file.restart,
            profile: file.profile,
            egress: file.egress,
            egress_allow: file.egress_allow,
            ttl: file.ttl,
            idle_timeout: file.idle_timeout,
            on_expiry: file.on_expiry,
            pod: file.pod,
            anchor: file.anchor,
        })
    }
}
