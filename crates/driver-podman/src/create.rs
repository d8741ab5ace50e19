//! The request that creates a container.

use sandbox_driver_api::{
    ContainerId, ContainerSpec, Error, ErrorKind, MountSource, Namespace, Network, Relabel, Result,
};
use sandbox_driver_core::backend::http::Api;
use sandbox_driver_core::backend::{self, ContainerConfig, Networking};
use sandbox_driver_helper::segments::CONMON_MARGIN_BYTES;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::direct;

const SHM: &str = "/dev/shm";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Created {
    pub id: ContainerId,
    pub warnings: Option<Vec<String>>,
}

/// `profile` is the path on Podman's host of the spec's own seccomp profile.
pub(crate) async fn send(
    api: &Api,
    config: &ContainerConfig,
    profile: Option<String>,
) -> Result<Created> {
    // Podman would find that out only at the start.
    if config.apparmor_profile().is_some()
        && !direct::info(api).await?.host.security.apparmor_enabled
    {
        return Err(backend::not_on_this_host("apparmor"));
    }
    let is_root = direct::user(api).await == Some(0);
    let call = api.post("/containers/create").json(&body(config, profile, is_root)?);
    call.accepted().await.map_err(|error| explain(config, error))?.json().await
}

/// Gives a refusal to make a container its kind, which only its words tell.
pub(crate) fn explain(config: &ContainerConfig, error: Error) -> Error {
    let says = |words| error.kind() == ErrorKind::Runtime && error.message().contains(words);
    match config.named_network() {
        Some(name) if says("network not found") => backend::network_not_found(name),
        _ if says("image not known") || says("no such image") => {
            backend::image_not_found(config.image())
        }
        _ if says("OCI runtime") && config.runtime.is_some() => {
            backend::not_on_this_host("runtime").context(error.message())
        }
        _ if says("statfs") || says("invalid reference format") => Error::invalid(error.message()),
        _ => error,
    }
}

fn body(config: &ContainerConfig, profile: Option<String>, is_root: bool) -> Result<Value> {
    let spec = &config.spec;
    let namespace = |kind, own: &str| match config.joins(kind) {
        Some(anchor) => json!({"nsmode": "container", "value": anchor}),
        None => json!({"nsmode": own}),
    };
    let network = match config.networking.as_ref().map(|networking| &networking.network) {
        None | Some(Network::None) => "none",
        Some(Network::Host) => "host",
        Some(Network::Bridge | Network::Named(_)) => "bridge",
        Some(other) => return Err(Error::unsupported(format_args!("the network {other}"))),
    };
    let own_ipc = if config.is_anchor { "shareable" } else { "private" };
    let (mounts, volumes) = mounts(config, is_root)?;
    let (cap_add, cap_drop) = capabilities(spec);
    let devices = spec.devices.iter().map(
        |device| json!({"path": format!("{}:{}:{}", device.source, device.path_inside(), device.access)}),
    );
    let margin =
        if config.labels.contains_key(crate::logs::SIZE) { CONMON_MARGIN_BYTES } else { 0 };
    let process = json!({
        "entrypoint": spec.entrypoint,
        "command": spec.command,
        "env": spec.env,
        "user": spec.user,
        "work_dir": spec.workdir,
        "create_working_dir": spec.workdir.is_some(),
        "terminal": spec.tty,
        "init": spec.init,
        "stop_signal": spec.stop_signal.map(|signal| signal.number()),
        // By default Podman passes on its own proxy variables, and treats an init by its name.
        "httpproxy": false,
        "systemd": "false",
    });
    let confinement = json!({
        "read_only_filesystem": spec.read_only,
        "read_write_tmpfs": false,
        "cap_add": cap_add,
        "cap_drop": cap_drop,
        "no_new_privileges": spec.no_new_privileges,
        "privileged": spec.privileged,
        "seccomp_profile_path": profile.map_or(json!(spec.seccomp), Value::from),
        "apparmor_profile": spec.apparmor,
        "devices": devices.collect::<Vec<_>>(),
        "oci_runtime": config.runtime,
        "resource_limits": resources(config),
    });
    let container = json!({
        "name": config.name,
        "image": config.image(),
        "labels": config.labels,
        "hostname": config.hostname,
        "mounts": mounts,
        "volumes": volumes,
        "netns": namespace(Namespace::Net, network),
        "ipcns": namespace(Namespace::Ipc, own_ipc),
        "pidns": namespace(Namespace::Pid, "private"),
        "log_configuration": {"driver": "k8s-file", "size": config.log_bytes().saturating_add(margin).min(i64::MAX as u64)},
        "restart_policy": "no",
        "remove": false,
        // An image's own health check would run commands inside that no spec asked for.
        "healthconfig": {"Test": ["NONE"]},
    });
    let parts = [container, process, confinement].into_iter();
    let parts = parts.chain(config.networking.as_ref().map(networking));
    let fields = parts.filter_map(|part| part.as_object().cloned()).flatten();
    Ok(fields.filter(|(_, value)| !value.is_null()).collect())
}

