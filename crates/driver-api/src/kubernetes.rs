//! A status as Kubernetes would put it.

use serde::{Deserialize, Serialize};

use crate::{Cause, ConditionKind, Phase, Status};

/// A condition in the shape of Kubernetes' `metav1.Condition`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KubeCondition {
    /// What it is about, such as `Ready`.
    #[serde(rename = "type")]
    pub kind: String,
    /// Whether it holds.
    pub status: KubeStatus,
    /// Why, as one word that later releases keep.
    pub reason: String,
    /// Why, for people. It holds no time or count, so it changes only when the facts do.
    pub message: String,
}

words! {
    /// Whether a [`KubeCondition`] holds.
    KubeStatus("a condition's status") {
        /// It does.
        True = "True",
        /// It does not.
        False = "False",
        /// Nobody can say.
        Unknown = "Unknown",
    }
}

/// Turns `oom_killed` into `OomKilled`.
fn camel_case(word: &str) -> String {
    word.split('_').map(|part| part[..1].to_uppercase() + &part[1..]).collect()
}

impl Status {
    /// The `Ready` condition of this sandbox.
    ///
    /// Its reason is the condition that degrades the sandbox, or the cause that ended it, or else
    /// the phase, in camel case. A sandbox that runs is `Running` or `ReadinessPending`, and one
    /// that ended by itself is `Completed` or `Failed`.
    pub fn ready_condition(&self) -> KubeCondition {
        let may_degrade = |kind: ConditionKind| kind.degrades() || kind == ConditionKind::Other;
        let fault = self.conditions.iter().find(|condition| may_degrade(condition.kind));
        let (reason, message) = match (self.phase, &self.exit, fault) {
            (Phase::Running, ..) if !self.ready => {
                ("readiness_pending", "a readiness probe does not pass".to_owned())
            }
            (Phase::Degraded, _, Some(fault)) => (fault.kind.as_str(), fault.message.clone()),
            (Phase::Exited, Some(exit), _) => {
                let reason = match exit.cause {
                    Cause::Exited if exit.is_success() => "completed",
                    Cause::Exited => "failed",
                    Cause::Unknown => "cause_unknown",
                    ref cause => cause.as_str(),
                };
                let code = exit.code.map(|code| format!(", with code {code}")).unwrap_or_default();
                (reason, format!("{} ended: {}{code}", exit.container, exit.cause))
            }
            (Phase::Unknown, ..) if self.has(ConditionKind::RecordUnreadable) => {
                ("record_unreadable", "its stored record cannot be read".to_owned())
            }
            (Phase::Unknown, ..) => {
                ("runtime_unreachable", "the runtime cannot be asked".to_owned())
            }
            (phase, ..) => (phase.as_str(), format!("the sandbox is {phase}")),
        };
        let status = match self.phase {
            Phase::Unknown => KubeStatus::Unknown,
            _ if self.ready => KubeStatus::True,
            _ => KubeStatus::False,
        };
        KubeCondition { kind: "Ready".to_owned(), status, reason: camel_case(reason), message }
    }
}
