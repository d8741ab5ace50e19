//! A recording of everything that drivers' watches said, and the rules that hold for all of it.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;
use sandbox_driver_api::{
    Cause, ConditionKind, Desired, Event, EventStream, Exit, Phase, Remedy, SandboxId, Status,
};
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Fault;

#[derive(Clone)]
pub(crate) struct Tape {
    entries: watch::Sender<Vec<(Duration, Entry)>>,
    began: Instant,
}

pub(crate) enum Entry {
    Event(Event),
    /// Something that the scenario did.
    Remark(String),
    Fault(Fault),
}

impl Tape {
    pub(crate) fn new() -> Self {
        Self { entries: watch::Sender::default(), began: Instant::now() }
    }

    fn push(&self, entry: Entry) {
        self.entries.send_modify(|entries| entries.push((self.began.elapsed(), entry)));
    }

    pub(crate) fn remark(&self, remark: String) {
        self.push(Entry::Remark(remark));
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
        let tape = self.clone();
        events.for_each(move |event| {
            tape.push(Entry::Event(event));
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
            Entry::Remark(_) | Entry::Fault(_) => None,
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

    /// Checks what holds in every scenario, and returns the last word on each run's end.
    pub(crate) fn audit(&self) -> Result<HashMap<(SandboxId, u64), Exit>> {
        let mut last: HashMap<SandboxId, Status> = HashMap::new();
        let mut ends: HashMap<(SandboxId, u64), Exit> = HashMap::new();
        for status in self.statuses() {
            coherent(&status).map_err(|error| error.context(summary(&status)))?;
            if let Some(before) = last.get(&status.id) {
                let (was, is) = (before.revision, status.revision);
                ensure!(
                    is > was || status == *before,
                    "revision {is} differs from revision {was} before it"
                );
                ensure!(status.run >= before.run, "the run went back at revision {is}");
                let revived =
                    before.run == status.run && before.exit.is_some() && status.exit.is_none();
                ensure!(!revived, "run {} came back from its end at revision {is}", status.run);
            }
            for exit in status.last_exit.iter().chain(&status.exit) {
                if let Some(before) = ends.insert((status.id.clone(), exit.run), exit.clone()) {
                    ensure!(
                        before == *exit || before.cause == Cause::Unknown,
                        "run {} ended twice",
                        exit.run
                    );
                }
            }
            last.insert(status.id.clone(), status);
        }
        Ok(ends)
    }

    /// The end of the recording, one line for each entry.
    pub(crate) fn timeline(&self) -> String {
        let entries = self.entries.borrow();
        let mut text = String::new();
        for (at, entry) in entries.iter().skip(entries.len().saturating_sub(40)) {
            let line = match entry {
                Entry::Event(Event::Status { status, .. }) => summary(status),
                Entry::Event(other) => format!("{other:?}"),
                Entry::Remark(remark) => format!("-- {remark}"),
                Entry::Fault(fault) => format!("-- {fault:?}"),
            };
            let _ = writeln!(text, "{:7.3}s {line}", at.as_secs_f64());
        }
        text
    }
}

/// The remedies that fit a status.
fn remedies(status: &Status) -> &'static [Remedy] {
    let (wanted, failed) =
        (status.desired == Desired::Running, status.has(ConditionKind::StartFailed));
    match status.phase {
        Phase::Unknown => &[Remedy::Wait],
        _ if status.has(ConditionKind::RemovalFailed) => &[Remedy::Delete],
        Phase::Running if status.ready => &[Remedy::None],
        Phase::Stopped if wanted && status.operation.is_some_and(|op| !op.abandoned) => {
            &[Remedy::Wait, Remedy::None]
        }
        Phase::Created | Phase::Stopped | Phase::Exited if failed => {
            &[Remedy::Start, Remedy::Recover, Remedy::Replace]
        }
        Phase::Gone if failed => &[Remedy::Recover, Remedy::Replace],
        // Release 0.1 asked drivers for the second.
        Phase::Stopped if wanted => &[Remedy::Start, Remedy::None],
        Phase::Paused | Phase::Stopped => &[Remedy::None],
        Phase::Exited if status.exit.as_ref().is_some_and(Exit::is_success) => &[Remedy::None],
        Phase::Created | Phase::Exited => &[Remedy::Start],
        Phase::Degraded | Phase::Gone => &[Remedy::Recover],
        _ => &[Remedy::Wait],
    }
}

/// Checks that the fields of one status agree with each other.
fn coherent(status: &Status) -> Result<()> {
    let exit = status.exit.as_ref();
    let remedies = remedies(status);
    ensure!(remedies.contains(&status.remedy), "the remedy should be one of {remedies:?}");
    ensure!(!status.ready || status.phase == Phase::Running, "it is ready and not running");
    ensure!(exit.is_none_or(|exit| exit.run == status.run), "its exit is another run's");
    ensure!(
        status.last_exit.as_ref().is_none_or(|exit| exit.run + 1 == status.run),
        "its last exit is not the run before"
    );
    match status.phase {
        Phase::Exited | Phase::Stopped => ensure!(exit.is_some(), "it has ended and has no exit"),
        Phase::Running | Phase::Paused => ensure!(exit.is_none(), "it is alive and has an exit"),
        Phase::Degraded => ensure!(
            exit.is_none() && !status.conditions.is_empty(),
            "nothing says how it is degraded"
        ),
        Phase::Unknown => ensure!(status.last_known.is_some(), "it lacks its last known phase"),
        _ => {}
    }
    Ok(())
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
