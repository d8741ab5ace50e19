//! The request that creates a container.

use std::collections::HashMap;

use bollard::errors::Error as Failure;
use bollard::models::{
    ContainerCreateBody, ContainerCreateResponse, DeviceMapping, HealthConfig, HostConfig,
    HostConfigLogConfig, Mount, MountType, MountVolumeOptions, MountVolumeOptionsDriverConfig,
    PortBinding, RestartPolicy, RestartPolicyNameEnum,
};
use sandbox_driver_api::{
    ContainerId, ContainerSpec, Error, MountSource, Namespace, Network, Relabel, Result, Seccomp,
};
use sandbox_driver_core::backend::http::Refusal;
use sandbox_driver_core::backend::{self, ContainerConfig, Networking};
use serde_json::{Value, json};

use crate::DockerBackend;
use crate::log_files::FILES as LOG_FILES;

/// What a request depends on in the daemon's host.
#[derive(Clone, Copy, Default)]
pub(crate) struct Host {
    pub apparmor: bool,
    pub selinux: bool,
    /// Whether its runc gives a tmpfs the mode of the folder beneath, which on a read-only root the
    /// driver cannot set.
    pub overrides_tmpfs_mode: bool,
}

pub(crate) async fn body(config: &ContainerConfig, host: Host) -> Result<ContainerCreateBody> {
    let spec = &config.spec;
    let joined = |namespace| config.joins(namespace).map(|anchor| format!("container:{anchor}"));
    let own_ipc = if config.is_anchor { "shareable" } else { "private" };
    let memory = spec.memory.map(|limit| limit.bytes().cast_signed());
    let (cpu_quota, cpu_period) = config.cpu_quota().unzip();
    let (cap_add, cap_drop) = capabilities(spec);
    let (relabelled, plain): (Vec<_>, Vec<_>) =
        spec.volumes.iter().partition(|mount| host.selinux && mount.relabel.is_some());
    let devices = spec.devices.iter().map(|device| DeviceMapping {
        path_on_host: Some(device.source.clone()),
        path_in_container: Some(device.path_inside().to_owned()),
        cgroup_permissions: Some(device.access.clone()),
    });
    let tmpfs = config.tmpfs_mounts().map(|(at, options)| (at.to_owned(), options.join(",")));
    let (as_volumes, tmpfs): (Vec<_>, Vec<_>) = tmpfs.partition(|_| host.overrides_tmpfs_mode);
    let mounts =
        plain.into_iter().map(mount).chain(as_volumes.into_iter().map(tmpfs_volume).map(Ok));
    let mounts = mounts.collect::<Result<_>>()?;
    let mut host_config = HostConfig {
        network_mode: joined(Namespace::Net),
        ipc_mode: joined(Namespace::Ipc).or_else(|| Some(own_ipc.to_owned())),
        pid_mode: joined(Namespace::Pid),
        memory,
        memory_swap: memory,
        cpu_quota,
        cpu_period,
        pids_limit: spec.pids.map(Into::into),
        init: Some(spec.init),
        mounts: Some(mounts),
        binds: Some(relabelled.into_iter().map(bind).collect::<Result<_>>()?),
        tmpfs: Some(tmpfs.into_iter().collect()),
        readonly_rootfs: Some(spec.read_only),
        cap_add: Some(cap_add),
        cap_drop: Some(cap_drop),
        privileged: Some(spec.privileged),
        security_opt: Some(security_options(config, host).await?),
        devices: Some(devices.collect()),
        runtime: config.runtime.clone(),
        log_config: Some(log_config(config)),
        auto_remove: Some(false),
        restart_policy: Some(RestartPolicy {
            name: Some(RestartPolicyNameEnum::NO),
            ..Default::default()
        }),
        ..Default::default()
    };
    if let Some(networking) = &config.networking {
        connect(&mut host_config, networking);
    }
    Ok(ContainerCreateBody {
        image: Some(config.image().to_owned()),
        // A container that joins another's network gets that one's name.
        hostname: config.hostname.clone().filter(|_| config.networking.is_some()),
        entrypoint: spec.entrypoint.clone(),
        cmd: spec.command.clone(),
        env: Some(spec.env.entries()),
        user: spec.user.clone(),
        working_dir: spec.workdir.clone(),
        tty: Some(spec.tty),
        stop_signal: spec.stop_signal.map(|signal| signal.number().to_string()),
        exposed_ports: host_config.port_bindings.as_ref().map(|all| all.keys().cloned().collect()),
        labels: Some(config.labels.clone().into_iter().collect()),
        // An image's own health check would crowd the daemon's short memory of events.
        healthcheck: Some(HealthConfig {
            test: Some(vec!["NONE".to_owned()]),
            ..Default::default()
        }),
        host_config: Some(host_config),
        ..Default::default()
    })
}

