//! Running readiness and liveness probes through the guest.
//!
//! A kubelet's own probes would not do: they go to the Pod's address and not to its loopback, say
//! why only in events, and kill a container that this status would call degraded.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use sandbox_driver_api::{Check, ErrorKind, ExecRequest, Probe, Result};
use sandbox_driver_core::parts::{Spawner, check_command, check_port};

use super::records::Records;
use super::transfer::{Commands, Target};
use crate::lock;
use crate::model::{Attempt, ProbeKind, Record, Stage, time_until};
use crate::objects::Stored;

/// Until a young sandbox is first ready, it is checked at least this often.
const EAGER_PERIOD: Duration = Duration::from_millis(250);
const EAGER_PERIODS: u32 = 10;
/// The pause after the spec could not be read.
const RETRY: Duration = Duration::from_secs(2);

pub(super) struct Prober {
    records: Records,
    commands: Commands,
    spawner: Spawner,
    /// The Pods whose probes are being run.
    probed: Mutex<HashSet<String>>,
}

/// The attempt, if it has a live task with a probe.
fn probed(record: &Record) -> Option<&Attempt> {
    record.attempt.as_ref().filter(|attempt| {
        let mut tasks = attempt.tasks.iter().zip(&attempt.generation.workloads);
        !attempt.is_stopping()
            && tasks.any(|(task, own)| {
                task.stage == Stage::Running && (own.has_readiness || own.has_liveness)
            })
    })
}

impl Prober {
    pub(super) fn new(records: Records, commands: Commands, spawner: Spawner) -> Arc<Self> {
        Arc::new(Self { records, commands, spawner, probed: Mutex::default() })
    }

    async fn probes(&self, stored: &Stored) -> Result<Vec<(Target, ProbeKind, Probe)>> {
        let Some(attempt) = probed(&stored.record) else { return Ok(Vec::new()) };
        let (spec, mut all) = (self.records.spec(&attempt.generation).await?, Vec::new());
        for (place, container) in spec.containers.iter().enumerate() {
            let each = ProbeKind::BOTH
                .into_iter()
                .filter_map(|kind| Some((kind, kind.of(container)?.clone())));
            all.extend(
                each.filter_map(|(kind, probe)| Some((Target::at(stored, place)?, kind, probe))),
            );
        }
        Ok(all)
    }

    /// Runs each probe once, for a driver that does not watch.
    pub(super) async fn run_once(&self, stored: &Stored) -> Result<()> {
        let probes = self.probes(stored).await?;
        join_all(Vec::from_iter(
            probes.iter().map(|(target, kind, probe)| self.check(target, *kind, probe)),
        ))
        .await;
        Ok(())
    }

    /// Keeps the probes of the record's Pod running for as long as that has a live task to probe.
    pub(super) fn start(self: &Arc<Self>, stored: &Stored) {
        let Some(pod) = probed(&stored.record).map(|attempt| attempt.pod.clone()) else { return };
        if !lock(&self.probed).insert(pod.clone()) {
            return;
        }
        let (prober, key) = (self.clone(), stored.key.clone());
        self.spawner.spawn(async move {
            let is_same =
                |stored: &Stored| probed(&stored.record).is_some_and(|attempt| attempt.pod == pod);
            while let Some(stored) = prober.records.cache.get(&key).filter(is_same) {
                match prober.probes(&stored).await {
                    Ok(probes) => {
                        _ = join_all(Vec::from_iter(probes.iter().map(|own| prober.repeat(own))))
                            .await
                    }
                    Err(_) => tokio::time::sleep(RETRY).await,
                }
            }
            lock(&prober.probed).remove(&pod);
        });
    }

    async fn repeat(&self, (target, kind, probe): &(Target, ProbeKind, Probe)) {
        loop {
            self.check(target, *kind, probe).await;
            let Ok(Stored { record, .. }) = self.records.get(&target.sandbox) else { return };
            let Some(attempt) = probed(&record).filter(|attempt| attempt.pod == target.pod) else {
                return;
            };
            let task = &attempt.tasks[target.place];
            let age = time_until(Timestamp::now(), task.started_at.unwrap_or(Timestamp::now()));
            let is_eager = *kind == ProbeKind::Readiness
                && !task.readiness.has_passed
                && age < probe.start_period + probe.period * EAGER_PERIODS;
            tokio::time::sleep(if is_eager {
                probe.period.min(EAGER_PERIOD)
            } else {
                probe.period
            })
            .await;
        }
    }

    /// Runs one check and counts it. One that cannot be run counts neither way.
    async fn check(&self, target: &Target, kind: ProbeKind, probe: &Probe) {
        let state = |record: &Record| {
            let attempt = target.alive_in(record).filter(|attempt| attempt.silence.is_none())?;
            Some(attempt.tasks[target.place].probe(kind).clone())
        };
        let before =
            self.records.get(&target.sandbox).ok().and_then(|stored| state(&stored.record));
        let Some(before) = before.filter(|_| !self.records.cache.is_blind(&target.sandbox.key))
        else {
            return;
        };
        let is_harmless = kind == ProbeKind::Readiness && !before.has_passed;
        let Some(result) = self.answer(target, probe, is_harmless).await else { return };
        let count = |record: &mut Record| {
            // Another driver has counted a later check, or the task has ended.
            if state(record).as_ref() == Some(&before)
                && let Some(attempt) = &mut record.attempt
            {
                attempt.tasks[target.place].count(kind, probe, result.clone(), Timestamp::now());
            }
            Ok(())
        };
        if let Err(error) = self.records.change(&target.sandbox, count).await {
            tracing::debug!(sandbox = target.sandbox.name, %error, "a probe's answer was not stored");
        }
    }

    /// A guest that cannot run says nothing of the workload. That is still the answer where a failure
    /// `is_harmless`, so that the status says why it is not ready.
    async fn answer(
        &self,
        target: &Target,
        probe: &Probe,
        is_harmless: bool,
    ) -> Option<Result<(), String>> {
        let (port, path) = match &probe.check {
            Check::Tcp(port) => (*port, None),
            Check::Http { port, path, .. } => (*port, Some(&**path)),
            Check::Exec(command) => {
                let starting =
                    self.commands.start(target, ExecRequest::new(command).timeout(probe.timeout));
                let is_serving = async { self.records.api.version().await.is_ok() };
                return check_command(starting, probe.timeout, is_serving).await;
            }
            _ => return None,
        };
        let guests = self.commands.guests(target);
        guests
            .call(None, |guest| check_port(guest, port, path, probe.timeout))
            .await
            .unwrap_or_else(|error| {
                (is_harmless && error.kind() == ErrorKind::Unsupported)
                    .then(|| Err(error.to_string()))
            })
    }
}
