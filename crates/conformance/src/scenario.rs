//! The description of one scenario.

use anyhow::Result;
use futures::future::BoxFuture;

use crate::Reach;
use crate::fixture::Fixture;

/// One fault or feature, and the right answer to it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Scenario {
    /// Its name in reports and filters.
    pub name: &'static str,
    /// Its group.
    pub group: Group,
    /// The fault and the right answer, in one line.
    pub description: &'static str,
    /// Whether the kernel witness bears on it, so that it is worth running both with and without.
    pub involves_witness: bool,
    /// How much it disturbs.
    pub reach: Reach,
    pub(crate) variant: Variant,
    pub(crate) body: for<'a> fn(&'a mut Fixture) -> BoxFuture<'a, Result<()>>,
}

/// What a scenario runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Variant {
    Usual,
    /// The harness's realistic image.
    Realistic,
    /// A driver behind the link, which cannot tell that it shares the runtime's host.
    Proxied,
    /// Sandboxes with `guest = false`.
    Plain,
}

/// What a scenario is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Group {
    /// Starting, stopping, and the deaths that gateways meet every day.
    Lifecycle,
    /// Naming the true cause where the runtime does not.
    Provenance,
    /// Bringing a sandbox back, and touching nothing else.
    Recovery,
    /// The effect of a spec's fields, as the container sees it.
    Spec,
    /// Networks, names and published ports.
    Network,
    /// Exec, logs and copying.
    Streams,
    /// Pulling and inspecting images.
    Images,
    /// Evictions, nodes and the API server, for a driver on a cluster.
    Cluster,
}

impl Group {
    /// The group's name in filters.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Lifecycle => "lifecycle",
            Self::Provenance => "provenance",
            Self::Recovery => "recovery",
            Self::Spec => "spec",
            Self::Network => "network",
            Self::Streams => "streams",
            Self::Images => "images",
            Self::Cluster => "cluster",
        }
    }
}
