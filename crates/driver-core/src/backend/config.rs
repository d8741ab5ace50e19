//! What the driver asks a backend to make.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use sandbox_driver_api::{
    ByteSize, ContainerId, ContainerSpec, Env, Error, Namespace, Network, Port, Result, Seccomp,
    Tmpfs,
};

use super::labels::{self, Labels};

/// Where a container has the volume that holds its mounted files.
pub(crate) const FILE_VOLUME: &str = "/dev/.sandbox-files";
/// Where a container has the volume that holds the guest.
pub(crate) const GUEST_VOLUME: &str = "/dev/.sandbox-guest";
/// The guest's name in that volume.
pub(crate) const GUEST_FILE: &str = "sandbox-guest";
/// Where a container with egress rules mounts the file which says that they are loaded. Its
/// source is in the daemon's `/run`, which may not be this process's.
pub const EGRESS_MARKER: &str = "/dev/.sandbox-egress";
const DEFAULT_LOG_SIZE: ByteSize = ByteSize::mib(100);

/// Every field that release 0.1 asks a backend to honour. The list never grows.
pub const FIELDS_0_1: &[&str] = &[
    "anchor",
    "apparmor",
    "cap_add",
    "cap_drop",
    "command",
    "cpus",
    "devices",
    "dns",
    "dns_search",
    "entrypoint",
    "env",
    "extra_hosts",
    "hostname",
    "init",
    "log_size",
    "memory",
    "network",
    "no_new_privileges",
    "pids",
    "ports",
    "privileged",
    "read_only",
    "runtime",
    "seccomp",
    "stop_signal",
    "tmpfs",
    "tty",
    "user",
    "workdir",
];

/// Every field that this release's own backends honour. The list grows with each release, so a
/// backend that is released apart from them names its own.
pub const FIELDS: &[&str] = &{
    let mut all = [""; FIELDS_0_1.len() + 3];
    let (first, later) = all.split_at_mut(FIELDS_0_1.len());
    first.copy_from_slice(FIELDS_0_1);
    later.copy_from_slice(&["no_user_namespaces", "tmpfs.gid", "tmpfs.uid"]);
    all
};

/// One container to create.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContainerConfig {
    /// A name that no other container has.
    pub name: String,
    /// The host name. `None` leaves it the host's.
    pub hostname: Option<String>,
    /// The labels to put on it, the driver's own included.
    pub labels: Labels,
    /// What it runs, and how. Named volumes exist already, and the image's own are among them.
    /// Probes and `files` are not the
    /// backend's concern.
    pub spec: ContainerSpec,
    /// The [id](super::Snapshot::image_id) of the image to make it from, whatever `spec.image` has
    /// come to name. It is set when a container is made again.
    pub image_id: Option<String>,
    /// Its network. `None` if it joins its anchor's.
    pub networking: Option<Networking>,
    /// The OCI runtime, if not the daemon's default.
    pub runtime: Option<String>,
    /// The anchor whose namespaces it enters at each start.
    pub join: Option<Join>,
    /// Whether other containers are going to join this one.
    pub is_anchor: bool,
    /// Whether it is made for a moment and never started, so that its volumes need no filling.
    pub is_draft: bool,
}

/// The network of a container that does not join another's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Networking {
    /// Which one.
    pub network: Network,
    /// The ports to publish. A host port of 0 asks for a free one.
    pub ports: Vec<Port>,
    /// Lines to add to `/etc/hosts`.
    pub extra_hosts: BTreeMap<String, IpAddr>,
    /// Name servers in place of the host's.
    pub dns: Vec<IpAddr>,
    /// Search domains in place of the host's.
    pub dns_search: Vec<String>,
    /// The MAC address, like `02:5c:…`, by which the host's egress rules know it. It is set only for
    /// a backend that declares [`Egress`](sandbox_driver_api::Capability::Egress). Its one interface
    /// must have that address at every start, and be a port of a Linux bridge in the daemon's
    /// network namespace. If it cannot, the container must be refused.
    pub mac_address: Option<String>,
}

