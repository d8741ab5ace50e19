//! Everything that decides. It takes facts and a time and returns a state, with no I/O.
//!
//! [`reduce`] folds facts into a [`Record`], [`classify`] names the cause of each death, and
//! [`project`] derives the published status.

mod ask;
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
mod step;
#[cfg(test)]
mod tests;

pub(crate) use ask::{ANSWER_TIMEOUT, Ask, Outcome};
pub(crate) use classify::KILL_WINDOW;
pub(crate) use journal::{Answer, Ping};
pub(crate) use life::Life;
pub(crate) use look::{Look, MemberLook, Reply};
pub(crate) use probe::ProbeKind;
pub(crate) use record::{
    FileSource, Generation, ImageVolumes, Launched, Lease, Member, OwnVolumes, Pending, Record,
    Stage, StartFailure, Swap,
};
pub(crate) use sighting::{
    KernelDeath, MonitorDeath, Order, Origin, Process, Proof, Sent, Sighting, WaitStatus,
};

use crate::backend::RuntimeTraits;
use crate::clock::Moment;

/// What a decision depends on besides the record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub now: Moment,
    /// When the questions began whose answers are at hand. Nothing later is known to have been
    /// looked for, however late it is by now.
    pub asked: Moment,
    pub traits: RuntimeTraits,
    /// Whether the runtime stamps its reports with this host's wall clock.
    pub same_clock: bool,
    /// Whether a watching driver with better evidence is expected to settle causes.
    pub deferring: bool,
}
