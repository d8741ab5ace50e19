//! A sandbox's stored deadlines. They are on the wall clock, since they outlast a reboot.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::SandboxSpec;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lifetime {
    /// When its `ttl` runs out.
    pub(super) deadline: Option<Timestamp>,
    /// Until when it counts as used. A use is stored a little ahead, so that many uses cost one
    /// write, and a caller that is killed need not have stored when its use ended.
    pub(super) used_until: Option<Timestamp>,
    /// Whether it has been stopped for its deadline.
    pub(super) spent: bool,
    /// Whether it was last found in a use that no driver attends, whose end nobody stores.
    pub(super) was_busy: bool,
    /// Whether a detached command was started in this run.
    pub has_detached: bool,
    /// How many of the connections that it has accepted in this run are accounted for.
    pub(super) accepted: u64,
}

pub(super) fn after(now: Timestamp, time: Duration) -> Timestamp {
    now.checked_add(time).unwrap_or(Timestamp::MAX)
}

impl Lifetime {
    pub(super) fn new(spec: &SandboxSpec, now: Timestamp) -> Self {
        let (deadline, used_until) =
            (spec.ttl.map(|ttl| after(now, ttl)), spec.idle_timeout.map(|_| now));
        Self { deadline, used_until, ..Self::default() }
    }

    /// Whoever has started the new run, the deadlines hold for it.
    pub(super) fn begin_run(&mut self) {
        *self = Self { deadline: self.deadline, used_until: self.used_until, ..Self::default() };
    }
}
