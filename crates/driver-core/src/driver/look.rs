//! Looking at a sandbox: asking the runtime and the kernel, and recording what they say.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver_api::{Result, SandboxId, Status};

use super::engine::{Engine, if_found, published};
use super::tend::patience;
use crate::timeout::in_time;

use crate::clock::Moment;
use crate::labels::Identity;

use crate::model::{Answer, Context, Member, MemberObservation, Observation, Record, Reply};
use crate::store::Durability;

/// How many sandboxes are looked at together.
pub(super) const PARALLEL_OBSERVATIONS: usize = 32;
/// A death is not recorded until its observation ends, so a ping or replay that hangs must not hold it up
/// long.
pub(super) const FOLLOW_UP_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than the classifier waits on a runtime that answers at once.
pub(super) const SETTLE_TIMEOUT: Duration = Duration::from_secs(8);

impl Engine {
    /// Brings a record up to date. An unreachable runtime is recorded, and is no error.
    pub(super) async fn look(self: &Arc<Self>, id: &SandboxId) -> Result<Arc<Record>> {
        loop {
            self.store.sync().await?;
            let record = self.store.get(id)?;
            let lapsed = self.lapsed_lease(&record).await?;
            let dead_callers = self.dead_callers(&record).await?;
            let look = self.gather(&record).await;
            let watching = self.watching.load(Ordering::Relaxed);
            let deferring = !watching && look.ping.is_some() && self.store.has_watcher().await?;
            let witnessed = look.members.iter().any(|member| !member.kernel_states.is_empty());
            let (traits, same_clock) = (self.traits(), witnessed || self.shares_clock());
            let observed = self.change(id, Durability::Observation, |record| {
                record.revoke(lapsed.as_ref());
                record.forget_callers(&dead_callers);
                let (now, asked) = (self.clock.now(), look.began);
                let cx = Context { now, began: asked, traits, same_clock, deferring };
                Ok(record.reduce(&look, &cx))
            });
            if let (true, record) = observed.await? {
                self.prune_holds(id, Some(&record));
                if watching {
                    self.start_probing(&record);
                }
                return Ok(record);
            }
        }
    }

    async fn dead_callers(&self, record: &Record) -> Result<Vec<String>> {
        let mut dead = Vec::new();
        for caller in record.callers().cloned().collect::<Vec<_>>() {
            dead.extend((!self.store.is_present(&caller).await?).then_some(caller));
        }
        Ok(dead)
    }

    async fn gather(self: &Arc<Self>, record: &Record) -> Observation {
        let began = self.clock.now();
        let continuous = self.continuous.load(Ordering::Relaxed);
        let known_instance = self.runtime().instance.clone();
        self.rehold(record);
        // The anchor is asked last, so that its snapshot is never older than a workload's.
        let mut replies =
            join_all(record.current.workloads().map(|m| self.inspect(record, m))).await;
        if let Some(anchor) = record.current.anchor() {
            replies.insert(0, self.inspect(record, anchor).await);
        }
        let pairs = record.members().iter().zip(replies).zip(self.all_kernel_states(record));
        let mut members: Vec<MemberObservation> = pairs
            .map(|((member, reply), kernel_states)| MemberObservation {
                tag: member.tag.clone(),
                epoch: member.epoch,
                reply,
                replay: None,
                kernel_states,
            })
            .collect();

        let answered = members.iter().all(|seen| !matches!(seen.reply, Reply::Failed(_)));
        let limit =
            if answered { self.follow_up_timeout(record, began) } else { FOLLOW_UP_TIMEOUT };
        let traits = self.traits();
        let needs_ping = record.members().iter().zip(&members).any(|(member, seen)| {
            seen.needs_evidence(member)
                || traits.restart_ends_tasks && member.event_log.awaits_ping()
        });
        let ping = if needs_ping { Some(self.ping(limit).await) } else { None };
        let serving = ping.as_ref().is_some_and(|ping| matches!(ping.answer, Answer::Serving(_)));
        let replays = record.members().iter().zip(&mut members).map(|(member, seen)| async move {
            let wanted = serving && seen.needs_evidence(member) && seen.needs_replay(member, began);
            if let Some(container) = member.container.as_ref().filter(|_| wanted) {
                seen.replay = in_time(limit, self.backend.recent_events(container)).await.ok();
            }
        });
        join_all(replays).await;
        Observation { began, members, ping, continuous, known_instance }
    }

