//! The names and labels of objects. Kubernetes takes fewer characters in them than a spec does.

use std::collections::BTreeMap;

use sandbox_driver_api::SandboxId;
use sha2::{Digest, Sha256};

/// The label that marks an object as a driver's, and says what it is.
pub(super) const PART_LABEL: &str = "sandbox-driver.part";
pub(super) const ID_LABEL: &str = "sandbox-driver.id";
/// The label by which a NetworkPolicy selects its Pods.
pub(super) const GENERATION_LABEL: &str = "sandbox-driver.generation";
/// The init container that gives files and folders their owners.
pub(super) const SETUP: &str = "sandbox-setup";

const LONGEST_LABEL: usize = 63;
const LONGEST_DOMAIN: usize = 253;
const DIGEST: usize = 24;

#[derive(Clone, Copy)]
pub(crate) enum Part {
    Record,
    Spec,
    Pod,
    Policy,
    Log,
    Volume,
    Guest,
}

impl Part {
    pub(super) const fn as_str(self) -> &'static str {
        match self {
            Self::Record => "record",
            Self::Spec => "spec",
            Self::Pod => "pod",
            Self::Policy => "policy",
            Self::Log => "log",
            Self::Volume => "volume",
            Self::Guest => "guest",
        }
    }

    /// Selects every object of this kind.
    pub(crate) fn selector(self) -> String {
        format!("{PART_LABEL}={}", self.as_str())
    }

    /// Selects those of one sandbox.
    pub(crate) fn selector_of(self, id: &SandboxId) -> String {
        format!("{},{ID_LABEL}={id}", self.selector())
    }

    pub(super) fn labels(self, id: Option<&SandboxId>) -> BTreeMap<String, String> {
        let own = [("app.kubernetes.io/managed-by", "sandbox-driver"), (PART_LABEL, self.as_str())];
        let all = own.into_iter().chain(id.map(|id| (ID_LABEL, id.as_str())));
        all.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
    }
}

/// As much of a name as a DNS label of this length can hold.
pub(super) fn plain(name: &str, longest: usize) -> String {
    let fitted = name.to_ascii_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    fitted[..fitted.len().min(longest)].trim_matches('-').to_owned()
}

pub(super) fn is_label(name: &str) -> bool {
    !name.is_empty() && plain(name, LONGEST_LABEL) == name
}

pub(super) fn digest(bytes: impl AsRef<[u8]>, length: usize) -> String {
    hex::encode(Sha256::digest(bytes))[..length].to_owned()
}

/// A name that is a DNS label stands as it is. Any other gets a digest, after a dot, which keeps it
/// apart from all of those.
fn unique(name: &str) -> String {
    if is_label(name) {
        name.to_owned()
    } else {
        format!("x{}.{}", plain(name, 40), digest(name, DIGEST))
    }
}

pub(crate) fn record_name(sandbox: &str) -> String {
    format!("sandbox-{}", unique(sandbox))
}

pub(super) fn is_domain(name: &str) -> bool {
    name.len() <= LONGEST_DOMAIN && name.split('.').all(is_label)
}

/// A claim that somebody else has made goes by its own name, which may have dots. A name that looks
/// like one with a digest does not, or it would reach the claim of another volume.
pub(crate) fn claim_name(volume: &str) -> String {
    let has_digest = volume.split_once('.').is_some_and(|(first, rest)| {
        first.starts_with('x') && rest.len() == DIGEST && hex::decode(rest).is_ok()
    });
    if is_domain(volume) && !has_digest { volume.to_owned() } else { unique(volume) }
}

pub(crate) fn pod_name(sandbox: &str, id: &SandboxId, attempt: u64) -> String {
    format!("{}-{}-{attempt}", plain(sandbox, 32), digest(id.as_str(), 8))
}

pub(crate) fn log_name(id: &SandboxId) -> String {
    format!("sandbox-log-{}", digest(id.as_str(), DIGEST))
}

pub(super) fn container_name(workload: &str) -> String {
    let own = || format!("{}-{}", plain(workload, 40), digest(workload, 12));
    if is_label(workload) && workload != SETUP { workload.to_owned() } else { own() }
}
