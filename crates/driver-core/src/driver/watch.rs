//! The watch loop: one event stream, a relist on every reconnect and on a slow timer, and other
//! processes' writes.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::FutureExt;
use futures::stream::{self, BoxStream, StreamExt};
use sandbox_driver_api::{Event, EventStream, Result, SandboxId};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::engine::{Engine, log_failure};
use super::look::{FOLLOW_UP_TIMEOUT, PARALLEL_OBSERVATIONS};
use super::tend::patience;
use crate::backend::{EventKind, RuntimeEvent};
use crate::model::{Answer, Member, Record};
use crate::{labels, telemetry};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const LAST_RETRY: Duration = Duration::from_millis(1000);
/// While the kernel vouches for every task, only one relist in this many is made. All that it
/// could find is a pause whose event was lost.
const QUIET_ROUNDS: u32 = 6;

type Events = BoxStream<'static, Result<RuntimeEvent>>;

impl Engine {
    /// Starts the watch loop if it is not running, and waits until it has seen every sandbox.
    pub(super) async fn start_watching(self: &Arc<Self>) -> Result<()> {
        let engine = self.clone();
        self.detached(async move {
            engine.started.get_or_try_init(|| engine.launch_loops()).await.copied()
        })
        .await
    }

    /// The stream of a watch. A task that another process started is held before it is shown, so
    /// whatever the reader then does to it is witnessed.
    pub(super) fn statuses(self: &Arc<Self>) -> EventStream {
        let (engine, tokio) = (Arc::downgrade(self), Handle::current());
        let hold = move |event: &Event| {
            if let Event::Status { status, .. } = event
                && let Some(engine) = engine.upgrade()
                && let Ok(record) = engine.store.get(&status.id)
            {
                // The reader's thread may be none of Tokio's.
                let _context = tokio.enter();
                engine.rehold(&record);
            }
        };
        self.store.subscribe().inspect(hold).boxed()
    }

    async fn launch_loops(self: &Arc<Self>) -> Result<()> {
        self.store.announce_watcher().await?;
        self.watching.store(true, Ordering::Relaxed);
        self.witness().into_iter().for_each(|kernel| kernel.start_tracing());
        let (synced, mut first_sync) = watch::channel(());
        let stalled = Arc::new(Notify::new());
        self.spawn(self.clone().follow_events(synced, stalled.clone()));
        self.spawn(self.clone().relist_slowly(stalled));
        self.spawn(self.clone().follow_store());
        // The sender goes only with the driver.
        let _ = first_sync.changed().await;
        Ok(())
    }

