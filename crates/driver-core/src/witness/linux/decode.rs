//! The kernel's numbers as the model's values.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use jiff::SignedDuration;
use rustix::time::ClockId;

use crate::clock::{Clock, Moment};
use crate::model::WaitStatus;

/// Reads a status as `waitpid` gives it.
pub(super) fn wait_status(status: i32) -> Option<WaitStatus> {
    let status = ExitStatus::from_raw(status);
    match status.signal() {
        Some(signal) => signal.try_into().ok().map(WaitStatus::Signaled),
        None => status.code().map(WaitStatus::Exited),
    }
}

/// The moment of a stamp of the kernel's, which is in nanoseconds of its monotonic clock.
pub(super) fn moment_of(stamp: u64, clock: &dyn Clock) -> Moment {
    let age = || {
        let now = rustix::time::clock_gettime(ClockId::Monotonic);
        SignedDuration::new(now.tv_sec, now.tv_nsec as i32)
            - SignedDuration::from_nanos(stamp.cast_signed())
    };
    // Being preempted between the two clocks would move the stamp past its neighbours.
    loop {
        let (before, now) = (age(), clock.now());
        if age() - before < SignedDuration::from_micros(500) {
            return now.earlier_by(before.max(SignedDuration::ZERO));
        }
    }
}

/// Reads one native integer from a record of the kernel's.
pub(super) fn bytes_at<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}
