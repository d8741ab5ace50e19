//! A container's user and confinement.

use k8s_openapi::api::core::v1::{AppArmorProfile, Capabilities, SeccompProfile, SecurityContext};
use sandbox_driver_api::{ContainerSpec, Seccomp};

use crate::model::Workload;

/// A user in numbers, which is all that a Pod takes. What is unset is the image's.
#[derive(Clone, Copy, Default)]
pub(super) struct Identity {
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

impl Identity {
    /// `None` if it has a name that must be looked up.
    pub(super) fn of(user: Option<&str>) -> Option<Self> {
        let Some(user) = user else { return Some(Self::default()) };
        let mut ids =
            user.split(':').map(|id| if id == "root" { Some(0) } else { id.parse().ok() });
        let (uid, gid) = (ids.next()??, ids.next().map_or(Some(None), |gid| gid.map(Some))?);
        Some(Self { uid: Some(uid), gid })
    }

    /// A name without a group leaves that to the runtime, which also gives the user's other groups.
    pub(super) fn of_workload(spec: &ContainerSpec, workload: &Workload) -> Self {
        let has_group = spec.user.as_ref().is_some_and(|user| user.contains(':'));
        let found =
            workload.ids.map(|(uid, gid)| Self { uid: Some(uid), gid: has_group.then_some(gid) });
        found.or(Self::of(spec.user.as_deref())).unwrap_or_default()
    }
}

pub(super) fn of_workload(spec: &ContainerSpec, user: Identity) -> SecurityContext {
    let held = spec.linux_capabilities().filter(|(_, is_held)| *is_held);
    let held = held.map(|(name, _)| name.trim_start_matches("CAP_").to_owned());
    let mut context = confined(user, held.collect());
    context.read_only_root_filesystem = Some(spec.read_only);
    context.allow_privilege_escalation = spec.no_new_privileges.then_some(false);
    if spec.privileged {
        (context.privileged, context.capabilities) = (Some(true), None);
    }
    if spec.privileged || spec.seccomp == Some(Seccomp::Unconfined) {
        context.seccomp_profile = Some(filter("Unconfined"));
    }
    context.app_armor_profile = spec.apparmor.as_ref().map(|name| match &**name {
        "unconfined" => AppArmorProfile { type_: "Unconfined".to_owned(), localhost_profile: None },
        _ => {
            AppArmorProfile { type_: "Localhost".to_owned(), localhost_profile: Some(name.clone()) }
        }
    });
    context
}

/// A container with just these capabilities, under the runtime's own filter. That also keeps one
/// without `SYS_ADMIN` from making user namespaces.
pub(super) fn confined(user: Identity, capabilities: Vec<String>) -> SecurityContext {
    SecurityContext {
        run_as_user: user.uid.map(i64::from),
        run_as_group: user.gid.map(i64::from),
        run_as_non_root: user.uid.filter(|uid| *uid > 0).map(|_| true),
        capabilities: Some(Capabilities {
            add: Some(capabilities),
            drop: Some(vec!["ALL".to_owned()]),
        }),
        seccomp_profile: Some(filter("RuntimeDefault")),
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        ..SecurityContext::default()
    }
}

fn filter(kind: &str) -> SeccompProfile {
    SeccompProfile { type_: kind.to_owned(), localhost_profile: None }
}
