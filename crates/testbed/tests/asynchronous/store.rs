//! What the asynchronous driver has published, as a cluster would hold it.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use futures::{StreamExt, stream};
use sandbox_driver::*;
use tokio::sync::broadcast;

pub(crate) struct Store {
    records: Mutex<BTreeMap<SandboxId, Record>>,
    events: broadcast::Sender<Event>,
}

struct Record {
    /// The latest status of the driver underneath.
    inner: Status,
    shown: Status,
    /// A start that was accepted and is not over.
    starting: Option<Operation>,
    deleted: bool,
}

impl Record {
    /// The status to show, but for its revision. Each run has container ids of its own.
    fn view(&self) -> Status {
        let mut view = self.inner.clone();
        view.revision = self.shown.revision;
        for id in view.containers.iter_mut().flat_map(|container| &mut container.id) {
            *id = ContainerId::new(format!("{id}-run-{}", view.run.max(1)));
        }
        if let Some(operation) = self.starting {
            view.operation = Some(InFlight::new(operation, false));
            if matches!(view.phase, Phase::Created | Phase::Stopped | Phase::Exited | Phase::Gone) {
                (view.desired, view.remedy) = (Desired::Running, Remedy::Wait);
            }
        }
        view
    }
}

impl Store {
    pub(crate) fn new() -> Self {
        Self { records: Mutex::default(), events: broadcast::Sender::new(4096) }
    }

    fn records(&self) -> MutexGuard<'_, BTreeMap<SandboxId, Record>> {
        self.records.lock().expect("no panic")
    }

    fn show(&self, record: &mut Record) -> Status {
        let view = record.view();
        if !record.deleted && (view != record.shown || view.revision == 0) {
            record.shown = view;
            record.shown.revision += 1;
            drop(self.events.send(record.shown.clone().into()));
        }
        record.shown.clone()
    }

    /// Takes in a status of the driver underneath, and returns the latest to show.
    pub(crate) fn publish(&self, inner: Status) -> Status {
        let mut records = self.records();
        let record = records.entry(inner.id.clone()).or_insert_with(|| Record {
            inner: inner.clone(),
            shown: Status::new(&inner.name, inner.id.clone()),
            starting: None,
            deleted: false,
        });
        if inner.revision >= record.inner.revision {
            record.inner = inner;
        }
        self.show(record)
    }

    pub(crate) fn set_starting(&self, id: &SandboxId, starting: Option<Operation>) -> Status {
        let mut records = self.records();
        let record = records.get_mut(id).expect("a published sandbox");
        record.starting = starting;
        self.show(record)
    }

    pub(crate) fn delete(&self, deleted: &Deleted) {
        if let Some(record) = self.records().get_mut(&deleted.id).filter(|record| !record.deleted) {
            record.deleted = true;
            drop(self.events.send(Event::Deleted(deleted.clone())));
        }
    }

    fn find<T>(&self, name: &str, read: impl FnOnce(&Record) -> T) -> Option<T> {
        self.records()
            .values()
            .find(|record| !record.deleted && record.inner.name == name)
            .map(read)
    }

    /// The revision underneath, if the one that is shown is still `revision`.
    pub(crate) fn inner_revision(&self, name: &str, revision: u64) -> Result<u64> {
        let current = |r: &Record| (r.shown.revision == revision).then_some(r.inner.revision);
        let changed = || Error::new(ErrorKind::Conflict, format!("{name} has changed since"));
        self.find(name, current).flatten().ok_or_else(changed)
    }

    /// Waits until no start of this sandbox is under way.
    pub(crate) async fn idle(&self, name: &str) {
        let mut events = self.events.subscribe();
        while self.find(name, |record| record.starting).flatten().is_some() {
            drop(events.recv().await);
        }
    }

    /// Each container's id underneath, and the id that is shown for it.
    pub(crate) fn container_ids(&self) -> Vec<(ContainerId, ContainerId)> {
        let ids = |status: &Status| {
            Vec::from_iter(status.containers.iter().filter_map(|container| container.id.clone()))
        };
        self.records().values().flat_map(|r| ids(&r.inner).into_iter().zip(ids(&r.shown))).collect()
    }

    /// A watch that is `lag` behind, and gives only the last of a sandbox's changes in that time.
    pub(crate) fn watch(&self, lag: Duration) -> EventStream {
        let records = self.records();
        let present = records.values().filter(|record| !record.deleted);
        let mut first = Vec::from_iter(present.map(|record| Event::from(record.shown.clone())));
        first.push(Event::Synced);
        let batches = stream::unfold(self.events.subscribe(), move |mut events| async move {
            let mut batch = vec![events.recv().await.ok()?];
            tokio::time::sleep(lag).await;
            while let Ok(event) = events.try_recv() {
                batch.retain(|old| status_id(old).is_none() || status_id(old) != status_id(&event));
                batch.push(event);
            }
            Some((stream::iter(batch), events))
        });
        stream::iter(first).chain(batches.flatten()).boxed()
    }
}

fn status_id(event: &Event) -> Option<&SandboxId> {
    match event {
        Event::Status { status, .. } => Some(&status.id),
        _ => None,
    }
}
