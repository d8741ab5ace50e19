//! A row whose record cannot be read. It keeps its name and its containers, and is left as it is.

use std::sync::Arc;

use sandbox_driver_api::{
    Condition, ConditionKind, ContainerSpec, Desired, Error, ErrorKind, Phase, Remedy, SandboxId,
    SandboxSpec, Status, Timestamp,
};
use serde_json::Value;

use crate::clock::Moment;
use crate::model::{Generation, Record};

#[derive(Clone)]
pub(crate) struct Unreadable {
    /// A record with no container, whose status says that nothing is known.
    pub placeholder: Arc<Record>,
    /// Whether no release could have written it.
    pub is_damaged: bool,
    /// What a call on it fails with.
    pub error: Error,
}

impl Unreadable {
    /// `column` is where reading failed. No text is quoted, since a record may hold secrets.
    pub(super) fn new(id: SandboxId, name: &str, stored: &[u8], column: usize) -> Self {
        let json: Value = serde_json::from_slice(stored).unwrap_or_default();
        let is_damaged = json["id"] != id.as_str();
        let message = match is_damaged {
            true => format!(
                "the stored record of {name} is damaged: `adopt` rebuilds it from its containers"
            ),
            false => format!(
                "the stored record of {name} cannot be read at column {column}: use the release that wrote it, or delete the sandbox"
            ),
        };
        let mut status = Status::new(name, id.clone());
        (status.phase, status.remedy) = (Phase::Unknown, Remedy::Wait);
        status.revision = json["status"]["revision"].as_u64().unwrap_or_default();
        status.run = json["run"].as_u64().unwrap_or_default();
        if json["desired"] == Desired::Running.as_str() {
            status.desired = Desired::Running;
        }
        status.conditions.push(Condition::new(ConditionKind::RecordUnreadable, &message));

        let mut spec = SandboxSpec::new(name, ContainerSpec::new(""));
        spec.containers.clear();
        let never = Moment { wall: Timestamp::UNIX_EPOCH, tick: 0, boot: 0 };
        let mut placeholder = Record::new(id, Generation::plan(1, spec), never);
        placeholder.status = Some(Arc::new(status));
        Self {
            placeholder: Arc::new(placeholder),
            is_damaged,
            error: Error::new(ErrorKind::Store, message),
        }
    }

    /// Keeps the revision from falling below one that watchers have had.
    pub(super) fn follow(&mut self, earlier: Option<&Status>) {
        if let Some((own, earlier)) =
            Arc::make_mut(&mut self.placeholder).status.as_mut().zip(earlier)
        {
            Arc::make_mut(own).revision = own.revision.max(earlier.revision);
        }
    }
}
