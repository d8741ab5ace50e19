//! The request that creates a container.

use podman_api::models::{self, ContainerMount, LinuxResources, NamedVolume};
use podman_api::opts::{ContainerCreateOpts, ContainerRestartPolicy, SystemdEnabled};
use sandbox_driver_api::{Error, MountSource, Namespace, Network, Result};
use sandbox_driver_core::backend::ContainerConfig;
use serde_json::json;

pub(crate) fn options(config: &ContainerConfig) -> Result<ContainerCreateOpts> {
    let spec = &config.spec;
    let namespace = |kind, own: &str| {
        let anchor = config.joins(kind).map(ToString::to_string);
        let mode = if anchor.is_some() { "container" } else { own };
        models::Namespace { nsmode: Some(mode.to_owned()), value: anchor }
    };
    let network = match &config.network {
        Network::None => "none",
        Network::Host => "host",
        other => return Err(Error::unsupported(format_args!("the network {other}"))),
    };
    let (mut binds, mut volumes) = (Vec::new(), Vec::new());
    for mount in &spec.volumes {
        let access = if mount.read_only { "ro" } else { "rw" }.to_owned();
        let (source, target) = (Some(mount.source.clone().into()), Some(mount.target.clone()));
        match &mount.source {
            MountSource::Volume(_) => {
                volumes.push(NamedVolume {
                    name: source,
                    dest: target,
                    options: Some(vec![access]),
                    is_anonymous: None,
                });
            }
            MountSource::Bind(_) => binds.push(ContainerMount {
                _type: Some("bind".to_owned()),
                source,
                destination: target,
                options: Some(vec!["rbind".to_owned(), access]),
                uid_mappings: None,
                gid_mappings: None,
            }),
            _ => return Err(Error::unsupported("this kind of volume")),
        }
    }
    let mut options = ContainerCreateOpts::builder()
        .name(&config.name)
        .image(&spec.image)
        .labels(&config.labels)
        .env(spec.env.iter())
        .init(spec.init)
        .mounts(binds)
        .volumes(volumes)
        .net_namespace(namespace(Namespace::Net, network))
        .ipc_namespace(namespace(
            Namespace::Ipc,
            if config.is_anchor { "shareable" } else { "private" },
        ))
        .pid_namespace(namespace(Namespace::Pid, "private"))
        .restart_policy(ContainerRestartPolicy::No)
        .remove(false)
        // By default Podman passes on its own proxy variables, and treats an init by its name.
        .http_proxy(false)
        .systemd(SystemdEnabled::False);
    if let Some(hostname) = &config.hostname {
        options = options.hostname(hostname);
    }
    if let Some(entrypoint) = &spec.entrypoint {
        options = options.entrypoint(entrypoint);
    }
    if let Some(command) = &spec.command {
        options = options.command(command);
    }
    if let Some(limit) = spec.memory {
        let limits = json!({"memory": {"limit": limit.bytes(), "swap": limit.bytes()}});
        let limits: LinuxResources =
            serde_json::from_value(limits).map_err(|e| Error::invalid(e.to_string()))?;
        options = options.resource_limits(limits);
    }
    Ok(options.build())
}
