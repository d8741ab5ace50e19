//! The request that creates a container.

use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, Mount, MountType, RestartPolicy,
    RestartPolicyNameEnum,
};
use sandbox_driver_api::{Error, MountSource, Namespace, Network, Result};
use sandbox_driver_core::backend::ContainerConfig;

pub(crate) fn body(config: &ContainerConfig) -> Result<ContainerCreateBody> {
    let spec = &config.spec;
    let joined = |namespace| config.joins(namespace).map(|anchor| format!("container:{anchor}"));
    let network = match &config.network {
        Network::None => "none",
        Network::Host => "host",
        other => return Err(Error::unsupported(format_args!("the network {other}"))),
    };
    let own_ipc = if config.is_anchor { "shareable" } else { "private" };
    let memory = spec.memory.map(|limit| limit.bytes().cast_signed());
    let host_config = HostConfig {
        network_mode: joined(Namespace::Net).or_else(|| Some(network.to_owned())),
        ipc_mode: joined(Namespace::Ipc).or_else(|| Some(own_ipc.to_owned())),
        pid_mode: joined(Namespace::Pid),
        memory,
        memory_swap: memory,
        init: Some(spec.init),
        mounts: Some(spec.volumes.iter().map(mount).collect::<Result<_>>()?),
        auto_remove: Some(false),
        restart_policy: Some(RestartPolicy {
            name: Some(RestartPolicyNameEnum::NO),
            ..Default::default()
        }),
        ..Default::default()
    };
    Ok(ContainerCreateBody {
        image: Some(spec.image.clone()),
        hostname: config.hostname.clone(),
        entrypoint: spec.entrypoint.clone(),
        cmd: spec.command.clone(),
        env: Some(spec.env.iter().map(|(key, value)| format!("{key}={value}")).collect()),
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
