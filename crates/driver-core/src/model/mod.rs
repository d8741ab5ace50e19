//! Everything that decides. It takes facts and a time and returns a state, with no I/O.
//!
//! [`reduce`] folds facts into a [`Record`], [`classify`] names the cause of each death, and
//! [`project`] derives the published status.

mod classify;
mod conditions;
mod journal;
mod life;
mod look;
mod probe;
mod project;
mod record;
mod reduce;
mod reply;
mod runs;
mod sighting;
#[cfg(test)]
mod tests;

pub(crate) use classify::KILL_WINDOW;
pub(crate) use journal::{Answer, Ping};
pub(crate) use life::{Ask, Life};
pub(crate) use look::{Look, MemberLook, Reply};
pub(crate) use probe::ProbeKind;
pub(crate) use record::{
    FileSource, Generation, Launched, Lease, Member, Pending, Record, Stage, StartFailure, Swap,
};
pub(crate) use sighting::{KernelDeath, MonitorDeath, Order, Process, Proof, Sighting, WaitStatus};

use crate::backend::RuntimeTraits;
use crate::clock::Moment;

/// What a decision depends on besides the record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub now: Moment,
    pub traits: RuntimeTraits,
    /// Whether the runtime stamps its reports with this host's wall clock.
    pub same_clock: bool,
    /// Whether a watching driver with better evidence is expected to settle causes.
    pub deferring: bool,
}
