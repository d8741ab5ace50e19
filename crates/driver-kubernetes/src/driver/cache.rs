//! What this driver knows of each sandbox, and the status that it shows for it.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{Deleted, SandboxId, Status, WatchStream};
use sandbox_driver_core::parts::{Hub, count_status};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;

use super::tail::Tail;
use crate::cluster::Listed;
use crate::lock;
use crate::model::{Blindness, PodFacts};
use crate::objects::Stored;

/// An answer or an event can be no older than this, so no longer must a deletion be remembered.
const TOMBSTONE: Duration = Duration::from_secs(600);

struct Entry {
    stored: Stored,
    /// The latest sight of its attempt's Pod, and whether that has gone since, or may have.
    pod: Option<Arc<PodFacts>>,
    is_pod_in_doubt: bool,
    blindness: Option<Blindness>,
    shown: Arc<Status>,
    /// Whether it shows a revision that its record has yet to pass.
    is_behind: bool,
    changes: watch::Sender<()>,
    tail: Arc<tokio::sync::Mutex<Tail>>,
}

#[derive(Default)]
struct State {
    /// By the name of the record's object.
    entries: HashMap<String, Entry>,
    deleted: HashSet<SandboxId>,
    deletions: VecDeque<(Instant, SandboxId)>,
    hub: Hub,
    /// Whether a watch is keeping all of this up to date.
    is_live: bool,
    /// Gets the key of each sandbox that may need to be reconciled.
    dirty: Option<mpsc::UnboundedSender<String>>,
}

#[derive(Default)]
pub(super) struct Cache(Mutex<State>);

impl State {
    /// Shows the status that fits what is known, unless its revision is no higher.
    fn publish(&mut self, key: &str, is_news: bool) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        let record = &entry.stored.record;
        let mut sight = record.attempt.iter().zip(&entry.pod);
        let mut status = match &entry.blindness {
            Some(blindness) => record.status_while_blind(blindness),
            None if sight.any(|(attempt, pod)| attempt.has_died_in(pod)) => {
                record.status_while_dying()
            }
            None => record.status(),
        };
        if record.unreadable.is_some() && status.phase != entry.shown.phase {
            // The damage may have taken its revision too.
            status.revision = status.revision.max(entry.shown.revision + 1);
        }
        entry.is_behind = status.revision < entry.shown.revision;
        if status.revision > entry.shown.revision {
            count_status(Some(&entry.shown), Some(&status));
            entry.shown = Arc::new(status);
            self.hub.status(&entry.shown);
        }
        entry.changes.send_replace(());
        if let Some(dirty) = self.dirty.as_ref().filter(|_| is_news) {
            let _ = dirty.send(key.to_owned());
        }
    }

    fn put(&mut self, stored: Stored) {
        let key = stored.key.clone();
        match self.entries.get_mut(&key) {
            _ if self.deleted.contains(&stored.record.id) => return,
            Some(entry) if entry.stored.version >= stored.version => return,
            Some(entry) if entry.stored.record.id == stored.record.id => {
                let pod = stored.record.attempt.as_ref().map(|attempt| &attempt.pod);
                entry.pod.take_if(|facts| Some(&facts.name) != pod);
                entry.stored = stored;
            }
            _ => {
                self.remove(&key);
                let shown = Arc::new(stored.record.status());
                count_status(None, Some(&shown));
                self.hub.status(&shown);
                let (changes, tail) = Default::default();
                let entry = Entry {
                    stored,
                    pod: None,
                    is_pod_in_doubt: false,
                    blindness: None,
                    shown,
                    is_behind: false,
                    changes,
                    tail,
                };
                self.entries.insert(key.clone(), entry);
            }
        }
        self.publish(&key, true);
    }

    fn remove(&mut self, key: &str) {
        let Some(Entry { shown, .. }) = self.entries.remove(key) else { return };
        count_status(Some(&shown), None);
        self.hub.deleted(&Deleted::new(&shown.name, shown.id.clone()));
        self.bury(&shown.id);
    }

    fn bury(&mut self, id: &SandboxId) {
        while let Some((_, old)) = self.deletions.pop_front_if(|(at, _)| at.elapsed() > TOMBSTONE) {
            self.deleted.remove(&old);
        }
        if self.deleted.insert(id.clone()) {
            self.deletions.push_back((Instant::now(), id.clone()));
        }
    }

    /// Whether it is the Pod of its sandbox's attempt.
    fn put_pod(&mut self, pod: &Arc<PodFacts>, is_gone: bool) -> bool {
        let is_own = |entry: &&mut Entry| {
            let mut attempts = entry.stored.record.attempt.iter();
            attempts.any(|own| {
                own.pod == pod.name && own.uid.as_ref().is_none_or(|uid| *uid == pod.uid)
            })
        };
        let Some(entry) = self.entries.get_mut(&pod.record).filter(is_own) else { return false };
        // A strange answer and a sound one can be of the same version.
        let is_newer = |known: &Arc<PodFacts>| {
            pod.version > known.version || pod.version == known.version && pod != known
        };
        if entry.pod.as_ref().is_none_or(is_newer) || is_gone {
            (entry.pod, entry.is_pod_in_doubt) = (Some(pod.clone()), is_gone);
            self.publish(&pod.record, true);
        }
        true
    }
}

