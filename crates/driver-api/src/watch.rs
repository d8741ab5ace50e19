//! What a watch yields.

use futures::stream::BoxStream;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Result, SandboxId, Status};

/// The stream that [`watch`](crate::SandboxDriver::watch) returns.
pub type EventStream = BoxStream<'static, Event>;

/// The stream that [`watch_with`](crate::SandboxDriver::watch_with) returns.
pub type WatchStream = BoxStream<'static, Result<Event>>;

/// One item of a watch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A sandbox's status, first or changed.
    #[non_exhaustive]
    Status {
        /// The whole status.
        status: Box<Status>,
    },
    /// Every sandbox has been reported once.
    Synced,
    /// A sandbox was deleted.
    Deleted(Deleted),
    /// In a watch with a selector: a sandbox's labels no longer match. It still exists.
    Unselected {
        /// Its name.
        name: String,
        /// Its id.
        id: SandboxId,
    },
    /// An event from a later release.
    #[serde(other)]
    Other,
}

impl Event {
    /// The name of the sandbox that it is about, if it is about one.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Status { status } => Some(&status.name),
            Self::Deleted(deleted) => Some(&deleted.name),
            Self::Unselected { name, .. } => Some(name),
            Self::Synced | Self::Other => None,
        }
    }
}

impl From<Status> for Event {
    fn from(status: Status) -> Self {
        Self::Status { status: Box::new(status) }
    }
}

/// A sandbox that no longer exists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Deleted {
    /// Its name, which is free again.
    pub name: String,
    /// Its id.
    pub id: SandboxId,
    /// In the answer to `delete`, the names of its images' volumes that were kept.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub kept_volumes: Vec<String>,
}

impl Deleted {
    /// Names a deleted sandbox.
    pub fn new(name: impl Into<String>, id: SandboxId) -> Self {
        Self { name: name.into(), id, kept_volumes: Vec::new() }
    }
}
