//! Delivery to watchers. Each has a queue of bounded size, so that none can delay the driver.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use futures::{StreamExt, stream};
use sandbox_driver_api::{Deleted, Error, Event, Result, SandboxId, Status, WatchStream};
use tokio::sync::watch;

use crate::lock;

/// How far a watcher can fall behind before it skips to each sandbox's latest status.
const BACKLOG: usize = 256;

/// Every watch of one driver.
#[derive(Debug, Default)]
pub struct Hub {
    watchers: Vec<(Arc<Mutex<Queue>>, watch::Sender<()>)>,
    /// Why changes may be going unseen.
    failure: Option<Error>,
}

#[derive(Clone, Debug)]
enum Item {
    Status(Arc<Status>),
    Synced,
    Deleted(Deleted),
    /// The watch has failed, or with `None` caught up again.
    Health(Option<Error>),
}

/// What an item is about. A later one makes an earlier one of the same topic needless.
#[derive(PartialEq, Eq, Hash)]
enum Topic {
    Sandbox(SandboxId),
    Synced,
    Failure,
    CaughtUp,
}

#[derive(Debug)]
struct Queue {
    items: VecDeque<Item>,
    limit: usize,
    /// The one name that the watcher wants.
    name: Option<String>,
    /// The sandboxes that the watcher has been told of. It needs no word of another's deletion.
    told: HashSet<SandboxId>,
}

impl Hub {
    /// A watch that begins with these statuses. It ends, with an error, when the hub is dropped.
    pub fn subscribe(
        &mut self,
        current: impl IntoIterator<Item = Arc<Status>>,
        name: Option<String>,
    ) -> WatchStream {
        let wanted = |status: &Arc<Status>| name.as_ref().is_none_or(|name| *name == status.name);
        let mut items: VecDeque<_> = current.into_iter().filter(wanted).map(Item::Status).collect();
        items.push_back(Item::Synced);
        items.extend(self.failure.is_some().then(|| Item::Health(self.failure.clone())));
        let limit = items.len() + BACKLOG;
        let queue = Arc::new(Mutex::new(Queue { items, limit, name, told: HashSet::new() }));
        let (sender, pushed) = watch::channel(());
        self.watchers.retain(|(_, pushed)| !pushed.is_closed());
        self.watchers.push((queue.clone(), sender));
        let events = stream::unfold((queue, pushed), |(queue, mut pushed)| async move {
            loop {
                let next = lock(&queue).pop();
                match next {
                    Some(event) => return Some((event, (queue, pushed))),
                    None => pushed.changed().await.ok()?,
                }
            }
        });
        events.chain(stream::iter([Err(Error::watch_ended())])).fuse().boxed()
    }

    /// Watchers hear of a failure once, and then of its end.
    pub fn set_failure(&mut self, failure: Option<Error>) {
        if failure.is_some() != self.failure.is_some() {
            self.send(&Item::Health(failure.clone()));
        }
        self.failure = failure;
    }

    /// Tells of a new status.
    pub fn status(&mut self, status: &Arc<Status>) {
        self.send(&Item::Status(status.clone()));
    }

    /// Tells of a deletion.
    pub fn deleted(&mut self, deleted: &Deleted) {
        self.send(&Item::Deleted(deleted.clone()));
    }

    fn send(&mut self, item: &Item) {
        self.watchers.retain(|(queue, pushed)| {
            let mut queue = lock(queue);
            if !queue.wants(item) {
                return !pushed.is_closed();
            }
            queue.push(item.clone());
            drop(queue);
            pushed.send(()).is_ok()
        });
    }
}

impl Queue {
    fn wants(&self, item: &Item) -> bool {
        self.name.as_ref().is_none_or(|name| match item {
            Item::Status(status) => status.name == *name,
            Item::Deleted(deleted) => deleted.name == *name,
            Item::Synced | Item::Health(_) => true,
        })
    }

