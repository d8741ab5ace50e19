//! Running readiness and liveness probes. Their counts are in the record, so that drivers which
//! share a store share the work, and agree.

mod check;

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use check::Checker;
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use sandbox_driver_api::{Check, Result, SandboxId};

use super::link::Link;
use super::observe::Observer;
use super::records::{Records, log_failure};
use super::transfer::{Commands, Guests};
use crate::lock;
use crate::model::{DueProbe, EAGER_PERIOD, Record};
use crate::parts::Spawner;
use crate::store::Durability;

pub(crate) struct Prober {
    checker: Checker,
    records: Records,
    observer: Arc<Observer>,
    spawner: Spawner,
    /// The sandboxes whose probes a worker is running.
    workers: Mutex<HashSet<SandboxId>>,
}

impl Prober {
    pub(super) fn new(
        link: Arc<Link>,
        records: Records,
        observer: Arc<Observer>,
        commands: Commands,
        guests: Guests,
        spawner: Spawner,
    ) -> Arc<Self> {
        let (checker, workers) = (Checker::new(link, commands, guests), Mutex::default());
        Arc::new(Self { checker, records, observer, spawner, workers })
    }

    /// Runs each probe that is due, once.
    pub(super) async fn run_due(&self, id: &SandboxId) -> Result<()> {
        let record = self.records.store().get(id)?;
        let due =
            record.probe_schedule(self.records.now()).into_iter().filter(|due| due.wait.is_zero());
        join_all(due.map(|due| self.probe(&record, due)))
            .await
            .into_iter()
            .try_for_each(|ran| ran.map(drop))
    }

    /// Keeps the record's probes running for as long as it has a live task to probe.
    pub(super) fn start(self: &Arc<Self>, record: &Record) {
        if !record.probe_schedule(self.records.now()).is_empty()
            && lock(&self.workers).insert(record.id.clone())
        {
            self.spawner.spawn(self.clone().work(record.id.clone()));
        }
    }

    async fn work(self: Arc<Self>, id: SandboxId) {
        let mut running = FuturesUnordered::new();
        let mut busy = HashSet::new();
        loop {
            let schedule = {
                // Under the lock, `start` either sees this worker go or is seen by it.
                let mut workers = lock(&self.workers);
                let mut schedule = Vec::new();
                if let Ok(record) = self.records.store().get(&id) {
                    let due = record.probe_schedule(self.records.now());
                    schedule.extend(due.into_iter().map(|due| (record.clone(), due)));
                }
                if schedule.is_empty() && running.is_empty() {
                    workers.remove(&id);
                    return;
                }
                schedule
            };
            let mut pause = EAGER_PERIOD;
            for (record, due) in schedule {
                let key = (due.member, due.kind);
                if !due.wait.is_zero() {
                    pause = pause.min(due.wait);
                } else if busy.insert(key) {
                    let (prober, retry) = (&self, due.retry_after());
                    running.push(async move {
                        if log_failure(&record.id, prober.probe(&record, due).await) != Some(true) {
                            tokio::time::sleep(retry).await;
                        }
                        key
                    });
                }
            }
            tokio::select! {
                Some(key) = running.next() => { busy.remove(&key); }
                () = tokio::time::sleep(pause) => {}
            }
        }
    }

    /// Runs one check and counts it. Returns false if it could not be run, which is no failure.
    async fn probe(&self, record: &Record, due: DueProbe) -> Result<bool> {
        let DueProbe { member, kind, probe, .. } = due;
        let member = &record.members()[member];
        let Some(task) = member.alive() else { return Ok(false) };
        let Some(result) = self.checker.run(record, member, task, (kind, &probe)).await else {
            return Ok(false);
        };
        if result.is_err() {
            // The task may have died or been frozen, which is not the probe's to report.
            self.observer.observe(&record.id).await?;
        }
        let counted = self.records.change(&record.id, Durability::Observation, |record| {
            if !matches!(probe.check, Check::Exec(_)) {
                record.count_probe_connection(&result);
            }
            // A snapshot may have frozen it unseen.
            let counts = result.is_ok() || !record.is_saving_snapshot();
            let current = record.task_mut(&member.tag, task.serial).filter(|now| {
                counts
                    && now.is_alive()
                    && !now.paused
                    && now.probe(kind).checked == task.probe(kind).checked
            });
            current
                .into_iter()
                .for_each(|task| task.probed(kind, &probe, result.clone(), self.records.now()));
            Ok(())
        });
        counted.await.map(|_| true)
    }
}
