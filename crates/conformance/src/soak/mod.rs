//! A long run of seeded random operations and faults, checked against what was really done.

mod actions;
mod load;
mod usage;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actions::{Action, Target};
use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::{OptionFuture, try_join_all};
use load::{Spinners, Stress};
use sandbox_driver_api::{Capability, Cause, ConditionKind, RecoverOptions, Status};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;
pub use usage::Usage;

use crate::fixture::Fixture;
use crate::{Fault, Harness, LinkFault, Reach, time_scale};

/// The most sandboxes that get a fault at the same time.
const AT_ONCE: usize = 6;
/// How many rounds lie between two faults that affect every sandbox.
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
    /// How many operations were made between them, not counting those that repair a fault.
    pub operations: u64,
    /// How many runs ended with each cause. `unknown` is counted here, and is no failure.
    pub causes: BTreeMap<String, u64>,
    /// What this process held in the second quarter of the soak. `None` if it was too short.
    pub early: Option<Usage>,
    /// What it held in the last quarter.
    pub late: Option<Usage>,
    /// How long it took.
    pub seconds: f64,
    /// The first wrong cause, missed death, leftover or growth, with its diagnostics.
    pub failure: Option<String>,
}

/// A soak under way.
struct SoakRun {
    fixture: Fixture,
    rng: Rng,
    targets: Vec<Target>,
    report: SoakReport,
}

impl Soak {
    /// Runs the soak. `progress` gets the report so far after each round.
    ///
    /// Memory and descriptors are those of the whole process, so run nothing else in it.
    pub async fn run(
        &self,
        harness: &Arc<dyn Harness>,
        progress: impl FnMut(&SoakReport),
    ) -> SoakReport {
        let mut run = SoakRun {
            fixture: Fixture::new(harness.clone(), self.witness, harness.reach()),
            rng: Rng::with_seed(self.seed),
            targets: Vec::new(),
            report: SoakReport {
                backend: harness.name().to_owned(),
                seed: self.seed,
                load: self.load,
                ..SoakReport::default()
            },
        };
        run.fixture.setup.relist_interval = None;
        (run.fixture.setup.faulty_link, run.fixture.tolerates_unknown) = (self.load, self.load);
        let outcome = self.run_rounds(&mut run, progress).await;
        let SoakRun { fixture, mut report, .. } = run;
        let right = "each end has the cause that fits its fault, and nothing else ends";
        let diagnostics = crate::runner::diagnostics(&fixture, right).await;
        drop(fixture);
        let error = outcome.and(harness.reset().await).err();
        report.failure = error.map(|error| format!("{error:#}{diagnostics}"));
        report
    }

    async fn run_rounds(
        &self,
        run: &mut SoakRun,
        mut progress: impl FnMut(&SoakReport),
    ) -> Result<()> {
        time_scale()?;
        ensure!(self.sandboxes > 0, "a soak needs a sandbox");
        for index in 0..self.sandboxes {
            run.targets.push(Target::launch(&mut run.fixture, index).await?);
        }
        let _spinners = self.load.then(Spinners::start).transpose()?;
        let (began, mut early, mut late) = (Instant::now(), Vec::new(), Vec::new());
        for round in 1.. {
            let by_time = self.time.map_or(0.0, |time| began.elapsed().div_duration_f64(time));
            let done = by_time.max(run.report.faults as f64 / self.faults as f64);
            match done {
                0.0..0.25 if round % 10 == 0 && run.fixture.has(Capability::SharedState) => {
                    run.restart_driver().await?
                }
                // A new driver would hide what the old one had leaked.
                0.0..0.25 | 0.5..0.75 => {}
                0.25..0.5 => early.extend(Usage::now()),
                0.75..1.0 => late.extend(Usage::now()),
                _ => break,
            }
            if round % ROUNDS_APART == 0 && run.fixture.ensure_reach(Reach::Daemon).is_ok() {
                run.restart_daemon().await?;
            }
            run.round().await?;
            run.report.seconds = began.elapsed().as_secs_f64();
            progress(&run.report);
        }
        (run.report.early, run.report.late) = (Usage::median(&early), Usage::median(&late));
        run.fixture.clean_up().await?;
        run.report.early.zip(run.report.late).map_or(Ok(()), |(early, late)| late.within(early))
    }
}

