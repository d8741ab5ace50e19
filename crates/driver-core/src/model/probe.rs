//! What a task's probes have answered so far.

use jiff::SignedDuration;
use sandbox_driver_api::{ContainerSpec, Probe};
use serde::{Deserialize, Serialize};

use super::TaskRecord;
use crate::clock::{Moment, signed};

/// The longest that a newer answer is held back.
const LONGEST_HOLD: SignedDuration = SignedDuration::from_secs(60);

impl TaskRecord {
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
                    (state.passed, state.failure, state.answer) = (true, None, None);
                }
            }
            Err(why) if starting && !state.passed => {
                state.passes = 0;
                state.answered(&why, now);
            }
            Err(why) => {
                state.answered(&why, now);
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
    /// The last answer that was no pass, until it passes again.
    #[serde(default)]
    answer: Option<LastAnswer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct LastAnswer {
    text: String,
    at: Moment,
    /// How often the text has changed.
    changes: u32,
}

impl ProbeState {
    /// Each new text is a new revision of the status, and an answer with the time in it differs at
    /// every check. So a text stands for 1 s, the next for 2 s, and so on.
    fn answered(&mut self, text: &str, now: Moment) {
        let stands = |last: &LastAnswer| {
            let hold = SignedDuration::from_secs(1 << last.changes.min(16)).min(LONGEST_HOLD);
            last.text == text || now.since(last.at) < hold
        };
        if !self.answer.as_ref().is_some_and(stands) {
            let changes = self.answer.as_ref().map_or(0, |last| last.changes.saturating_add(1));
            self.answer = Some(LastAnswer { text: text.to_owned(), at: now, changes });
        }
    }

    /// The last answer that was no pass, whether it counted or not.
    pub(crate) fn last_answer(&self) -> Option<&str> {
        self.answer.as_ref().map(|answer| &*answer.text).or(self.failure.as_deref())
    }

    /// The last answer, once it has reached its failure threshold.
    pub(super) fn failing(&self) -> Option<&str> {
        self.failure.as_ref().and(self.last_answer())
    }

    /// The same, or from the first failure that counts if it has never passed.
    pub(super) fn not_passing(&self) -> Option<&str> {
        self.failing().or(self.last_answer().filter(|_| !self.passed && self.failures > 0))
    }
}
