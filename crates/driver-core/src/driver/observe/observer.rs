//! Keeping records up to date: once on demand, and again for as long as something is open.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use futures::future::OptionFuture;
use sandbox_driver_api::{ErrorKind, Result, SandboxId};
use tokio::sync::{Notify, Semaphore, mpsc};
use tokio::time::Instant;

use super::gather::gather;
use super::handles::{Handles, Listener};
use super::queue::{Next, Queue};
use crate::clock::{Moment, signed};
use crate::driver::link::Link;
use crate::driver::records::{Records, log_failure};
use crate::lock;
use crate::model::deadlines::{
    CATCH_UP_TIMEOUT, LONGEST_TURN, RETRY, SETTLE_TIMEOUT, pause_until, waiting_pauses,
};
use crate::model::{Context, Member, Proof, Record, Reduced, WatchState};
use crate::parts::Spawner;
use crate::store::Durability;

/// How many sandboxes are observed together.
pub(crate) const PARALLEL_OBSERVATIONS: usize = 32;

pub(crate) struct Observer {
    link: Arc<Link>,
    records: Records,
    spawner: Spawner,
    handles: Arc<Handles>,
    queue: Queue,
    /// Paces the questions about known deaths. A thousand at once would swamp the runtime, and so go unanswered.
    turns: Semaphore,
    /// With the time since when the event stream has been open.
    watch: Mutex<(WatchState, Option<Moment>)>,
    /// Told of each sandbox that has been observed, once a watcher listens.
    listener: OnceLock<mpsc::UnboundedSender<SandboxId>>,
}

impl Listener for Observer {
    fn died(&self, id: &SandboxId, proof: &Proof) {
        if self.watch_state().is_watching() {
            self.records.try_note(id, |record| record.witness_death(proof, self.records.now()));
        }
    }

    fn has_news(self: Arc<Self>, id: &SandboxId) {
        // Recording must not keep a handle from the next thing that the kernel says.
        self.spawner.spawn(self.clone().record_kernel_states(id.clone()));
    }
}

impl Observer {
    pub(crate) fn new(link: Arc<Link>, records: Records, spawner: Spawner) -> Arc<Self> {
        Arc::new_cyclic(|observer: &Weak<Self>| {
            let handles = Arc::new(Handles::new(link.clone(), spawner.clone(), observer.clone()));
            let (queue, watch, listener) = Default::default();
            let turns = Semaphore::new(PARALLEL_OBSERVATIONS);
            Self { link, records, spawner, handles, queue, turns, watch, listener }
        })
    }

    pub(crate) fn handles(&self) -> &Arc<Handles> {
        &self.handles
    }

    pub(crate) fn watch_state(&self) -> WatchState {
        lock(&self.watch).0
    }

    pub(crate) fn set_watch_state(&self, state: WatchState) {
        let (mut watch, is_open) =
            (lock(&self.watch), matches!(state, WatchState::Syncing | WatchState::Synced));
        *watch = (state, is_open.then(|| watch.1.unwrap_or_else(|| self.records.now())));
    }

    /// The sandboxes that are observed from now on, for the one watcher.
    pub(crate) fn listen(&self) -> mpsc::UnboundedReceiver<SandboxId> {
        let (sender, observed) = mpsc::unbounded_channel();
        self.listener.get_or_init(|| sender);
        observed
    }

    /// Brings a record up to date. An unreachable runtime is recorded, and is no error.
    pub(crate) async fn observe(&self, id: &SandboxId) -> Result<Arc<Record>> {
        Ok(self.observe_with_deadline(id).await?.0)
    }

    async fn observe_with_deadline(&self, id: &SandboxId) -> Result<(Arc<Record>, Option<Moment>)> {
        let (link, records, store) = (&self.link, &self.records, self.records.store());
        loop {
            store.sync().await?;
            let record = store.get(id)?;
            let lapsed = records.lapsed_lease(&record).await?;
            let dead_callers = records.dead_callers(&record).await?;
            let seen = gather(link, &self.handles, &record, self.watch_state()).await;
            let (watch, streaming_since) = *lock(&self.watch);
            let deferring =
                !watch.is_watching() && seen.ping.is_some() && store.has_watcher().await?;
            let witnessed = seen.members.iter().any(|member| !member.kernel_states.is_empty());
            let (traits, same_clock) = (link.traits(), witnessed || link.shares_clock());
            let reduced = records.change(id, Durability::Observation, |record| {
                record.revoke(lapsed.as_ref());
                record.forget_callers(&dead_callers);
                let (now, began) = (records.now(), seen.began);
                Ok(record.reduce(
                    &seen,
                    &Context { now, began, traits, same_clock, deferring, watch, streaming_since },
                ))
            });
            if let (Reduced::Applied { deadline }, record) = reduced.await? {
                self.handles.prune(&record);
                if let Some(listener) = self.listener.get() {
                    // The watcher goes only with the driver.
                    let _ = listener.send(id.clone());
                }
                return Ok((record, deadline));
            }
        }
    }

    /// A death counts at once, before the runtime has been asked about it.
    async fn record_kernel_states(self: Arc<Self>, id: SandboxId) {
        let Ok(record) = self.records.store().get(&id) else { return };
        let tags = record.members().iter().map(|member| member.tag.as_str());
        let seen: HashMap<_, _> = tags.zip(self.handles.read_all(&record)).collect();
        let of = |member: &Member| seen.get(member.tag.as_str()).map_or(&[][..], Vec::as_slice);
        let (traits, (watch, streaming_since)) = (self.link.traits(), *lock(&self.watch));
        let noted = self.records.note(&id, |record| {
            record.witness(of);
            // A driver that does not watch leaves the cause to its observation, which may defer to one that does.
            if watch.is_watching() {
                let (now, same_clock, deferring) = (self.records.now(), true, false);
                record.settle_by_kernel(&Context {
                    now,
                    began: now,
                    traits,
                    same_clock,
                    deferring,
                    watch,
                    streaming_since,
                });
            }
        });
        noted.await;
        self.enqueue(&id);
    }

