//! The OCI runtime spec of a container, confined as Docker confines one by default.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use containerd_client::services::v1::Container;
use oci_spec::runtime::Spec;
use prost_types::Any;
use sandbox_driver_api::{
    ContainerId, Error, ExecRequest, MountSource, Namespace, Network, Result,
};
use sandbox_driver_core::backend::ContainerConfig;
use serde_json::{Value, json};

use crate::ContainerdOptions;
use crate::data::Data;
use crate::image::{Image, User};

const TYPE_PREFIX: &str = "types.containerd.io/opencontainers/runtime-spec/1/";
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const INIT_INSIDE: &str = "/dev/init";
const INITS: [&str; 5] = [
    "/usr/bin/catatonit",
    "/usr/libexec/podman/catatonit",
    "/usr/bin/tini-static",
    "/usr/libexec/docker/docker-init",
    "/usr/bin/docker-init",
];
const CAPABILITIES: [&str; 14] = [
    "CAP_AUDIT_WRITE",
    "CAP_CHOWN",
    "CAP_DAC_OVERRIDE",
    "CAP_FOWNER",
    "CAP_FSETID",
    "CAP_KILL",
    "CAP_MKNOD",
    "CAP_NET_BIND_SERVICE",
    "CAP_NET_RAW",
    "CAP_SETFCAP",
    "CAP_SETGID",
    "CAP_SETPCAP",
    "CAP_SETUID",
    "CAP_SYS_CHROOT",
];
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
/// The character devices null, zero, full, random, urandom, tty, ptmx, and every pts.
const DEVICES: [(u32, Option<u32>); 8] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
];

/// What a spec is made from.
pub(crate) struct Draft<'a> {
    pub id: &'a ContainerId,
    pub config: &'a ContainerConfig,
    pub image: &'a Image,
    pub user: User,
    pub options: &'a ContainerdOptions,
    pub data: &'a Data,
}

