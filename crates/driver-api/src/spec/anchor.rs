//! The container that holds the namespaces which workloads share.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The pause container that holds the namespaces which the workloads share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct AnchorSpec {
    /// An image whose own command waits for ever. The default is the driver's anchor image.
    pub image: Option<String>,
    /// What the workloads share. The default is net and ipc.
    #[schemars(with = "Vec<Namespace>")]
    pub share: BTreeSet<Namespace>,
}

impl Default for AnchorSpec {
    fn default() -> Self {
        Self { image: None, share: BTreeSet::from([Namespace::Net, Namespace::Ipc]) }
    }
}

impl AnchorSpec {
    /// The anchor's name among a sandbox's containers. No workload may have it.
    pub const NAME: &'static str = "anchor";

    /// Sets the image.
    #[must_use]
    pub fn image(mut self, image: impl Into<String>) -> Self {
        self.image = Some(image.into());
        self
    }

    /// Sets what the workloads share.
    #[must_use]
    pub fn share(mut self, share: impl IntoIterator<Item = Namespace>) -> Self {
        self.share = share.into_iter().collect();
        self
    }
}

words! {
    /// A namespace that workloads can share through the anchor.
    Namespace("a namespace") {
        /// Interfaces and ports.
        Net = "net",
        /// System V IPC, message queues and `/dev/shm`.
        Ipc = "ipc",
        /// Processes. The anchor's death then kills every workload.
        Pid = "pid",
    }
}
