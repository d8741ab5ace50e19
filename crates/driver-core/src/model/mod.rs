//! Everything that decides. It takes facts and a time and returns a state, with no I/O.
//!
//! [`reduce`] folds an [`Observation`] into a [`Record`] and says when the next is due,
//! [`classify`] names the cause of each death, and [`project`] derives the published status.
//! [`windows`] has the times by which evidence is weighed, and [`deadlines`] those of the waits.

mod classify;
mod clock_step;
mod conditions;
pub(crate) mod deadlines;
mod event_log;
mod expiry;
mod host_ports;
mod intent;
mod kernel;
mod member;
mod observation;
mod operation;
mod ping;
mod probe;
mod probe_schedule;
mod project;
mod record;
mod reduce;
mod reply;
mod runs;
mod stored;
mod task;
#[cfg(test)]
mod tests;
pub(crate) mod windows;

pub(crate) use deadlines::WatchState;
pub(crate) use expiry::Unattended;
pub(crate) use intent::{Outcome, SignalIntent};
pub(crate) use kernel::{
    KernelDeath, KernelState, MonitorDeath, Order, Origin, Process, Proof, Sent, WaitStatus,
};
pub(crate) use member::{FileSource, Generation, Launched, Member};
pub(crate) use observation::{Context, MemberObservation, Observation, Reply};
pub(crate) use operation::{Lease, Pending, Stage, Swap};
pub(crate) use ping::{Answer, Ping};
pub(crate) use probe::ProbeKind;
pub(crate) use probe_schedule::{DueProbe, EAGER_PERIOD};
pub(crate) use record::{Record, StartFailure};
pub(crate) use reduce::Reduced;
pub(crate) use stored::{Stored, StoredProbe, StoredSpec};
pub(crate) use task::TaskRecord;

pub(crate) use crate::backend::labels::{ImageVolumes, OwnVolumes};