impl Draft<'_> {
    pub(crate) fn build(&self) -> Result<Spec> {
        let devices = DEVICES.map(|(major, minor)| json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"}));
        let devices: Vec<_> =
            [json!({"allow": false, "access": "rwm"})].into_iter().chain(devices).collect();
        let memory = self.config.spec.memory.map(|limit| {
            json!({"limit": limit.bytes(), "swap": swap_is_accounted().then_some(limit.bytes())})
        });
        let spec = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "hostname": self.config.hostname,
            "process": self.process()?,
            "mounts": self.mounts()?,
            "linux": {
                "cgroupsPath": format!("/{}/{}", self.options.namespace, self.id),
                "namespaces": self.namespaces()?,
                "resources": {"devices": devices, "memory": memory},
                "maskedPaths": MASKED,
                "readonlyPaths": READ_ONLY,
            },
        });
        serde_json::from_value(spec)
            .map_err(|error| Error::invalid(format!("cannot write an OCI spec: {error}")))
    }

    fn process(&self) -> Result<Value> {
        let (spec, image) = (&self.config.spec, self.image.config());
        // An entrypoint of the spec's own also drops the image's command, as on Docker.
        let entrypoint = spec.entrypoint.as_ref().or(image.entrypoint().as_ref());
        let command =
            spec.command.as_ref().or(image.cmd().as_ref().filter(|_| spec.entrypoint.is_none()));
        let words: Vec<&str> =
            entrypoint.into_iter().chain(command).flatten().map(String::as_str).collect();
        if words.is_empty() {
            return Err(Error::invalid(format!(
                "the image {} has no command, and the spec gives none",
                spec.image
            )));
        }
        let init = [INIT_INSIDE, "--"].into_iter().filter(|_| spec.init);

        let mut env = BTreeMap::from([("PATH", DEFAULT_PATH)]);
        env.extend(self.config.hostname.as_deref().map(|name| ("HOSTNAME", name)));
        env.extend(image.env().iter().flatten().filter_map(|entry| entry.split_once('=')));
        env.extend(spec.env.iter().map(|(key, value)| (key.as_str(), value.as_str())));
        let held = if self.user.uid == 0 { &CAPABILITIES[..] } else { &[] };
        Ok(json!({
            "args": init.chain(words).collect::<Vec<_>>(),
            "env": env.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>(),
            "cwd": Path::new("/").join(image.working_dir().as_deref().unwrap_or_default()),
            "user": {"uid": self.user.uid, "gid": self.user.gid, "additionalGids": self.user.groups},
            "capabilities": {"bounding": CAPABILITIES, "effective": held, "permitted": held},
        }))
    }

    /// A joined namespace gets its real path at each start. Until then it names no process.
    fn namespaces(&self) -> Result<Vec<Value>> {
        let own_network = match self.config.networking.as_ref().map(|n| &n.network) {
            None | Some(Network::None) => true,
            Some(Network::Host) => false,
            Some(other) => return Err(Error::unsupported(format_args!("the network {other}"))),
        };
        let mut namespaces = vec![json!({"type": "mount"}), json!({"type": "uts"})];
        if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
            namespaces.push(json!({"type": "cgroup"}));
        }
        for (kind, shared) in
            [("pid", Namespace::Pid), ("ipc", Namespace::Ipc), ("network", Namespace::Net)]
        {
            if shared != Namespace::Net || own_network {
                let path = self.config.joins(shared).map(|_| format!("/proc/0/ns/{shared}"));
                namespaces.push(json!({"type": kind, "path": path}));
            }
        }
        Ok(namespaces)
    }

    fn mounts(&self) -> Result<Vec<Value>> {
        let special = |kind: &str, at: &str, options: &str| json!({"type": kind, "source": kind, "destination": at, "options": options.split(',').collect::<Vec<_>>()});
        let bind = |source: &Path, at: &str, access: &str| json!({"type": "bind", "source": source, "destination": at, "options": ["rbind", "rprivate", access]});
        let mut mounts = vec![
            special("proc", "/proc", "nosuid,noexec,nodev"),
            special("tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
            special(
                "devpts",
                "/dev/pts",
                "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5",
            ),
            special("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
            special("sysfs", "/sys", "nosuid,noexec,nodev,ro"),
            special("cgroup", "/sys/fs/cgroup", "nosuid,noexec,nodev,ro"),
        ];
        mounts.push(match self.config.joins(Namespace::Ipc) {
            Some(anchor) => bind(&self.data.container(anchor).join("shm"), "/dev/shm", "rw"),
            None => special("tmpfs", "/dev/shm", "nosuid,noexec,nodev,mode=1777,size=65536k"),
        });
        if self.config.networking.as_ref().is_some_and(|n| n.network == Network::Host) {
            let files = ["/etc/hosts", "/etc/resolv.conf"]
                .into_iter()
                .filter(|file| Path::new(file).exists());
            mounts.extend(files.map(|file| bind(Path::new(file), file, "ro")));
        } else {
            let holder = self.config.joins(Namespace::Net).unwrap_or(self.id);
            mounts.push(bind(&self.data.container(holder).join("hosts"), "/etc/hosts", "rw"));
        }
        if self.config.spec.init {
            mounts.push(bind(&self.init()?, INIT_INSIDE, "ro"));
        }
        let mut volumes: Vec<_> = self.config.spec.volumes.iter().collect();
        // An outer mount must come before those inside it.
        volumes.sort_by_key(|volume| Path::new(&volume.target).components().count());
        for volume in volumes {
            let source = match &volume.source {
                MountSource::Volume(name) => self.data.volume(name),
                MountSource::Bind(path) if path.exists() => path.clone(),
                MountSource::Bind(path) => {
                    return Err(Error::invalid(format!(
                        "the bind source {} does not exist",
                        path.display()
                    )));
                }
                _ => return Err(Error::unsupported("this kind of volume")),
            };
            mounts.push(bind(&source, &volume.target, if volume.read_only { "ro" } else { "rw" }));
        }
        Ok(mounts)
    }

    fn init(&self) -> Result<PathBuf> {
        let installed = || INITS.iter().map(PathBuf::from).find(|path| path.exists());
        let missing =
            || Error::unsupported("the field `init` without catatonit or tini-static installed");
        self.options.init.clone().or_else(installed).ok_or_else(missing)
    }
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

/// The process of an exec: the container's own, with what the request changes.
pub(crate) fn exec_process(spec: &Spec, request: &ExecRequest) -> Result<Any> {
    let mut process =
        spec.process().clone().ok_or_else(|| Error::runtime("its OCI spec has no process"))?;
    process.set_args(Some(request.command.clone()));
    process.env_mut().get_or_insert_default().extend(request.env.entries());
    process.set_terminal(Some(request.tty.is_some()));
    pack("Process", &process)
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
