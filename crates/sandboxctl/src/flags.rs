//! The flags of `run` that stand for a spec's fields. Each group sets its own.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use sandbox_driver::{
    AnchorSpec, ByteSize, ContainerSpec, Cpus, Device, Egress, EgressRule, Env, Error, File, Mount,
    Namespace, Network, OnExpiry, PodSettings, Port, Probe, Profile, RestartPolicy, Result,
    SandboxSpec, Signal, Tmpfs, Toleration,
};

use crate::values::{self, SecurityOption, duration};

/// The ids of the groups below, none of which goes with a spec file.
pub(crate) const GROUPS: [&str; 8] =
    ["Process", "Storage", "Resources", "Security", "Networking", "Probes", "Sandbox", "Pod"];

#[derive(Args)]
pub(crate) struct SpecFlags {
    #[command(flatten)]
    process: Process,
    #[command(flatten)]
    storage: Storage,
    #[command(flatten)]
    resources: Resources,
    #[command(flatten)]
    security: Security,
    #[command(flatten)]
    networking: Networking,
    #[command(flatten)]
    probes: Probes,
    #[command(flatten)]
    sandbox: Sandbox,
    #[command(flatten)]
    pod: Pod,
}

impl SpecFlags {
    /// The spec, with no name yet, and with its paths as they were written.
    pub(crate) fn into_spec(self) -> Result<SandboxSpec> {
        let mut main = self.security.apply(self.storage.apply(self.process.into_container()?));
        self.resources.apply(&mut main);
        self.probes.apply(&mut main);
        let mut spec = SandboxSpec::new("", main);
        self.networking.apply(&mut spec);
        self.sandbox.apply(&mut spec);
        self.pod.apply(&mut spec.pod);
        Ok(spec)
    }
}

/// Adds `K=V` entries. As in Docker, a bare name passes on its value, or is left out if it has none.
pub(crate) fn add_variables(env: &mut Env, entries: &[String]) -> Result<()> {
    for entry in entries {
        let (key, value) = match entry.split_once('=') {
            Some((key, value)) => (key, value.to_owned()),
            None if entry.is_empty() => return Err(Error::invalid("--env is empty: write K=V")),
            None => match std::env::var_os(entry).map(|value| value.into_string()) {
                Some(Ok(value)) => (&**entry, value),
                Some(Err(_)) => {
                    return Err(Error::invalid(format!("--env {entry}: it is not UTF-8")));
                }
                None => continue,
            },
        };
        env.insert(key.to_owned(), value);
    }
    Ok(())
}

