//! The containers of a sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use sandbox_driver_api::{
    AnchorSpec, ContainerId, ContainerSpec, Egress, Error, Namespace, Network, Result, Role,
    SandboxSpec, excerpt,
};
use serde::{Deserialize, Serialize};

use super::event_log::EventLog;
use super::kernel::HOST_RUNTIMES;
use super::{StoredSpec, TaskRecord};
use crate::backend::Endpoints;
use crate::backend::labels::ImageVolumes;
use crate::clock::Moment;

/// A spec and the containers made from it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Generation {
    pub number: u64,
    pub spec: Arc<StoredSpec>,
    /// The anchor first, then the workloads: the order in which they start.
    pub members: Vec<Member>,
    /// The keys of a later release that `adopt` found in the labels, and that `spec` has lost.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub lost_keys: BTreeSet<String>,
    /// What `label` has made of the spec's labels. The spec itself is never written again, since it
    /// may hold a later release's keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub labels: Option<BTreeMap<String, String>>,
}

/// Where a container's mounted files are on the host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileSource {
    /// In this state folder, where they can be written again.
    #[default]
    Own,
    /// In this folder, which is in the state folder that it was adopted from.
    Foreign(PathBuf),
    /// Their place or their content went with a lost state folder.
    Lost,
    /// In a volume that the container mounts, and so keeps from being removed.
    Volume,
}

/// One container of a sandbox.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub name: String,
    pub role: Role,
    /// The container's name and tag label, chosen before it exists.
    pub tag: String,
    pub container: Option<ContainerId>,
    /// An image with the files of this member's last container, to make the next one from.
    pub preserved: Option<String>,
    /// The name of the spec's image, or for an anchor that names none, of the driver's.
    #[serde(default)]
    pub image: Option<String>,
    /// The id that this name had for the member's first container, once it has had another.
    #[serde(default)]
    pub origin: Option<String>,
    /// The member as it was with a container that no longer starts, until the new one has started.
    #[serde(default)]
    pub fallback: Option<Box<Member>>,
    #[serde(default)]
    pub file_source: FileSource,
    /// `None` until its first container is made, and for a container of release 0.1.
    #[serde(default)]
    pub image_volumes: Option<ImageVolumes>,
    /// The volume from which its container has the guest, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest: Option<String>,
    /// The parts of its spec that `adopt` could not bring back.
    #[serde(default)]
    pub lost: Vec<String>,
    /// The id of the container's image.
    #[serde(default)]
    pub image_id: Option<String>,
    /// Whether its tasks are processes of the host, by the daemon's default as it was made.
    #[serde(default)]
    pub on_host: Option<bool>,
    /// Whether they are gVisor's, whose kernel is one process of the host that ends with the workload.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_gvisor: bool,
    /// Where the live task can be reached.
    #[serde(default, with = "super::stored::endpoints")]
    pub endpoints: Endpoints,
    pub absent: bool,
    pub task_missing: bool,
    /// Set while the runtime gives no usable answer.
    pub outage: Option<Outage>,
    /// Rises when an observation changes something, so that a slower one knows that it is stale.
    pub epoch: u64,
    /// Set from the driver's start until the new task is seen.
    pub launched: Option<Launched>,
    #[serde(rename = "life")]
    pub task: Option<TaskRecord>,
    #[serde(rename = "journal")]
    pub event_log: EventLog,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Outage {
    pub since: Moment,
    pub why: String,
    /// Whether the kernel can say what the runtime cannot.
    pub vouched: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launched {
    pub pid: Option<u32>,
    /// When the start began.
    #[serde(default)]
    pub at: Option<Moment>,
}

impl Generation {
    /// Plans the containers of a spec. None of them exists yet.
    pub(crate) fn plan(number: u64, spec: SandboxSpec) -> Self {
        let anchor = spec.effective_anchor().map(|_| (AnchorSpec::NAME, Role::Anchor));
        let workloads = spec.containers.iter().map(|c| (c.name.as_str(), Role::Workload));
        let members = anchor.into_iter().chain(workloads);
        let members = members.map(|(name, role)| Member::plan(&spec.name, name, role)).collect();
        Self {
            number,
            spec: Arc::new(spec.into()),
            members,
            lost_keys: BTreeSet::new(),
            labels: None,
        }
    }

    /// Fails if a container that this release made for it would lack something, such as a guard.
    pub(crate) fn require_known(&self) -> Result<()> {
        let mut keys = self.spec.unknown_keys().chain(self.lost_keys.iter().map(String::as_str));
        let Some(key) = keys.next() else { return Ok(()) };
        Err(Error::unsupported(format_args!(
            "{:?}, which a later release put in the spec of {}: use that release, or replace it",
            excerpt(key),
            self.spec.name
        )))
    }

    pub(crate) fn labels(&self) -> &BTreeMap<String, String> {
        self.labels.as_ref().unwrap_or(&self.spec.labels)
    }

    /// Its spec, with the labels that it has now.
    pub(crate) fn labelled_spec(&self) -> SandboxSpec {
        let mut spec = SandboxSpec::clone(&self.spec);
        spec.labels.clone_from(self.labels());
        spec
    }

    pub(crate) fn needs_egress_rules(spec: &SandboxSpec) -> bool {
        spec.effective_egress() != Egress::All && spec.network != Network::None
    }

    pub(crate) fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name == name)
    }

    pub(crate) fn anchor(&self) -> Option<&Member> {
        self.members.first().filter(|member| member.role == Role::Anchor)
    }

    pub(crate) fn workloads(&self) -> impl Iterator<Item = &Member> {
        self.members.iter().filter(|member| member.role == Role::Workload)
    }

    /// A workload's spec. The anchor has none.
    pub(crate) fn container_spec(&self, member: &Member) -> Option<&ContainerSpec> {
        self.spec.containers.iter().find(|container| container.name == member.name)
    }

    /// The name of a member's image.
    pub(crate) fn image_of<'a>(&'a self, member: &'a Member) -> Option<&'a String> {
        let of_anchor = || self.spec.anchor.as_ref()?.image.as_ref();
        let named = self.container_spec(member).map(|spec| &spec.image).or_else(of_anchor);
        named.or(member.image.as_ref())
    }

    /// Whether a spec's tasks are processes of the host. Under gVisor or Kata the runtime's pid is
    /// the sandbox's own kernel.
    pub(crate) fn is_host_runtime(spec: &SandboxSpec) -> bool {
        // As in `crun`, `/usr/bin/runc` and `io.containerd.runc.v2`, but not `crun-vm`.
        let known = |word: &str| HOST_RUNTIMES.contains(&word);
        spec.runtime
            .as_ref()
            .is_none_or(|name| name.rsplit('/').take(1).flat_map(|file| file.split('.')).any(known))
    }

    /// Whether the name of an OCI runtime is gVisor's, as in `runsc-kvm` and `io.containerd.runsc.v1`.
    pub(crate) fn is_gvisor(runtime: &str) -> bool {
        runtime.rsplit('/').take(1).any(|file| file.contains("runsc") || file.contains("gvisor"))
    }

    pub(crate) fn shares(&self, namespace: Namespace) -> bool {
        self.spec.effective_anchor().is_some_and(|anchor| anchor.share.contains(&namespace))
    }
}

