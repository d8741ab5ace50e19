//! What a task's probes have answered so far.

use jiff::SignedDuration;
use sandbox_driver_api::{ContainerSpec, Probe};
use serde::{Deserialize, Serialize};

use crate::clock::Moment;

/// The longest that a newer answer is held back.
const LONGEST_HOLD: SignedDuration = SignedDuration::from_secs(60);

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
    /// Counts the result of one check. A failure in the start period counts only after a pass.
    pub(super) fn count(
        &mut self,
        probe: &Probe,
        result: Result<(), String>,
        starting: bool,
        now: Moment,
    ) {
        self.checked = Some(now);
        match result {
            Ok(()) => {
                (self.passes, self.failures) = (self.passes.saturating_add(1), 0);
                if self.passes >= probe.success_threshold {
                    (self.passed, self.failure, self.answer) = (true, None, None);
                }
            }
            Err(why) if starting && !self.passed => {
                self.passes = 0;
                self.answered(&why, now);
            }
            Err(why) => {
                self.answered(&why, now);
                (self.passes, self.failures) = (0, self.failures.saturating_add(1));
                if self.failures >= probe.failure_threshold {
                    self.failure.get_or_insert(why);
                }
            }
        }
    }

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
