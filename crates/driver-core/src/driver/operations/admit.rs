//! Taking a spec in: refusing what cannot be honoured here, and reading the files that it names.

use sandbox_driver_api::{Capability, Check, Error, PullPolicy, Result, SandboxSpec};

use super::parts::Parts;
use super::resources::{is_guest_volume, volumes_of};
use crate::model::Generation;

/// The fields that the driver honours by itself, on any backend.
const OWN_FIELDS: [&str; 14] = [
    "egress",
    "egress_allow",
    "env_files",
    "guest",
    "idle_timeout",
    "labels",
    "liveness",
    "on_expiry",
    "profile",
    "pull",
    "readiness",
    "restart",
    "stop_grace",
    "ttl",
];

/// The spec as it is stored: valid, with its profile applied, and with no reference left to a file of the driver's.
pub(super) async fn admit(parts: &Parts, mut spec: SandboxSpec) -> Result<SandboxSpec> {
    spec.validate()?;
    let applied = spec.clone().with_profile_applied();
    refuse_unsupported(parts, &applied)?;
    if Generation::needs_egress_rules(&applied) && !parts.link.is_simulated() {
        parts.link.firewall_host().await?;
    }
    if let Some(name) = volumes_of(&spec).into_iter().find(|name| is_guest_volume(name)) {
        return Err(Error::invalid(format!(
            "the volume {name} holds the guest, and is the driver's"
        )));
    }
    spec.inline_files(tokio::fs::File::open, |key| std::env::var(key).ok()).await?;
    spec.validate()?;
    // Only now, so that a `HOME` from an env file wins.
    Ok(spec.with_profile_applied())
}

fn refuse_unsupported(parts: &Parts, spec: &SandboxSpec) -> Result<()> {
    for field in spec.fields_in_use() {
        let what = format!("the field `{field}`");
        match field {
            "files" => parts.link.require(Capability::Copy, &what)?,
            "volumes" => parts.link.require(Capability::Volumes, &what)?,
            _ if OWN_FIELDS.contains(&field) || parts.link.backend().fields().contains(&field) => {}
            _ => return Err(Error::unsupported(what)),
        }
    }
    if spec.network.is_bridged() {
        parts
            .link
            .require(Capability::Networks, &format!("the `network` {} here", spec.network))?;
    }
    if spec.pull == PullPolicy::Always {
        parts.link.require(Capability::Images, "the field `pull`")?;
    }
    let foreign = || {
        (!parts.link.runs_on_host_kernel(spec)).then(|| match spec.runtime {
            Some(_) => "its `runtime` has a kernel of its own".to_owned(),
            None => "the daemon's default `runtime` has a kernel of its own".to_owned(),
        })
    };
    for container in &spec.containers {
        let has_guest = parts.link.gives_guest(spec, container);
        if spec.guest == Some(true) && !has_guest {
            return Err(Error::unsupported(format_args!("`guest` for {} here", container.name)));
        }
        for (field, probe) in
            [("readiness", &container.readiness), ("liveness", &container.liveness)]
        {
            match (
                probe.as_ref().map(|probe| &probe.check),
                parts.link.cannot_dial().or_else(foreign),
            ) {
                (Some(Check::Exec(_)), _) => {
                    parts.link.require(Capability::Exec, &format!("`{field}.exec`"))?
                }
                (Some(_), Some(why)) if !has_guest => {
                    return Err(Error::unsupported(format_args!(
                        "a TCP or HTTP `{field}` probe here without the guest: {why}"
                    )));
                }
                _ => {}
            }
        }
    }
    Ok(())
}
