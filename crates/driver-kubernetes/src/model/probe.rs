//! What a task's probes have answered. The counts stop at their thresholds, so a probe that keeps
//! giving the same answer costs no write.

use jiff::{SignedDuration, Timestamp};
use sandbox_driver_api::{ContainerSpec, Probe};
use serde::{Deserialize, Serialize};

use super::time_until;

/// An answer with the time in it differs at every check, and each new one is a write.
const ANSWER_HOLD: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ProbeKind {
    Readiness,
    Liveness,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct ProbeState {
    passes: u32,
    failures: u32,
    /// Whether it has ever reached its success threshold.
    pub has_passed: bool,
    /// From reaching its failure threshold until it passes again.
    pub is_failing: bool,
    /// The last answer that was no pass, until it passes again.
    pub answer: Option<String>,
    changed_at: Option<Timestamp>,
}

impl ProbeKind {
    pub(crate) const BOTH: [Self; 2] = [Self::Readiness, Self::Liveness];

    pub(crate) fn of(self, spec: &ContainerSpec) -> Option<&Probe> {
        match self {
            Self::Readiness => spec.readiness.as_ref(),
            Self::Liveness => spec.liveness.as_ref(),
        }
    }
}

impl ProbeState {
    /// Counts the result of one check. A failure in the start period counts only after a pass.
    pub(super) fn count(
        &mut self,
        probe: &Probe,
        result: Result<(), String>,
        (started_at, now): (Timestamp, Timestamp),
    ) {
        let is_young = time_until(now, started_at) < probe.start_period;
        let before = self.clone();
        let since =
            before.changed_at.map_or(SignedDuration::MAX, |at| now.duration_since(at).abs());
        // Every watching driver checks, and together they must not count faster than one would.
        let is_repeat = since.unsigned_abs() < probe.period.mul_f32(0.75);
        match result {
            Ok(()) if is_repeat && self.passes > 0 => {}
            Err(_) if is_repeat && self.failures > 0 => {}
            Ok(()) => {
                (self.passes, self.failures) = (probe.success_threshold.min(self.passes + 1), 0);
                if self.passes == probe.success_threshold {
                    (self.has_passed, self.is_failing, self.answer) = (true, false, None);
                }
            }
            Err(_) if is_young && !self.has_passed => self.passes = 0,
            Err(why) => {
                (self.passes, self.failures) = (0, probe.failure_threshold.min(self.failures + 1));
                self.is_failing |= self.failures == probe.failure_threshold;
                if *self != before || since >= ANSWER_HOLD {
                    self.answer = Some(why);
                }
            }
        }
        if *self != before {
            self.changed_at = Some(now);
        }
    }
}
