//! One watch of the records and one of the Pods, which serve every sandbox.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{StreamExt, stream};
use jiff::Timestamp;
use sandbox_driver_api::{Error, ErrorKind, Result};
use sandbox_driver_core::parts::Spawner;
use serde_json::value::RawValue;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::Instant;

use super::observer::Observer;
use super::probes::Prober;
use super::records::Records;
use crate::cluster::{Change, Kind};
use crate::lock;
use crate::model::{PodFacts, WARNINGS_AFTER};
use crate::objects::{Part, Stored};

/// How many sandboxes are reconciled at once.
const WORKERS: usize = 32;
/// The first and the longest pause before another list, or another try at one sandbox.
const BACKOFF: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(2)];

pub(super) struct Watcher {
    observer: Observer,
    prober: Arc<Prober>,
    spawner: Spawner,
    /// `None` until it starts, and then until its first list has worked or failed.
    synced: watch::Sender<Option<Result<()>>>,
    started: std::sync::Once,
    /// Wakes the worker of each sandbox that has one.
    workers: Mutex<HashMap<String, Arc<Notify>>>,
    turns: Semaphore,
}

impl Watcher {
    pub(super) fn new(observer: Observer, prober: Arc<Prober>, spawner: Spawner) -> Arc<Self> {
        let (synced, workers) = Default::default();
        Arc::new(Self {
            observer,
            prober,
            spawner,
            synced,
            started: std::sync::Once::new(),
            workers,
            turns: Semaphore::new(WORKERS),
        })
    }

    fn records(&self) -> &Records {
        &self.observer.records
    }

    pub(super) fn start(self: &Arc<Self>) {
        self.started.call_once(|| _ = self.spawner.spawn(self.clone().run()));
    }

    /// Waits until every sandbox has been observed once. Fails while that has never worked.
    pub(super) async fn synced(self: &Arc<Self>) -> Result<()> {
        self.start();
        let mut synced = self.synced.subscribe();
        let first = synced.wait_for(Option::is_some).await.ok().and_then(|first| first.clone());
        first.unwrap_or_else(|| Err(Error::watch_ended()))
    }

    pub(super) fn has_synced(&self) -> bool {
        matches!(*self.synced.borrow(), Some(Ok(())))
    }

    /// Lists the records and then the Pods into the cache, and gives the two lists' versions.
    async fn list(self: &Arc<Self>) -> Result<[String; 2]> {
        let (records, selector) = (self.records().read_all().await?, Part::Pod.selector());
        let read = |json: &str| PodFacts::read(json).map(Arc::new);
        let pods = self.records().api.list(Kind::Pod, ("labelSelector", &selector), read).await?;
        self.records()
            .cache
            .put_pods(pods.items)
            .into_iter()
            .for_each(|stray| self.tend_stray(stray));
        Ok([records, pods.version])
    }

    /// Observes every sandbox. One that cannot be shows that in its status.
    pub(super) async fn observe_all(self: &Arc<Self>) -> Result<()> {
        match self.records().cache.is_live() {
            true => _ = self.records().read_all().await?,
            false => _ = self.list().await?,
        }
        self.reconcile_all().await;
        Ok(())
    }

    async fn reconcile_all(&self) {
        let keys = stream::iter(self.records().cache.keys());
        keys.for_each_concurrent(WORKERS, |key| async move {
            drop(self.observer.reconcile(&key).await)
        })
        .await;
    }

    async fn run(self: Arc<Self>) {
        let (cache, mut pause) = (&self.records().cache, BACKOFF[0]);
        let (mut dirty, watcher) = (cache.dirty(), self.clone());
        self.spawner.spawn(async move {
            while let Some(key) = dirty.recv().await {
                watcher.enqueue(key);
            }
        });
        loop {
            let began = Instant::now();
            match self.list().await {
                Ok([records, pods]) => {
                    cache.set_all_blind(None);
                    let first = async {
                        if !self.has_synced() {
                            self.reconcile_all().await;
                            self.synced.send_replace(Some(Ok(())));
                        }
                        cache.keys().into_iter().for_each(|key| self.enqueue(key));
                    };
                    let following = async {
                        tokio::select! {
                            error = self.follow(Kind::ConfigMap, Part::Record, records) => error,
                            error = self.follow(Kind::Pod, Part::Pod, pods) => error,
                        }
                    };
                    let ((), error) = tokio::join!(first, following);
                    tracing::debug!(%error, "a watch has broken, so everything is listed again");
                }
                Err(error) => {
                    if cache.is_live() {
                        tracing::warn!(%error, "the cluster cannot be watched");
                    }
                    cache.set_all_blind(Some(error.message()));
                    if !self.has_synced() {
                        self.synced.send_replace(Some(Err(error)));
                    }
                }
            }
            pause = if began.elapsed() > BACKOFF[1] * 5 {
                BACKOFF[0]
            } else {
                BACKOFF[1].min(pause * 2)
            };
            tokio::time::sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
        }
    }

