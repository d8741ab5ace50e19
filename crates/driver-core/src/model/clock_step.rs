//! Steps of the wall clock, and which of a runtime's stamps they put in doubt.

use jiff::SignedDuration;

use super::Record;
use super::event_log::LoggedEvent;
use super::record::ClockStep;
use super::windows::{AFTER_A_STEP, CLOCK_STEP};
use crate::clock::Moment;

impl Moment {
    /// Whether the wall clock was set between `earlier` and this moment.
    pub(crate) fn is_past_a_step(self, earlier: Self) -> bool {
        self.boot == earlier.boot && self.step_since(earlier).abs() > CLOCK_STEP
    }
}

/// How many revisions a reboot skips. A power cut can lose the last observations, but not their
/// published revisions.
const REBOOT_REVISIONS: u64 = 1000;

impl Record {
    /// Takes the revision past any that this many writes could have reached, for want of the last.
    pub(crate) fn skip_revisions(&mut self, writes: u64) {
        if let Some(status) = self.status.as_mut().map(std::sync::Arc::make_mut) {
            status.revision = status.revision.max(writes * (REBOOT_REVISIONS + 1));
        }
    }

    /// Notices a wall clock that was set, or a reboot.
    pub(crate) fn check_clock(&mut self, now: Moment) {
        if now.boot != self.clock.boot {
            if let Some(status) = &mut self.status {
                std::sync::Arc::make_mut(status).revision += REBOOT_REVISIONS;
            }
            self.clock = now;
        } else if now.is_past_a_step(self.clock) {
            let repeated = now.step_since(self.clock).min(SignedDuration::ZERO).abs();
            let still_repeating = self.went_back() && self.clock_doubt >= Some(self.clock.wall);
            let back = repeated.is_positive() || still_repeating;
            self.clock_step = Some(ClockStep { noticed: now, back });
            self.clock_doubt =
                self.clock_doubt.max(now.wall.checked_add(repeated + AFTER_A_STEP).ok());
            self.clock = now;
        }
    }

    /// Whether stamps in doubt may be out of order.
    pub(super) fn went_back(&self) -> bool {
        self.clock_doubt.is_some() && self.clock_step.is_none_or(|step| step.back)
    }

    /// Whether the boot clock shows that this came well after the last step.
    pub(super) fn is_clear(&self, moment: Moment) -> bool {
        self.clock_step.is_some_and(|step| {
            moment.boot == step.noticed.boot && moment.since(step.noticed) > AFTER_A_STEP
        })
    }

    /// Whether an event's stamp may be from before the last step.
    pub(super) fn doubts(&self, entry: &LoggedEvent) -> bool {
        let fresh =
            entry.live && entry.received.wall.duration_since(entry.at).abs() <= AFTER_A_STEP;
        Some(entry.at) <= self.clock_doubt && !(fresh && self.is_clear(entry.received))
    }
}
