//! A long run of seeded random operations and faults, checked against what was really done.

mod blows;
mod load;
mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blows::{Blow, Patient};
use fastrand::Rng;
use futures::future::{OptionFuture, try_join_all};
use load::{Hardship, Spinners};
use sandbox_driver_api::{Cause, ConditionKind, RecoverOptions, Status};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
pub use usage::Usage;

use crate::stage::Stage;
use crate::{Fault, Harness, LinkFault, Reach, time_scale};

/// The most sandboxes that are struck at the same time.
const AT_ONCE: usize = 6;
/// How many rounds lie between two faults that strike every sandbox.
const ROUNDS_APART: u64 = 60;

/// The settings of a soak. Start from `default` and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Soak {
    /// The same seed gives the same faults in the same order. The default is 1.
    pub seed: u64,
    /// How many sandboxes run. The default is 20.
    pub sandboxes: usize,
    /// It ends after this many faults. The default is 1,000.
    pub faults: u64,
    /// Or after this time, if that comes first.
    pub time: Option<Duration>,
    /// Whether the driver may use the kernel witness. The default is true.
    pub witness: bool,
    /// Whether to keep every core oversubscribed, slow the runtime's replies and freeze the driver.
    /// `unknown` then passes for any cause. The default is false.
    pub load: bool,
}

impl Default for Soak {
    fn default() -> Self {
        Self { seed: 1, sandboxes: 20, faults: 1000, time: None, witness: true, load: false }
    }
}

/// How a soak came out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SoakReport {
    /// The harness's name.
    pub backend: String,
    /// The seed.
    pub seed: u64,
    /// Whether it ran under [load](Soak::load).
    #[serde(default)]
    pub load: bool,
    /// How many faults were injected behind the driver's back.
    pub faults: u64,
    /// How many operations were made between them, not counting those that mend a fault.
    pub operations: u64,
    /// How many runs ended with each cause. `unknown` is counted here, and is no failure.
    pub causes: BTreeMap<String, u64>,
    /// What this process held in the second quarter of the soak. `None` if it was too short.
    pub early: Option<Usage>,
    /// What it held in the last quarter.
    pub late: Option<Usage>,
    /// How long it took.
    pub seconds: f64,
    /// The first wrong cause, missed death, leftover or growth, with its circumstances.
    pub failure: Option<String>,
}

/// A soak under way.
struct Ward {
    stage: Stage,
    dice: Rng,
    patients: Vec<Patient>,
    report: SoakReport,
}

impl Soak {
    /// Plays the soak. `progress` gets the report so far after each round.
    ///
    /// Memory and descriptors are those of the whole process, so run nothing else in it.
    pub async fn run(
        &self,
        harness: &Arc<dyn Harness>,
        progress: impl FnMut(&SoakReport),
    ) -> SoakReport {
        let mut ward = Ward {
            stage: Stage::new(harness.clone(), self.witness, harness.reach()),
            dice: Rng::with_seed(self.seed),
            patients: Vec::new(),
            report: SoakReport {
                backend: harness.name().to_owned(),
                seed: self.seed,
                load: self.load,
                ..SoakReport::default()
            },
        };
        ward.stage.setup.relist_interval = None;
        (ward.stage.setup.faulty_link, ward.stage.tolerates_unknown) = (self.load, self.load);
        let played = self.play(&mut ward, progress).await;
        let Ward { stage, mut report, .. } = ward;
        let right = "each end has the cause that fits its fault, and nothing else ends";
        let circumstances = crate::play::circumstances(&stage, right).await;
        drop(stage);
        let error = played.and(harness.reset().await).err();
        report.failure = error.map(|error| format!("{error:#}{circumstances}"));
        report
    }

    async fn play(&self, ward: &mut Ward, mut progress: impl FnMut(&SoakReport)) -> Result<()> {
        time_scale()?;
        ensure!(self.sandboxes > 0, "a soak needs a sandbox");
        for index in 0..self.sandboxes {
            ward.patients.push(Patient::admit(&mut ward.stage, index).await?);
        }
        let _spinners = self.load.then(Spinners::start).transpose()?;
        let (began, mut early, mut late) = (Instant::now(), Vec::new(), Vec::new());
        for round in 1.. {
            let by_time = self.time.map_or(0.0, |time| began.elapsed().div_duration_f64(time));
            let done = by_time.max(ward.report.faults as f64 / self.faults as f64);
            match done {
                0.0..0.25 if round % 10 == 0 => ward.restart_driver().await?,
                // A new driver would hide what the old one had leaked.
                0.0..0.25 | 0.5..0.75 => {}
                0.25..0.5 => early.extend(Usage::now()),
                0.75..1.0 => late.extend(Usage::now()),
                _ => break,
            }
            if round % ROUNDS_APART == 0 && ward.stage.may(Reach::Daemon).is_ok() {
                ward.restart_daemon().await?;
            }
            ward.round().await?;
            ward.report.seconds = began.elapsed().as_secs_f64();
            progress(&ward.report);
        }
        (ward.report.early, ward.report.late) = (Usage::median(&early), Usage::median(&late));
        ward.stage.clear().await?;
        ward.report.early.zip(ward.report.late).map_or(Ok(()), |(early, late)| late.within(early))
    }
}

