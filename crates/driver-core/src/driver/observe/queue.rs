//! Which sandboxes are being reconciled. Each has at most one worker, and requests for it merge.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use sandbox_driver_api::SandboxId;
use tokio::sync::Notify;

use crate::lock;

#[derive(Default)]
pub(super) struct Queue(Mutex<HashMap<SandboxId, Worker>>);

struct Worker {
    wake: Arc<Notify>,
    /// Whether there may be news that the record lacks.
    dirty: bool,
}

/// What a worker does after an observation.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Next<T> {
    /// Observe again, since that was asked for meanwhile.
    Again,
    SleepUntil(T),
    Leave,
}

impl Queue {
    /// Whether an observation that was asked for has yet to be recorded.
    pub(super) fn is_dirty(&self, id: &SandboxId) -> bool {
        lock(&self.0).get(id).is_some_and(|worker| worker.dirty)
    }

    /// Makes sure that the sandbox has a worker, and with `wake` that it observes at once. If the
    /// caller is to start that worker, this gives what wakes it.
    pub(super) fn add(&self, id: &SandboxId, wake: bool) -> Option<Arc<Notify>> {
        let mut workers = lock(&self.0);
        if let Some(worker) = workers.get_mut(id) {
            if wake {
                worker.dirty = true;
                worker.wake.notify_one();
            }
            return None;
        }
        let wake = Arc::new(Notify::new());
        workers.insert(id.clone(), Worker { wake: wake.clone(), dirty: true });
        Some(wake)
    }

    /// Ends a worker's round. `deadline` is read under the lock, so that an `add` either is seen
    /// here, or finds the worker gone and starts the next.
    pub(super) fn done<T>(
        &self,
        id: &SandboxId,
        failed: bool,
        deadline: impl FnOnce() -> Option<T>,
    ) -> Next<T> {
        let mut workers = lock(&self.0);
        let Some(worker) = workers.get_mut(id) else { return Next::Leave };
        if std::pin::pin!(worker.wake.notified()).enable() {
            return Next::Again;
        }
        worker.dirty = failed;
        deadline().map(Next::SleepUntil).unwrap_or_else(|| {
            workers.remove(id);
            Next::Leave
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_during_a_round_merge_into_one_more_and_none_is_lost() {
        let (queue, id) = (Queue::default(), SandboxId::new("s"));
        assert!(queue.add(&id, true).is_some());
        assert!(queue.add(&id, true).is_none() && queue.add(&id, true).is_none());
        assert_eq!(queue.done(&id, false, || Some(7)), Next::Again);
        assert!(queue.is_dirty(&id));

        assert_eq!(queue.done(&id, true, || Some(7)), Next::SleepUntil(7));
        assert!(queue.is_dirty(&id), "a failed observation has recorded nothing");
        assert_eq!(queue.done(&id, false, || Some(8)), Next::SleepUntil(8));
        assert!(queue.add(&id, false).is_none() && !queue.is_dirty(&id));

        assert_eq!(queue.done(&id, false, || None::<u8>), Next::Leave);
        assert!(queue.add(&id, false).is_some());
    }
}