impl SoakRun {
    /// Applies an action to each of a few sandboxes at once, checks each end, and brings them back.
    async fn round(&mut self) -> Result<()> {
        self.rng.shuffle(&mut self.targets);
        let count = self.rng.usize(1..=AT_ONCE).min(self.targets.len());
        let actions: Vec<Action> =
            self.targets[..count].iter().map(|t| t.choose(&self.fixture, &mut self.rng)).collect();
        let driver = self.fixture.driver().await?;
        let chosen = self.targets.iter().zip(&actions);
        let applying =
            chosen.map(|(target, action)| target.apply(*action, &self.fixture, &*driver));
        let operates = actions.iter().any(|action| action.may_need_an_operation());
        let stress = self.report.load.then(|| Stress::choose(&mut self.rng, operates));
        let stress = OptionFuture::from(stress.map(|stress| stress.apply(&self.fixture)));
        let (stressed, applied) = futures::join!(stress, try_join_all(applying));
        stressed.transpose()?;
        applied?;
        for (index, action) in actions.iter().enumerate() {
            let target = &self.targets[index];
            let ended = target.verify(*action, &mut self.fixture).await;
            let cause =
                ended.with_context(|| format!("after {action:?} on {}", target.live.name))?;
            self.count(cause);
            self.report.faults += u64::from(action.is_fault());
            self.report.operations += u64::from(!action.is_fault());
        }
        if self.report.load {
            self.fixture.link(LinkFault::None).await?;
        }
        self.recover(actions.iter().map(|action| action.next_run())).await
    }

    fn count(&mut self, cause: Option<Cause>) {
        if let Some(cause) = cause {
            *self.report.causes.entry(cause.to_string()).or_default() += 1;
        }
    }

    /// Recovers the first sandboxes, each into the run that `next` gives. The others must be as
    /// they were, and the runtime must have their containers and no more.
    async fn recover(&mut self, next: impl Iterator<Item = fn(u64) -> u64>) -> Result<()> {
        let runs: Vec<u64> = next.zip(&self.targets).map(|(next, t)| next(t.live.run)).collect();
        let (driver, fixture) = (self.fixture.driver().await?, &self.fixture);
        let recover = async |Target { live, .. }: &Target| {
            let now = driver.recover(&live.name, RecoverOptions::default()).await?;
            if fixture.has(Capability::Cluster) && now.run > live.run {
                let is_old = |id| live.containers.iter().any(|own| own.id.as_ref() == Some(id));
                let found = fixture.harness.containers().await?;
                let copy = found.iter().find(|found| found.alive && is_old(&found.id));
                ensure!(copy.is_none(), "the last run of {} is alive beside the next", live.name);
            }
            Ok(())
        };
        try_join_all(self.targets[..runs.len()].iter().map(recover)).await?;
        for (target, run) in self.targets.iter_mut().zip(runs) {
            target.live = self.fixture.wait_ready(&target.live.name, run).await?;
        }
        let mut expected = Vec::new();
        for Target { live, .. } in &self.targets {
            let same = |now: &Status| now.ready && (&now.id, now.run) == (&live.id, live.run);
            self.fixture
                .wait_for(&live.name, &format!("still ready in run {}", live.run), same)
                .await?;
            expected.extend(live.containers.iter().flat_map(|c| c.id.clone()));
        }
        if !self.fixture.has(Capability::PersistentRoot) {
            self.fixture.check_container_count(expected.len(), "a container is left over").await?;
        }
        let found = self.fixture.harness.containers().await?;
        ensure!(found.iter().all(|found| found.alive), "a death was missed: {found:#?}");
        let mut found: Vec<_> = found.into_iter().map(|found| found.id).collect();
        found.sort();
        expected.sort();
        ensure!(found == expected, "expected the containers {expected:?}, and found {found:?}");
        self.fixture.checkpoint().await
    }

    async fn restart_driver(&mut self) -> Result<()> {
        self.report.faults += 1;
        self.fixture.close().await?;
        self.recover(std::iter::empty()).await
    }

    async fn restart_daemon(&mut self) -> Result<()> {
        self.report.faults += 1;
        self.fixture.inject(Fault::StopDaemon).await?;
        self.fixture.inject(Fault::StartDaemon).await?;
        let ends = self.fixture.behaviour().restart_ends_tasks;
        for index in 0..self.targets.len() {
            let target = &self.targets[index];
            let (name, run) = (target.live.name.clone(), target.live.run);
            if ends {
                // The shutdown stops an anchor too, which takes along the workloads that share its pids.
                let mut causes = vec!["runtime_restart", "unknown"];
                causes.extend(target.shares_pids().then_some("anchor_died"));
                let exit = self.fixture.wait_exit(&name, run, &causes).await?;
                self.count(Some(exit.cause));
            }
            let answers = |status: &Status| !status.has(ConditionKind::RuntimeUnreachable);
            self.fixture.wait_for(&name, "in touch again", answers).await?;
        }
        let next: fn(u64) -> u64 = |run| run + 1;
        self.recover(std::iter::repeat_n(next, if ends { self.targets.len() } else { 0 })).await
    }
}