fn networking(networking: &Networking) -> Value {
    let ports = networking.ports.iter().map(|port| {
        json!({
            "container_port": port.port,
            "host_ip": port.host_ip,
            "host_port": port.host_port,
            "protocol": port.protocol,
        })
    });
    let hosts = networking.extra_hosts.iter().map(|(name, address)| format!("{name}:{address}"));
    let own = networking.mac_address.as_ref().map_or(json!({}), |mac| json!({"static_mac": mac}));
    let named = match &networking.network {
        Network::Named(name) => Some(json!({name: own})),
        _ if networking.mac_address.is_some() => Some(json!({"default": own})),
        _ => None,
    };
    json!({
        "Networks": named,
        "portmappings": ports.collect::<Vec<_>>(),
        "hostadd": hosts.collect::<Vec<_>>(),
        "dns_server": networking.dns,
        "dns_search": networking.dns_search,
        "sysctl": networking.sysctls().into_iter().collect::<Value>(),
    })
}

fn resources(config: &ContainerConfig) -> Option<Value> {
    let spec = &config.spec;
    let limits = [
        spec.memory.map(|limit| ("memory", json!({"limit": limit.bytes(), "swap": limit.bytes()}))),
        config
            .cpu_quota()
            .map(|(quota, period)| ("cpu", json!({"quota": quota, "period": period}))),
        spec.pids.map(|limit| ("pids", json!({"limit": limit}))),
    ];
    // Rootless Podman on cgroup v1 warns of limits even if there are none in the object.
    limits.iter().any(Option::is_some).then(|| limits.into_iter().flatten().collect())
}

/// The tmpfs and bind mounts, and the named volumes.
fn mounts(config: &ContainerConfig, is_root: bool) -> Result<(Vec<Value>, Vec<Value>)> {
    let tmpfs = config.tmpfs_mounts().map(|(at, mut options)| {
        // Podman 4 refuses these as options of their own, and passes the mode's text on unread.
        let is_owner =
            |option: &mut String| option.starts_with("uid=") || option.starts_with("gid=");
        let owners: String = options.extract_if(.., is_owner).map(|id| format!(",{id}")).collect();
        options
            .iter_mut()
            .filter(|option| option.starts_with("mode="))
            .for_each(|mode| *mode += &owners);
        options.push("notmpcopyup".to_owned());
        json!({"type": "tmpfs", "source": "tmpfs", "destination": at, "options": options})
    });
    let (mut mounts, mut volumes) = (tmpfs.collect::<Vec<_>>(), Vec::new());
    // Podman 5 makes its own `/dev/shm` read-only along with the root.
    let spec = &config.spec;
    let mut targets =
        spec.tmpfs.iter().map(|t| &t.target).chain(spec.volumes.iter().map(|v| &v.target));
    if spec.read_only && config.joins(Namespace::Ipc).is_none() && targets.all(|at| at != SHM) {
        let options = ["rw", "nosuid", "nodev", "noexec", "mode=1777", "size=64m", "notmpcopyup"];
        mounts.push(
            json!({"type": "tmpfs", "source": "shm", "destination": SHM, "options": options}),
        );
    }
    for mount in &spec.volumes {
        let mut options = vec![if mount.read_only { "ro" } else { "rw" }];
        options.extend(mount.relabel.map(|who| if who == Relabel::Private { "Z" } else { "z" }));
        let at = &mount.target;
        match &mount.source {
            MountSource::Volume(name) => {
                // Podman alone would ignore setuid bits and capabilities there. Without root it
                // may not lift what the host's own mount forbids.
                options.extend(is_root.then_some("suid"));
                volumes.push(json!({"Name": name, "Dest": at, "Options": options}));
            }
            MountSource::Bind(_) => {
                options.push("rbind");
                let source = &mount.source;
                mounts.push(json!({"type": "bind", "source": source, "destination": at, "options": options}));
            }
            _ => return Err(Error::unsupported("this kind of volume")),
        }
    }
    Ok((mounts, volumes))
}

/// What to add and what to drop. Podman gives what is added even to a user other than root, so
/// the default set is not among it.
fn capabilities(spec: &ContainerSpec) -> (Vec<String>, Vec<String>) {
    let (mut added, mut dropped) = (Vec::new(), Vec::new());
    let defaults = ContainerSpec::new("").linux_capabilities();
    for ((name, held), (_, by_default)) in spec.linux_capabilities().zip(defaults) {
        match (held, by_default) {
            (true, false) => added.push(name),
            (true, true) => {}
            (false, _) => dropped.push(name),
        }
    }
    // `ALL` is what Podman can give, where a list might name what it lacks.
    if added.len() > dropped.len() {
        added = vec!["ALL".to_owned()];
    }
    (added, dropped)
}