fn connect(host_config: &mut HostConfig, networking: &Networking) {
    let mut ports: HashMap<String, Option<Vec<PortBinding>>> = HashMap::new();
    for port in &networking.ports {
        let bindings = ports.entry(format!("{}/{}", port.port, port.protocol)).or_default();
        bindings.get_or_insert_default().push(PortBinding {
            host_ip: Some(port.host_ip.to_string()),
            host_port: (port.host_port > 0).then(|| port.host_port.to_string()),
        });
    }
    let hosts = networking.extra_hosts.iter().map(|(name, address)| format!("{name}:{address}"));
    // Docker's words for its three built-in networks are the spec's.
    host_config.network_mode = Some(networking.network.to_string());
    host_config.port_bindings = Some(ports).filter(|_| networking.network != Network::None);
    host_config.extra_hosts = Some(hosts.collect());
    host_config.dns = Some(networking.dns.iter().map(ToString::to_string).collect());
    host_config.dns_search = Some(networking.dns_search.clone());
}

/// What to add and what to drop, so that the daemon's own default set plays no part.
fn capabilities(spec: &ContainerSpec) -> (Vec<String>, Vec<String>) {
    let (held, lacked): (Vec<_>, Vec<_>) = spec.linux_capabilities().partition(|(_, held)| *held);
    let names = |set: Vec<(String, bool)>| set.into_iter().map(|(name, _)| name).collect();
    let all = vec!["ALL".to_owned()];
    // `ALL` is what the daemon can give, where a list might name what it lacks or does not know.
    if held.len() > lacked.len() { (all, names(lacked)) } else { (names(held), all) }
}

async fn security_options(config: &ContainerConfig, host: Host) -> Result<Vec<String>> {
    let spec = &config.spec;
    // Without AppArmor, Docker takes a profile's name and confines nothing.
    if config.apparmor_profile().is_some() && !host.apparmor {
        return Err(backend::not_on_this_host("apparmor"));
    }
    let options = [
        spec.no_new_privileges.then(|| "no-new-privileges".to_owned()),
        (spec.seccomp == Some(Seccomp::Unconfined)).then(|| "seccomp=unconfined".to_owned()),
        config.seccomp_profile().await?.map(|profile| format!("seccomp={profile}")),
        spec.apparmor.as_ref().map(|profile| format!("apparmor={profile}")),
    ];
    Ok(options.into_iter().flatten().collect())
}

/// The `local` driver keeps bytes as they are, where `json-file` mangles what is not UTF-8.
fn log_config(config: &ContainerConfig) -> HostConfigLogConfig {
    let options = [("max-size", config.log_bytes() / LOG_FILES), ("max-file", LOG_FILES)];
    let options = options.map(|(key, value)| (key.to_owned(), value.to_string()));
    let plain = [("compress".to_owned(), "false".to_owned())];
    HostConfigLogConfig {
        typ: Some("local".to_owned()),
        config: Some(options.into_iter().chain(plain).collect()),
    }
}

fn mount(mount: &sandbox_driver_api::Mount) -> Result<Mount> {
    let kind = match &mount.source {
        MountSource::Volume(_) => MountType::VOLUME,
        MountSource::Bind(_) => MountType::BIND,
        _ => return Err(Error::unsupported("this kind of volume")),
    };
    Ok(Mount {
        typ: Some(kind),
        source: Some(mount.source.clone().into()),
        target: Some(mount.target.clone()),
        read_only: Some(mount.read_only),
        ..Default::default()
    })
}