    /// A slow runtime gets longer. So does a death that is on record and still has no cause, since
    /// a replay can be far slower than an inspect, as Podman's from the journal is.
    fn follow_up_timeout(&self, record: &Record, began: Moment) -> Duration {
        let inspects = self.clock.now().since(began).unsigned_abs();
        let tasks = record.members().iter().filter_map(|member| member.task.as_ref());
        let open = tasks.filter(|task| task.is_open()).filter_map(|task| task.death.as_ref());
        let waited = open.map(|death| began.since(death.seen).unsigned_abs()).max();
        let wanted = (inspects * 4).max(waited.unwrap_or_default());
        wanted.min(self.config.read_timeout).max(FOLLOW_UP_TIMEOUT)
    }

    async fn inspect(self: &Arc<Self>, record: &Record, member: &Member) -> Reply {
        let Some(container) = &member.container else { return Reply::Absent };
        let identity =
            Identity { owner: self.store.owner(), sandbox: &record.id, tag: &member.tag };
        let absent = match self.query(self.backend.inspect(container)).await {
            Ok(Some(snapshot)) if identity.matches(&snapshot.labels) => {
                if let Some(pid) = snapshot.pid.filter(|_| snapshot.task.is_alive()) {
                    self.hold(record, member, pid);
                }
                return Reply::Found(Box::new(snapshot));
            }
            Ok(_) if member.absent => Ok(()),
            // Another runtime on the same socket would say this of every container.
            Ok(_) => self.verify_runtime().await.map(drop),
            Err(error) => Err(error),
        };
        absent.map_or_else(|error| Reply::Failed(error.to_string()), |()| Reply::Absent)
    }

    /// Whether the kernel shows every task of the record alive at this instant.
    pub(super) fn is_vouched_for(&self, record: &Record) -> bool {
        record.members().iter().all(|member| {
            member.outage.is_none()
                && member.alive().is_some_and(|task| !task.paused)
                && self.hold_on(&record.id, member).is_some_and(|hold| hold.is_sound())
        })
    }

    /// Whether the runtime need not be asked: the kernel rules out a death, and an event would
    /// have told of anything else.
    fn is_current(&self, record: &Record) -> bool {
        self.continuous.load(Ordering::Relaxed)
            && self.listening.load(Ordering::Relaxed)
            && record.lease.is_none()
            && !self.is_behind(&record.id)
            && self.is_vouched_for(record)
    }

    /// The named record as it is now.
    pub(super) async fn current(self: &Arc<Self>, name: &str) -> Result<Arc<Record>> {
        match self.store.named(name).filter(|record| self.is_current(record)) {
            Some(record) => Ok(record),
            None => self.look(&self.find(name).await?.id).await,
        }
    }

    pub(super) async fn status(self: &Arc<Self>, name: &str) -> Result<Status> {
        match self.store.named(name).filter(|record| self.is_current(record)) {
            Some(record) => published(&record),
            None => published(&*self.refresh(&self.find(name).await?.id).await?),
        }
    }

    /// Looks for a caller who wants the status. Without a watch loop to follow up, that includes
    /// waiting briefly for a cause, and running the probes that are due.
    pub(super) async fn refresh(self: &Arc<Self>, id: &SandboxId) -> Result<Arc<Record>> {
        let record = self.look(id).await?;
        if self.watching.load(Ordering::Relaxed) {
            if patience(self, &record).is_some() {
                self.tend(id, false);
            }
            return Ok(record);
        }
        self.settle(id).await?;
        self.run_due_probes(id).await?;
        self.store.get(id)
    }

    /// Waits briefly for the cause of every death, as long as the runtime answers.
    pub(super) async fn settle(self: &Arc<Self>, id: &SandboxId) -> Result<bool> {
        self.until(id, SETTLE_TIMEOUT, |record| !record.is_unsettled() || record.outage().is_some())
            .await
    }

    pub(super) async fn list(self: &Arc<Self>) -> Result<Vec<Status>> {
        self.store.sync().await?;
        let looks = self.store.all().into_iter().map(|record| {
            let engine = self.clone();
            async move {
                let id = &record.id;
                let found = match engine.store.get(id) {
                    Ok(record) if engine.is_current(&record) => Ok(record),
                    _ => engine.refresh(id).await,
                };
                if_found(found.and_then(|record| published(&record)))
            }
        });
        let looks: Vec<_> = looks.collect();
        let found: Vec<_> =
            stream::iter(looks).buffer_unordered(PARALLEL_OBSERVATIONS).try_collect().await?;
        let mut statuses: Vec<Status> = found.into_iter().flatten().collect();
        statuses.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(statuses)
    }
}
