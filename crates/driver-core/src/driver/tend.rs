//! Looking again at a sandbox, for as long as something about it is open.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandbox_driver_api::{ErrorKind, SandboxId};
use tokio::sync::Notify;

use super::engine::{Engine, log_failure};
use crate::clock::ms;
use crate::lock;
use crate::model::Record;

/// The task that looks after one sandbox.
pub(super) struct Tender {
    nudged: Arc<Notify>,
    /// Whether there may be news that the record lacks.
    behind: bool,
}

impl Engine {
    /// Whether an observation that was asked for has yet to be recorded.
    pub(super) fn is_behind(&self, id: &SandboxId) -> bool {
        lock(&self.tenders).get(id).is_some_and(|tender| tender.behind)
    }

    /// Has the sandbox looked at soon, and again for as long as something about it is open.
    pub(super) fn nudge(self: &Arc<Self>, id: &SandboxId) {
        self.tend(id, true);
    }

    /// Makes sure that a task is looking after the sandbox.
    pub(super) fn tend(self: &Arc<Self>, id: &SandboxId, at_once: bool) {
        let mut tenders = lock(&self.tenders);
        if let Some(tender) = tenders.get_mut(id) {
            if at_once {
                tender.behind = true;
                tender.nudged.notify_one();
            }
            return;
        }
        let nudged = Arc::new(Notify::new());
        tenders.insert(id.clone(), Tender { nudged: nudged.clone(), behind: true });
        let (engine, id) = (self.clone(), id.clone());
        self.spawn(async move {
            loop {
                let looked = engine.look(&id).await;
                let failed = looked.is_err();
                let pause = match looked {
                    Ok(record) => patience(&engine, &record),
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        engine.prune_holds(&id, None);
                        None
                    }
                    failed => {
                        log_failure(&id, failed).map_or(Some(Duration::from_secs(1)), |_| None)
                    }
                };
                let pause = {
                    // Under the lock, no nudge can fall between this check and what it decides.
                    let mut tenders = lock(&engine.tenders);
                    if std::pin::pin!(nudged.notified()).enable() {
                        continue;
                    }
                    let Some(pause) = pause else {
                        tenders.remove(&id);
                        return;
                    };
                    tenders.get_mut(&id).into_iter().for_each(|tender| tender.behind = failed);
                    pause
                };
                let _ = tokio::time::timeout(pause, nudged.notified()).await;
            }
        });
    }
}

/// How soon the sandbox needs another look even if nothing announces a change.
pub(super) fn patience(engine: &Engine, record: &Record) -> Option<Duration> {
    let now = engine.clock.now();
    let tasks = record.members().iter().filter_map(|member| member.task.as_ref());
    let open_since = tasks.filter_map(|task| {
        let death = task.death.as_ref().filter(|_| task.is_unsettled() || task.awaits_report());
        let age = now.since(death.map(|death| death.seen).or(task.denied)?);
        (task.is_unsettled() || age < ms(20_000)).then(|| age.unsigned_abs())
    });
    let settling = open_since
        .min()
        .map(|age| (age / 4).clamp(Duration::from_millis(15), Duration::from_millis(500)));
    let watching = engine.watching.load(Ordering::Relaxed);
    // Nothing announces that a lease's holder has died, or that one container answers again.
    let leased = (watching && record.lease.is_some()).then_some(Duration::from_millis(500));
    let connected = engine.continuous.load(Ordering::Relaxed);
    let blind = (connected && record.outage().is_some()).then_some(Duration::from_secs(1));
    [settling, leased, blind].into_iter().flatten().min()
}