impl Member {
    /// A member whose container is yet to be made, under a name that no other will have.
    pub(crate) fn plan(sandbox: &str, name: &str, role: Role) -> Self {
        let nonce = uuid::Uuid::new_v4().as_fields().0;
        Self {
            name: name.to_owned(),
            role,
            tag: format!("{sandbox}-{name}-{nonce:08x}"),
            container: None,
            preserved: None,
            image: None,
            origin: None,
            fallback: None,
            file_source: FileSource::Own,
            image_volumes: None,
            guest: None,
            lost: Vec::new(),
            image_id: None,
            on_host: None,
            is_gvisor: false,
            endpoints: Endpoints::default(),
            absent: true,
            task_missing: false,
            outage: None,
            epoch: 0,
            launched: None,
            task: None,
            event_log: EventLog::default(),
        }
    }

    /// The id of the image to make it from again. A preserved image goes with its container, and
    /// any image of the name will do for an anchor.
    pub(crate) fn pinned_image(&self) -> Option<&String> {
        let own = self.image_id.as_ref().filter(|_| self.preserved.is_none());
        self.origin.as_ref().or(own).filter(|_| self.role == Role::Workload)
    }

    pub(crate) fn existing(&self) -> Result<&ContainerId> {
        self.container.as_ref().ok_or_else(|| Error::runtime("it has no container"))
    }

    /// Its task, if that has not ended.
    pub(crate) fn alive(&self) -> Option<&TaskRecord> {
        self.task.as_ref().filter(|task| task.is_alive())
    }

    pub(crate) fn is_unsettled(&self) -> bool {
        self.task.as_ref().is_some_and(TaskRecord::is_unsettled)
    }
}
