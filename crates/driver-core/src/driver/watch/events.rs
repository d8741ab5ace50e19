//! Following the runtime's event stream. An event is evidence, and a hint to observe.

use std::sync::Arc;

use futures::FutureExt;
use futures::stream::{BoxStream, StreamExt};
use sandbox_driver_api::Result;
use tokio::time::Instant;

use super::relist::Relister;
use crate::backend::{EventKind, RuntimeEvent};
use crate::driver::link::Link;
use crate::driver::observe::Observer;
use crate::driver::records::Records;
use crate::model::deadlines::{FOLLOW_UP_TIMEOUT, LONGEST_RECONNECT, reconnect_pause};
use crate::model::{Answer, WatchState};
use crate::parts::Spawner;
use crate::telemetry;

/// An open stream, and the daemon instance at its other end.
struct Subscription {
    events: BoxStream<'static, Result<RuntimeEvent>>,
    instance: Option<String>,
}

/// Where the loop is. `failures` counts the subscriptions in a row that came to nothing.
enum State {
    /// It is about to subscribe. `was_up` unless the last attempt failed too.
    Connecting {
        was_up: bool,
        failures: u32,
    },
    Streaming {
        subscription: Subscription,
        since: Instant,
        failures: u32,
    },
    BackingOff {
        was_up: bool,
        failures: u32,
    },
}

pub(super) struct EventLoop {
    link: Arc<Link>,
    records: Records,
    observer: Arc<Observer>,
    spawner: Spawner,
    relister: Arc<Relister>,
}

impl EventLoop {
    pub(super) fn new(
        link: Arc<Link>,
        records: Records,
        observer: Arc<Observer>,
        spawner: Spawner,
        relister: Arc<Relister>,
    ) -> Arc<Self> {
        Arc::new(Self { link, records, observer, spawner, relister })
    }

    pub(super) async fn run(self: Arc<Self>) {
        let mut state = State::Connecting { was_up: true, failures: 0 };
        loop {
            state = self.step(state).await;
        }
    }

    async fn step(self: &Arc<Self>, state: State) -> State {
        match state {
            State::Connecting { was_up, failures } => {
                let since = Instant::now();
                match self.subscribe().await {
                    Ok(subscription) => {
                        if failures > 0 {
                            telemetry::reconnected();
                        }
                        return State::Streaming { subscription, since, failures };
                    }
                    Err(error) if was_up => {
                        tracing::warn!(%error, "the runtime's events are out of reach");
                        self.relister.sync_without_events().await;
                    }
                    Err(_) => {}
                }
                State::BackingOff { was_up: false, failures }
            }
            State::Streaming { subscription, since, failures } => {
                self.observer.set_watch_state(WatchState::Syncing);
                let ended = tokio::select! {
                    () = self.relister.sync_until_stalled() => false,
                    () = self.drain(subscription) => true,
                };
                let synced = self.observer.watch_state() == WatchState::Synced;
                self.observer.set_watch_state(if synced {
                    WatchState::Interrupted
                } else {
                    WatchState::Disconnected
                });
                if ended {
                    self.stream_ended().await;
                }
                let failures = if since.elapsed() > LONGEST_RECONNECT { 0 } else { failures };
                // A stream that never lasts must not keep a first watcher waiting.
                if !synced {
                    self.relister.sync_without_events().await;
                }
                State::BackingOff { was_up: true, failures }
            }
            State::BackingOff { was_up, failures } => {
                tokio::time::sleep(reconnect_pause(failures, fastrand::f64())).await;
                State::Connecting { was_up, failures: failures.saturating_add(1) }
            }
        }
    }

    async fn subscribe(&self) -> Result<Subscription> {
        let link = &self.link;
        let instance = link.verified_instance().await?;
        Ok(Subscription {
            events: link.query(link.backend().events(link.owner_label())).await?,
            instance,
        })
    }

    /// Reads the stream to its end. Each event is handled apart, so that none holds up the next.
    async fn drain(self: &Arc<Self>, Subscription { mut events, instance }: Subscription) {
        while let Some(Ok(event)) = events.next().await {
            self.spawner.spawn(self.clone().record_event(event, instance.clone()));
        }
    }

    async fn record_event(self: Arc<Self>, event: RuntimeEvent, instance: Option<String>) {
        let (records, store, received) = (&self.records, self.records.store(), self.records.now());
        if store.with_container(&event.container).is_none() && store.sync().await.is_err() {
            return;
        }
        let Some(id) = store.with_container(&event.container) else { return };
        let noted =
            records.note(&id, |record| record.record_event(&event, received, instance.as_ref()));
        if matches!(event.kind, EventKind::Kill(_)) && self.link.traits().restart_ends_tasks {
            // Whether the daemon takes a new connection right now tells its shutdown from a stop.
            let noted = noted.map(|()| self.observer.enqueue(&id));
            let (ping, ()) = tokio::join!(self.link.ping(self.link.read_timeout()), noted);
            records.note(&id, |record| record.pinged(&ping)).await;
        } else {
            noted.await;
        }
        self.observer.enqueue(&id);
    }

    /// A daemon that went away without stopping a task cannot be what ends it later.
    async fn stream_ended(&self) {
        let ended = self.records.now();
        if self.link.traits().restart_ends_tasks
            && !matches!(self.link.ping(FOLLOW_UP_TIMEOUT).await.answer, Answer::Serving(_))
        {
            for record in self.records.store().all() {
                self.records.note(&record.id, |record| record.orphan(ended)).await;
            }
        }
    }
}
