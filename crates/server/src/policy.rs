//! What a caller may not ask for, since it reaches the host.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use sandbox_driver_api::{
    ContainerSpec, Error, ErrorKind, Mount, Network, PodSettings, Result, SandboxDriver,
    SandboxSpec, excerpt,
};

/// Something that a server refuses unless its operator allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Allow {
    /// Mounts of the host's paths.
    PathMounts,
    /// The host's devices.
    Devices,
    /// `privileged`.
    Privileged,
    /// Linux capabilities beyond the default set.
    Capabilities,
    /// The network `host`.
    HostNetwork,
    /// A network by its name, which may be the host's or have its services.
    NamedNetworks,
    /// A port on an address other than loopback.
    PublicPorts,
    /// `seccomp` and `apparmor`, unconfined or by name. A seccomp profile is a path on the server.
    Profiles,
    /// Another OCI runtime.
    OciRuntimes,
    /// Volumes that this owner did not make.
    ForeignVolumes,
    /// Labels that a runtime acts on.
    RuntimeLabels,
    /// A tenant's changes to the images that are there, which all tenants share.
    TenantImages,
    /// A tenant's choice of a host port. On `::1` it could pass for whatever serves `localhost`.
    TenantPorts,
    /// A Pod's nodes, priority, service account and pull secrets.
    PodSettings,
}

const WORDS: [(Allow, &str); 14] = [
    (Allow::PathMounts, "path-mounts"),
    (Allow::Devices, "devices"),
    (Allow::Privileged, "privileged"),
    (Allow::Capabilities, "capabilities"),
    (Allow::HostNetwork, "host-network"),
    (Allow::NamedNetworks, "named-networks"),
    (Allow::PublicPorts, "public-ports"),
    (Allow::Profiles, "profiles"),
    (Allow::OciRuntimes, "oci-runtimes"),
    (Allow::ForeignVolumes, "foreign-volumes"),
    (Allow::RuntimeLabels, "runtime-labels"),
    (Allow::TenantImages, "tenant-images"),
    (Allow::TenantPorts, "tenant-ports"),
    (Allow::PodSettings, "pod-settings"),
];

/// With `containerd.io/restart.loguri`, for one, containerd runs any program of the host's.
const RUNTIME_LABELS: [&str; 8] = [
    "containerd.io/",
    "io.containerd.",
    "io.cri-containerd",
    "nerdctl/",
    "com.docker.",
    "io.podman.",
    "io.containers.",
    "PODMAN_",
];

/// Podman takes `dir:/path` and its like for an image among the host's files.
const TRANSPORTS: [&str; 9] = [
    "containers-storage",
    "dir",
    "docker-archive",
    "docker-daemon",
    "oci",
    "oci-archive",
    "ostree",
    "sif",
    "tarball",
];

impl Allow {
    /// Every one that this release knows.
    pub fn all() -> impl Iterator<Item = Self> {
        WORDS.into_iter().map(|(allow, _)| allow)
    }
}

/// Its word on the command line.
impl fmt::Display for Allow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(WORDS[*self as usize].1)
    }
}

impl FromStr for Allow {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = WORDS.into_iter().find(|(_, word)| *word == text.trim().replace('_', "-"));
        found.map(|(allow, _)| allow).ok_or_else(|| {
            let known = WORDS.map(|(_, word)| word).join(", ");
            Error::invalid(format!("{:?} is nothing to allow: use {known}", excerpt(text)))
        })
    }
}

pub(crate) struct Policy<'a>(pub &'a BTreeSet<Allow>);

