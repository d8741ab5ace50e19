//! A container's recent events, and what the daemon was doing when each was heard.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Answer, Ping, TaskRecord};
use crate::backend::{EventKind, RuntimeEvent};
use crate::clock::Moment;

/// More than one task and its trailing events need, even with a flood of harmless signals.
const CAPACITY: usize = 48;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct EventLog(Vec<LoggedEvent>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LoggedEvent {
    pub kind: EventKind,
    /// The runtime's stamp.
    pub at: Timestamp,
    /// The runtime's key of the task that it is about, if the event has one.
    #[serde(rename = "life")]
    pub task_key: Option<String>,
    #[serde(rename = "heard")]
    pub received: Moment,
    /// Whether it came on the event stream, and not only in a replay.
    pub live: bool,
    /// The daemon instance that told of it.
    pub instance: Option<String>,
    /// For a kill, the first ping after it was heard.
    pub first_ping: Option<Ping>,
    /// For a kill, the first ping that a daemon answered.
    pub answered: Option<Ping>,
}

impl LoggedEvent {
    pub(super) fn is_kill(&self) -> bool {
        matches!(self.kind, EventKind::Kill(_))
    }
}

impl EventLog {
    /// Adds an event, unless it is known already or is no evidence of anything.
    pub(crate) fn add(
        &mut self,
        event: &RuntimeEvent,
        received: Moment,
        live: bool,
        instance: Option<&String>,
    ) {
        if event.kind == EventKind::Changed {
            return;
        }
        let same = |entry: &&mut LoggedEvent| (entry.kind, entry.at) == (event.kind, event.at);
        if let Some(known) = self.0.iter_mut().find(same) {
            known.live |= live;
            return;
        }
        let entry = LoggedEvent {
            kind: event.kind,
            at: event.at,
            task_key: event.life.clone(),
            received,
            live,
            instance: instance.cloned(),
            first_ping: None,
            answered: None,
        };
        self.0.insert(self.0.partition_point(|known| known.at <= event.at), entry);
        if self.0.len() > CAPACITY {
            self.0.remove(0);
        }
    }

    /// Records a ping on every kill that was heard before it was sent.
    pub(crate) fn pinged(&mut self, ping: &Ping) {
        let before = |entry: &&mut LoggedEvent| {
            entry.is_kill() && !ping.sent.since(entry.received).is_negative()
        };
        for entry in self.0.iter_mut().filter(before) {
            if entry
                .first_ping
                .as_ref()
                .is_none_or(|first| ping.sent.since(first.sent).is_negative())
            {
                entry.first_ping = Some(ping.clone());
            }
            if matches!(ping.answer, Answer::Serving(_)) {
                entry.answered.get_or_insert_with(|| ping.clone());
            }
        }
    }

    /// Whether some kill has not been followed by an answered ping.
    pub(crate) fn awaits_ping(&self) -> bool {
        self.0.iter().any(|entry| entry.is_kill() && entry.answered.is_none())
    }

    pub(super) fn entries(&self) -> &[LoggedEvent] {
        &self.0
    }

    /// The events of one task, oldest first: from its start up to the start of the next.
    pub(super) fn of<'a>(&'a self, task: &'a TaskRecord) -> Vec<&'a LoggedEvent> {
        self.of_except(task, |_| false)
    }

    /// The same, without those that only a stamp in doubt would make this task's.
    pub(super) fn of_except<'a>(
        &'a self,
        task: &'a TaskRecord,
        in_doubt: impl Fn(&LoggedEvent) -> bool,
    ) -> Vec<&'a LoggedEvent> {
        let mut entries = Vec::new();
        let (mut started, mut died) = (false, false);
        for entry in &self.0 {
            let began = task.started_at.unwrap_or(task.born.wall);
            let belongs = match &entry.task_key {
                Some(key) => task.key.as_ref() == Some(key),
                None if in_doubt(entry) => false,
                // The clock was set since the task began, so its start may have a later stamp.
                None if entry.live && entry.received.is_past_a_step(task.born) => {
                    let lag = entry.received.wall.duration_since(entry.at);
                    entry.received.since(task.born) > lag.abs() || entry.at >= began
                }
                None => entry.at >= began,
            };
            if belongs {
                if entry.kind == EventKind::Started {
                    if entry.task_key.is_none() && (started || died) {
                        break;
                    }
                    started = true;
                }
                died |= matches!(entry.kind, EventKind::Died(_));
                entries.push(entry);
            }
        }
        entries
    }

    /// Forgets what came before a task, and says whether another task began in between.
    pub(super) fn turn_to(&mut self, task: &TaskRecord, previous: Option<&TaskRecord>) -> bool {
        let before = |entry: &LoggedEvent| match (&entry.task_key, task.started_at) {
            (Some(key), _) => task.key.as_ref() != Some(key) && entry.at < task.born.wall,
            (None, Some(started_at)) => entry.at < started_at,
            (None, None) => false,
        };
        let own = previous.map(|previous| self.of(previous)).unwrap_or_default();
        let since = previous.map(|previous| previous.started_at.unwrap_or(previous.born.wall));
        let missed = self.0.iter().any(|entry| {
            entry.kind == EventKind::Started
                && before(entry)
                && since.is_none_or(|since| entry.at > since)
                && !own.contains(&entry)
        });
        self.0.retain(|entry| !before(entry));
        missed
    }
}
