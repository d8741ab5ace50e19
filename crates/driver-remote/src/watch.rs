//! A watch that connects again, and catches up.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use futures::{StreamExt, stream};
use hyper::Method;
use sandbox_driver_api::{
    Deleted, Error, ErrorKind, Event, Phase, Result, SandboxId, Status, WatchOptions, WatchStream,
    excerpt,
};
use sandbox_driver_wire::WatchEvent;
use serde::Deserialize;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::events::Events;
use crate::route::Route;

const FIRST_DELAY: Duration = Duration::from_millis(50);
const LONGEST_DELAY: Duration = Duration::from_secs(2);

/// It ends, with an error, once `closed` is cancelled or the server refuses it for good.
pub(crate) async fn open(
    client: Client,
    options: WatchOptions,
    closed: CancellationToken,
) -> Result<WatchStream> {
    let state = State::Connected(connect(&client, &options).await?);
    let (shown, ready) = Default::default();
    let watch = Watch { client, options, state, shown, ready, is_blind: false, delay: FIRST_DELAY };
    let events = stream::unfold(Some((watch, closed)), async |state| {
        let (mut watch, closed) = state?;
        Some(match closed.run_until_cancelled(watch.next()).await {
            Some(item) => (item?, Some((watch, closed))),
            None => (Err(Error::watch_ended()), None),
        })
    });
    Ok(events.fuse().boxed())
}

async fn connect(client: &Client, options: &WatchOptions) -> Result<Box<Events>> {
    Events::open(client, Route::new(Method::GET, "/v1/events").query(options)?).await.map(Box::new)
}

enum State {
    Connected(Box<Events>),
    Lost,
    Refused,
}

/// What the reader has been told of a sandbox.
struct Shown {
    id: SandboxId,
    revision: u64,
    /// A record that cannot be read becomes `unknown` under the revision that it had.
    phase: Phase,
    /// Whether this connection has yet to say that it still exists.
    is_in_doubt: bool,
}

struct Watch {
    client: Client,
    options: WatchOptions,
    state: State,
    shown: BTreeMap<String, Shown>,
    ready: VecDeque<Result<Event>>,
    /// Whether the reader has had an error, and no `Synced` since.
    is_blind: bool,
    delay: Duration,
}

impl Watch {
    async fn next(&mut self) -> Option<Result<Event>> {
        while self.ready.is_empty() {
            match &mut self.state {
                State::Refused => return None,
                State::Lost => self.reconnect().await,
                State::Connected(events) => match events.next().await {
                    Ok(value) => self.read(&value).await,
                    Err(error) => self.lose(error),
                },
            }
        }
        self.ready.pop_front()
    }

    async fn reconnect(&mut self) {
        // The jitter keeps a restarted server from getting every watcher at once.
        tokio::time::sleep(self.delay.mul_f64(1.0 - fastrand::f64() / 2.0)).await;
        self.delay = (self.delay * 2).min(LONGEST_DELAY);
        use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match connect(&self.client, &self.options).await {
            Ok(events) => {
                self.shown.values_mut().for_each(|shown| shown.is_in_doubt = true);
                self.state = State::Connected(events);
            }
            Err(error) if matches!(error.kind(), InvalidInput | PermissionDenied | Unsupported) => {
                self.ready.push_back(Err(error));
                self.state = State::Refused;
            }
            Err(_) => {}
        }
    }

    /// The reader hears of an outage once.
    fn report(&mut self, error: Error) {
        if !std::mem::replace(&mut self.is_blind, true) {
            self.ready.push_back(Err(error));
        }
    }

    fn lose(&mut self, error: Error) {
        self.report(error);
        self.state = State::Lost;
    }

    async fn read(&mut self, value: &Value) {
        match WatchEvent::deserialize(value) {
            Ok(WatchEvent::Event(event)) => self.take(event).await,
            Ok(WatchEvent::Error { error }) => self.report(error),
            // A new connection would give the same again, and never get as far as the others.
            Err(why) => {
                let name = value["status"]["name"].as_str().unwrap_or_default();
                self.shown.get_mut(name).into_iter().for_each(|shown| shown.is_in_doubt = false);
                let why = format!("an event about {:?}: {why}", excerpt(name));
                self.ready.push_back(Err(self.client.nonsense(why)));
            }
        }
    }

    async fn take(&mut self, event: Event) {
        match &event {
            Event::Status { status, .. } if !self.is_news(status) => return,
            Event::Deleted(Deleted { name, id, .. }) | Event::Unselected { name, id }
                if self.shown.get(name).is_some_and(|shown| shown.id == *id) =>
            {
                self.shown.remove(name);
            }
            Event::Synced => match self.settle_doubts().await {
                Ok(()) => (self.is_blind, self.delay) = (false, FIRST_DELAY),
                Err(error) => return self.lose(error),
            },
            _ => {}
        }
        self.ready.push_back(Ok(event));
    }

    fn is_news(&mut self, status: &Status) -> bool {
        let now = Shown {
            id: status.id.clone(),
            revision: status.revision,
            phase: status.phase,
            is_in_doubt: false,
        };
        match self.shown.get_mut(&status.name) {
            Some(shown) if shown.id == now.id => {
                // A live connection's own order is not to be second-guessed.
                let was_in_doubt = std::mem::replace(&mut shown.is_in_doubt, false);
                let is_same = (now.revision, now.phase) == (shown.revision, shown.phase);
                let is_news = !was_in_doubt || now.revision >= shown.revision && !is_same;
                if is_news {
                    *shown = now;
                }
                is_news
            }
            _ => {
                let earlier = self.shown.insert(status.name.clone(), now);
                let gone = earlier.filter(|earlier| earlier.is_in_doubt);
                let gone = gone.map(|gone| Deleted::new(&status.name, gone.id));
                self.ready.extend(gone.map(Event::Deleted).map(Ok));
                true
            }
        }
    }

    /// Tells what became of each sandbox that the new connection has not shown.
    async fn settle_doubts(&mut self) -> Result<()> {
        let missing = self.shown.iter().filter(|(_, shown)| shown.is_in_doubt);
        for (name, id) in
            Vec::from_iter(missing.map(|(name, shown)| (name.clone(), shown.id.clone())))
        {
            let exists = !self.options.selector.is_empty()
                && match self.client.json::<Status>(Route::of(Method::GET, &name, "")?).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => false,
                    status => status?.id == id,
                };
            self.shown.remove(&name);
            self.ready.push_back(Ok(match exists {
                true => Event::Unselected { name, id },
                false => Event::Deleted(Deleted::new(name, id)),
            }));
        }
        Ok(())
    }
}
