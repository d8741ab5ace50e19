//! What is stored of an operation that has begun.

use std::time::Duration;

use sandbox_driver_api::{Desired, Request};
use serde::{Deserialize, Serialize};

use super::Generation;
use crate::clock::Moment;

/// The right to change a sandbox. Every write of an operation checks its token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub holder: String,
    pub token: u64,
    pub renewed: Moment,
    pub ttl: Duration,
}

/// An operation that has begun, with what another driver needs to finish it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub request: Request,
    /// `None` gives each workload its own.
    pub grace: Option<Duration>,
    /// The run that it was asked of.
    pub run: u64,
    pub abandoned: bool,
    /// While the members start one by one, no new task is taken on: that would show as degraded.
    pub launching: bool,
    /// The generation that a replace has halted, until the next launch. No new task of it is taken
    /// on, since it is about to be swapped out, and nothing would see that run end.
    #[serde(default)]
    pub retired: Option<u64>,
    pub swap: Option<Swap>,
    /// Named volumes to remove with the sandbox.
    pub volumes: Vec<String>,
    /// Why the runtime did not remove the sandbox.
    #[serde(default)]
    pub removal_failure: Option<String>,
}

/// The progress of a replace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Swap {
    pub stage: Stage,
    /// The generation that is not current: the new one until the swap, then the old one.
    pub other: Generation,
    /// What a rollback restores.
    pub was_alive: bool,
    pub was_desired: Desired,
    /// How long the new containers get to become ready.
    #[serde(default)]
    pub ready_timeout: Duration,
    /// Whether its failure is on record.
    #[serde(default)]
    pub failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// The old generation is current: before the swap, or after a rollback.
    Old,
    /// The new generation is current, on trial.
    Trial,
    /// The new generation is current for good.
    Committed,
}

impl Pending {
    pub(crate) const fn new(request: Request, grace: Option<Duration>, run: u64) -> Self {
        Self {
            request,
            grace,
            run,
            abandoned: false,
            launching: false,
            retired: None,
            swap: None,
            volumes: Vec::new(),
            removal_failure: None,
        }
    }
}
