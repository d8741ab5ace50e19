//! Signalling a task. Each signal is stored as an intent before it is sent.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{Error, ErrorKind, Request, Result, SandboxId, Signal};

use crate::backend::Delivery;
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::records::{Records, require_answer};
use crate::model::deadlines::{DEATH_TIMEOUT, orphan_answer_timeout};
use crate::model::windows::{ANSWER_TIMEOUT, KILL_WINDOW};
use crate::model::{Member, Outcome, Record, SignalIntent};
use crate::store::Durability;
use crate::timeout::in_time;

/// One task of one member.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub id: &'a SandboxId,
    pub member: &'a Member,
    serial: u64,
}

impl<'a> Target<'a> {
    pub(crate) fn new(record: &'a Record, member: &'a Member) -> Option<Self> {
        Some(Self { id: &record.id, member, serial: member.alive()?.serial })
    }

    pub(crate) fn is_dead(&self, record: &Record) -> bool {
        record
            .tagged(&self.member.tag)
            .and_then(Member::alive)
            .is_none_or(|task| task.serial != self.serial)
    }
}

/// A signal to send, and what it is to explain.
pub(crate) struct SignalRequest<'a> {
    pub request: &'a Request,
    pub signal: Signal,
    /// For the first signal of a stop, the grace period.
    pub grace: Option<Duration>,
    pub forced: bool,
}

/// Sends the driver's own signals.
#[derive(Clone)]
pub(crate) struct Signals {
    link: Arc<Link>,
    records: Records,
    observer: Arc<Observer>,
}

impl Signals {
    pub(crate) fn new(link: Arc<Link>, records: Records, observer: Arc<Observer>) -> Self {
        Self { link, records, observer }
    }

    /// Stores the intent, and then sends the signal. `guard` may forbid it.
    pub(crate) async fn send(
        &self,
        target: Target<'_>,
        wanted: SignalRequest<'_>,
        guard: impl Fn(&Record) -> Result<()>,
    ) -> Result<()> {
        let Target { id, member, serial } = target;
        let Some(container) = &member.container else { return Ok(()) };
        let caller = self.records.store().holder().await?;
        // Its exit has these figures if the runtime removes its cgroup before the witness gets to it.
        self.observer.handles().live(id, member).and_then(|handle| handle.stats());
        let seen = self.observer.handles().read(id, member);
        let stored = self.records.change(id, Durability::Intent, |record| {
            guard(record)?;
            record.witness(|other| if other.tag == member.tag { &seen } else { &[] });
            if target.is_dead(record) {
                return Ok(None);
            }
            let intent = SignalIntent {
                serial: record.next_serial(),
                request: wanted.request.clone(),
                signal: wanted.signal,
                at: self.records.now(),
                window: wanted.grace.unwrap_or_default() + KILL_WINDOW,
                stops: wanted.grace.is_some(),
                forced: wanted.forced,
                sent: false,
                outlived: false,
                caller: Some(caller.clone()),
                answered: None,
                inherited: false,
            };
            let number = intent.serial;
            record
                .task_mut(&member.tag, serial)
                .into_iter()
                .for_each(|task| task.add_intent(intent.clone()));
            Ok(Some(number))
        });
        let (Some(number), _) = stored.await? else { return Ok(()) };

        // With its monitor dead, a runtime may send the signal and then wait for ever for the exit.
        let unanswered = async {
            let orphaned = |record: &Record| {
                let task = record.tagged(&member.tag).and_then(|member| member.task.as_ref());
                target.is_dead(record) && task.is_none_or(|task| task.monitor_death().is_some())
            };
            let mut changes = self.records.store().changes();
            while !self.records.store().get(id).is_ok_and(|record| orphaned(&record))
                && changes.changed().await.is_ok()
            {}
            tokio::time::sleep(orphan_answer_timeout(self.link.read_timeout())).await;
        };
        let sent = tokio::select! {
            sent = in_time(ANSWER_TIMEOUT, self.link.backend().signal(container, wanted.signal)) => sent.map(Some),
            () = unanswered => Ok(None),
        };
        let outcome = match &sent {
            Ok(Some(Delivery::Sent)) => Outcome::Reached,
            // The runtime may have lost a task that is still there.
            Ok(Some(Delivery::NotRunning)) => match self.observer.handles().live(id, member) {
                Some(handle) if handle.signal(wanted.signal) => Outcome::Reached,
                _ => Outcome::Missed,
            },
            Ok(None) => Outcome::Unknown,
            Err(error) if error.is_outcome_unknown() => Outcome::Unknown,
            Err(_) => Outcome::Missed,
        };
        // A runtime can send a signal, and then fail as it waits for the exit.
        let perhaps = sent.as_ref().is_err_and(|error| error.kind() != ErrorKind::Unreachable);
        let confirmed = self.records.change(id, Durability::Observation, |record| {
            let outcome =
                if perhaps && target.is_dead(record) { Outcome::Unknown } else { outcome };
            // By now the next task may have inherited the intent.
            let task = record.tagged_mut(&member.tag).and_then(|member| member.task.as_mut());
            task.into_iter().for_each(|task| task.conclude(number, outcome, self.records.now()));
            Ok(())
        });
        let ((), record) = confirmed.await?;
        // The cause of a death that came first has waited for this.
        if target.is_dead(&record) {
            self.observer.enqueue(id);
        }
        sent.map(drop)
    }

    pub(crate) async fn await_death(&self, target: Target<'_>) -> Result<()> {
        let over =
            |record: &Record| target.is_dead(record) || record.outage().is_some_and(|o| !o.vouched);
        self.observer.until(target.id, DEATH_TIMEOUT, over).await?;
        let record = self.records.store().get(target.id)?;
        if target.is_dead(&record) {
            return Ok(());
        }
        let message = format!("{} is still alive after SIGKILL", target.member.name);
        let error =
            require_answer(&record).err().unwrap_or(Error::new(ErrorKind::Timeout, message));
        Err(error.with_outcome_unknown())
    }

    /// A frozen task acts on no signal, and under cgroup v1 not even on SIGKILL.
    pub(crate) async fn thaw(&self, member: &Member) -> Result<()> {
        match (&member.container, member.alive()) {
            (Some(container), Some(task)) if task.paused => {
                self.link.backend().set_paused(container, false).await
            }
            _ => Ok(()),
        }
    }
}