    /// Watches one kind, request after request, until only a new list can go on from there.
    async fn follow(self: &Arc<Self>, kind: Kind, part: Part, mut version: String) -> Error {
        let Records { api, options, .. } = self.records();
        let broken = |why: &str| Error::new(ErrorKind::Unreachable, why);
        loop {
            let began = Instant::now();
            let watched = async {
                let mut changes =
                    api.watch(kind, &part.selector(), &version, options.watch_period).await?;
                while let Some(change) = changes.next().await {
                    version = self
                        .take_in(kind, &change?)
                        .ok_or_else(|| broken("an event makes no sense"))?;
                }
                Ok(())
            };
            // An API server that is shutting down, or a dead connection, keeps a stream open and silent.
            match tokio::time::timeout(options.watch_period + options.read_timeout, watched).await {
                Err(_) => return broken("a watch did not end when it should have"),
                Ok(Err(error)) => return error,
                Ok(Ok(())) if began.elapsed() < options.watch_period / 2 => {
                    return broken("a watch ended early");
                }
                Ok(Ok(())) => {}
            }
        }
    }

    /// Puts one event in the cache, and gives its version.
    fn take_in(self: &Arc<Self>, kind: Kind, change: &Change) -> Option<String> {
        let cache = &self.records().cache;
        let (object, is_gone) = match change {
            Change::Bookmark(object) => return version_of(object),
            Change::Written(object) => (object, false),
            Change::Deleted(object) => (object, true),
        };
        if kind == Kind::Pod {
            let pod = Arc::new(PodFacts::read(object.get())?);
            if !cache.put_pod(&pod, is_gone) && !is_gone {
                self.tend_stray(pod.clone());
            }
            return Some(pod.version.to_string());
        }
        let Some(stored) = Stored::read(object.get()) else { return version_of(object) };
        let version = stored.version.to_string();
        if is_gone {
            cache.remove(&stored.key, &stored.record.id)
        } else {
            cache.put(stored)
        }
        Some(version)
    }

    fn tend_stray(self: &Arc<Self>, pod: Arc<PodFacts>) {
        if pod.has_finalizer && pod.deletion.is_some() {
            let watcher = self.clone();
            self.spawner.spawn(async move {
                let _turn = watcher.turns.acquire().await;
                if let Err(error) = watcher.observer.let_go_of_stray(&pod).await {
                    tracing::warn!(pod = pod.name, %error, "a Pod with no record could not be let go");
                }
            });
        }
    }

    fn enqueue(self: &Arc<Self>, key: String) {
        let mut workers = lock(&self.workers);
        match workers.get(&key) {
            Some(woken) => woken.notify_one(),
            None => {
                let woken = workers.entry(key.clone()).or_default().clone();
                self.spawner.spawn(self.clone().work(key, woken));
            }
        }
    }

    /// Reconciles one sandbox until it needs nothing more.
    async fn work(self: Arc<Self>, key: String, woken: Arc<Notify>) {
        let (mut pause, mut warned) = (BACKOFF[0], None::<Instant>);
        loop {
            let turn = self.turns.acquire().await;
            let reconciled = match self.records().cache.is_live() {
                true => self.observer.reconcile(&key).await,
                // Every sandbox is reconciled once the watch is back.
                false => Ok(None),
            };
            let next = match reconciled {
                Ok(Some(stored)) => {
                    self.prober.start(&stored);
                    if stored.record.attempt.as_ref().is_some_and(|own| own.is_being_set_up())
                        && warned.get_or_insert_with(Instant::now).elapsed() >= WARNINGS_AFTER
                    {
                        warned = Some(Instant::now());
                        drop(self.observer.look_for_warnings(&stored).await);
                    }
                    let is_over = stored
                        .record
                        .attempt
                        .as_ref()
                        .is_some_and(|own| own.is_over() && !own.is_absent);
                    let is_held = is_over
                        && self.records().cache.pod(&key).is_some_and(|(pod, _)| pod.has_finalizer);
                    stored.record.next_look(Timestamp::now()).or(is_held.then_some(BACKOFF[1]))
                }
                Ok(None) => None,
                Err(_) => {
                    drop(turn);
                    // The failure itself is news that would wake this worker.
                    pause = BACKOFF[1].min(pause * 2);
                    tokio::time::sleep(pause).await;
                    continue;
                }
            };
            drop(turn);
            pause = BACKOFF[0];
            match next {
                Some(next) => _ = tokio::time::timeout(next, woken.notified()).await,
                None => {
                    // Under the lock, `enqueue` either sees this worker go or is seen by it.
                    let mut workers = lock(&self.workers);
                    if futures::FutureExt::now_or_never(woken.notified()).is_none() {
                        workers.remove(&key);
                        return;
                    }
                }
            }
        }
    }
}

fn version_of(object: &RawValue) -> Option<String> {
    let object: serde_json::Value = serde_json::from_str(object.get()).ok()?;
    Some(object["metadata"]["resourceVersion"].as_str()?.to_owned())
}