    async fn follow_events(self: Arc<Self>, synced: watch::Sender<()>, stalled: Arc<Notify>) {
        let (mut retry, mut first, mut was_up) = (FIRST_RETRY, true, true);
        loop {
            let began = tokio::time::Instant::now();
            match self.subscribe().await {
                Ok((events, instance)) => {
                    if !first {
                        telemetry::reconnected();
                    }
                    let catch_up = async {
                        self.catch_up().await;
                        self.continuous.store(true, Ordering::Relaxed);
                        self.follow_up_all();
                        synced.send_replace(());
                        stalled.notified().await;
                    };
                    self.continuous.store(false, Ordering::Relaxed);
                    self.listening.store(true, Ordering::Relaxed);
                    let ended = tokio::select! {
                        () = catch_up => false,
                        () = self.drain(events, instance) => true,
                    };
                    self.listening.store(false, Ordering::Relaxed);
                    if ended {
                        self.stream_ended().await;
                    }
                    was_up = true;
                    if began.elapsed() > LAST_RETRY {
                        retry = FIRST_RETRY;
                    }
                    // A stream that never lasts must not keep a first watcher waiting.
                    if !self.continuous.load(Ordering::Relaxed) {
                        self.look_at(self.store.all()).await;
                        synced.send_replace(());
                    }
                }
                Err(error) if std::mem::take(&mut was_up) => {
                    tracing::warn!(%error, "the runtime's events are out of reach");
                    self.look_at(self.store.all()).await;
                    self.continuous.store(false, Ordering::Relaxed);
                    synced.send_replace(());
                }
                Err(_) => {}
            }
            first = false;
            tokio::time::sleep(retry.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            retry = (retry * 2).min(LAST_RETRY);
        }
    }

    async fn subscribe(&self) -> Result<(Events, Option<String>)> {
        let instance = self.verify_runtime().await?.instance.clone();
        let owner = (labels::OWNER, self.store.owner().as_str());
        Ok((self.query(self.backend.events(owner)).await?, instance))
    }

    /// Reads the stream to its end. Each event is handled apart, so that none holds up the next.
    async fn drain(self: &Arc<Self>, mut events: Events, instance: Option<String>) {
        while let Some(Ok(event)) = events.next().await {
            let (engine, instance) = (self.clone(), instance.clone());
            self.spawn(async move { engine.record_event(event, instance).await });
        }
    }

    async fn record_event(self: &Arc<Self>, event: RuntimeEvent, instance: Option<String>) {
        let received = self.clock.now();
        if self.store.holding(&event.container).is_none() && self.store.sync().await.is_err() {
            return;
        }
        let Some(id) = self.store.holding(&event.container) else { return };
        let noted =
            self.note(&id, |record| record.record_event(&event, received, instance.as_ref()));
        if matches!(event.kind, EventKind::Kill(_)) && self.traits().restart_ends_tasks {
            // Whether the daemon takes a new connection right now tells its shutdown from a stop.
            let noted = noted.map(|()| self.nudge(&id));
            let (ping, ()) = tokio::join!(self.ping(self.config.read_timeout), noted);
            self.note(&id, |record| record.pinged(&ping)).await;
        } else {
            noted.await;
        }
        self.nudge(&id);
    }

    /// A daemon that went away without stopping a task cannot be what ends it later.
    async fn stream_ended(self: &Arc<Self>) {
        let ended = self.clock.now();
        if self.traits().restart_ends_tasks
            && !matches!(self.ping(FOLLOW_UP_TIMEOUT).await.answer, Answer::Serving(_))
        {
            for record in self.store.all() {
                self.note(&record.id, |record| record.orphan(ended)).await;
            }
        }
    }

    /// Looks at each record, and returns whether any turned out to be in another phase or run.
    async fn look_at(self: &Arc<Self>, records: Vec<Arc<Record>>) -> bool {
        let looks = records.into_iter().map(|record| self.clone().look_for_news(record.id.clone()));
        let looks: Vec<_> = looks.collect();
        let news: Vec<bool> =
            stream::iter(looks).buffer_unordered(PARALLEL_OBSERVATIONS).collect().await;
        news.contains(&true)
    }

    async fn look_for_news(self: Arc<Self>, id: SandboxId) -> bool {
        let outline = |record: &Record| {
            let quiet =
                record.lease.is_none() && record.outage().is_none() && !record.is_unsettled();
            record.status.as_ref().filter(|_| quiet).map(|status| (status.run, status.phase))
        };
        let before = self.store.get(&id).ok().and_then(|record| outline(&record));
        let Some(record) = log_failure(&id, self.look(&id).await) else { return false };
        self.follow_up(&record);
        let after = record.status.as_ref().map(|status| (status.run, status.phase));
        let news = before.is_some()
            && before != after
            && record.lease.is_none()
            && record.outage().is_none();
        if news && self.started.initialized() {
            telemetry::found_by_relist();
        }
        news
    }

    fn follow_up(self: &Arc<Self>, record: &Record) {
        if patience(self, record).is_some() {
            self.tend(&record.id, false);
        }
    }

    fn follow_up_all(self: &Arc<Self>) {
        self.store.all().iter().for_each(|record| self.follow_up(record));
    }

    async fn relist_slowly(self: Arc<Self>, stalled: Arc<Notify>) {
        for round in (1..=QUIET_ROUNDS).cycle() {
            tokio::time::sleep(self.config.relist_interval).await;
            self.notice_clock_steps().await;
            let calm = self.continuous.load(Ordering::Relaxed)
                && self.store.all().iter().all(|record| self.is_vouched_for(record));
            if calm && round < QUIET_ROUNDS {
                continue;
            }
            if self.relist(|record| self.is_vouched_for(record)).await {
                stalled.notify_waiters();
            }
        }
    }

    /// A step puts in doubt all that came before it was noticed, so that must not wait for a death.
    async fn notice_clock_steps(&self) {
        let now = self.clock.now();
        for record in self.store.all().iter().filter(|record| now.is_past_a_step(record.clock)) {
            self.note(&record.id, |_| {}).await;
        }
    }

    /// Finds what happened while no event could be heard.
    async fn catch_up(self: &Arc<Self>) {
        let records = self.store.all();
        // One round of observations is as quick as a list, and tells more.
        if records.len() <= PARALLEL_OBSERVATIONS {
            self.look_at(records).await;
            return;
        }
        self.rehold_all(&records);
        let uneventful = |record: &Record| {
            let mut seen = record.members().iter().flat_map(|m| self.kernel_states(&record.id, m));
            self.is_vouched_for(record) && seen.all(|seen| seen.survived_ooms == Some(0))
        };
        self.relist(uneventful).await;
        self.store.all().iter().for_each(|record| self.start_probing(record));
    }

    /// Looks at every record that is not both `quiet` and listed as running, and returns whether
    /// there was news. A list cannot show a restart, so it is enough only where the kernel would have.
    async fn relist(self: &Arc<Self>, quiet: impl Fn(&Record) -> bool) -> bool {
        let (mut quiet, others): (Vec<_>, _) =
            self.store.all().into_iter().partition(|record| quiet(record));
        let unlisted = async {
            if !quiet.is_empty() {
                let owner = (labels::OWNER, self.store.owner().as_str());
                let listed = self.query(self.backend.list(owner)).await.unwrap_or_default();
                let running: HashSet<_> =
                    listed.into_iter().filter(|c| c.running).map(|c| c.id).collect();
                let listed =
                    |member: &Member| member.container.iter().any(|id| running.contains(id));
                quiet.retain(|record| !record.members().iter().all(listed));
            }
            self.look_at(quiet).await
        };
        let news = tokio::join!(self.look_at(others), unlisted);
        news.0 || news.1
    }

    /// Attaches to what other processes start, and follows up what they leave open.
    async fn follow_store(self: Arc<Self>) {
        loop {
            let changed = self.store.foreign_changes().await;
            for id in changed.unwrap_or_default() {
                match self.store.get(&id) {
                    Ok(record) => {
                        self.rehold(&record);
                        self.start_probing(&record);
                        self.follow_up(&record);
                    }
                    Err(_) => self.prune_holds(&id, None),
                }
            }
        }
    }
}