    fn pop(&mut self) -> Option<Result<Event>> {
        Some(match self.items.pop_front()? {
            Item::Status(status) => {
                self.told.insert(status.id.clone());
                Ok(Status::clone(&status).into())
            }
            Item::Deleted(deleted) => {
                self.told.remove(&deleted.id);
                Ok(Event::Deleted(deleted))
            }
            Item::Synced | Item::Health(None) => Ok(Event::Synced),
            Item::Health(Some(failure)) => Err(failure),
        })
    }

    fn push(&mut self, item: Item) {
        self.items.push_back(item);
        if self.items.len() > self.limit {
            self.compact();
            self.limit = self.items.len() * 2 + BACKLOG;
        }
    }

    /// Keeps each sandbox's latest item, in the place of its first. The latest failure and the
    /// latest end of one stay in their own places, so that `Synced` follows what was caught up on.
    fn compact(&mut self) {
        let mut places = HashMap::new();
        let mut kept: Vec<Option<Item>> = Vec::new();
        for item in self.items.drain(..) {
            let topic = match &item {
                Item::Status(status) => Topic::Sandbox(status.id.clone()),
                Item::Deleted(deleted) => Topic::Sandbox(deleted.id.clone()),
                Item::Synced => Topic::Synced,
                Item::Health(Some(_)) => Topic::Failure,
                Item::Health(None) => Topic::CaughtUp,
            };
            let place = places.entry(topic).or_insert(kept.len());
            match kept.get_mut(*place) {
                Some(earlier) if matches!(item, Item::Health(_)) => {
                    *earlier = None;
                    *place = kept.len();
                    kept.push(Some(item));
                }
                Some(earlier) => *earlier = Some(item),
                None => kept.push(Some(item)),
            }
        }
        let is_news =
            |item: &Item| !matches!(item, Item::Deleted(gone) if !self.told.contains(&gone.id));
        self.items = kept.into_iter().flatten().filter(is_news).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(id: &str, revision: u64) -> Arc<Status> {
        let mut status = Status::new(id, SandboxId::new(id));
        status.revision = revision;
        Arc::new(status)
    }

    #[tokio::test]
    async fn a_stalled_watcher_costs_bounded_memory_and_ends_on_the_truth() {
        let mut hub = Hub::default();
        let events = hub.subscribe([status("doomed", 1), status("web", 1)], None);
        let mut events = events.filter_map(async |event| event.ok()).boxed();
        assert_eq!(events.next().await, Some(Status::clone(&status("doomed", 1)).into()));
        let doomed = Deleted::new("doomed", SandboxId::new("doomed"));
        hub.deleted(&doomed);
        for revision in 2..=50_000 {
            hub.status(&status("web", revision));
            let brief = status(&format!("brief-{revision}"), 1);
            hub.status(&brief);
            hub.deleted(&Deleted::new(&brief.name, brief.id.clone()));
            assert!(lock(&hub.watchers[0].0).items.len() < 2 * BACKLOG);
        }
        drop(hub);

        let rest: Vec<Event> = events.collect().await;
        let revisions: Vec<u64> = rest
            .iter()
            .filter_map(|event| match event {
                Event::Status { status, .. } if status.name == "web" => Some(status.revision),
                _ => None,
            })
            .collect();
        assert!(revisions.is_sorted() && revisions.last() == Some(&50_000));
        assert_eq!(rest[1..3], [Event::Synced, Event::Deleted(doomed)]);
    }

    #[tokio::test]
    async fn a_stalled_watcher_hears_of_a_failure_and_is_synced_only_after_what_it_missed() {
        let mut hub = Hub::default();
        let events = hub.subscribe([], None);
        for outage in 1..=BACKLOG as u64 {
            hub.set_failure(Some(Error::invalid("down")));
            hub.status(&status("web", outage));
            hub.set_failure(None);
        }
        lock(&hub.watchers[0].0).compact();
        drop(hub);

        let web = Event::from(Status::clone(&status("web", BACKLOG as u64)));
        let rest: Vec<_> = events.map(Result::ok).collect().await;
        assert_eq!(rest, [Some(Event::Synced), Some(web), None, Some(Event::Synced), None]);
    }
}
