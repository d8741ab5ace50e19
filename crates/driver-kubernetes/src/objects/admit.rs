//! Taking a spec in: refusing, by name, what a Pod cannot honour.

use std::collections::BTreeSet;
use std::time::Duration;

use sandbox_driver_api::{
    Check, ContainerSpec, Egress, Error, Mount, Namespace, Network, Result, SandboxSpec, Seccomp,
    Signal,
};

use super::guest::GuestParts;
use super::mounts::{has_owners, is_private, needs_group};
use super::names::{container_name, is_domain, is_label};
use super::secret::spec_data;
use super::security::Identity;
use crate::KubernetesOptions;
use crate::model::{Generation, Workload};

const DEFAULT_GRACE: Duration = Duration::from_secs(10);
/// Labels are in the record, which every write sends whole.
const LABELS_BYTES: usize = 128 << 10;
const MOST_SERVERS: usize = 3;
const MOST_DOMAINS: usize = 32;
const LARGEST_ID: u32 = i32::MAX.cast_unsigned();

/// The fields that a Pod honours. A field that is new in the spec is refused until it is here.
const FIELDS: &str = "anchor apparmor cap_add cap_drop command cpus dns dns_search egress egress_allow
    entrypoint env extra_hosts files guest hostname idle_timeout init labels liveness memory network
    no_new_privileges no_user_namespaces on_expiry pod privileged profile pull read_only readiness
    restart runtime seccomp stop_grace stop_signal tmpfs tmpfs.gid tmpfs.uid ttl tty user volumes workdir";

const NOT_ENFORCED: &str = "a cluster may accept a NetworkPolicy and enforce nothing. If this one \
                            enforces it, add policies=enforced to the URL";

fn refuse<T>(what: impl std::fmt::Display, why: &str) -> Result<T> {
    Err(Error::unsupported(format_args!("{what} on Kubernetes: {why}")))
}

/// The spec as it is stored, and what a record keeps of it. `spec` is valid, and names no file.
pub(crate) fn admit(
    spec: SandboxSpec,
    options: &KubernetesOptions,
) -> Result<(SandboxSpec, Generation)> {
    let spec = with_profile(spec, options)?;
    for field in spec.fields_in_use() {
        let why = match field {
            _ if FIELDS.split_whitespace().any(|known| known == field) => continue,
            "ports" => "reach a port with `dial`, or at the Pod's address",
            "pids" => "only a kubelet's podPidsLimit limits them",
            "log_size" => "only a kubelet's containerLogMaxSize limits it",
            _ => "a Pod has no such setting",
        };
        return refuse(format_args!("the field `{field}`"), why);
    }
    check_labels(spec.labels.iter())?;
    network(&spec, options)?;
    let shares_pid = namespaces(&spec)?;
    let has_guest = spec.guest != Some(false) && GuestParts::get().is_some();
    if spec.guest == Some(true) && !has_guest {
        return refuse("`guest`", "this build has none");
    }
    spec.containers.iter().try_for_each(|own| container(own, has_guest, shares_pid))?;
    let has_group = spec
        .containers
        .iter()
        .any(|own| needs_group(own, Identity::of(own.user.as_deref()).unwrap_or_default()));
    if has_group && !has_guest && spec.containers.iter().flat_map(|own| &own.files).any(is_private)
    {
        let why = "a `user` with a writable volume would make them readable for its group";
        return refuse("private `files` without the guest", why);
    }
    names(&spec)?;
    spec_data(&spec)?;

    let volumes =
        spec.containers.iter().flat_map(|own| &own.volumes).filter_map(Mount::volume_name);
    let generation = Generation {
        key: format!("sandbox-spec-{}", uuid::Uuid::new_v4().simple()),
        workloads: spec.containers.iter().map(workload).collect(),
        restart: spec.restart,
        ttl: spec.ttl,
        idle_timeout: spec.idle_timeout,
        on_expiry: spec.on_expiry,
        has_guest,
        needs_guest: spec.guest == Some(true),
        shares_pid,
        has_address: spec.network == Network::Bridge,
        has_policy: spec.network == Network::None || spec.effective_egress() != Egress::All,
        volumes: volumes.map(String::from).collect::<BTreeSet<_>>().into_iter().collect(),
        ..Generation::default()
    };
    Ok((spec, generation))
}

pub(crate) fn check_labels<'a>(
    labels: impl Iterator<Item = (&'a String, &'a String)>,
) -> Result<()> {
    match labels.map(|(key, value)| key.len() + value.len()).sum() {
        ..=LABELS_BYTES => Ok(()),
        _ => Err(Error::invalid(format!(
            "on Kubernetes, `labels` hold at most {LABELS_BYTES} bytes"
        ))),
    }
}

/// A profile's limits on pids and on the log are the node's own here, so they stay unset.
fn with_profile(spec: SandboxSpec, options: &KubernetesOptions) -> Result<SandboxSpec> {
    let own: Vec<_> = spec.containers.iter().map(|own| (own.pids, own.log_size)).collect();
    let mut spec = spec.with_profile_applied();
    for (container, own) in spec.containers.iter_mut().zip(own) {
        if container.pids != own.0 && !options.policies_enforced {
            let why = "only a kubelet's podPidsLimit limits them. If this cluster sets one, and \
                       enforces NetworkPolicy, add policies=enforced to the URL";
            return refuse("the `profile`'s limit on `pids`", why);
        }
        (container.pids, container.log_size) = own;
    }
    Ok(spec)
}