impl Cache {
    fn with<T>(&self, key: &str, read: impl FnOnce(&Entry) -> T) -> Option<T> {
        lock(&self.0).entries.get(key).map(read)
    }

    pub(super) fn get(&self, key: &str) -> Option<Stored> {
        self.with(key, |entry| entry.stored.clone())
    }

    /// The same, if a watch vouches for it.
    pub(super) fn get_live(&self, key: &str) -> Option<Stored> {
        let state = lock(&self.0);
        let entry = state
            .entries
            .get(key)
            .filter(|entry| state.is_live && entry.shown.revision == entry.stored.record.revision);
        entry.map(|entry| entry.stored.clone())
    }

    pub(super) fn shown(&self, key: &str) -> Option<Arc<Status>> {
        self.with(key, |entry| entry.shown.clone())
    }

    pub(super) fn all_shown(&self) -> Vec<Status> {
        let mut all: Vec<_> =
            lock(&self.0).entries.values().map(|entry| entry.shown.clone()).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all.iter().map(|shown| Status::clone(shown)).collect()
    }

    pub(super) fn keys(&self) -> Vec<String> {
        lock(&self.0).entries.keys().cloned().collect()
    }

    pub(super) fn is_behind(&self, key: &str) -> bool {
        self.with(key, |entry| entry.is_behind) == Some(true)
    }

    pub(super) fn is_blind(&self, key: &str) -> bool {
        self.with(key, |entry| entry.blindness.is_some()) == Some(true)
    }

    /// The latest sight of a sandbox's Pod, and whether it may be gone by now.
    pub(super) fn pod(&self, key: &str) -> Option<(Arc<PodFacts>, bool)> {
        self.with(key, |entry| Some((entry.pod.clone()?, entry.is_pod_in_doubt))).flatten()
    }

    pub(super) fn tail(&self, key: &str) -> Arc<tokio::sync::Mutex<Tail>> {
        self.with(key, |entry| entry.tail.clone()).unwrap_or_default()
    }

    /// It is closed once the sandbox is deleted.
    pub(super) fn changes(&self, key: &str) -> watch::Receiver<()> {
        self.with(key, |entry| entry.changes.subscribe()).unwrap_or_else(|| watch::channel(()).1)
    }

    pub(super) fn put(&self, stored: Stored) {
        lock(&self.0).put(stored);
    }

    /// Notes that the sandbox with this id has been deleted.
    pub(super) fn remove(&self, key: &str, id: &SandboxId) {
        let mut state = lock(&self.0);
        if state.entries.get(key).is_some_and(|entry| entry.stored.record.id == *id) {
            state.remove(key);
        }
        state.bury(id);
    }

    pub(super) fn put_pod(&self, pod: &Arc<PodFacts>, is_gone: bool) -> bool {
        lock(&self.0).put_pod(pod, is_gone)
    }