#[derive(Args)]
#[command(next_help_heading = "Process")]
struct Process {
    /// The image
    #[arg(required_unless_present = "file", help_heading = None)]
    image: Option<String>,
    /// The command, in place of the image's
    #[arg(trailing_var_arg = true, help_heading = None)]
    command: Vec<String>,
    /// Run this program in place of the image's entrypoint, or with '' the command alone
    #[arg(long, value_name = "PROGRAM")]
    entrypoint: Option<String>,
    /// Set a variable. A bare name passes on its present value, if it has one
    #[arg(short, long, value_name = "K=V")]
    env: Vec<String>,
    /// Read variables from a file of K=V lines
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// Run as this user, by name or number [default: the image's]
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The working directory [default: the image's]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    /// Run the command under an init process
    #[arg(long, require_equals = true, num_args = 0..=1, default_missing_value = "true", hide_possible_values = true, value_name = "BOOL")]
    init: Option<bool>,
    /// The signal that asks it to end [default: the image's, or TERM]
    #[arg(long, value_name = "SIG")]
    stop_signal: Option<Signal>,
    /// How long it gets after that signal [default: 10s]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    stop_timeout: Option<Duration>,
}

impl Process {
    fn into_container(self) -> Result<ContainerSpec> {
        let mut main = ContainerSpec::new(self.image.unwrap_or_default());
        let command = Some(self.command).filter(|words| !words.is_empty());
        (main.entrypoint, main.command) = match self.entrypoint {
            Some(program) if program.is_empty() => {
                let needed = || Error::invalid("an empty --entrypoint needs a command");
                (Some(command.ok_or_else(needed)?), None)
            }
            program => (program.map(|program| vec![program]), command),
        };
        add_variables(&mut main.env, &self.env)?;
        (main.env_files, main.user, main.workdir) = (self.env_file, self.user, self.workdir);
        (main.stop_signal, main.stop_grace) = (self.stop_signal, self.stop_timeout);
        Ok(self.init.into_iter().fold(main.tty(self.tty), ContainerSpec::init))
    }
}

#[derive(Args)]
#[command(next_help_heading = "Files")]
struct Storage {
    /// Mount a named volume, or a path of the host. The options are ro, z and Z
    #[arg(short, long, value_name = "SRC:DST[:OPTIONS]")]
    volume: Vec<Mount>,
    /// Mount a file system in memory. The options are size=, mode= and noexec
    #[arg(long, value_name = "DST[:OPTIONS]")]
    tmpfs: Vec<Tmpfs>,
    /// Place a copy of a file before the start. The options are mode=, uid= and gid=
    #[arg(long, value_parser = values::placed_file, value_name = "SRC:DST[:OPTIONS]")]
    add_file: Vec<File>,
    /// The same, with the mode 400, and in /run/secrets unless DST is absolute
    #[arg(long, value_parser = values::secret, value_name = "SRC[:DST][:OPTIONS]")]
    secret: Vec<File>,
    /// Make the root file system read-only
    #[arg(long, require_equals = true, num_args = 0..=1, default_missing_value = "true", hide_possible_values = true, value_name = "BOOL")]
    read_only: Option<bool>,
}

impl Storage {
    fn apply(self, mut main: ContainerSpec) -> ContainerSpec {
        (main.volumes, main.tmpfs) = (self.volume, self.tmpfs);
        main.files = [self.add_file, self.secret].concat();
        self.read_only.into_iter().fold(main, ContainerSpec::read_only)
    }
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
struct Resources {
    /// A memory limit, such as 512m
    #[arg(short, long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// A limit on CPU time, such as 1.5
    #[arg(long, value_name = "N")]
    cpus: Option<Cpus>,
    /// A limit on processes and threads
    #[arg(long, value_name = "N")]
    pids_limit: Option<u32>,
    /// About how much output is kept on disk [default: 100m]
    #[arg(long, value_name = "SIZE")]
    log_size: Option<ByteSize>,
}

impl Resources {
    fn apply(self, main: &mut ContainerSpec) {
        (main.memory, main.cpus, main.pids, main.log_size) =
            (self.memory, self.cpus, self.pids_limit, self.log_size);
    }
}

#[derive(Args)]
#[command(next_help_heading = "Security")]
struct Security {
    /// Add Linux capabilities, such as NET_RAW or ALL
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    cap_add: Vec<String>,
    /// Drop Linux capabilities, or ALL
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    cap_drop: Vec<String>,
    /// no-new-privileges, no-user-namespaces, seccomp=FILE, seccomp=unconfined or apparmor=PROFILE
    #[arg(long, value_name = "OPTION")]
    security_opt: Vec<SecurityOption>,
    /// Give it every capability and device, and no confinement
    #[arg(long)]
    privileged: bool,
    /// Give it a device of the host
    #[arg(long, value_name = "SRC[:DST][:rwm]")]
    device: Vec<Device>,
}

impl Security {
    fn apply(self, mut main: ContainerSpec) -> ContainerSpec {
        (main.cap_add, main.cap_drop) = (self.cap_add, self.cap_drop);
        (main.privileged, main.devices) = (self.privileged, self.device);
        for option in self.security_opt {
            match option {
                SecurityOption::NoNewPrivileges(on) => main = main.no_new_privileges(on),
                SecurityOption::NoUserNamespaces(on) => main = main.no_user_namespaces(on),
                SecurityOption::Seccomp(filter) => main.seccomp = Some(filter),
                SecurityOption::AppArmor(profile) => main.apparmor = Some(profile),
            }
        }
        main
    }
}

#[derive(Args)]
#[command(next_help_heading = "Network")]
struct Networking {
    /// none, host, bridge, or the name of a network [default: none]
    #[arg(long, alias = "net")]
    network: Option<Network>,
    /// Publish a port of a bridged network [default IP: 127.0.0.1] [default HOST_PORT: a free one]
    #[arg(short, long, value_name = "[[IP:]HOST_PORT:]PORT[/udp]")]
    publish: Vec<Port>,
    /// The host name [default: the sandbox's name]
    #[arg(short, long, value_name = "NAME")]
    hostname: Option<String>,
    /// Add a line to /etc/hosts
    #[arg(long, value_parser = values::host_entry, value_name = "HOST:IP")]
    add_host: Vec<(String, IpAddr)>,
    /// A name server, in place of the host's
    #[arg(long, value_name = "IP")]
    dns: Vec<IpAddr>,
    /// A search domain, in place of the host's
    #[arg(long, value_name = "DOMAIN")]
    dns_search: Vec<String>,
    /// Where it may connect to: none, public or all [default: all, or with --egress-allow none]
    #[arg(long, value_name = "POLICY")]
    egress: Option<Egress>,
    /// Where it may connect to on top of that
    #[arg(long, value_delimiter = ',', value_name = "CIDR[:PORT]")]
    egress_allow: Vec<EgressRule>,
}

impl Networking {
    fn apply(self, spec: &mut SandboxSpec) {
        (spec.network, spec.ports) = (self.network.unwrap_or_default(), self.publish);
        (spec.hostname, spec.extra_hosts) = (self.hostname, self.add_host.into_iter().collect());
        (spec.dns, spec.dns_search) = (self.dns, self.dns_search);
        (spec.egress, spec.egress_allow) = (self.egress, self.egress_allow);
    }
}

#[derive(Args)]
#[command(next_help_heading = "Probes", group = clap::ArgGroup::new("probe").multiple(true))]
struct Probes {
    /// Not ready until this passes: tcp:PORT, http:PORT/PATH or cmd:SCRIPT
    #[arg(long, group = "probe", value_parser = values::probe, value_name = "CHECK")]
    readiness: Option<Probe>,
    /// Degraded while this fails
    #[arg(long, group = "probe", value_parser = values::probe, value_name = "CHECK")]
    liveness: Option<Probe>,
    /// One shell script for both
    #[arg(long, group = "probe", conflicts_with_all = ["readiness", "liveness"], value_name = "SCRIPT")]
    health_cmd: Option<String>,
    /// The time between checks [default: 2s]
    #[arg(long, requires = "probe", value_parser = duration, value_name = "TIME")]
    health_interval: Option<Duration>,
    /// How long one check may take [default: 1s]
    #[arg(long, requires = "probe", value_parser = duration, value_name = "TIME")]
    health_timeout: Option<Duration>,
    /// Failures this soon after the start do not count [default: 0s]
    #[arg(long, requires = "probe", value_parser = duration, value_name = "TIME")]
    health_start_period: Option<Duration>,
    /// Failures in a row that make a probe fail [default: 3]
    #[arg(long, requires = "probe", value_name = "N")]
    health_retries: Option<u32>,
    /// Passes in a row that make a probe pass [default: 1]
    #[arg(long, requires = "probe", value_name = "N")]
    health_successes: Option<u32>,
}

impl Probes {
    fn apply(self, main: &mut ContainerSpec) {
        let both = self.health_cmd.as_deref().map(values::shell_probe);
        (main.readiness, main.liveness) = (self.readiness.or(both.clone()), self.liveness.or(both));
        for probe in main.readiness.iter_mut().chain(&mut main.liveness) {
            probe.period = self.health_interval.unwrap_or(probe.period);
            probe.timeout = self.health_timeout.unwrap_or(probe.timeout);
            probe.start_period = self.health_start_period.unwrap_or(probe.start_period);
            probe.failure_threshold = self.health_retries.unwrap_or(probe.failure_threshold);
            probe.success_threshold = self.health_successes.unwrap_or(probe.success_threshold);
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox")]
struct Sandbox {
    /// untrusted: not root, no privileges, a read-only root, limits, and --egress public. Other flags win
    #[arg(long, value_name = "NAME")]
    profile: Option<Profile>,
    /// Have a supervisor end it this long after its creation
    #[arg(long, value_parser = duration, value_name = "TIME")]
    ttl: Option<Duration>,
    /// Have a supervisor end it after this long without a command, a connection or a copy
    #[arg(long, value_parser = duration, value_name = "TIME")]
    idle_timeout: Option<Duration>,
    /// stop or delete [default: stop]
    #[arg(long, value_name = "ACTION")]
    on_expiry: Option<OnExpiry>,
    /// Set a label
    #[arg(short, long, value_name = "K=V")]
    label: Vec<String>,
    /// never, on-interruption, on-failure or always [default: never]
    #[arg(long, value_parser = values::restart_policy, value_name = "POLICY")]
    restart: Option<RestartPolicy>,
    /// Another OCI runtime, such as runsc, by the name that the daemon knows
    #[arg(long, value_name = "NAME")]
    oci_runtime: Option<String>,
    /// Put no guest in it, so that commands go through the runtime's own exec
    #[arg(long)]
    no_guest: bool,
    /// Give the sandbox an anchor with this image
    #[arg(long, value_name = "IMAGE")]
    anchor_image: Option<String>,
    /// Give the sandbox an anchor, and share these of net, ipc and pid with it
    #[arg(long, value_delimiter = ',', value_name = "LIST")]
    share: Vec<Namespace>,
}

impl Sandbox {
    fn apply(self, spec: &mut SandboxSpec) {
        spec.labels.extend(self.label.iter().map(|label| pair(label)));
        (spec.restart, spec.runtime) = (self.restart.unwrap_or_default(), self.oci_runtime);
        (spec.profile, spec.on_expiry) = (self.profile, self.on_expiry.unwrap_or_default());
        (spec.ttl, spec.idle_timeout) = (self.ttl, self.idle_timeout);
        spec.guest = self.no_guest.then_some(false);
        if self.anchor_image.is_some() || !self.share.is_empty() {
            let mut anchor = AnchorSpec::default();
            anchor.image = self.anchor_image;
            spec.anchor =
                Some(if self.share.is_empty() { anchor } else { anchor.share(self.share) });
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Kubernetes")]
struct Pod {
    /// Run it on a node with these labels
    #[arg(long, value_delimiter = ',', value_name = "K=V")]
    node_selector: Vec<String>,
    /// Let it run on a node with this taint
    #[arg(long, value_name = "KEY[=VALUE][:EFFECT[:SECONDS]]")]
    toleration: Vec<Toleration>,
    /// The CPU time that is set aside for it [default: --cpus]
    #[arg(long, value_name = "N")]
    cpu_request: Option<Cpus>,
    /// The memory that is set aside for it [default: --memory]
    #[arg(long, value_name = "SIZE")]
    memory_request: Option<ByteSize>,
    /// Its PriorityClass
    #[arg(long, value_name = "NAME")]
    priority_class: Option<String>,
    /// Its service account [default: the namespace's]
    #[arg(long, value_name = "NAME")]
    service_account: Option<String>,
    /// Give it that account's token
    #[arg(long)]
    mount_token: bool,
    /// A Secret with the login for its image
    #[arg(long, value_name = "NAME")]
    pull_secret: Vec<String>,
}

impl Pod {
    fn apply(self, pod: &mut PodSettings) {
        pod.node_selector.extend(self.node_selector.iter().map(|label| pair(label)));
        (pod.tolerations, pod.priority_class) = (self.toleration, self.priority_class);
        (pod.cpu_request, pod.memory_request) = (self.cpu_request, self.memory_request);
        (pod.service_account, pod.mount_token) = (self.service_account, self.mount_token);
        pod.pull_secrets = self.pull_secret;
    }
}

/// A label's key and value. A bare key has an empty one.
fn pair(label: &str) -> (String, String) {
    let (key, value) = label.split_once('=').unwrap_or((label, ""));
    (key.to_owned(), value.to_owned())
}