impl Ward {
    /// Strikes a few sandboxes at once, checks each end, and brings them back.
    async fn round(&mut self) -> Result<()> {
        self.dice.shuffle(&mut self.patients);
        let count = self.dice.usize(1..=AT_ONCE).min(self.patients.len());
        let blows: Vec<Blow> =
            self.patients[..count].iter().map(|p| p.choose(&self.stage, &mut self.dice)).collect();
        let driver = self.stage.driver().await?;
        let struck = self.patients.iter().zip(&blows);
        let strikes = struck.map(|(patient, blow)| patient.strike(*blow, &self.stage, &*driver));
        let operates = blows.iter().any(|blow| blow.may_need_an_operation());
        let hardship = self.report.load.then(|| Hardship::choose(&mut self.dice, operates));
        let hardship = OptionFuture::from(hardship.map(|hardship| hardship.impose(&self.stage)));
        let (imposed, struck) = futures::join!(hardship, try_join_all(strikes));
        imposed.transpose()?;
        struck?;
        for (index, blow) in blows.iter().enumerate() {
            let patient = &self.patients[index];
            let ended = patient.verify(*blow, &mut self.stage).await;
            let cause =
                ended.with_context(|| format!("after {blow:?} on {}", patient.live.name))?;
            self.count(cause);
            self.report.faults += u64::from(blow.is_fault());
            self.report.operations += u64::from(!blow.is_fault());
        }
        if self.report.load {
            self.stage.link(LinkFault::None).await?;
        }
        self.revive(blows.iter().map(|blow| blow.next_run())).await
    }

    fn count(&mut self, cause: Option<Cause>) {
        if let Some(cause) = cause {
            *self.report.causes.entry(cause.to_string()).or_default() += 1;
        }
    }

    /// Recovers the first sandboxes, each into the run that `next` gives. The others must be as
    /// they were, and the runtime must have their containers and no more.
    async fn revive(&mut self, next: impl Iterator<Item = fn(u64) -> u64>) -> Result<()> {
        let runs: Vec<u64> = next.zip(&self.patients).map(|(next, p)| next(p.live.run)).collect();
        let driver = self.stage.driver().await?;
        let struck = self.patients[..runs.len()].iter();
        try_join_all(struck.map(|p| driver.recover(&p.live.name, RecoverOptions::default())))
            .await?;
        for (patient, run) in self.patients.iter_mut().zip(runs) {
            patient.live = self.stage.running(&patient.live.name, run).await?;
        }
        let mut expected = Vec::new();
        for Patient { live, .. } in &self.patients {
            let same = |now: &Status| now.ready && (&now.id, now.run) == (&live.id, live.run);
            self.stage.shows(&live.name, &format!("still ready in run {}", live.run), same).await?;
            expected.extend(live.containers.iter().flat_map(|c| c.id.clone()));
        }
        let found = self.stage.harness.containers().await?;
        ensure!(found.iter().all(|found| found.alive), "a death was missed: {found:#?}");
        let mut found: Vec<_> = found.into_iter().map(|found| found.id).collect();
        found.sort();
        expected.sort();
        ensure!(found == expected, "expected the containers {expected:?}, and found {found:?}");
        self.stage.turn_page().await
    }

    async fn restart_driver(&mut self) -> Result<()> {
        self.report.faults += 1;
        self.stage.close().await?;
        self.revive(std::iter::empty()).await
    }

    async fn restart_daemon(&mut self) -> Result<()> {
        self.report.faults += 1;
        self.stage.inject(Fault::StopDaemon).await?;
        self.stage.inject(Fault::StartDaemon).await?;
        let ends = self.stage.behaviour().restart_ends_tasks;
        for index in 0..self.patients.len() {
            let patient = &self.patients[index];
            let (name, run) = (patient.live.name.clone(), patient.live.run);
            if ends {
                // The shutdown stops an anchor too, which takes along the workloads that share its pids.
                let mut causes = vec!["runtime_restart", "unknown"];
                causes.extend(patient.shares_pids().then_some("anchor_died"));
                let exit = self.stage.ended(&name, run, &causes).await?;
                self.count(Some(exit.cause));
            }
            let answers = |status: &Status| !status.has(ConditionKind::RuntimeUnreachable);
            self.stage.shows(&name, "in touch again", answers).await?;
        }
        let next: fn(u64) -> u64 = |run| run + 1;
        self.revive(std::iter::repeat_n(next, if ends { self.patients.len() } else { 0 })).await
    }
}
