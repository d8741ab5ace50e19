//! Which statuses a restart policy acts on.

use crate::{Cause, Condition, ConditionKind, Desired, Exit, Phase, RestartPolicy, Status};

impl RestartPolicy {
    /// Whether this policy asks to recover a sandbox with this status.
    ///
    /// None does while `desired` is `stopped` or the phase is `unknown`.
    pub fn applies(self, status: &Status) -> bool {
        let mildest = match status.phase {
            _ if status.desired != Desired::Running => None,
            Phase::Exited => status.exit.as_ref().and_then(Self::for_exit),
            Phase::Gone => Some(Self::Always),
            Phase::Degraded => status
                .conditions
                .iter()
                .filter_map(|condition| Self::for_condition(condition, status))
                .min(),
            // It should be running and is not, so a start failed.
            Phase::Created | Phase::Stopped if status.backoff.is_some() => {
                Some(Self::OnInterruption)
            }
            Phase::Created | Phase::Stopped => Some(Self::OnFailure),
            Phase::Running | Phase::Paused | Phase::Stopping | Phase::Unknown => None,
            Phase::Starting => None,
        };
        mildest.is_some_and(|mildest| self >= mildest)
    }

    fn for_exit(exit: &Exit) -> Option<Self> {
        match &exit.cause {
            Cause::Requested(_) => None,
            cause if cause.is_interruption() => Some(Self::OnInterruption),
            Cause::ExternalRequest => Some(Self::Always),
            _ if exit.is_success() => Some(Self::Always),
            _ => Some(Self::OnFailure),
        }
    }

    fn for_condition(condition: &Condition, status: &Status) -> Option<Self> {
        match condition.kind {
            ConditionKind::AnchorDead
            | ConditionKind::AnchorReplaced
            | ConditionKind::MonitorDead => Some(Self::OnInterruption),
            ConditionKind::LivenessFailed => Some(Self::OnFailure),
            ConditionKind::ContainerDead => {
                let container = status.container(condition.container.as_deref()?)?;
                container.exit.as_ref().map_or(Some(Self::Always), Self::for_exit)
            }
            _ => None,
        }
    }
}
