//! What a Pod shows, with nothing concluded from it yet.

use std::net::IpAddr;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ContainerStatus, Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use serde::Deserialize;

use crate::quote;

/// It keeps a Pod, and so its exit, until that is recorded.
pub(crate) const FINALIZER: &str = "sandbox-driver.io/exit";
/// It keeps a Pod from being scheduled until its uid is recorded.
pub(crate) const GATE: &str = "sandbox-driver.io/recorded";
/// The name of the ConfigMap with a Pod's record.
pub(crate) const RECORD_ANNOTATION: &str = "sandbox-driver.record";
/// The name of the sandbox that an object belongs to.
pub(crate) const NAME_ANNOTATION: &str = "sandbox-driver.name";

/// The answer to a question about the Pod with some uid.
#[derive(Clone, Debug)]
pub(crate) enum Seen {
    Present(Arc<PodFacts>),
    Absent { uid: String },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct PodFacts {
    pub name: String,
    pub uid: String,
    pub version: u64,
    pub record: String,
    pub sandbox: String,
    /// Why nothing below can be believed.
    pub nonsense: Option<String>,
    pub has_finalizer: bool,
    pub is_gated: bool,
    pub deletion: Option<Deletion>,
    pub node: Option<String>,
    pub addresses: Vec<IpAddr>,
    /// Whether its phase is `Succeeded` or `Failed`.
    pub is_terminal: bool,
    /// The reason and the message of the whole Pod.
    pub verdict: Option<Words>,
    pub disruption: Option<Words>,
    pub unschedulable: Option<String>,
    /// Whether the kubelet says that the pause process is not there.
    pub lacks_sandbox: bool,
    /// When it lost that, if a workload was seen to run on. The kubelet's own removal comes after
    /// every end.
    pub outlived_sandbox: Option<Timestamp>,
    /// Whether the Pod is not ready though the kubelet last said that its containers are. With no
    /// probe of the kubelet's, only the node controller does that, once the node has fallen silent.
    pub is_node_silent: bool,
    pub containers: Vec<ContainerFacts>,
    /// The init containers.
    pub setup: Vec<ContainerFacts>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Deletion {
    /// When it was asked for. With no grace left, that may be the kubelet's own last deletion.
    pub at: Timestamp,
    pub has_grace: bool,
    /// Whether the kubelet has written a status since, if it is one that says.
    pub is_acknowledged: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Words {
    pub reason: String,
    pub message: String,
    pub at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ContainerFacts {
    pub name: String,
    pub id: Option<String>,
    pub image_id: Option<String>,
    pub state: State,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    Waiting(Words),
    Running(Option<Timestamp>),
    /// The time of its words is that of its end.
    Terminated {
        code: i32,
        words: Words,
        started_at: Option<Timestamp>,
    },
}

impl std::fmt::Display for Words {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let colon = if self.reason.is_empty() || self.message.is_empty() { "" } else { ": " };
        write!(f, "{}{colon}{}", self.reason, self.message)
    }
}

/// A time that the runtime does not know comes as 1970.
fn time(stamp: &Time) -> Option<Timestamp> {
    Timestamp::from_second(stamp.0.as_second()).ok().filter(|time| time.as_second() > 0)
}

fn words(reason: Option<&String>, message: Option<&String>, at: Option<Timestamp>) -> Words {
    let [reason, message] = [reason, message].map(|text| quote(text.map_or("", |text| text)));
    Words { reason, message, at }
}

impl PodFacts {
    /// `None` if it does not even say which Pod it is.
    pub(crate) fn read(json: &str) -> Option<Self> {
        #[derive(Deserialize)]
        struct Head {
            metadata: ObjectMeta,
        }
        match serde_json::from_str::<Pod>(json) {
            Ok(pod) => Self::of(&pod),
            Err(_) => {
                let known = Self::named(&serde_json::from_str::<Head>(json).ok()?.metadata)?;
                Some(Self { nonsense: Some("it cannot be decoded".to_owned()), ..known })
            }
        }
    }

    fn named(meta: &ObjectMeta) -> Option<Self> {
        let note = |key| meta.annotations.as_ref().and_then(|all| all.get(key)).cloned();
        let fits = |c: char| c.is_ascii_alphanumeric() || ".-".contains(c);
        Some(Self {
            name: meta.name.clone()?,
            uid: meta.uid.clone()?,
            version: meta.resource_version.as_ref()?.parse().ok()?,
            record: note(RECORD_ANNOTATION).filter(|key| key.chars().all(fits)).unwrap_or_default(),
            sandbox: note(NAME_ANNOTATION).unwrap_or_default(),
            has_finalizer: meta.finalizers.iter().flatten().any(|name| name == FINALIZER),
            ..Self::default()
        })
    }

    fn of(pod: &Pod) -> Option<Self> {
        let mut facts = Self::named(&pod.metadata)?;
        let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else {
            return Some(Self { nonsense: Some("it has no status".to_owned()), ..facts });
        };
        let condition = |kind: &str, holds: &str| {
            let fits = |found: &&PodCondition| found.type_ == kind && found.status == holds;
            let found = status.conditions.iter().flatten().find(fits)?;
            let at = found.last_transition_time.as_ref().and_then(time);
            Some(words(found.reason.as_ref(), found.message.as_ref(), at))
        };
        let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
        facts.deletion =
            pod.metadata.deletion_timestamp.as_ref().and_then(time).map(|end| Deletion {
                at: end.checked_sub(SignedDuration::from_secs(grace)).unwrap_or(end),
                has_grace: grace > 0,
                is_acknowledged: (status.observed_generation.zip(pod.metadata.generation))
                    .map(|(observed, latest)| observed >= latest),
            });
        facts.is_gated = spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE);
        facts.node = spec.node_name.clone().filter(|name| !name.is_empty());
        facts.addresses = status.pod_ips.iter().flatten().flat_map(|own| own.ip.parse()).collect();
        facts.verdict =
            status.reason.as_ref().map(|why| words(Some(why), status.message.as_ref(), None));
        facts.disruption = condition("DisruptionTarget", "True");
        facts.unschedulable = (condition("PodScheduled", "False"))
            .filter(|why| why.reason != "SchedulingGated")
            .map(|why| why.to_string());
        facts.lacks_sandbox = condition("PodReadyToStartContainers", "False").is_some();
        facts.is_node_silent = condition("ContainersReady", "True").is_some()
            && condition("Ready", "False")
                .is_some_and(|why| why.reason != "ReadinessGatesNotReady");
        let each = |list: &Option<Vec<ContainerStatus>>| -> Option<Vec<_>> {
            list.iter().flatten().map(ContainerFacts::of).collect()
        };
        let phase = status.phase.as_deref().unwrap_or_default();
        match (phase, each(&status.container_statuses), each(&status.init_container_statuses)) {
            ("Pending" | "Running" | "Succeeded" | "Failed", Some(containers), Some(setup)) => {
                facts.is_terminal = matches!(phase, "Succeeded" | "Failed");
                (facts.containers, facts.setup) = (containers, setup);
            }
            _ => {
                facts.nonsense =
                    Some(format!("its phase is {:?}, or a container has no state", quote(phase)))
            }
        }
        let [lost_at, unready_at] = ["PodReadyToStartContainers", "ContainersReady"]
            .map(|kind| condition(kind, "False").and_then(|since| since.at));
        // Stamps are whole seconds. A Pod also lacks one in the second in which it begins.
        let ran_on = |own: &ContainerFacts| match &own.state {
            State::Terminated { started_at: start @ Some(_), words, .. } => {
                *start <= lost_at && lost_at < unready_at || *start < lost_at && lost_at < words.at
            }
            _ => false,
        };
        facts.outlived_sandbox = lost_at.filter(|_| facts.containers.iter().any(ran_on));
        Some(facts)
    }

    /// Whether nothing of it runs, or ever will. A Pod that is being deleted is never bound to a node.
    pub(crate) fn is_still(&self) -> bool {
        self.is_terminal || self.deletion.is_some() && self.node.is_none()
    }

    pub(crate) fn container(&self, name: &str) -> Option<&ContainerFacts> {
        self.containers.iter().find(|container| container.name == name)
    }
}

impl ContainerFacts {
    fn of(status: &ContainerStatus) -> Option<Self> {
        let state = status.state.as_ref()?;
        let state = match (&state.terminated, &state.running, &state.waiting) {
            (Some(end), ..) => State::Terminated {
                code: end.exit_code,
                words: words(
                    end.reason.as_ref(),
                    end.message.as_ref(),
                    end.finished_at.as_ref().and_then(time),
                ),
                started_at: end.started_at.as_ref().and_then(time),
            },
            (_, Some(running), _) => State::Running(running.started_at.as_ref().and_then(time)),
            (_, _, Some(why)) => {
                State::Waiting(words(why.reason.as_ref(), why.message.as_ref(), None))
            }
            _ => return None,
        };
        let id = status.container_id.as_ref().and_then(|id| id.split("://").last());
        Some(Self {
            name: status.name.clone(),
            id: id.filter(|id| !id.is_empty()).map(String::from),
            image_id: Some(status.image_id.clone()).filter(|id| !id.is_empty()),
            state,
        })
    }
}
