//! Why a Pod does not start.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::ErrorKind;

use super::attempt::{Attempt, Failure, Stage};
use super::pod::{PodFacts, State, Words};
use super::{after, time_until};

/// A Pod that its node has been setting up for this long may have an event that says why.
pub(crate) const WARNINGS_AFTER: Duration = Duration::from_secs(3);
/// A new claim takes a moment to be bound, and the scheduler refuses its Pod meanwhile.
const BINDING: Duration = Duration::from_secs(20);
/// A kubelet reports on a new Pod within a second or two.
const FIRST_REPORT: Duration = Duration::from_secs(30);
/// The reasons for waiting that are no obstacle.
const PROGRESS: [&str; 3] = ["", "ContainerCreating", "PodInitializing"];

/// What keeps a Pod that has not ended from starting.
pub(super) fn of_waiting(attempt: &Attempt, pod: &PodFacts, now: Timestamp) -> Option<Failure> {
    let has_waited = |time| time_until(after(attempt.created_at, time), now).is_zero();
    let passing = |message: String| Some(Failure { may_pass: true, ..Failure::new(message) });
    match (&pod.unschedulable, &pod.node) {
        (Some(why), None) if !why.contains("unbound immediate") || has_waited(BINDING) => {
            return passing(why.clone());
        }
        (_, Some(node)) if pod.containers.is_empty() && has_waited(FIRST_REPORT) => {
            return passing(format!("its node {node} has not reported on it"));
        }
        _ => {}
    }
    pod.setup.iter().chain(&pod.containers).find_map(|container| {
        let State::Waiting(why) = &container.state else { return None };
        let workload =
            attempt.generation.workloads.iter().find(|own| own.container == container.name);
        let mut failure = Failure::new(why.to_string());
        failure.container = workload.map(|workload| workload.name.clone());
        failure.kind = match &*why.reason {
            reason if PROGRESS.contains(&reason) => return None,
            "ErrImageNeverPull" => ErrorKind::ImageNotFound,
            "InvalidImageName" => ErrorKind::InvalidInput,
            "ErrImagePull" | "RegistryUnavailable" => ErrorKind::Registry,
            // The two take turns, and only the other is sure to have the registry's words.
            "ImagePullBackOff" => {
                let earlier = attempt.failure.clone().filter(|own| own.kind == ErrorKind::Registry);
                return earlier.or(Some(Failure { kind: ErrorKind::Registry, ..failure }));
            }
            _ => ErrorKind::StartFailed,
        };
        Some(failure)
    })
}

/// Why a Pod has ended before a workload of it could start.
pub(super) fn of_ended(attempt: &Attempt, pod: Option<&PodFacts>) -> Failure {
    let setup =
        pod.iter().flat_map(|pod| &pod.setup).find_map(|container| match &container.state {
            State::Terminated { code: 1.., words, .. } => Some(words),
            _ => None,
        });
    match (pod.and_then(|pod| pod.verdict.as_ref()), &attempt.ending, setup) {
        (Some(Words { reason, message, .. }), ..) if reason == "AppArmor" => Failure {
            kind: ErrorKind::Unsupported,
            ..Failure::new(format!("its node does not support `apparmor`: {message}"))
        },
        (Some(verdict), ..) => Failure::new(format!("its node refused it: {verdict}")),
        (_, Some(ending), _) => Failure::new(format!("before it could start, {}", ending.fact)),
        (_, _, Some(words)) => Failure::new(format!("its files could not be placed: {words}")),
        _ => Failure::new("its Pod ended before it could start"),
    }
}

impl Attempt {
    /// Whether its node is setting it up, and nothing is known to be in the way.
    pub(crate) fn is_being_set_up(&self) -> bool {
        self.node.is_some()
            && self.has(Stage::Waiting)
            && self.failure.is_none()
            && !self.is_stopping()
    }

    /// When a Pod that has not started is to be looked at again, though it has not changed.
    pub(super) fn next_look(&self, now: Timestamp) -> Option<Duration> {
        let age = time_until(now, self.created_at);
        let is_stuck = self.uid.is_some() && self.has(Stage::Waiting) && self.failure.is_none();
        is_stuck.then(|| (age / 10).clamp(WARNINGS_AFTER, FIRST_REPORT))
    }
}
