//! A container's recent events, and what the daemon was doing when each was heard.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Life;
use crate::backend::{EventKind, RuntimeEvent};
use crate::clock::Moment;

/// More than one life and its trailing events need, even with a flood of harmless signals.
const CAPACITY: usize = 48;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Journal(Vec<Note>);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Note {
    pub kind: EventKind,
    /// The runtime's stamp.
    pub at: Timestamp,
    pub life: Option<String>,
    pub heard: Moment,
    /// Whether it came on the event stream, and not only in a replay.
    pub live: bool,
    /// The daemon instance that told of it.
    pub instance: Option<String>,
    /// For a kill, the first ping after it was heard.
    pub first_ping: Option<Ping>,
    /// For a kill, the first ping that a daemon answered.
    pub answered: Option<Ping>,
}

/// An attempt to reach the daemon on a new connection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ping {
    pub sent: Moment,
    pub answer: Answer,
    /// How long the answer took.
    #[serde(default)]
    pub took: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Answer {
    /// This daemon instance answered.
    Serving(Option<String>),
    /// The connection was refused or dropped.
    Refused,
    /// Nothing came back in time.
    Silent,
}

impl Note {
    pub(super) fn is_kill(&self) -> bool {
        matches!(self.kind, EventKind::Kill(_))
    }
}

impl Journal {
    /// Adds an event, unless it is known already or is no evidence of anything.
    pub(crate) fn add(
        &mut self,
        event: &RuntimeEvent,
        heard: Moment,
        live: bool,
        instance: Option<&String>,
    ) {
        if event.kind == EventKind::Changed {
            return;
        }
        let same = |note: &&mut Note| (note.kind, note.at) == (event.kind, event.at);
        if let Some(known) = self.0.iter_mut().find(same) {
            known.live |= live;
            return;
        }
        let note = Note {
            kind: event.kind,
            at: event.at,
            life: event.life.clone(),
            heard,
            live,
            instance: instance.cloned(),
            first_ping: None,
            answered: None,
        };
        self.0.insert(self.0.partition_point(|known| known.at <= event.at), note);
        if self.0.len() > CAPACITY {
            self.0.remove(0);
        }
    }

    /// Records a ping on every kill that was heard before it was sent.
    pub(crate) fn pinged(&mut self, ping: &Ping) {
        let before =
            |note: &&mut Note| note.is_kill() && !ping.sent.since(note.heard).is_negative();
        for note in self.0.iter_mut().filter(before) {
            if note
                .first_ping
                .as_ref()
                .is_none_or(|first| ping.sent.since(first.sent).is_negative())
            {
                note.first_ping = Some(ping.clone());
            }
            if matches!(ping.answer, Answer::Serving(_)) {
                note.answered.get_or_insert_with(|| ping.clone());
            }
        }
    }

    /// Whether some kill has not been followed by an answered ping.
    pub(crate) fn awaits_ping(&self) -> bool {
        self.0.iter().any(|note| note.is_kill() && note.answered.is_none())
    }

    pub(super) fn notes(&self) -> &[Note] {
        &self.0
    }

    /// The notes of one life, oldest first: from its start up to the start of the next.
    pub(super) fn of<'a>(&'a self, life: &'a Life) -> Vec<&'a Note> {
        self.of_except(life, |_| false)
    }

    /// The same, without those that only a stamp in doubt would make this life's.
    pub(super) fn of_except<'a>(
        &'a self,
        life: &'a Life,
        in_doubt: impl Fn(&Note) -> bool,
    ) -> Vec<&'a Note> {
        let mut notes = Vec::new();
        let (mut started, mut died) = (false, false);
        for note in &self.0 {
            let began = life.started_at.unwrap_or(life.born.wall);
            let belongs = match &note.life {
                Some(key) => life.key.as_ref() == Some(key),
                None if in_doubt(note) => false,
                // The clock was set since the life began, so its start may have a later stamp.
                None if note.live && note.heard.is_past_a_step(life.born) => {
                    let lag = note.heard.wall.duration_since(note.at);
                    note.heard.since(life.born) > lag.abs() || note.at >= began
                }
                None => note.at >= began,
            };
            if belongs {
                if note.kind == EventKind::Started {
                    if note.life.is_none() && (started || died) {
                        break;
                    }
                    started = true;
                }
                died |= matches!(note.kind, EventKind::Died(_));
                notes.push(note);
            }
        }
        notes
    }

    /// Forgets what came before a life, and says whether another life began in between.
    pub(super) fn turn_to(&mut self, life: &Life, previous: Option<&Life>) -> bool {
        let before = |note: &Note| match (&note.life, life.started_at) {
            (Some(key), _) => life.key.as_ref() != Some(key) && note.at < life.born.wall,
            (None, Some(started_at)) => note.at < started_at,
            (None, None) => false,
        };
        let own = previous.map(|previous| self.of(previous)).unwrap_or_default();
        let since = previous.map(|previous| previous.started_at.unwrap_or(previous.born.wall));
        let missed = self.0.iter().any(|note| {
            note.kind == EventKind::Started
                && before(note)
                && since.is_none_or(|since| note.at > since)
                && !own.contains(&note)
        });
        self.0.retain(|note| !before(note));
        missed
    }
}
