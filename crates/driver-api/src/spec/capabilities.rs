//! The Linux capabilities that a container holds.

use std::collections::BTreeSet;

use super::ContainerSpec;
use crate::{Error, Result};

/// Every Linux capability, in the order of their bits.
const LINUX: [&str; 41] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "LINUX_IMMUTABLE",
    "NET_BIND_SERVICE",
    "NET_BROADCAST",
    "NET_ADMIN",
    "NET_RAW",
    "IPC_LOCK",
    "IPC_OWNER",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_CHROOT",
    "SYS_PTRACE",
    "SYS_PACCT",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_NICE",
    "SYS_RESOURCE",
    "SYS_TIME",
    "SYS_TTY_CONFIG",
    "MKNOD",
    "LEASE",
    "AUDIT_WRITE",
    "AUDIT_CONTROL",
    "SETFCAP",
    "MAC_OVERRIDE",
    "MAC_ADMIN",
    "SYSLOG",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
    "AUDIT_READ",
    "PERFMON",
    "BPF",
    "CHECKPOINT_RESTORE",
];

/// What Docker and Podman both grant by default, so that neither is loosened.
const DEFAULT: [&str; 11] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FOWNER",
    "FSETID",
    "KILL",
    "NET_BIND_SERVICE",
    "SETFCAP",
    "SETGID",
    "SETPCAP",
    "SETUID",
    "SYS_CHROOT",
];

/// The capabilities that a name stands for: one, or all.
pub(super) fn capabilities_named(name: &str) -> Result<&'static [&'static str]> {
    let upper = name.to_ascii_uppercase();
    let bare = upper.strip_prefix("CAP_").unwrap_or(&upper);
    match LINUX.iter().position(|known| *known == bare) {
        Some(bit) => Ok(&LINUX[bit..=bit]),
        None if bare == "ALL" => Ok(&LINUX),
        None => Err(Error::invalid(format!("{name:?} is not a Linux capability"))),
    }
}

impl ContainerSpec {
    /// The setting that takes away the filter on which `no_user_namespaces` rests, if one does.
    pub(super) fn opens_user_namespaces(&self) -> Option<&'static str> {
        self.seccomp.as_ref().map(|_| "seccomp").or(self.holds_any(&["CAP_SYS_ADMIN"]))
    }

    /// The first of these capabilities that it has.
    pub(super) fn holds_any(&self, names: &[&'static str]) -> Option<&'static str> {
        let held = |name: &&str| self.linux_capabilities().any(|(own, held)| held && own == *name);
        names
            .iter()
            .copied()
            .find(held)
            .map(|name| if self.privileged { "privileged" } else { name })
    }

    /// Each Linux capability in the order of their bits, named like `CAP_KILL`, and whether the
    /// container has it. One that is named in `cap_add` or `cap_drop` goes before an `ALL`.
    pub fn linux_capabilities(&self) -> impl Iterator<Item = (String, bool)> + use<> {
        let named = |names: &[String], all: bool| -> BTreeSet<&str> {
            let sets = names.iter().filter_map(|name| capabilities_named(name).ok());
            sets.filter(|set| all == (set.len() > 1)).flatten().copied().collect()
        };
        let layers = [
            (named(&self.cap_add, false), true),
            (named(&self.cap_drop, false), false),
            (named(&self.cap_add, true), true),
            (named(&self.cap_drop, true), false),
            (DEFAULT.into(), true),
        ];
        let privileged = self.privileged;
        LINUX.into_iter().map(move |name| {
            let rule = layers.iter().find(|(names, _)| names.contains(name));
            (format!("CAP_{name}"), privileged || rule.is_some_and(|(_, held)| *held))
        })
    }
}