fn network(spec: &SandboxSpec, options: &KubernetesOptions) -> Result<()> {
    match (&spec.network, &spec.hostname) {
        (Network::None, _) if !options.policies_enforced => refuse(
            "the `network` none",
            &format!("{NOT_ENFORCED}. The network bridge is the Pod network"),
        ),
        (Network::Bridge, _)
            if spec.effective_egress() != Egress::All && !options.policies_enforced =>
        {
            refuse("`egress`", NOT_ENFORCED)
        }
        (Network::Host, Some(_)) => {
            refuse("a `hostname` with the network host", "it has the node's")
        }
        (_, Some(name)) if !is_label(name) => refuse(
            format_args!("the `hostname` {name:?}"),
            "use lower-case letters, digits and '-'",
        ),
        (Network::None | Network::Bridge | Network::Host, _) => Ok(()),
        (named, _) => {
            refuse(format_args!("the `network` {named}"), "use bridge, which is the Pod network")
        }
    }
}

fn names(spec: &SandboxSpec) -> Result<()> {
    let odd_host = spec.extra_hosts.keys().find(|name| !is_domain(&name.to_ascii_lowercase()));
    if spec.dns.len() > MOST_SERVERS {
        refuse(format_args!("more than {MOST_SERVERS} `dns` servers"), "a Pod takes no more")
    } else if spec.dns_search.len() > MOST_DOMAINS {
        refuse(format_args!("more than {MOST_DOMAINS} `dns_search` domains"), "a Pod takes no more")
    } else if let Some(name) = odd_host {
        refuse(format_args!("{name:?} in `extra_hosts`"), "use letters, digits, '-' and '.'")
    } else if let Some(name) = spec.runtime.as_ref().filter(|name| !is_domain(name)) {
        refuse(format_args!("the `runtime` {name:?}"), "no RuntimeClass can have that name")
    } else {
        Ok(())
    }
}

/// Whether the Pod shares its pid namespace. Its pause process is then the init.
fn namespaces(spec: &SandboxSpec) -> Result<bool> {
    let (anchor, is_alone) =
        (spec.effective_anchor().unwrap_or_default(), spec.containers.len() == 1);
    let has_init = spec.containers.iter().any(|own| own.init);
    if anchor.image.is_some() {
        refuse("`anchor.image`", "the node chooses the pause image")
    } else if !is_alone
        && ![Namespace::Net, Namespace::Ipc].iter().all(|own| anchor.share.contains(own))
    {
        refuse("an `anchor.share` without net and ipc", "a Pod's containers always share them")
    } else if !is_alone && has_init {
        refuse("`init` with several containers", "add pid to `anchor.share`, or set `init = false`")
    } else {
        Ok(has_init || anchor.share.contains(&Namespace::Pid))
    }
}

fn container(spec: &ContainerSpec, has_guest: bool, shares_pid: bool) -> Result<()> {
    if spec.volumes.iter().any(|mount| mount.volume_name().is_none()) {
        return refuse(
            "a bind mount in `volumes`",
            "a Pod may run on any node, so use a named volume",
        );
    } else if spec.tmpfs.iter().any(|tmpfs| tmpfs.noexec) {
        return refuse("`tmpfs.noexec`", "an emptyDir takes no mount options");
    } else if matches!(spec.seccomp, Some(Seccomp::Profile(_))) {
        return refuse("a `seccomp` profile", "the file would have to be on each node");
    } else if spec.stop_signal == Some(Signal::KILL) && !shares_pid {
        return refuse("the `stop_signal` SIGKILL without `init`", "only the kubelet can send it");
    } else if spec.privileged && spec.no_new_privileges {
        return refuse("`no_new_privileges` with `privileged`", "a Pod takes only one of them");
    }
    let user = Identity::of(spec.user.as_deref());
    if user.is_some_and(|user| user.uid.max(user.gid) > Some(LARGEST_ID)) {
        return refuse(format_args!("a `user` above {LARGEST_ID}"), "a Pod takes no larger id");
    }
    if let Some(name) = spec.env.keys().find(|name| !name.bytes().all(|c| matches!(c, b' '..=b'~')))
    {
        return refuse(format_args!("the name {name:?} in `env`"), "use printable ASCII");
    }
    let mut probes = spec.readiness.iter().chain(&spec.liveness);
    let needs = [
        (spec.stop_signal.is_some(), "`stop_signal`"),
        (user.is_none(), "a `user` by name"),
        (has_owners(spec), "the owner or mode of `files` or `tmpfs`"),
        (probes.any(|probe| !matches!(probe.check, Check::Exec(_))), "a TCP or HTTP probe"),
    ];
    match needs.into_iter().find(|(is_used, _)| *is_used && !has_guest) {
        Some((_, what)) => {
            refuse(format_args!("{what} without the guest"), "the API has no such thing")
        }
        None => Ok(()),
    }
}

fn workload(spec: &ContainerSpec) -> Workload {
    Workload {
        name: spec.name.clone(),
        container: container_name(&spec.name),
        image: spec.image.clone(),
        grace: spec.stop_grace.unwrap_or(DEFAULT_GRACE),
        has_readiness: spec.readiness.is_some(),
        has_liveness: spec.liveness.is_some(),
        is_privileged: spec.privileged,
        unknown_user: spec.user.clone().filter(|user| Identity::of(Some(user)).is_none()),
        ..Workload::default()
    }
}