    /// Has the sandbox observed soon, and again for as long as something about it is open.
    pub(crate) fn enqueue(self: &Arc<Self>, id: &SandboxId) {
        self.add_worker(id, true);
    }

    /// Makes sure that a record with something open is being reconciled.
    pub(crate) fn follow_up(self: &Arc<Self>, record: &Record) {
        if self.next_poll(record).is_some() {
            self.add_worker(&record.id, false);
        }
    }

    fn next_poll(&self, record: &Record) -> Option<Moment> {
        record.next_poll(self.records.now(), self.watch_state())
    }

    fn add_worker(self: &Arc<Self>, id: &SandboxId, at_once: bool) {
        if let Some(wake) = self.queue.add(id, at_once) {
            self.spawner.spawn(self.clone().reconcile(id.clone(), wake));
        }
    }

    /// Observes a sandbox at each deadline that the reducer gives, until it gives none.
    async fn reconcile(self: Arc<Self>, id: SandboxId, wake: Arc<Notify>) {
        let store = self.records.store();
        loop {
            let observed = self.observe_in_turn(&id).await;
            let failed = observed.is_err();
            let deadline = match observed {
                Ok((_, deadline)) => deadline,
                Err(error) if error.kind() == ErrorKind::NotFound || store.get(&id).is_err() => {
                    self.handles.forget(&id);
                    None
                }
                Err(error) => {
                    log_failure::<()>(&id, Err(error));
                    Some(self.records.now().later_by(signed(RETRY)))
                }
            };
            // Another process takes the lease while the observation is stored, and the `follow_up`
            // for that finds this worker still here. So the record has the last word on leaving.
            let deadline = || deadline.or_else(|| self.next_poll(&*store.get(&id).ok()?));
            match self.queue.done(&id, failed, deadline) {
                Next::Again => {}
                Next::SleepUntil(deadline) => {
                    let left = pause_until(deadline, self.records.now());
                    let _ = tokio::time::timeout(left, wake.notified()).await;
                }
                Next::Leave => return,
            }
        }
    }

    async fn observe_in_turn(&self, id: &SandboxId) -> Result<(Arc<Record>, Option<Moment>)> {
        let takes_turn = self.records.store().get(id).is_ok_and(|record| record.takes_turns());
        let turn = OptionFuture::from(takes_turn.then(|| self.turns.acquire())).await;
        // A worker that waits for its turn holds no room for its observation.
        let mut observed = Box::pin(self.observe_with_deadline(id));
        if let Ok(observed) = tokio::time::timeout(LONGEST_TURN, &mut observed).await {
            return observed;
        }
        drop(turn);
        observed.await
    }

    /// Keeps observing until the record satisfies `done`. Returns whether it did within `limit`.
    pub(crate) async fn until(
        self: &Arc<Self>,
        id: &SandboxId,
        limit: Duration,
        done: impl Fn(&Record) -> bool,
    ) -> Result<bool> {
        let (store, deadline) = (self.records.store(), Instant::now() + limit);
        let mut polls = waiting_pauses().map(|pause| (Instant::now() + pause).min(deadline));
        let mut poll = polls.next().unwrap_or(deadline);
        let mut changes = store.changes();
        loop {
            if done(&*store.get(id)?) {
                return Ok(true);
            }
            if Instant::now() >= deadline {
                return Ok(false);
            }
            if tokio::time::timeout_at(poll, changes.changed()).await.is_err() {
                self.enqueue(id);
                poll = polls.next().unwrap_or(deadline);
            }
        }
    }

    /// Waits briefly for the cause of every death, as long as the runtime answers.
    pub(crate) async fn settle(self: &Arc<Self>, id: &SandboxId) -> Result<bool> {
        self.until(id, SETTLE_TIMEOUT, |record| !record.is_unsettled() || record.outage().is_some())
            .await
    }

    /// Waits briefly for the runtime to handle a death whose cause is out. Until then the container's
    /// log may lack its last lines, and the runtime takes it for a running one.
    pub(crate) async fn await_runtime(self: &Arc<Self>, id: &SandboxId) -> Result<Arc<Record>> {
        self.until(id, CATCH_UP_TIMEOUT, |record| !record.is_ahead_of_runtime()).await?;
        self.records.store().get(id)
    }

    /// Whether the runtime need not be asked: the kernel rules out a death, and an event would
    /// have told of anything else.
    pub(crate) fn is_current(&self, record: &Record) -> bool {
        self.watch_state() == WatchState::Synced
            && record.lease.is_none()
            && !self.queue.is_dirty(&record.id)
            && self.handles.vouch_for(record)
    }

    /// The named record as it is now.
    pub(crate) async fn current(
        self: &Arc<Self>,
        name: &str,
        if_id: Option<&SandboxId>,
    ) -> Result<Arc<Record>> {
        let is_meant = |record: &Record| if_id.is_none_or(|id| *id == record.id);
        match self.records.store().named(name).filter(|r| is_meant(r) && self.is_current(r)) {
            Some(record) => Ok(record),
            None => {
                let record = self.observe(&self.records.find(name, if_id).await?.id).await?;
                self.await_runtime(&record.id).await
            }
        }
    }
}