impl Policy<'_> {
    pub(crate) fn require(&self, allow: Allow, what: impl fmt::Display) -> Result<()> {
        if self.0.contains(&allow) {
            return Ok(());
        }
        let message = format!("this server refuses {what}: its operator must allow {allow}");
        Err(Error::new(ErrorKind::PermissionDenied, message))
    }

    /// Checks all of a valid spec but its volumes' owners.
    pub(crate) fn check_spec(&self, spec: &SandboxSpec) -> Result<()> {
        match &spec.network {
            Network::None | Network::Bridge => {}
            Network::Host => self.require(Allow::HostNetwork, "the network host")?,
            named => self.require(Allow::NamedNetworks, format_args!("the network {named}"))?,
        }
        for port in spec.ports.iter().filter(|port| !port.host_ip.is_loopback()) {
            self.require(Allow::PublicPorts, format_args!("a port on {}", port.host_ip))?;
        }
        if let Some(runtime) = &spec.runtime {
            self.require(Allow::OciRuntimes, format_args!("the runtime {runtime}"))?;
        }
        let mut pod = spec.pod.clone();
        (pod.cpu_request, pod.memory_request) = (None, None);
        if pod != PodSettings::default() {
            self.require(Allow::PodSettings, "any key of `pod` but its requests")?;
        }
        self.check_labels(spec.labels.keys())?;
        spec.anchor.iter().flat_map(|anchor| &anchor.image).try_for_each(|own| check_image(own))?;
        spec.containers.iter().try_for_each(|container| self.check_container(container))
    }

    fn check_container(&self, spec: &ContainerSpec) -> Result<()> {
        let has_source = spec.files.iter().any(|file| file.source.is_some());
        if has_source || !spec.env_files.is_empty() {
            let (key, own) =
                if has_source { ("a file's source", "content") } else { ("env_files", "env") };
            return Err(Error::invalid(format!(
                "a server reads none of its own files for a caller: send {own} in place of {key}"
            )));
        }
        check_image(&spec.image)?;
        for mount in spec.volumes.iter().filter(|mount| mount.volume_name().is_none()) {
            let source = String::from(mount.source.clone());
            self.require(Allow::PathMounts, format_args!("the path mount {:?}", excerpt(&source)))?;
        }
        for device in &spec.devices {
            self.require(Allow::Devices, format_args!("the device {:?}", excerpt(&device.source)))?;
        }
        if spec.privileged {
            return self.require(Allow::Privileged, "privileged");
        }
        let usual = ContainerSpec::new("").linux_capabilities();
        for ((name, held), (_, is_usual)) in spec.linux_capabilities().zip(usual) {
            if held && !is_usual {
                self.require(Allow::Capabilities, format_args!("cap_add of {name}"))?;
            }
        }
        for (key, is_set) in
            [("seccomp", spec.seccomp.is_some()), ("apparmor", spec.apparmor.is_some())]
        {
            if is_set {
                self.require(Allow::Profiles, key)?;
            }
        }
        Ok(())
    }

    pub(crate) fn check_labels<'k>(&self, keys: impl Iterator<Item = &'k String>) -> Result<()> {
        keys.filter(|key| RUNTIME_LABELS.iter().any(|prefix| key.starts_with(prefix))).try_for_each(
            |key| self.require(Allow::RuntimeLabels, format_args!("the label {:?}", excerpt(key))),
        )
    }

    /// A driver that cannot tell whose a volume is mounts none.
    pub(crate) async fn check_volumes(
        &self,
        driver: &dyn SandboxDriver,
        spec: &SandboxSpec,
    ) -> Result<()> {
        if self.0.contains(&Allow::ForeignVolumes) {
            return Ok(());
        }
        let mounts = spec.containers.iter().flat_map(|container| &container.volumes);
        let volumes: BTreeSet<&str> = mounts.filter_map(Mount::volume_name).collect();
        for volume in volumes {
            let whose = match driver.inspect_volume(volume).await {
                Ok(found) if found.as_ref().is_none_or(|found| found.owned) => continue,
                Ok(_) => "which is another owner's",
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    "whose owner it cannot tell"
                }
                Err(error) => return Err(error),
            };
            self.require(Allow::ForeignVolumes, format_args!("the volume {volume}, {whose}"))?;
        }
        Ok(())
    }
}

/// Refuses a name that some runtime would take for a path.
pub(crate) fn check_image(image: &str) -> Result<()> {
    match image.split_once(':') {
        Some((transport, _)) if TRANSPORTS.contains(&transport) => Err(Error::invalid(format!(
            "the image {:?} would be read from the server's host: name one in a registry, or load it",
            excerpt(image)
        ))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_word_reads_back() {
        assert!(Allow::all().all(|allow| allow.to_string().parse::<Allow>().unwrap() == allow));
    }

    /// A key that is new in the spec must be judged here: it is harmless, or has a check above.
    #[test]
    fn every_key_of_a_spec_has_been_judged() {
        let checked =
            "anchor apparmor cap_add containers devices env_files files image labels network
            pod ports privileged runtime seccomp volumes";
        let harmless = "cap_drop command cpus dns dns_search egress egress_allow entrypoint env
            extra_hosts guest hostname idle_timeout init liveness log_size memory name
            no_new_privileges no_user_namespaces on_expiry pids profile pull read_only readiness
            restart stop_grace stop_signal tmpfs ttl tty user workdir";
        let judged =
            BTreeSet::from_iter([checked, harmless].into_iter().flat_map(str::split_whitespace));
        let schema = schemars::schema_for!(SandboxSpec);
        let keys = schema.get("properties").unwrap().as_object().unwrap().keys();
        assert_eq!(BTreeSet::from_iter(keys.map(String::as_str)), judged);
    }
}
