//! Everything that decides. It takes facts and a time and returns a state, with no I/O.
//!
//! [`reduce`] folds facts into a [`Record`], [`classify`] names the cause of each death, and
//! [`project`] derives the published status.

mod classify;
mod clock_step;
mod conditions;
mod event_log;
mod intent;
mod kernel;
mod observation;
mod probe;
mod project;
mod record;
mod reduce;
mod reply;
mod runs;
mod task;
#[cfg(test)]
mod tests;

pub(crate) use classify::KILL_WINDOW;
pub(crate) use event_log::{Answer, Ping};
pub(crate) use intent::{ANSWER_TIMEOUT, Outcome, SignalIntent};
pub(crate) use kernel::{
    KernelDeath, KernelState, MonitorDeath, Order, Origin, Process, Proof, Sent, WaitStatus,
};
pub(crate) use observation::{MemberObservation, Observation, Reply};
pub(crate) use probe::ProbeKind;
pub(crate) use record::{
    FileSource, Generation, Launched, Lease, Member, Pending, Record, Stage, StartFailure, Swap,
};
pub(crate) use task::TaskRecord;

use crate::backend::RuntimeTraits;
pub(crate) use crate::backend::labels::{ImageVolumes, OwnVolumes};
use crate::clock::Moment;

/// What a decision depends on besides the record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Context {
    pub now: Moment,
    /// When the questions began whose answers are at hand. Nothing later is known to have been
    /// looked for, however late it is by now.
    pub began: Moment,
    pub traits: RuntimeTraits,
    /// Whether the runtime stamps its reports with this host's wall clock.
    pub same_clock: bool,
    /// Whether a watching driver with better evidence is expected to settle causes.
    pub deferring: bool,
}
