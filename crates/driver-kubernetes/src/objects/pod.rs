//! The Pod of one attempt.

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{
    Container, EnvVar, EnvVarSource, ExecAction, HostAlias, Lifecycle, LifecycleHandler,
    LocalObjectReference, Pod, PodDNSConfig, PodSchedulingGate, PodSecurityContext, PodSpec,
    ResourceRequirements, SecretKeySelector, Sysctl, Toleration,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use sandbox_driver_api::{
    ByteSize, ContainerSpec, Cpus, Network, PodSettings, PullPolicy, SandboxSpec,
};
use sandbox_driver_guest::protocol::tools;

use super::guest::GUEST_PROGRAM;
use super::mounts::{Mounts, needs_group, quantity};
use super::names::{GENERATION_LABEL, Part, SETUP, plain};
use super::record::Stored;
use super::secret::env_key;
use super::security::{self, Identity};
use crate::model::{Attempt, GATE, Generation, Workload};

const TERMINATION_LOG: &str = "/dev/termination-log";
const NOBODY: Identity = Identity { uid: Some(65_534), gid: Some(65_534) };

/// A grace period as a Pod takes it. It is never 0, which would remove the Pod while it still runs.
pub(crate) fn grace_seconds(grace: Duration) -> u64 {
    (grace.as_millis().div_ceil(1000) as u64).max(1)
}

/// `defaults` are the driver's own settings.
pub(crate) fn pod(
    owner: &Stored,
    attempt: &Attempt,
    spec: &SandboxSpec,
    defaults: &PodSettings,
) -> Pod {
    let (generation, settings) = (&attempt.generation, merged(&spec.pod, defaults));
    let workloads = || spec.containers.iter().zip(&generation.workloads);
    let group = workloads().find_map(|(own, workload)| {
        let user = Identity::of_workload(own, workload);
        workload.ids.map(|ids| ids.1).or(user.gid).or(user.uid).filter(|_| needs_group(own, user))
    });
    let mut mounts = Mounts::new(generation, group.is_some());
    let base = |(own, workload): (&ContainerSpec, &Workload)| Container {
        name: workload.container.clone(),
        image: Some(own.image.clone()),
        image_pull_policy: Some(pull_policy(spec.pull).to_owned()),
        resources: Some(resources(own, &settings)),
        ..Container::default()
    };
    let mut containers = Vec::new();
    for (place, (own, workload)) in workloads().enumerate() {
        let base = base((own, workload));
        match &workload.unknown_user {
            Some(user) => {
                let lookup =
                    tool(base, &mut mounts, [tools::USER, user, TERMINATION_LOG].map(String::from));
                containers.push(Container {
                    security_context: Some(security::confined(NOBODY, Vec::new())),
                    ..lookup
                });
            }
            None if attempt.is_lookup => {}
            None => containers.push(Container {
                volume_mounts: Some(mounts.of_workload(place, own)),
                security_context: Some(security::of_workload(
                    own,
                    Identity::of_workload(own, workload),
                )),
                ..process(base, place, own, generation)
            }),
        }
    }
    let (places, entries) = std::mem::take(&mut mounts.setup);
    let setup = workloads().next().filter(|_| !entries.is_empty()).map(|first| {
        let mut setup =
            tool(base(first), &mut mounts, [tools::PLACE.to_owned()].into_iter().chain(entries));
        let rights = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"].map(String::from).to_vec();
        setup.security_context =
            Some(security::confined(Identity { uid: Some(0), gid: Some(0) }, rights));
        setup.volume_mounts.get_or_insert_default().extend(places);
        vec![Container { name: SETUP.to_owned(), ..setup }]
    });

    let mut pod = PodSpec {
        containers,
        init_containers: setup,
        volumes: Some(mounts.into_volumes()),
        restart_policy: Some("Never".to_owned()),
        scheduling_gates: Some(vec![PodSchedulingGate { name: GATE.to_owned() }]),
        termination_grace_period_seconds: Some(grace_seconds(generation.grace()).cast_signed()),
        share_process_namespace: Some(generation.shares_pid),
        runtime_class_name: spec.runtime.clone(),
        enable_service_links: Some(false),
        security_context: Some(PodSecurityContext {
            fs_group: group.map(i64::from),
            fs_group_change_policy: group.map(|_| "OnRootMismatch".to_owned()),
            ..PodSecurityContext::default()
        }),
        ..placement(settings)
    };
    network(&mut pod, spec);
    let mut metadata = owner.dependent(Part::Pod, &attempt.pod);
    // A spec's labels stay off it: with them a tenant could join a Service, or slip out of a policy.
    metadata
        .labels
        .get_or_insert_default()
        .insert(GENERATION_LABEL.to_owned(), generation.key.clone());
    Pod { metadata, spec: Some(pod), status: None }
}

fn merged(own: &PodSettings, defaults: &PodSettings) -> PodSettings {
    let mut all = defaults.clone();
    all.node_selector.extend(own.node_selector.clone());
    all.tolerations.extend(own.tolerations.clone());
    all.pull_secrets.extend(own.pull_secrets.clone());
    all.cpu_request = own.cpu_request.or(all.cpu_request);
    all.memory_request = own.memory_request.or(all.memory_request);
    all.priority_class = own.priority_class.clone().or(all.priority_class);
    all.service_account = own.service_account.clone().or(all.service_account);
    all.mount_token |= own.mount_token;
    all
}

fn placement(settings: PodSettings) -> PodSpec {
    let toleration = |own: sandbox_driver_api::Toleration| Toleration {
        operator: Some(if own.value.is_some() { "Equal" } else { "Exists" }.to_owned()),
        key: Some(own.key),
        value: own.value,
        effect: own.effect,
        toleration_seconds: own.seconds.map(i64::from),
    };
    let secrets = settings.pull_secrets.into_iter().map(|name| LocalObjectReference { name });
    PodSpec {
        node_selector: Some(settings.node_selector),
        tolerations: Some(settings.tolerations.into_iter().map(toleration).collect()),
        priority_class_name: settings.priority_class,
        service_account_name: settings.service_account,
        automount_service_account_token: Some(settings.mount_token),
        image_pull_secrets: Some(secrets.collect()),
        ..PodSpec::default()
    }
}

fn network(pod: &mut PodSpec, spec: &SandboxSpec) {
    if spec.network == Network::Host {
        pod.host_network = Some(true);
    } else {
        pod.hostname = Some(spec.hostname.clone().unwrap_or_else(|| plain(&spec.name, 63)));
        let low_ports = Sysctl {
            name: "net.ipv4.ip_unprivileged_port_start".to_owned(),
            value: "0".to_owned(),
        };
        pod.security_context.get_or_insert_default().sysctls = Some(vec![low_ports]);
    }
    let alias = |(name, address): (&String, &std::net::IpAddr)| HostAlias {
        ip: address.to_string(),
        hostnames: Some(vec![name.to_ascii_lowercase()]),
    };
    pod.host_aliases = Some(spec.extra_hosts.iter().map(alias).collect());
    pod.dns_policy = (!spec.dns.is_empty()).then(|| "None".to_owned());
    pod.dns_config = Some(PodDNSConfig {
        nameservers: Some(spec.dns.iter().map(ToString::to_string).collect()),
        searches: Some(spec.dns_search.iter().map(|domain| domain.to_ascii_lowercase()).collect()),
        options: None,
    });
}

const fn pull_policy(policy: PullPolicy) -> &'static str {
    match policy {
        PullPolicy::Always => "Always",
        PullPolicy::Never => "Never",
        _ => "IfNotPresent",
    }
}