impl Networking {
    /// The kernel's settings for a network of the container's own. As on Docker, any user may
    /// listen on a low port.
    pub fn sysctls(&self) -> Option<(&'static str, &'static str)> {
        (self.network != Network::Host).then_some(("net.ipv4.ip_unprivileged_port_start", "0"))
    }
}

impl ContainerConfig {
    /// A container on its own with no network, to test a backend without a driver.
    pub fn new(name: impl Into<String>, spec: ContainerSpec) -> Self {
        let networking = Networking {
            network: Network::None,
            ports: Vec::new(),
            extra_hosts: BTreeMap::new(),
            dns: Vec::new(),
            dns_search: Vec::new(),
            mac_address: None,
        };
        Self {
            name: name.into(),
            hostname: None,
            labels: Labels::new(),
            spec,
            image_id: None,
            networking: Some(networking),
            runtime: None,
            join: None,
            is_anchor: false,
            is_draft: false,
        }
    }

    /// The image to make it from: an id if one is given, and else the spec's name.
    pub fn image(&self) -> &str {
        // An image of preserved files is newer than any id, and its name never moves.
        let id = self.image_id.as_deref().filter(|_| !super::is_preserved(&self.spec.image));
        id.unwrap_or(&self.spec.image)
    }

    /// The labels that say whose it is, for a [`Reservation`](super::Reservation). There are none
    /// if no driver asks.
    pub fn owner_labels(&self) -> Labels {
        labels::owner(&self.labels)
    }

    /// The named volumes that the image is to fill if they are empty: each name and its target.
    pub fn volumes_to_fill(&self) -> impl Iterator<Item = (&str, &str)> {
        let is_own = |target: &str| [FILE_VOLUME, GUEST_VOLUME].contains(&target);
        let mounts = self.spec.volumes.iter().filter(move |m| !self.is_draft && !is_own(&m.target));
        mounts.filter_map(|mount| Some((mount.volume_name()?, mount.target.as_str())))
    }

    /// About how many bytes of its output to keep.
    pub fn log_bytes(&self) -> u64 {
        self.spec.log_size.unwrap_or(DEFAULT_LOG_SIZE).bytes()
    }

    /// Each tmpfs's target, and its mount options.
    pub fn tmpfs_mounts(&self) -> impl Iterator<Item = (&str, Vec<String>)> {
        self.spec.tmpfs.iter().map(|Tmpfs { target, size, mode, noexec, uid, gid, .. }| {
            let exec = if *noexec { "noexec" } else { "exec" };
            let mut options = Vec::from(["rw", "nosuid", "nodev", exec].map(String::from));
            options.push(format!("mode={:o}", mode.unwrap_or(0o1777)));
            options.extend(size.map(|size| format!("size={}", size.bytes())));
            options.extend(uid.map(|uid| format!("uid={uid}")));
            options.extend(gid.map(|gid| format!("gid={gid}")));
            (target.as_str(), options)
        })
    }

    /// The CPU limit as a cgroup takes it: a quota and its period, in microseconds.
    pub fn cpu_quota(&self) -> Option<(i64, i64)> {
        self.spec.cpus.map(|cpus| (i64::from(cpus.millis()) * 100, 100_000))
    }

