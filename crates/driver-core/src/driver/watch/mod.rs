//! Watching: what prompts an observation. That is one event stream, a relist on every reconnect and
//! on a slow timer, and other processes' writes.

mod events;
mod relist;

use std::sync::Arc;
use std::time::Duration;

use events::EventLoop;
use futures::StreamExt;
use relist::Relister;
use sandbox_driver_api::{Event, Result, SandboxId, WatchOptions, WatchStream};
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, mpsc};

use super::link::Link;
use super::observe::Observer;
use super::probes::Prober;
use super::records::Records;
use crate::model::WatchState;
use crate::parts::Spawner;

pub(super) struct Watcher {
    link: Arc<Link>,
    records: Records,
    observer: Arc<Observer>,
    prober: Arc<Prober>,
    spawner: Spawner,
    relist_interval: Duration,
    /// Set once every sandbox has been observed.
    started: OnceCell<()>,
}

impl Watcher {
    pub(super) fn new(
        link: Arc<Link>,
        records: Records,
        observer: Arc<Observer>,
        prober: Arc<Prober>,
        spawner: Spawner,
        relist_interval: Duration,
    ) -> Arc<Self> {
        Arc::new(Self {
            link,
            records,
            observer,
            prober,
            spawner,
            relist_interval,
            started: OnceCell::new(),
        })
    }

    /// Starts watching if it has not, and waits until every sandbox has been observed.
    pub(super) async fn start(self: &Arc<Self>) -> Result<()> {
        let watcher = self.clone();
        let start =
            async move { watcher.started.get_or_try_init(|| watcher.launch()).await.copied() };
        self.spawner.detached(start).await
    }

    /// The stream of a watch. A task that another process started is attached to before it is
    /// shown, so whatever the reader then does to it is witnessed.
    pub(super) async fn subscribe(self: &Arc<Self>, options: WatchOptions) -> Result<WatchStream> {
        let supervising = match options.supervising {
            true => Some(self.records.store().announce_supervisor().await?),
            false => None,
        };
        self.start().await?;
        self.records.store().sync().await?;
        let (watcher, tokio) = (Arc::downgrade(self), Handle::current());
        let attach = move |event: &Result<Event>| {
            let _held_with_the_stream = &supervising;
            if let Ok(Event::Status { status, .. }) = event
                && let Some(watcher) = watcher.upgrade()
                && let Ok(record) = watcher.records.store().get(&status.id)
            {
                // The reader's thread may be none of Tokio's.
                let _context = tokio.enter();
                watcher.observer.handles().reattach(&record);
            }
        };
        Ok(options
            .selector
            .narrow(self.records.store().subscribe(options.name))
            .inspect(attach)
            .boxed())
    }

    async fn launch(self: &Arc<Self>) -> Result<()> {
        self.records.store().announce_watcher().await?;
        self.observer.set_watch_state(WatchState::Disconnected);
        self.link.witness().into_iter().for_each(|kernel| kernel.start_tracing());
        let (link, records, observer) = (&self.link, &self.records, &self.observer);
        let relister =
            Relister::new(link.clone(), records.clone(), observer.clone(), self.prober.clone());
        let events = EventLoop::new(
            link.clone(),
            records.clone(),
            observer.clone(),
            self.spawner.clone(),
            relister.clone(),
        );
        self.spawner.spawn(self.clone().start_probes(observer.listen()));
        self.spawner.spawn(events.run());
        self.spawner.spawn(relister.clone().run(self.relist_interval));
        self.spawner.spawn(self.clone().follow_store());
        relister.first_sync().await;
        Ok(())
    }

    /// An observation may have found a new task to probe.
    async fn start_probes(self: Arc<Self>, mut observed: mpsc::UnboundedReceiver<SandboxId>) {
        while let Some(id) = observed.recv().await {
            self.records.store().get(&id).iter().for_each(|record| self.prober.start(record));
        }
    }

    /// Attaches to what other processes start, and follows up what they leave open.
    async fn follow_store(self: Arc<Self>) {
        let store = self.records.store();
        loop {
            // The store itself tells the watches if it cannot be read.
            for id in store.foreign_changes().await.unwrap_or_default() {
                match store.get(&id) {
                    Ok(record) => {
                        self.observer.handles().reattach(&record);
                        self.prober.start(&record);
                        self.observer.follow_up(&record);
                    }
                    Err(_) => self.observer.handles().forget(&id),
                }
            }
        }
    }
}
