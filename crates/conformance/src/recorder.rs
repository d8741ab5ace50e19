//! A recording of everything that drivers' watches said, and of what the scenario did meanwhile.

use std::collections::HashSet;
use std::fmt::Write;
use std::time::Duration;

use futures::StreamExt;
use sandbox_driver_api::{Event, EventStream, SandboxId, Status};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Fault;

#[derive(Clone)]
pub(crate) struct Recorder {
    entries: watch::Sender<Vec<(Duration, Entry)>>,
    began: Instant,
}

pub(crate) enum Entry {
    Event(Event),
    /// Something that the scenario did.
    Note(String),
    Fault(Fault),
}

impl Recorder {
    pub(crate) fn new() -> Self {
        Self { entries: watch::Sender::default(), began: Instant::now() }
    }

    fn push(&self, entry: Entry) {
        self.entries.send_modify(|entries| entries.push((self.began.elapsed(), entry)));
    }

    pub(crate) fn note(&self, note: String) {
        self.push(Entry::Note(note));
    }

    pub(crate) fn fault(&self, fault: &Fault) {
        self.push(Entry::Fault(fault.clone()));
    }

    pub(crate) fn last_fault(&self) -> Option<String> {
        self.entries.borrow().iter().rev().find_map(|(_, entry)| match entry {
            Entry::Fault(fault) => Some(format!("{fault:?}")),
            _ => None,
        })
    }

    /// Forgets all but the latest status under each name, so that a long run needs no more memory.
    pub(crate) fn trim(&self) {
        self.entries.send_modify(|entries| {
            let mut names = HashSet::new();
            entries.reverse();
            entries.retain(|(_, entry)| {
                matches!(entry, Entry::Event(Event::Status { status, .. }) if names.insert(status.name.clone()))
            });
            entries.reverse();
        });
    }

    /// Records up to `Synced`, and returns the future that records the rest.
    pub(crate) async fn record(&self, mut events: EventStream) -> impl Future<Output = ()> + use<> {
        while let Some(event) = events.next().await.filter(|event| *event != Event::Synced) {
            self.push(Entry::Event(event));
        }
        self.push(Entry::Event(Event::Synced));
        let recorder = self.clone();
        events.for_each(move |event| {
            recorder.push(Entry::Event(event));
            std::future::ready(())
        })
    }

    pub(crate) fn changes(&self) -> watch::Receiver<Vec<(Duration, Entry)>> {
        self.entries.subscribe()
    }

    pub(crate) fn events(&self) -> Vec<Event> {
        let entries = self.entries.borrow();
        let events = entries.iter().filter_map(|(_, entry)| match entry {
            Entry::Event(event) => Some(event.clone()),
            Entry::Note(_) | Entry::Fault(_) => None,
        });
        events.collect()
    }

    /// Every status that was shown, oldest first.
    pub(crate) fn statuses(&self) -> Vec<Status> {
        let statuses = self.events().into_iter().filter_map(|event| match event {
            Event::Status { status, .. } => Some(*status),
            _ => None,
        });
        statuses.collect()
    }

    pub(crate) fn latest(&self, name: &str) -> Option<Status> {
        self.entries.borrow().iter().rev().find_map(|(_, entry)| match entry {
            Entry::Event(Event::Status { status, .. }) if status.name == name => {
                Some(Status::clone(status))
            }
            _ => None,
        })
    }

    pub(crate) fn saw_deleted(&self, id: &SandboxId) -> bool {
        let entries = self.entries.borrow();
        entries
            .iter()
            .any(|(_, entry)| matches!(entry, Entry::Event(Event::Deleted(gone)) if gone.id == *id))
    }

    /// The end of the recording, one line for each entry.
    pub(crate) fn timeline(&self) -> String {
        let entries = self.entries.borrow();
        let mut text = String::new();
        for (at, entry) in entries.iter().skip(entries.len().saturating_sub(40)) {
            let line = match entry {
                Entry::Event(Event::Status { status, .. }) => summary(status),
                Entry::Event(other) => format!("{other:?}"),
                Entry::Note(note) => format!("-- {note}"),
                Entry::Fault(fault) => format!("-- {fault:?}"),
            };
            let _ = writeln!(text, "{:7.3}s {line}", at.as_secs_f64());
        }
        text
    }
}

pub(crate) fn summary(status: &Status) -> String {
    let mut text =
        format!("{} r{} run {} {}", status.name, status.revision, status.run, status.phase);
    for (label, exit) in [("exit", &status.exit), ("last", &status.last_exit)] {
        if let Some(exit) = exit {
            let _ = write!(text, " {label}={}/{:?}", exit.cause, exit.code);
        }
    }
    for condition in &status.conditions {
        let _ = write!(text, " [{}: {}]", condition.kind, condition.message);
    }
    if let Some(operation) = status.operation {
        let _ = write!(
            text,
            " ({}{})",
            operation.kind,
            if operation.abandoned { ", abandoned" } else { "" }
        );
    }
    text
}