    /// The first limit that it has and a daemon says it dropped, which the daemon only warns of.
    pub fn dropped_limit(&self, warnings: &[String]) -> Option<&'static str> {
        let limits = [
            ("memory", "memory limit", self.spec.memory.is_some()),
            ("cpus", "cpu", self.spec.cpus.is_some()),
            ("pids", "pids limit", self.spec.pids.is_some()),
        ];
        let warned = |words: &str| {
            let warnings = warnings.iter().map(|warning| warning.to_lowercase());
            // A host that does not count swap says "memory limited without swap": the limit holds.
            warnings.filter(|warning| !warning.contains("swap limit")).any(|warning| {
                warning.contains(words) && warning.contains("not support")
                    || warning.contains("limits are not")
            })
        };
        limits.into_iter().find(|(_, words, set)| *set && warned(words)).map(|(field, ..)| field)
    }

    /// The seccomp profile to use in place of the runtime's default: the spec's own, with each key in
    /// its usual spelling, or the one that `no_user_namespaces` rests on.
    pub async fn seccomp_profile(&self) -> Result<Option<serde_json::Value>> {
        if self.spec.no_user_namespaces {
            return Ok(Some(super::default_seccomp_profile()));
        }
        let Some(Seccomp::Profile(path)) = &self.spec.seccomp else { return Ok(None) };
        let read = crate::settings::read_file(path).await.map_err(|error| error.to_string());
        read.and_then(|profile| super::seccomp::canonical(&profile)).map(Some).map_err(|why| {
            Error::invalid(format!("cannot read the seccomp profile {}: {why}", path.display()))
        })
    }

    /// The AppArmor profile that it must be confined by, if it names one.
    pub fn apparmor_profile(&self) -> Option<&str> {
        self.spec.apparmor.as_deref().filter(|name| *name != "unconfined")
    }

    /// The [MAC address](Networking::mac_address) that it must have.
    pub fn mac_address(&self) -> Option<&str> {
        self.networking.as_ref()?.mac_address.as_deref()
    }

    /// The name of its network, which the runtime must have.
    pub fn named_network(&self) -> Option<&str> {
        match &self.networking.as_ref()?.network {
            Network::Named(name) => Some(name),
            _ => None,
        }
    }

    /// The container whose namespace of this kind is to be entered, if any.
    pub fn joins(&self, namespace: Namespace) -> Option<&ContainerId> {
        let join = self.join.as_ref()?;
        join.namespaces.contains(&namespace).then_some(&join.anchor)
    }
}

/// Namespaces to enter.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Join {
    /// The container that holds them.
    pub anchor: ContainerId,
    /// Which ones.
    pub namespaces: BTreeSet<Namespace>,
}

/// What a container runs, as the runtime has it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Launch {
    /// The command line. It ends with the entrypoint and the command; an init may come first.
    pub argv: Vec<String>,
    /// The environment, the image's own variables included.
    pub env: Env,
    /// The source on the host of each bind mount, by its target. It may be left empty.
    pub binds: std::collections::BTreeMap<String, std::path::PathBuf>,
    /// The name of each volume, by its target. Needed if the runtime makes volumes by itself.
    pub volumes: BTreeMap<String, String>,
}

impl Launch {
    /// A command line, and an environment of `KEY=value` entries.
    pub fn new(argv: Vec<String>, entries: impl IntoIterator<Item = String>) -> Self {
        let env = super::images::env_of(entries);
        Self { argv, env, binds: BTreeMap::new(), volumes: BTreeMap::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_warning_that_drops_the_memory_limit_refuses_it() {
        let mut config = ContainerConfig::new("c", ContainerSpec::new("i"));
        config.spec.memory = Some(ByteSize::mib(64));
        let dropped = |what: &str, effect: &str| {
            config.dropped_limit(&[format!(
                "Your kernel does not support {what} limit capabilities or the cgroup is not \
                 mounted. {effect}"
            )])
        };
        assert_eq!(dropped("swap", "Memory limited without swap."), None);
        assert_eq!(dropped("memory", "Limitation discarded."), Some("memory"));
    }

    #[test]
    fn an_id_goes_before_a_name_but_not_before_preserved_files() {
        let preserved = crate::backend::preserved_image(&ContainerId::new("old"));
        for (name, expected) in [("web:1", "sha256:1"), (&preserved, &preserved)] {
            let mut config = ContainerConfig::new("c", ContainerSpec::new(name));
            config.image_id = Some("sha256:1".to_owned());
            assert_eq!(config.image(), expected);
        }
    }
}