fn resources(spec: &ContainerSpec, settings: &PodSettings) -> ResourceRequirements {
    let amounts = |cpus: Option<Cpus>, memory: Option<ByteSize>| -> BTreeMap<_, _> {
        let cpus = cpus.map(|cpus| ("cpu".to_owned(), Quantity(format!("{}m", cpus.millis()))));
        cpus.into_iter().chain(memory.map(|size| ("memory".to_owned(), quantity(size)))).collect()
    };
    // One request stands for every workload, and none may be above its own limit.
    let cpus =
        settings.cpu_request.map(|wanted| spec.cpus.map_or(wanted, |limit| limit.min(wanted)));
    let memory =
        settings.memory_request.map(|wanted| spec.memory.map_or(wanted, |limit| limit.min(wanted)));
    let (limits, requests) = (Some(amounts(spec.cpus, spec.memory)), Some(amounts(cpus, memory)));
    ResourceRequirements { limits, requests, claims: None }
}

/// The kubelet would put a variable's value in place of `$(NAME)`, and one `$` in place of two.
fn literal(words: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    words.into_iter().map(|word| word.as_ref().replace('$', "$$")).collect()
}

/// A container of a workload's image that runs one of the guest's tools.
fn tool(
    base: Container,
    mounts: &mut Mounts<'_>,
    arguments: impl IntoIterator<Item = String>,
) -> Container {
    Container {
        command: Some(vec![GUEST_PROGRAM.to_owned()]),
        args: Some(literal(arguments)),
        volume_mounts: Some(Vec::from_iter(mounts.guest())),
        working_dir: Some("/".to_owned()),
        termination_message_policy: Some("FallbackToLogsOnError".to_owned()),
        ..base
    }
}

fn process(
    base: Container,
    place: usize,
    spec: &ContainerSpec,
    generation: &Generation,
) -> Container {
    let variable = |(number, name): (usize, &String)| {
        let secret = SecretKeySelector {
            name: generation.key.clone(),
            key: env_key(place, number),
            optional: None,
        };
        let source = EnvVarSource { secret_key_ref: Some(secret), ..EnvVarSource::default() };
        EnvVar { name: name.clone(), value: None, value_from: Some(source) }
    };
    // The field for it is behind a feature gate, and is dropped in silence while that is off.
    let stop = spec.stop_signal.map(|signal| {
        let pids = if generation.shares_pid { tools::SHARED } else { tools::ALONE };
        let command =
            [GUEST_PROGRAM, tools::STOP, &signal.number().to_string(), pids].map(String::from);
        let exec = Some(ExecAction { command: Some(command.into()) });
        Lifecycle {
            pre_stop: Some(LifecycleHandler { exec, ..LifecycleHandler::default() }),
            ..Lifecycle::default()
        }
    });
    Container {
        command: spec.entrypoint.as_ref().map(literal),
        args: spec.command.as_ref().map(literal),
        env: Some(spec.env.keys().enumerate().map(variable).collect()),
        working_dir: spec.workdir.clone(),
        tty: Some(spec.tty),
        lifecycle: stop,
        ..base
    }
}
