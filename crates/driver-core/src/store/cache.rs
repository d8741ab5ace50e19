//! This process's mirror of the records.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use sandbox_driver_api::{ContainerId, Deleted, EventStream, SandboxId};
use tokio::sync::watch;

use super::db::Changes;
use super::hub::Hub;
use crate::model::Record;
use crate::telemetry;

#[derive(Default)]
pub(super) struct Cache {
    /// The last commit that is mirrored.
    pub seq: i64,
    rows: HashMap<SandboxId, Row>,
    names: BTreeMap<String, SandboxId>,
    containers: HashMap<ContainerId, SandboxId>,
    /// What other processes have changed. Only a watcher takes these, so only it collects them.
    foreign: Option<BTreeSet<SandboxId>>,
    changed: watch::Sender<()>,
    hub: Hub,
}

#[derive(Clone)]
pub(super) struct Row {
    pub seq: i64,
    pub record: Arc<Record>,
    /// False if the record is ahead of the database, because a write failed.
    pub saved: bool,
}

impl Cache {
    pub(super) fn row(&self, id: &SandboxId) -> Option<&Row> {
        self.rows.get(id)
    }

    pub(super) fn named(&self, name: &str) -> Option<Arc<Record>> {
        Some(self.rows.get(self.names.get(name)?)?.record.clone())
    }

    pub(super) fn holding(&self, container: &ContainerId) -> Option<SandboxId> {
        self.containers.get(container).cloned()
    }

    pub(super) fn all(&self) -> Vec<Arc<Record>> {
        self.names.values().filter_map(|id| Some(self.rows.get(id)?.record.clone())).collect()
    }

    pub(super) fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub(super) fn subscribe(&mut self) -> EventStream {
        let statuses = self.all().iter().filter_map(|record| record.status.clone()).collect();
        self.hub.subscribe(statuses)
    }

    /// Returns those that were changed since the last call, and nothing at the first.
    pub(super) fn take_foreign(&mut self) -> Vec<SandboxId> {
        self.foreign.replace(BTreeSet::new()).into_iter().flatten().collect()
    }

    /// Mirrors other processes' commits. Deletions go first, since a name may have been reused.
    pub(super) fn apply(&mut self, changes: Changes) {
        for id in changes.deleted {
            self.remove(&id);
            self.foreign.as_mut().map(|foreign| foreign.insert(id));
        }
        for (seq, record) in changes.written {
            self.foreign.as_mut().map(|foreign| foreign.insert(record.id.clone()));
            self.put(seq, Arc::new(record), true);
        }
        self.seq = changes.seq;
    }

    pub(super) fn put(&mut self, seq: i64, record: Arc<Record>, saved: bool) {
        let id = record.id.clone();
        let before = self.take(&id).and_then(|before| before.status.clone());
        self.names.insert(record.name().to_owned(), id.clone());
        for container in record.members().iter().filter_map(|member| member.container.clone()) {
            self.containers.insert(container, id.clone());
        }
        if before != record.status {
            telemetry::status_changed(before.as_deref(), record.status.as_deref());
        }
        let published = before.map_or(0, |before| before.revision);
        if let Some(status) = record.status.as_ref().filter(|status| status.revision > published) {
            self.hub.status(status);
        }
        self.rows.insert(id, Row { seq, record, saved });
        self.changed.send_replace(());
    }

    pub(super) fn remove(&mut self, id: &SandboxId) {
        if let Some(status) = self.take(id).and_then(|record| record.status.clone()) {
            telemetry::status_changed(Some(&status), None);
            self.hub.deleted(&Deleted::new(&status.name, id.clone()));
        }
        self.changed.send_replace(());
    }

    fn take(&mut self, id: &SandboxId) -> Option<Arc<Record>> {
        let record = self.rows.remove(id)?.record;
        self.names.remove(record.name());
        for container in record.members().iter().filter_map(|member| member.container.as_ref()) {
            self.containers.remove(container);
        }
        Some(record)
    }

    pub(super) fn close(&mut self) {
        self.hub = Hub::default();
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        for row in self.rows.values() {
            telemetry::status_changed(row.record.status.as_deref(), None);
        }
    }
}
