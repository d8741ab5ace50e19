//! Everything that decides. It is pure: a record, a Pod and a time go in, and a record and a status
//! come out.

mod attempt;
mod classify;
mod generation;
mod obstacles;
mod pod;
mod probe;
mod project;
mod record;
mod reduce;
#[cfg(test)]
mod tests;

pub(crate) use attempt::{Attempt, Failure, Sent, Stage};
pub(crate) use generation::{Generation, Workload};
pub(crate) use obstacles::WARNINGS_AFTER;
pub(crate) use pod::{FINALIZER, GATE, NAME_ANNOTATION, PodFacts, RECORD_ANNOTATION, Seen};
pub(crate) use probe::ProbeKind;
pub(crate) use project::{Blindness, REVISION_STEP};
pub(crate) use record::{Pending, Record, Replacement, Step};

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

pub(crate) fn after(time: Timestamp, pause: Duration) -> Timestamp {
    time.checked_add(pause).unwrap_or(Timestamp::MAX)
}

/// How long from `now` until then. It is zero once that has come.
pub(crate) fn time_until(then: Timestamp, now: Timestamp) -> Duration {
    then.duration_since(now).max(SignedDuration::ZERO).unsigned_abs()
}
