//! What a life's probes have answered so far.

use sandbox_driver_api::{ContainerSpec, Probe};
use serde::{Deserialize, Serialize};

use super::Life;
use crate::clock::{Moment, signed};

impl Life {
    pub(crate) fn probe(&self, kind: ProbeKind) -> &ProbeState {
        match kind {
            ProbeKind::Readiness => &self.readiness,
            ProbeKind::Liveness => &self.liveness,
        }
    }

    /// Counts the result of one check.
    pub(crate) fn probed(
        &mut self,
        kind: ProbeKind,
        probe: &Probe,
        result: Result<(), String>,
        now: Moment,
    ) {
        let starting = now.since(self.born) < signed(probe.start_period);
        let state = match kind {
            ProbeKind::Readiness => &mut self.readiness,
            ProbeKind::Liveness => &mut self.liveness,
        };
        state.checked = Some(now);
        match result {
            Ok(()) => {
                (state.passes, state.failures) = (state.passes.saturating_add(1), 0);
                if state.passes >= probe.success_threshold {
                    (state.passed, state.failure) = (true, None);
                }
            }
            Err(_) if starting && !state.passed => state.passes = 0,
            Err(why) => {
                (state.passes, state.failures) = (0, state.failures.saturating_add(1));
                if state.failures >= probe.failure_threshold {
                    state.failure.get_or_insert(why);
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ProbeKind {
    Readiness,
    Liveness,
}

impl ProbeKind {
    pub(crate) fn of(self, spec: &ContainerSpec) -> Option<&Probe> {
        match self {
            Self::Readiness => spec.readiness.as_ref(),
            Self::Liveness => spec.liveness.as_ref(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProbeState {
    pub checked: Option<Moment>,
    pub passes: u32,
    pub failures: u32,
    /// Whether it has ever reached its success threshold.
    pub passed: bool,
    /// Why it is failing, from reaching its failure threshold until it passes again.
    pub failure: Option<String>,
}
