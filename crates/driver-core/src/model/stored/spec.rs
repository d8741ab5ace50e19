//! The stored form of each type in a spec.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::ops::Deref;
use std::path::PathBuf;

use sandbox_driver_api as input;
use sandbox_driver_api::{
    ByteSize, Content, Cpus, Egress, EgressRule, Env, MountSource, Namespace, Network, OnExpiry,
    Profile, Protocol, PullPolicy, Relabel, RestartPolicy, SandboxSpec, Seccomp, Signal,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::form::{Rest, Span, Stored, Unless, Word, is_default, stored};
use super::probe::Probe;
use crate::backend::Endpoints;

/// A spec, and what a later release has set in it that this one does not know.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct StoredSpec {
    spec: SandboxSpec,
    unknown_keys: BTreeSet<String>,
}

impl StoredSpec {
    pub(crate) fn unknown_keys(&self) -> impl Iterator<Item = &str> {
        self.unknown_keys.iter().map(String::as_str)
    }
}

impl From<SandboxSpec> for StoredSpec {
    fn from(spec: SandboxSpec) -> Self {
        Self { spec, unknown_keys: BTreeSet::new() }
    }
}

impl Deref for StoredSpec {
    type Target = SandboxSpec;

    fn deref(&self) -> &SandboxSpec {
        &self.spec
    }
}

impl Serialize for StoredSpec {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        Sandbox::of(&self.spec).serialize(to)
    }
}

impl<'de> Deserialize<'de> for StoredSpec {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let mut unknown_keys = BTreeSet::new();
        let mut spec: SandboxSpec = Sandbox::deserialize(from)?.read(&mut unknown_keys);
        // The profile was applied before the spec was stored, so what is off was meant to be.
        if spec.profile.is_some() {
            spec.containers =
                spec.containers.into_iter().map(input::ContainerSpec::with_switches_set).collect();
        }
        Ok(Self { spec, unknown_keys })
    }
}

stored! {
    Sandbox: SandboxSpec = SandboxSpec::new("", input::ContainerSpec::new(""));
    always {
        name: String,
        labels: BTreeMap<String, String>,
        network: Network,
    }
    if_set {
        hostname: Option<String>,
        extra_hosts: BTreeMap<String, IpAddr>,
        dns: Vec<IpAddr>,
        dns_search: Vec<String>,
        runtime: Option<String>,
        guest: Option<bool>,

        egress_allow: Vec<EgressRule>,
    }
    nested {
        ports: Vec<Port>,
        pull: Word<PullPolicy>,
        restart: Word<RestartPolicy>,
        profile: Option<Word<Profile>>,
        egress: Option<Word<Egress>>,
        ttl: Option<Span>,
        idle_timeout: Option<Span>,
        on_expiry: Unless<OnExpiry>,
        anchor: Option<Anchor>,
        containers: Vec<Container>,
    }
}

stored! {
    Container: input::ContainerSpec = input::ContainerSpec::new("");
    always { name: String, image: String }
    if_set {
        entrypoint: Option<Vec<String>>,
        command: Option<Vec<String>>,
        env: Env,
        env_files: Vec<PathBuf>,
        user: Option<String>,
        workdir: Option<String>,
        tty: bool,
        init: bool,
        stop_signal: Option<Signal>,
        read_only: bool,
        memory: Option<ByteSize>,
        cpus: Option<Cpus>,
        pids: Option<u32>,
        log_size: Option<ByteSize>,
        cap_add: Vec<String>,
        cap_drop: Vec<String>,
        no_new_privileges: bool,
        no_user_namespaces: bool,
        privileged: bool,
        seccomp: Option<Seccomp>,
        apparmor: Option<String>,
    }
    nested {
        stop_grace: Option<Span>,
        volumes: Vec<Mount>,
        tmpfs: Vec<Tmpfs>,
        files: Vec<File>,
        devices: Vec<Device>,
        readiness: Option<Probe>,
        liveness: Option<Probe>,
    }
}

stored! {
    Anchor: input::AnchorSpec = input::AnchorSpec::default();
    always { image: Option<String>, share: BTreeSet<Namespace> }
    if_set {}
    nested {}
}

stored! {
    Port: input::Port = input::Port::new(0);
    always { port: u16, host_ip: IpAddr, host_port: u16, protocol: Protocol }
    if_set {}
    nested {}
}

stored! {
    Mount: input::Mount = input::Mount::volume("", "");
    always { source: MountSource, target: String }
    if_set { read_only: bool, relabel: Option<Relabel> }
    nested {}
}

stored! {
    Tmpfs: input::Tmpfs = input::Tmpfs::new("");
    always { target: String }
    if_set {
        size: Option<ByteSize>,
        mode: Option<u32>,
        noexec: bool,
        uid: Option<u32>,
        gid: Option<u32>,
    }
    nested {}
}

stored! {
    File: input::File = input::File::new("", "");
    always { target: String, uid: u32, gid: u32 }
    if_set { content: Option<Content>, source: Option<PathBuf>, mode: Option<u32> }
    nested {}
}

stored! {
    Device: input::Device = input::Device::new("");
    always { source: String, access: String }
    if_set { target: Option<String> }
    nested {}
}

stored! {
    Published: Endpoints = Endpoints::default();
    always {}
    if_set { addresses: Vec<IpAddr> }
    nested { ports: Vec<Port> }
}

/// Stores where a task can be reached, since that has the spec's type for a port.
pub(crate) mod endpoints {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{Endpoints, Published, Stored};

    pub(crate) fn serialize<S: Serializer>(value: &Endpoints, to: S) -> Result<S::Ok, S::Error> {
        Published::of(value).serialize(to)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Endpoints, D::Error> {
        Ok(Published::deserialize(from)?.read(&mut Default::default()))
    }
}
