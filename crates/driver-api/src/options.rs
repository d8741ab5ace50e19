//! The options of the driver's calls. Start from `default()` and chain what differs.
//!
//! In JSON a time is text like `10s`, and what is not set is left out. An unknown key is refused,
//! since it may be a condition that the caller relies on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::{Time, is_default, span};
use crate::{Result, SandboxId, Selector, Signal, Timestamp};

/// Options of `start_with`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StartOptions {
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl StartOptions {
    setter!(if_id: Option<SandboxId>);
}

/// Options of `stop` and `restart`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct StopOptions {
    /// How long the workloads get between their stop signal and SIGKILL. The default is each one's `stop_grace`.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub grace: Option<Duration>,
    /// Why. It is stored with the exit.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl StopOptions {
    setter!(grace: Option<Duration>);
    setter!(reason: Option<impl Into<String>>);
    setter!(if_id: Option<SandboxId>);
}

/// Options of `kill`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct KillOptions {
    /// The signal. The default is SIGKILL.
    #[serde(skip_serializing_if = "is_default")]
    pub signal: Option<Signal>,
    /// The one container to signal. The default is every workload.
    #[serde(skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// Why. It is stored with the exit.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl KillOptions {
    setter!(signal: Option<Signal>);
    setter!(container: Option<impl Into<String>>);
    setter!(reason: Option<impl Into<String>>);
    setter!(if_id: Option<SandboxId>);
}

/// Options of `pause_with` and `resume_with`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct PauseOptions {
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl PauseOptions {
    setter!(if_id: Option<SandboxId>);
}

/// Options of `recover`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RecoverOptions {
    /// The grace period for what is still alive. The default is each one's `stop_grace`.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub grace: Option<Duration>,
    /// Why. It is stored with the exit.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// Act only if the status still has this revision, and keep its backoff count. Such a call
    /// never gives up the files of a container that no longer starts.
    #[serde(skip_serializing_if = "is_default")]
    pub if_revision: Option<u64>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl RecoverOptions {
    setter!(grace: Option<Duration>);
    setter!(reason: Option<impl Into<String>>);
    setter!(if_revision: Option<u64>);
    setter!(if_id: Option<SandboxId>);
}

/// Options of `replace`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ReplaceOptions {
    /// The grace period for the old containers. The default is each one's `stop_grace`.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub grace: Option<Duration>,
    /// Why. It is stored with the old run's exit.
    #[serde(skip_serializing_if = "is_default")]
    pub reason: Option<String>,
    /// How long the new containers get to become ready. The default is 60 s.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub ready_timeout: Option<Duration>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl ReplaceOptions {
    setter!(grace: Option<Duration>);
    setter!(reason: Option<impl Into<String>>);
    setter!(ready_timeout: Option<Duration>);
    setter!(if_id: Option<SandboxId>);
}

/// Options of `delete`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct DeleteOptions {
    /// The grace period for what is still alive. The default is none.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub grace: Option<Duration>,
    /// Also remove the volumes of its images, and the named volumes that this owner made, unless
    /// another sandbox uses them.
    #[serde(skip_serializing_if = "is_default")]
    pub volumes: bool,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl DeleteOptions {
    setter!(grace: Option<Duration>);
    setter!(volumes: bool);
    setter!(if_id: Option<SandboxId>);
}

/// Options of `finish_with`, `set_backoff_with` and `expire`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SupervisorOptions {
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl SupervisorOptions {
    setter!(if_id: Option<SandboxId>);
}

/// Options of `watch_with`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct WatchOptions {
    /// Only the sandbox with this name, whenever there is one. The default is every sandbox.
    #[serde(skip_serializing_if = "is_default")]
    pub name: Option<String>,
    /// Only the sandboxes whose labels match. The default is every sandbox.
    #[serde(skip_serializing_if = "is_default")]
    pub selector: Selector,
    /// Say that this is a supervisor's watch, for [`supervised`](crate::DriverInfo::supervised).
    #[serde(skip_serializing_if = "is_default")]
    pub supervising: bool,
}

impl WatchOptions {
    setter!(name: Option<impl Into<String>>);
    setter!(selector: Selector);
    setter!(supervising: bool);
}

