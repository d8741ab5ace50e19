//! The OCI runtime spec of a container, confined as Docker confines one by default.

pub(crate) mod apparmor;
mod devices;
mod draft;
mod mounts;
mod seccomp;

use std::collections::BTreeMap;
use std::path::Path;

use containerd_client::services::v1::Container;
use oci_spec::runtime::{Process, Spec};
use procfs_core::FromRead;
use procfs_core::process::{LimitValue, Limits, Status};
use prost_types::Any;
use sandbox_driver_api::{Env, Error, ExecRequest, Namespace, Network, Result};
use sandbox_driver_core::backend::{default_seccomp_profile, not_on_this_host};
use sandbox_driver_core::copy::User;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub(crate) use self::draft::Draft;
use self::mounts::INIT_INSIDE;
use crate::programs::USUAL_PATH;

const TYPE_PREFIX: &str = "types.containerd.io/opencontainers/runtime-spec/1/";
const TERMINAL: (&str, &str) = ("TERM", "xterm");
const MASKED: [&str; 11] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
const READ_ONLY: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

impl Draft<'_> {
    pub(crate) async fn build(&self) -> Result<Spec> {
        let (config, spec) = (self.config, &self.config.spec);
        let (nodes, rules) = devices::of(spec)?;
        let capabilities = self.capabilities();
        let profile = match config.seccomp_profile().await? {
            None if spec.privileged || spec.seccomp.is_some() => None,
            own => Some(own.unwrap_or_else(default_seccomp_profile)),
        };
        let memory = spec.memory.map(|limit| {
            json!({"limit": limit.bytes(), "swap": swap_is_accounted().then_some(limit.bytes())})
        });
        let cpu =
            config.cpu_quota().map(|(quota, period)| json!({"quota": quota, "period": period}));
        let pids = spec.pids.map(|limit| json!({"limit": limit}));
        typed(json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs", "readonly": spec.read_only},
            "hostname": self.hostname(),
            "process": self.process(&capabilities)?,
            "mounts": self.mounts()?,
            "linux": {
                "cgroupsPath": cgroup(&self.options.namespace, self.id.as_str()),
                "namespaces": self.namespaces(),
                "sysctl": config.networking.iter().flat_map(|own| own.sysctls()).collect::<Value>(),
                "devices": nodes,
                "resources": {"devices": rules, "memory": memory, "cpu": cpu, "pids": pids},
                "seccomp": profile.map(|profile| seccomp::resolve(profile, &capabilities)).transpose()?,
                "maskedPaths": (!spec.privileged).then_some(MASKED),
                "readonlyPaths": (!spec.privileged).then_some(READ_ONLY),
            },
        }))
    }

    fn hostname(&self) -> String {
        let hosts = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        self.config.hostname.clone().unwrap_or_else(hosts)
    }

    /// "All" means those that this host can give.
    fn capabilities(&self) -> Vec<String> {
        let all: Vec<_> = self.config.spec.linux_capabilities().collect();
        let most = all.iter().filter(|(_, held)| *held).count() * 2 > all.len();
        let bounding = if most { bounding_set().unwrap_or(u64::MAX) } else { u64::MAX };
        let held = all
            .into_iter()
            .enumerate()
            .filter(|(bit, (_, held))| *held && bounding >> bit & 1 == 1);
        held.map(|(_, (name, _))| name).collect()
    }

    fn process(&self, capabilities: &[String]) -> Result<Value> {
        let (spec, image) = (&self.config.spec, &self.image);
        // An entrypoint of the spec's own also drops the image's command, as on Docker.
        let entrypoint = spec.entrypoint.as_ref().unwrap_or(&image.entrypoint);
        let command = spec.command.as_ref().or(spec.entrypoint.is_none().then_some(&image.command));
        let words: Vec<&str> =
            entrypoint.iter().chain(command.into_iter().flatten()).map(String::as_str).collect();
        if words.is_empty() {
            return Err(Error::invalid(format!(
                "the image {} has no command, and the spec gives none",
                spec.image
            )));
        }
        if self.config.apparmor_profile().is_some() && !apparmor::is_enabled() {
            return Err(not_on_this_host("apparmor"));
        }
        let by_default =
            || apparmor::default().filter(|_| spec.apparmor.is_none() && !spec.privileged);
        let init = [INIT_INSIDE, "--"].into_iter().filter(|_| spec.init);
        let hostname = self.hostname();
        let defaults = [("PATH", USUAL_PATH), ("HOSTNAME", &hostname)].into_iter();
        let defaults = defaults.chain(spec.tty.then_some(TERMINAL));
        let workdir = spec.workdir.as_ref().or(image.workdir.as_ref());
        Ok(json!({
            "args": init.chain(words).collect::<Vec<_>>(),
            "env": environment(defaults, &image.env.entries(), &spec.env),
            "cwd": Path::new("/").join(workdir.map_or("", String::as_str)),
            "terminal": spec.tty,
            "user": {"uid": 0, "gid": 0, "additionalGids": []},
            // Another user than root loses all but the bounding set as the command starts.
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "noNewPrivileges": spec.no_new_privileges,
            "apparmorProfile": self.config.apparmor_profile().or_else(by_default),
            // Or it would inherit containerd's own shelter from the OOM killer. It takes a
            // capability to go below what this process has.
            "oomScoreAdj": own_oom_score().max(0),
        }))
    }

    /// A joined namespace gets its real path at each start. Until then it names no process.
    fn namespaces(&self) -> Vec<Value> {
        let on_host =
            self.config.networking.as_ref().is_some_and(|own| own.network == Network::Host);
        let mut namespaces = vec![json!({"type": "mount"}), json!({"type": "uts"})];
        if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
            namespaces.push(json!({"type": "cgroup"}));
        }
        for (kind, shared) in
            [("pid", Namespace::Pid), ("ipc", Namespace::Ipc), ("network", Namespace::Net)]
        {
            if shared != Namespace::Net || !on_host {
                let path = self.config.joins(shared).map(|_| format!("/proc/0/ns/{shared}"));
                namespaces.push(json!({"type": kind, "path": path}));
            }
        }
        namespaces
    }
}