    /// Takes in a list of every record. What has been written since it was made stays.
    pub(super) fn put_records(&self, Listed { items, version }: Listed<Stored>) {
        let (mut state, version) = (lock(&self.0), version.parse().unwrap_or(0));
        let listed: HashSet<_> = items.iter().map(|stored| &stored.key).collect();
        let is_gone = |(key, entry): &(&String, &Entry)| {
            entry.stored.version <= version && !listed.contains(key)
        };
        let gone: Vec<_> =
            state.entries.iter().filter(is_gone).map(|(key, _)| key.clone()).collect();
        gone.iter().for_each(|key| state.remove(key));
        items.into_iter().for_each(|stored| state.put(stored));
    }

    /// Takes in a list of every Pod, and gives back those that are no sandbox's.
    pub(super) fn put_pods(&self, mut pods: Vec<Arc<PodFacts>>) -> Vec<Arc<PodFacts>> {
        let mut state = lock(&self.0);
        let listed: HashSet<_> = pods.iter().map(|pod| &pod.uid).collect();
        for entry in state.entries.values_mut() {
            entry.is_pod_in_doubt =
                entry.pod.as_ref().is_some_and(|pod| !listed.contains(&pod.uid));
        }
        pods.retain(|pod| !state.put_pod(pod, false));
        pods
    }

    /// Says why one sandbox cannot be observed, or with `None` that it can again.
    pub(super) fn set_blind(&self, key: &str, why: Option<&str>) {
        let mut state = lock(&self.0);
        let Some(entry) =
            state.entries.get_mut(key).filter(|entry| entry.blindness.is_some() != why.is_some())
        else {
            return;
        };
        entry.blindness = why.map(|why| Blindness { why: why.to_owned(), since: Timestamp::now() });
        state.publish(key, why.is_some());
    }

    /// Says why the watch cannot go on, or with `None` that it has caught up.
    pub(super) fn set_all_blind(&self, why: Option<&str>) {
        lock(&self.0).is_live = why.is_none();
        self.keys().iter().for_each(|key| self.set_blind(key, why));
    }

    pub(super) fn is_live(&self) -> bool {
        lock(&self.0).is_live
    }

    pub(super) fn subscribe(&self, name: Option<String>) -> WatchStream {
        let mut state = lock(&self.0);
        let wanted = |entry: &&Entry| name.as_ref().is_none_or(|name| *name == entry.shown.name);
        let mut all: Vec<_> =
            state.entries.values().filter(wanted).map(|entry| entry.shown.clone()).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        state.hub.subscribe(all, name)
    }

    /// The keys of the sandboxes that change from now on.
    pub(super) fn dirty(&self) -> mpsc::UnboundedReceiver<String> {
        let (sender, keys) = mpsc::unbounded_channel();
        lock(&self.0).dirty = Some(sender);
        keys
    }

    /// Ends every watch.
    pub(super) fn close(&self) {
        let State { entries, .. } = std::mem::take(&mut *lock(&self.0));
        entries.values().for_each(|entry| count_status(Some(&entry.shown), None));
    }
}

#[cfg(test)]
mod tests {
    use sandbox_driver_api::Phase;

    use super::*;
    use crate::model::{Generation, Record};

    #[test]
    fn a_record_that_has_lost_its_revision_too_is_shown_as_unknown() {
        let mut record =
            Record::new("web", SandboxId::new("id"), Generation::default(), Timestamp::now());
        let (cache, mut shown) = (Cache::default(), Vec::new());
        for (version, revision, why) in [(1, 40, None), (2, 0, Some("why")), (3, 0, Some("why"))] {
            (record.revision, record.unreadable) = (revision, why.map(String::from));
            let mut stored = Stored::new(record.clone());
            stored.version = version;
            cache.put(stored);
            shown.extend(cache.all_shown().iter().map(|own| (own.revision, own.phase)));
        }
        assert_eq!(shown, [(40, Phase::Created), (41, Phase::Unknown), (41, Phase::Unknown)]);
    }
}
