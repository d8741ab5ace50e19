//! What is stored of a sandbox. It has no secret: the spec is in a Secret of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{
    Backoff, Desired, Error, Exit, Operation, Request, Result, Rollback, SandboxId, excerpt,
};
use sandbox_driver_core::parts::Lifetime;
use serde::{Deserialize, Serialize};

use super::attempt::Attempt;
use super::generation::{Generation, Later};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub name: String,
    pub id: SandboxId,
    /// It is stored beside the rest, to be read even if that cannot be.
    #[serde(skip)]
    pub revision: u64,
    /// Why this only stands in for the record.
    #[serde(skip)]
    pub unreadable: Option<String>,
    pub desired: Desired,
    pub labels: BTreeMap<String, String>,
    pub current: Generation,
    pub run: u64,
    pub started_at: Option<Timestamp>,
    /// The ends of the latest runs, oldest first.
    pub exits: Vec<Exit>,
    /// Whether `stop` or `kill` was called in this run.
    pub is_stopped: bool,
    /// The latest Pod.
    pub attempt: Option<Attempt>,
    /// How many there have been.
    pub attempts: u64,
    pub pending: Option<Pending>,
    pub backoff: Option<Backoff>,
    pub rollback: Option<Rollback>,
    pub lifetime: Lifetime,
    /// Generations whose objects are still to be removed.
    pub retired: Vec<Generation>,
    #[serde(flatten)]
    later: Later,
}

/// An operation that has begun and not ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pending {
    pub request: Request,
    /// Names its holder. Each of the holder's writes checks it.
    pub token: String,
    /// When the lease lapses. `None` once it has, or was given up.
    pub held_until: Option<Timestamp>,
    /// For a delete, whether the volumes go too.
    pub removes_volumes: bool,
    pub replacement: Option<Replacement>,
    #[serde(flatten)]
    later: Later,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Replacement {
    pub next: Generation,
    pub step: Step,
    pub grace: Option<Duration>,
    pub ready_timeout: Duration,
    /// What a rollback goes back to.
    pub was_desired: Desired,
    pub was_alive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Step {
    /// The next generation's objects are being made, and the old run is untouched.
    Preparing,
    Switching,
    RollingBack,
}

impl Pending {
    /// One that nobody holds yet.
    pub(crate) fn new(request: Request) -> Self {
        let (token, later) = (String::new(), Later::new());
        Self { request, token, held_until: None, removes_volumes: false, replacement: None, later }
    }

    pub(crate) fn is_held(&self, now: Timestamp) -> bool {
        self.held_until.is_some_and(|until| until > now)
    }
}

impl Record {
    pub(crate) fn new(name: &str, id: SandboxId, current: Generation, now: Timestamp) -> Self {
        Self {
            name: name.to_owned(),
            id,
            revision: 0,
            unreadable: None,
            desired: Desired::Stopped,
            labels: BTreeMap::new(),
            lifetime: Lifetime::new(current.ttl, current.idle_timeout, now),
            current,
            run: 0,
            started_at: None,
            exits: Vec::new(),
            is_stopped: false,
            attempt: None,
            attempts: 0,
            pending: None,
            backoff: None,
            rollback: None,
            retired: Vec::new(),
            later: Later::new(),
        }
    }

    /// The latest Pod, unless all of it is known to have ended.
    pub(crate) fn active(&self) -> Option<&Attempt> {
        self.attempt.as_ref().filter(|attempt| attempt.is_active())
    }

    /// The generation of the latest Pod, which during a replace is the next.
    pub(crate) fn shown(&self) -> &Generation {
        self.attempt.as_ref().map_or(&self.current, |attempt| &attempt.generation)
    }

    /// The generation that the next Pod is to run.
    pub(crate) fn wanted(&mut self) -> &mut Generation {
        match self.pending.as_mut().and_then(|pending| pending.replacement.as_mut()) {
            Some(Replacement { next, step: Step::Switching, .. }) => next,
            _ => &mut self.current,
        }
    }

    /// The place of the workload that a call names. The default is the first.
    pub(crate) fn place_of(&self, container: Option<&str>) -> Result<usize> {
        let mut names = self.shown().workloads.iter().map(|workload| &*workload.name);
        names.position(|name| container.is_none_or(|wanted| wanted == name)).ok_or_else(|| {
            let wanted = excerpt(container.unwrap_or_default());
            Error::invalid(format!("{} has no container named {wanted:?}", self.name))
        })
    }

    /// Stores the intent to end the latest Pod, before anything is sent. The first request stands,
    /// and a later one can only shorten its grace period.
    pub(crate) fn ask_to_end(
        &mut self,
        request: &Request,
        grace: Option<Duration>,
        now: Timestamp,
    ) {
        if let Some(attempt) = self.attempt.as_mut().filter(|attempt| attempt.is_active()) {
            attempt.ask_to_end(request, grace, now);
        }
    }

    pub(crate) fn want_stopped(&mut self) {
        (self.desired, self.is_stopped, self.backoff) = (Desired::Stopped, true, None);
    }

    /// A caller, and no restart policy, wants it running.
    pub(crate) fn want_running(&mut self, now: Timestamp) {
        (self.desired, self.backoff) = (Desired::Running, None);
        let is_alive = self.active().is_some();
        self.lifetime.revive(self.current.ttl, is_alive, now);
        self.touch(now);
    }

    /// Counts it as used now. Returns how soon a use that goes on must be stored again.
    pub(crate) fn touch(&mut self, now: Timestamp) -> Option<Duration> {
        self.lifetime.touch(self.current.idle_timeout, now)
    }

    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        self.lifetime.due_at(self.current.idle_timeout).filter(|_| !self.lifetime.spent)
    }

    /// What is left to do if its operation ends now: a Pod to delete, or one to make.
    pub(crate) fn unfinished(&self) -> Option<Pending> {
        let attempt = self.active().filter(|own| !own.is_deleted)?;
        let is_left = attempt.intent.is_some() || !attempt.is_released || attempt.is_lookup;
        let kind =
            if self.desired == Desired::Running { Operation::Start } else { Operation::Stop };
        is_left.then(|| Pending::new(Request::new(kind)))
    }

    /// Ends the pending operation. The objects of a replace that was not committed are to go.
    pub(crate) fn drop_pending(&mut self) {
        let replacement = self.pending.take().and_then(|pending| pending.replacement);
        self.retired.extend(replacement.map(|replacement| replacement.next));
    }
}