/// Each later source wins over those before it.
fn environment<'a>(
    defaults: impl Iterator<Item = (&'a str, &'a str)>,
    entries: &'a [String],
    own: &'a Env,
) -> Vec<String> {
    let entries = entries.iter().filter_map(|entry| entry.split_once('='));
    let own = own.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    let merged: BTreeMap<_, _> = defaults.chain(entries).chain(own).collect();
    merged.iter().map(|(key, value)| format!("{key}={value}")).collect()
}

fn own_oom_score() -> i32 {
    let text = std::fs::read_to_string("/proc/self/oom_score_adj").unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}

/// Bounds a task's open files. It would inherit containerd's limit, which is often a billion, and
/// then a program that closes every descriptor, or keeps a slot for each, never gets going.
pub(crate) fn limit_open_files(process: &mut Process, daemon: Option<u32>) -> Result<()> {
    const MOST: u64 = 1 << 20;
    let limits = daemon.and_then(|pid| Limits::from_file(format!("/proc/{pid}/limits")).ok());
    let theirs = limits.map(|limits| match limits.max_open_files.hard_limit {
        LimitValue::Value(hard) => Some(hard),
        LimitValue::Unlimited => None,
    });
    // It takes a capability to go above the daemon's. If that is out of sight, this process's stands in.
    let hard = theirs
        .unwrap_or_else(|| rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum);
    let limit = hard.unwrap_or(MOST).min(MOST);
    process.set_rlimits(Some(vec![typed(
        json!({"type": "RLIMIT_NOFILE", "soft": limit, "hard": limit}),
    )?]));
    Ok(())
}

fn bounding_set() -> Option<u64> {
    Status::from_file("/proc/self/status").ok()?.capbnd
}

pub(crate) fn typed<T: DeserializeOwned>(json: Value) -> Result<T> {
    serde_json::from_value(json)
        .map_err(|error| Error::invalid(format!("cannot write an OCI spec: {error}")))
}

/// The path of a container's cgroup.
pub(crate) fn cgroup(namespace: &str, id: &str) -> String {
    format!("/{namespace}/{id}")
}

/// runc refuses a swap limit on a cgroup v1 host that does not count swap.
fn swap_is_accounted() -> bool {
    let v1 = Path::new("/sys/fs/cgroup/memory");
    !v1.exists() || v1.join("memory.memsw.limit_in_bytes").exists()
}

/// Points each joined namespace at the process `pid`.
pub(crate) fn join(spec: &mut Spec, pid: u32) {
    let namespaces =
        spec.linux_mut().iter_mut().flat_map(|linux| linux.namespaces_mut().iter_mut().flatten());
    for namespace in namespaces {
        let kind = namespace.path().as_deref().and_then(Path::file_name);
        let path = kind.map(|kind| Path::new(&format!("/proc/{pid}/ns")).join(kind));
        namespace.set_path(path);
    }
}

pub(crate) fn encode(spec: &Spec) -> Result<Any> {
    pack("Spec", spec)
}

pub(crate) fn process(spec: &mut Spec) -> Result<&mut Process> {
    spec.process_mut().as_mut().ok_or_else(|| Error::runtime("its OCI spec has no process"))
}

pub(crate) fn run_as(process: &mut Process, User { uid, gid, groups, .. }: User) {
    process.user_mut().set_uid(uid).set_gid(gid).set_additional_gids(Some(groups));
}

/// The process of an exec: the container's own, with what the request changes.
pub(crate) fn exec_process(
    mut spec: Spec,
    request: &ExecRequest,
    user: Option<User>,
) -> Result<Any> {
    let process = process(&mut spec)?;
    let inherited = process.env().clone().unwrap_or_default();
    let env = environment(request.tty.map(|_| TERMINAL).into_iter(), &inherited, &request.env);
    let size = request.tty.map(|size| typed(json!({"height": size.rows, "width": size.columns})));
    process.set_args(Some(request.command.clone())).set_env(Some(env));
    process.set_terminal(Some(size.is_some())).set_console_size(size.transpose()?);
    if let Some(workdir) = &request.workdir {
        process.set_cwd(workdir.into());
    }
    user.into_iter().for_each(|user| run_as(process, user));
    pack("Process", process)
}

fn pack(name: &str, value: &impl serde::Serialize) -> Result<Any> {
    let value = serde_json::to_vec(value)
        .map_err(|error| Error::invalid(format!("cannot write an OCI spec: {error}")))?;
    Ok(Any { type_url: format!("{TYPE_PREFIX}{name}"), value })
}

/// The error names a position and never the spec, which holds the environment.
pub(crate) fn decode(container: &Container) -> Result<Spec> {
    let json = container.spec.as_ref().map_or(&[][..], |spec| &spec.value);
    serde_json::from_slice(json).map_err(|error| {
        Error::runtime(format!(
            "the OCI spec of {} makes no sense at column {}",
            container.id,
            error.column()
        ))
    })
}