/// Options of `list_with`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ListOptions {
    /// Only the sandboxes whose labels match. The default is every sandbox.
    #[serde(skip_serializing_if = "is_default")]
    pub selector: Selector,
}

impl ListOptions {
    setter!(selector: Selector);
}

/// Options of `renew`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct RenewOptions {
    /// How long from now it is to live. The default is its spec's `ttl`.
    #[serde(skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub ttl: Option<Duration>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl RenewOptions {
    setter!(ttl: Option<Duration>);
    setter!(if_id: Option<SandboxId>);

    /// Checks the options without a runtime.
    pub fn validate(&self) -> Result<()> {
        self.ttl.into_iter().try_for_each(|ttl| crate::spec::time_limit("ttl", ttl))
    }
}

/// Options of `label`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LabelOptions {
    /// The labels to add or change.
    #[serde(skip_serializing_if = "is_default")]
    pub set: BTreeMap<String, String>,
    /// The keys to remove. One that is not there is no error.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub remove: BTreeSet<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl LabelOptions {
    /// Adds to [`set`](field@Self::set).
    #[must_use]
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.set.insert(key.into(), value.into());
        self
    }

    /// Adds to [`remove`](field@Self::remove).
    #[must_use]
    pub fn remove(mut self, key: impl Into<String>) -> Self {
        self.remove.insert(key.into());
        self
    }

    setter!(if_id: Option<SandboxId>);

    /// What becomes of these labels. Fails if a spec could not have that. For drivers.
    pub fn applied_to(
        &self,
        labels: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>> {
        for (key, value) in &self.set {
            crate::spec::label(key, value)?;
            require!(!self.remove.contains(key), "the label {key:.64} is both set and removed");
        }
        let mut labels = labels.clone();
        labels.retain(|key, _| !self.remove.contains(key));
        labels.extend(self.set.clone());
        let (size, most) =
            (labels.iter().map(|(k, v)| k.len() + v.len()), crate::limits::SPEC_BYTES);
        require!(size.sum::<usize>() <= most, "the labels would be larger than {most} bytes");
        Ok(labels)
    }
}

/// Options of `gc`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GcOptions {
    /// Report the leftovers and remove nothing.
    #[serde(skip_serializing_if = "is_default")]
    pub dry_run: bool,
}

impl GcOptions {
    setter!(dry_run: bool);
}

/// Options of `logs`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct LogOptions {
    /// The container. The default is the first workload.
    #[serde(skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// Only this many of the last lines.
    #[serde(skip_serializing_if = "is_default")]
    pub tail: Option<u64>,
    /// Only what was written from this time on.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "Option<Time>")]
    pub since: Option<Timestamp>,
    /// Go on with new output until the container's task ends.
    #[serde(skip_serializing_if = "is_default")]
    pub follow: bool,
    /// Give each piece its [`time`](field@crate::Output::time).
    #[serde(skip_serializing_if = "is_default")]
    pub timestamps: bool,
}

impl LogOptions {
    setter!(container: Option<impl Into<String>>);
    setter!(tail: Option<u64>);
    setter!(since: Option<Timestamp>);
    setter!(follow: bool);
    setter!(timestamps: bool);
}

/// Options of `copy_in` and `copy_out`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct CopyOptions {
    /// The container. The default is the first workload.
    #[serde(skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// For `copy_out` of a link, pack what it leads to. For `copy_in`, put a top-level file that
    /// lands on a link where that leads.
    #[serde(skip_serializing_if = "is_default")]
    pub follow_link: bool,
    /// Copy with the rights of this `USER[:GROUP]`, who then owns what is copied in. It needs the
    /// [guest](crate::Capability::Guest), and a container that runs.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl CopyOptions {
    setter!(container: Option<impl Into<String>>);
    setter!(follow_link: bool);
    setter!(user: Option<impl Into<String>>);
    setter!(if_id: Option<SandboxId>);
}

/// Options of `dial_with`, `stats` and `snapshot`, and of the calls about detached commands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ContainerOptions {
    /// The container. The default is the first workload, and for `stats` every one that lives.
    #[serde(skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl ContainerOptions {
    setter!(container: Option<impl Into<String>>);
    setter!(if_id: Option<SandboxId>);
}
