//! What a record keeps of one spec.

use std::time::Duration;

use sandbox_driver_api::{OnExpiry, RestartPolicy};
use serde::{Deserialize, Serialize};

/// The keys that a later release has written, which stay through every write.
pub(super) type Later = serde_json::Map<String, serde_json::Value>;

/// What a status and a stop need of one spec.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation {
    /// The name of its Secret, and of its NetworkPolicy.
    pub key: String,
    pub workloads: Vec<Workload>,
    pub restart: RestartPolicy,
    pub ttl: Option<Duration>,
    pub idle_timeout: Option<Duration>,
    pub on_expiry: OnExpiry,
    /// Whether its workloads have the guest, and whether the spec insists on that.
    pub has_guest: bool,
    pub needs_guest: bool,
    pub shares_pid: bool,
    pub has_address: bool,
    pub has_policy: bool,
    pub volumes: Vec<String>,
    #[serde(flatten)]
    pub later: Later,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Workload {
    pub name: String,
    /// Its name in the Pod.
    pub container: String,
    pub image: String,
    pub grace: Duration,
    pub has_readiness: bool,
    pub has_liveness: bool,
    pub is_privileged: bool,
    /// A user that the spec gives by name, until its ids have been looked up in the image.
    pub unknown_user: Option<String>,
    /// The user and the group that were found.
    pub ids: Option<(u32, u32)>,
    #[serde(flatten)]
    pub later: Later,
}

impl Generation {
    pub(crate) fn needs_lookup(&self) -> bool {
        self.workloads.iter().any(|workload| workload.unknown_user.is_some())
    }

    /// A Pod has one grace period, so its workloads all get the longest.
    pub(crate) fn grace(&self) -> Duration {
        self.workloads.iter().map(|workload| workload.grace).max().unwrap_or_default()
    }
}