/// A tmpfs that Docker mounts itself, for as long as the container runs.
fn tmpfs_volume((target, options): (String, String)) -> Mount {
    let options = [("type", "tmpfs"), ("device", "tmpfs"), ("o", &options)];
    let options = options.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let driver =
        MountVolumeOptionsDriverConfig { name: Some("local".to_owned()), options: Some(options) };
    let volume = MountVolumeOptions {
        no_copy: Some(true),
        driver_config: Some(driver),
        ..Default::default()
    };
    Mount {
        typ: Some(MountType::VOLUME),
        target: Some(target),
        volume_options: Some(volume),
        ..Default::default()
    }
}

/// Only the older, textual form of a mount can relabel.
fn bind(mount: &sandbox_driver_api::Mount) -> Result<String> {
    let (source, target) = (String::from(mount.source.clone()), &mount.target);
    if source.contains(':') || target.contains(':') {
        return Err(Error::unsupported("`relabel` for a path with a colon"));
    }
    let access = if mount.read_only { "ro" } else { "rw" };
    let label = if mount.relabel == Some(Relabel::Private) { 'Z' } else { 'z' };
    Ok(format!("{source}:{target}:{access},{label}"))
}

impl DockerBackend {
    /// Sends the request itself, since bollard has no place for the MAC address of Docker before 25.
    /// The inner error is the daemon's refusal.
    pub(crate) async fn send_create(
        &self,
        config: &ContainerConfig,
        body: ContainerCreateBody,
    ) -> Result<Result<ContainerCreateResponse, Failure>> {
        let (api, mut body) = (self.api(), json!(body));
        if let Some((mac, own)) = config.mac_address().zip(config.networking.as_ref()) {
            body["MacAddress"] = json!(mac);
            body["NetworkingConfig"] =
                json!({"EndpointsConfig": {own.network.to_string(): {"MacAddress": mac}}});
        }
        let reply =
            api.post("/containers/create").query("name", &config.name).json(&body).send().await?;
        Ok(match reply.status() {
            ..300 => Ok(reply.json().await?),
            status_code => Err(Failure::DockerResponseServerError {
                status_code,
                message: reply.json::<Refusal>().await?.message,
            }),
        })
    }

    /// Whether a new container is going to start with the MAC address that it was asked to have.
    pub(crate) async fn keeps_mac_address(
        &self,
        id: &ContainerId,
        config: &ContainerConfig,
    ) -> Result<bool> {
        let Some(mac) = config.mac_address() else { return Ok(true) };
        let made: Value =
            self.api().get(&format!("/containers/{id}/json")).accepted().await?.json().await?;
        let networks = made["NetworkSettings"]["Networks"]
            .as_object()
            .into_iter()
            .flat_map(|all| all.values());
        Ok(networks.chain([&made["Config"]]).any(|place| place["MacAddress"] == mac))
    }

    /// What the request for this container needs to know of the daemon's host.
    pub(crate) async fn host(&self, config: &ContainerConfig) -> Result<Host> {
        let (spec, mut host) = (&config.spec, Host::default());
        if spec.volumes.iter().any(|mount| mount.relabel.is_some())
            || config.apparmor_profile().is_some()
        {
            let system = self.client().await?.info().await.map_err(|e| self.error(e))?;
            let options = system.security_options.unwrap_or_default();
            let uses = |module| options.iter().any(|option| option.starts_with(module));
            (host.apparmor, host.selinux) = (uses("name=apparmor"), uses("name=selinux"));
        }
        if spec.read_only && !spec.tmpfs.is_empty() {
            let parts = self.client().await?.version().await.map_err(|e| self.error(e))?.components;
            let runc = parts.into_iter().flatten().find(|part| part.name == "runc");
            host.overrides_tmpfs_mode = runc.is_some_and(|runc| {
                let numbers = runc.version.split(|c: char| !c.is_ascii_digit()).take(3);
                numbers.filter_map(|number| number.parse::<u32>().ok()).lt([1, 1, 8])
            });
        }
        Ok(host)
    }
}
