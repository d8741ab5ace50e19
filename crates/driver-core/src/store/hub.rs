//! Delivery to watchers. Each has a queue of bounded size, so that none can delay the driver.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use futures::StreamExt;
use sandbox_driver_api::{Deleted, Event, EventStream, SandboxId, Status};
use tokio::sync::watch;

use crate::lock;

/// How far a watcher can fall behind before it skips to each sandbox's latest status.
const BACKLOG: usize = 256;

#[derive(Default)]
pub(super) struct Hub {
    watchers: Vec<(Arc<Mutex<Queue>>, watch::Sender<()>)>,
}

#[derive(Clone)]
enum Item {
    Status(Arc<Status>),
    Synced,
    Deleted(Deleted),
}

struct Queue {
    items: VecDeque<Item>,
    limit: usize,
    /// The sandboxes that the watcher has been told of. It needs no word of another's deletion.
    told: HashSet<SandboxId>,
}

impl Hub {
    pub(super) fn subscribe(&mut self, current: Vec<Arc<Status>>) -> EventStream {
        let items: VecDeque<_> =
            current.into_iter().map(Item::Status).chain([Item::Synced]).collect();
        let limit = items.len() + BACKLOG;
        let queue = Arc::new(Mutex::new(Queue { items, limit, told: HashSet::new() }));
        let (sender, pushed) = watch::channel(());
        self.watchers.retain(|(_, pushed)| !pushed.is_closed());
        self.watchers.push((queue.clone(), sender));
        futures::stream::unfold((queue, pushed), |(queue, mut pushed)| async move {
            loop {
                let next = lock(&queue).pop();
                match next {
                    Some(event) => return Some((event, (queue, pushed))),
                    None => pushed.changed().await.ok()?,
                }
            }
        })
        .fuse()
        .boxed()
    }

    pub(super) fn status(&mut self, status: &Arc<Status>) {
        self.send(&Item::Status(status.clone()));
    }

    pub(super) fn deleted(&mut self, deleted: &Deleted) {
        self.send(&Item::Deleted(deleted.clone()));
    }

    fn send(&mut self, item: &Item) {
        self.watchers.retain(|(queue, pushed)| {
            lock(queue).push(item.clone());
            pushed.send(()).is_ok()
        });
    }
}

impl Queue {
    fn push(&mut self, item: Item) {
        self.items.push_back(item);
        if self.items.len() > self.limit {
            self.compact();
            self.limit = self.items.len() * 2 + BACKLOG;
        }
    }

    /// Keeps each sandbox's latest item, in the place of its first.
    fn compact(&mut self) {
        let mut places = HashMap::new();
        let mut kept: Vec<Item> = Vec::new();
        for item in self.items.drain(..) {
            let id = match &item {
                Item::Status(status) => Some(status.id.clone()),
                Item::Deleted(deleted) => Some(deleted.id.clone()),
                Item::Synced => None,
            };
            let place = *places.entry(id).or_insert(kept.len());
            match kept.get_mut(place) {
                Some(earlier) => *earlier = item,
                None => kept.push(item),
            }
        }
        kept.retain(|item| !matches!(item, Item::Deleted(gone) if !self.told.contains(&gone.id)));
        self.items = kept.into();
    }

    fn pop(&mut self) -> Option<Event> {
        Some(match self.items.pop_front()? {
            Item::Status(status) => {
                self.told.insert(status.id.clone());
                Status::clone(&status).into()
            }
            Item::Synced => Event::Synced,
            Item::Deleted(deleted) => {
                self.told.remove(&deleted.id);
                Event::Deleted(deleted)
            }
        })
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
        let mut events = hub.subscribe(vec![status("doomed", 1), status("web", 1)]);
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
}
