//! What a scenario plays on: a driver, its recorded watch, and the harness.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use sandbox_driver_api::{
    AnchorSpec, Capabilities, Capability, Cause, ContainerId, ContainerSpec, DeleteOptions,
    ExecRequest, Exit, GcOptions, Mount, Namespace, Phase, SandboxDriver, SandboxDriverExt,
    SandboxId, SandboxSpec, Signal, Status,
};
use tokio::task::JoinSet;

use crate::puppet::{self, Act};
use crate::tape::{Tape, summary};
use crate::time::{patience, until};
use crate::{Behaviour, Fault, Harness, LinkFault, NotApplicable, Reach, Setup};

/// The driver declares that it lacks what the scenario needs.
#[derive(Debug)]
pub(crate) struct Unsupported(pub String);

impl std::fmt::Display for Unsupported {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unsupported {}

pub(crate) struct Stage {
    pub harness: Arc<dyn Harness>,
    /// How the next driver is opened.
    pub setup: Setup,
    pub tape: Tape,
    /// Containers that are not the driver's, and must be there at the end.
    pub strangers: Vec<ContainerId>,
    driver: Option<Arc<dyn SandboxDriver>>,
    /// The recorder, and whatever else goes with the driver.
    pub tasks: JoinSet<()>,
    capabilities: Capabilities,
    /// Whether `unknown` passes for any cause, as it does under load.
    pub tolerates_unknown: bool,
    /// The ends that the scenario has checked, with the causes that it allows if it names any. Any
    /// other end must be one that it requested.
    vetted: HashMap<(SandboxId, u64), Option<Vec<String>>>,
    /// How far the scenario says that it reaches. It is held to that.
    reach: Reach,
    /// Sets its volumes apart from any that the runtime has.
    nonce: u64,
    /// An image in place of the usual one. Its containers run as root, as the usual one's do.
    pub image: Option<String>,
}

impl Stage {
    pub(crate) fn new(harness: Arc<dyn Harness>, witness: bool, reach: Reach) -> Self {
        Self {
            harness,
            // A rare relist shows that events and the witness do their work.
            setup: Setup { witness, relist_interval: Some(patience() * 10), ..Setup::default() },
            tape: Tape::new(),
            strangers: Vec::new(),
            driver: None,
            tasks: JoinSet::new(),
            capabilities: Capabilities::default(),
            tolerates_unknown: false,
            vetted: HashMap::new(),
            reach,
            nonce: fastrand::u64(..),
            image: None,
        }
    }

    /// A volume that is this scenario's alone.
    pub(crate) fn volume(&self, target: &str) -> Mount {
        Mount::volume(format!("conformance-{:016x}", self.nonce), target)
    }

    /// Fails if the scenario goes further than it declares.
    pub(crate) fn may(&self, reach: Reach) -> Result<()> {
        ensure!(reach <= self.reach, "the scenario {}, and does not declare that", reach.verb());
        Ok(())
    }

    /// The driver, which is opened and watched if none is up.
    pub(crate) async fn driver(&mut self) -> Result<Arc<dyn SandboxDriver>> {
        if let Some(driver) = &self.driver {
            return Ok(driver.clone());
        }
        self.tape.remark("a driver opens".to_owned());
        let driver = self.harness.open(&self.setup).await.context("cannot open a driver")?;
        self.capabilities = driver.info().await?.capabilities;
        self.tasks.spawn(self.tape.record(driver.watch().await?).await);
        Ok(self.driver.insert(driver).clone())
    }

    /// Drops the driver, as if its process had died.
    pub(crate) async fn close(&mut self) -> Result<()> {
        self.tasks.shutdown().await;
        if let Some(driver) = self.driver.take() {
            // Tasks that those tasks had started let go of it only when they are next scheduled.
            let released = async {
                while Arc::strong_count(&driver) > 1 {
                    tokio::task::yield_now().await;
                }
            };
            tokio::time::timeout(patience(), released)
                .await
                .context("the scenario still holds the driver")?;
        }
        self.tape.remark("the driver dies".to_owned());
        Ok(())
    }

    pub(crate) fn behaviour(&self) -> Behaviour {
        self.harness.behaviour()
    }

    pub(crate) fn has(&self, capability: Capability) -> bool {
        self.capabilities.has(capability)
    }

    pub(crate) async fn require(&mut self, capability: Capability) -> Result<()> {
        self.driver().await?;
        let lacks = Unsupported(format!("the driver lacks the capability {capability}"));
        if self.has(capability) { Ok(()) } else { Err(lacks.into()) }
    }

    pub(crate) fn require_load_faults(&self) -> Result<()> {
        let lacks = NotApplicable("the harness cannot freeze a driver or slow its link".to_owned());
        if self.harness.has_load_faults() { Ok(()) } else { Err(lacks.into()) }
    }

    /// Where a task outlives its monitor, only the kernel shows its later death.
    pub(crate) async fn require_sight_of_orphans(&mut self) -> Result<()> {
        if self.behaviour().kills_orphans {
            return Ok(());
        }
        self.require(Capability::KernelLiveness).await
    }

    /// `cause`, and `unknown` too unless the driver has one of these kinds of evidence.
    pub(crate) fn given(&self, cause: &'static str, evidence: &[Capability]) -> Vec<&'static str> {
        let able = evidence.iter().any(|capability| self.has(*capability));
        if able { vec![cause] } else { vec![cause, "unknown"] }
    }

    /// Checks the signal of a task that died of this one. A driver that is not sure to get a wait
    /// status names none, unless its witness has caught the task as a zombie.
    pub(crate) fn died_of(&self, exit: &Exit, signal: Signal) -> Result<()> {
        let is_right = match exit.signal {
            None => !self.has(Capability::KernelWaitStatus),
            Some(named) => {
                let can_see = [Capability::KernelWaitStatus, Capability::KernelLiveness];
                named == signal && can_see.into_iter().any(|capability| self.has(capability))
            }
        };
        ensure!(is_right, "it died of {signal:?}, and the exit is {exit:#?}");
        Ok(())
    }

    /// The right answers after another client's request. Where the runtime keeps no `record` of
    /// it and no trace shows it, the death reads as what it looks like.
    pub(crate) fn external(
        &self,
        record: Capability,
        looks_like: &'static str,
    ) -> Vec<&'static str> {
        let mut causes = vec!["external_request"];
        let traced = self.has(Capability::KernelSender) && self.behaviour().signals_through_monitor;
        if !self.has(record) && !traced {
            causes.extend(self.given(looks_like, &[Capability::KernelWaitStatus]));
        }
        causes
    }

    pub(crate) async fn inject(&self, fault: Fault) -> Result<()> {
        use Fault::{CrashDaemon, PowerLoss, StartDaemon, StopDaemon};
        match fault {
            StopDaemon | CrashDaemon | StartDaemon => self.may(Reach::Daemon)?,
            PowerLoss(_) => self.may(Reach::Host)?,
            _ => {}
        }
        if fault.is_load() {
            self.require_load_faults()?;
        }
        if let Fault::Start(id) = &fault {
            // A witness knows of a death before the runtime, which until then has nothing to start.
            self.all_dead(std::slice::from_ref(id)).await?;
        }
        self.tape.fault(&fault);
        self.harness.inject(fault).await
    }

    /// Waits until the runtime itself calls none of these alive.
    pub(crate) async fn all_dead(&self, containers: &[ContainerId]) -> Result<()> {
        let dead = || async {
            let found = self.harness.containers().await?;
            Ok(!found.iter().any(|found| found.alive && containers.contains(&found.id)))
        };
        until("the end of the tasks", dead).await
    }

    pub(crate) async fn tell(&self, container: &ContainerId, act: Act) -> Result<()> {
        self.inject(Fault::Tell(container.clone(), act)).await
    }

    pub(crate) async fn link(&self, fault: LinkFault) -> Result<()> {
        self.inject(Fault::Link(fault)).await
    }

    /// A container that runs the puppet with these arguments.
    pub(crate) fn puppet(&self, arguments: &str) -> ContainerSpec {
        let container = match &self.image {
            Some(image) => ContainerSpec::new(image).user("root"),
            None => ContainerSpec::new(self.harness.image()),
        };
        container.command([puppet::PATH].into_iter().chain(arguments.split(' ')))
    }

    /// A sandbox of one puppet.
    pub(crate) fn spec(&self, name: &str, arguments: &str) -> SandboxSpec {
        SandboxSpec::new(name, self.puppet(arguments))
    }

    /// A sandbox of one graceful puppet and an anchor.
    pub(crate) fn anchored(&self, name: &str, share: &[Namespace]) -> SandboxSpec {
        let anchor = AnchorSpec::default().image(self.harness.image()).share(share.iter().copied());
        self.spec(name, "graceful").anchor(anchor)
    }

    /// Creates and starts a sandbox, and waits until its puppets can be told things.
    pub(crate) async fn run(&mut self, spec: SandboxSpec) -> Result<Live> {
        let driver = self.driver().await?;
        let created = driver.create(spec).await?;
        ensure!(
            (created.phase, created.run) == (Phase::Created, 0),
            "create gave {}",
            summary(&created)
        );
        driver.start(&created.name).await?;
        self.running(&created.name, 1).await
    }

    /// Runs the sandbox `web` with one graceful puppet.
    pub(crate) async fn web(&mut self) -> Result<Live> {
        self.run(self.spec("web", "graceful")).await
    }

    /// Waits, with no call to the driver, until its watch shows a status that `holds`.
    pub(crate) async fn shows(
        &mut self,
        name: &str,
        what: &str,
        holds: impl Fn(&Status) -> bool,
    ) -> Result<Status> {
        self.driver().await?;
        let mut changes = self.tape.changes();
        let shown = async {
            loop {
                match self.tape.latest(name).filter(&holds) {
                    Some(status) => return anyhow::Ok(status),
                    None => changes.changed().await?,
                }
            }
        };
        tokio::time::timeout(patience(), shown).await.unwrap_or_else(|_| {
            let found =
                self.tape.latest(name).map_or("nothing".to_owned(), |status| summary(&status));
            bail!("expected {name} to be {what}, and its watch shows {found}")
        })
    }

    /// Waits for a phase, with no operation under way.
    pub(crate) async fn phase(&mut self, name: &str, phase: Phase) -> Result<Status> {
        self.shows(name, phase.as_str(), |status| {
            status.phase == phase && status.operation.is_none()
        })
        .await
    }

    /// Waits until this run is ready, and its puppets can be told things.
    pub(crate) async fn running(&mut self, name: &str, run: u64) -> Result<Live> {
        let ready =
            |status: &Status| status.ready && status.run == run && status.operation.is_none();
        let live = Live(self.shows(name, &format!("ready in run {run}"), ready).await?);
        for workload in
            live.containers.iter().filter(|container| container.name != AnchorSpec::NAME)
        {
            self.harness.inject(Fault::Tell(live.container(&workload.name)?, Act::Nothing)).await?;
        }
        Ok(live)
    }

    /// Waits for the end of a run, which must have one of these causes.
    pub(crate) async fn ended(&mut self, name: &str, run: u64, causes: &[&str]) -> Result<Exit> {
        let of_run = |status: &Status| {
            status.exit.iter().chain(&status.last_exit).find(|exit| exit.run == run).cloned()
        };
        let status = self
            .shows(name, &format!("past the end of run {run}"), |s| of_run(s).is_some())
            .await?;
        let exit = of_run(&status).context("the exit is gone")?;
        ensure!(
            causes.contains(&exit.cause.as_str())
                || self.tolerates_unknown && exit.cause == Cause::Unknown,
            "expected one of {causes:?}, and got {exit:#?}"
        );
        self.vetted
            .insert((status.id, run), Some(causes.iter().map(|c| (*c).to_owned()).collect()));
        Ok(exit)
    }

    /// Waits for the end of a run whose cause is another scenario's concern.
    pub(crate) async fn over(&mut self, name: &str, run: u64) -> Result<Status> {
        let ended = |status: &Status| status.exit.as_ref().is_some_and(|exit| exit.run == run);
        let status = self.shows(name, &format!("at the end of run {run}"), ended).await?;
        self.vetted.entry((status.id.clone(), run)).or_default();
        Ok(status)
    }

    /// Waits until the first run has ended in phase `exited`, with one of these causes.
    pub(crate) async fn exited(&mut self, name: &str, causes: &[&str]) -> Result<Exit> {
        let exit = self.ended(name, 1, causes).await?;
        self.phase(name, Phase::Exited).await?;
        Ok(exit)
    }

    /// Fails if the watch has ever shown the sandbox like this.
    pub(crate) fn never(
        &self,
        name: &str,
        what: &str,
        holds: impl Fn(&Status) -> bool,
    ) -> Result<()> {
        match self.tape.statuses().iter().find(|status| status.name == name && holds(status)) {
            Some(status) => bail!("{name} must never be {what}, and was {}", summary(status)),
            None => Ok(()),
        }
    }

    /// Runs the puppet through exec in the first workload, and returns its output if it succeeds.
    pub(crate) async fn exec(&mut self, name: &str, arguments: &str) -> Result<Option<String>> {
        self.exec_in(name, "main", arguments).await
    }

    pub(crate) async fn exec_in(
        &mut self,
        name: &str,
        container: &str,
        arguments: &str,
    ) -> Result<Option<String>> {
        self.require(Capability::Exec).await?;
        let command = [puppet::PATH].into_iter().chain(arguments.split(' '));
        let request = ExecRequest::new(command).container(container).timeout(patience());
        let output = self.driver().await?.exec(name, request).await?;
        Ok(output.is_success().then(|| String::from_utf8_lossy(&output.stdout).into_owned()))
    }

    /// Writes a file that `has_mark` looks for.
    pub(crate) async fn mark(&mut self, name: &str, file: &str) -> Result<()> {
        self.exec(name, &format!("write {file} marked"))
            .await?
            .map(drop)
            .context("cannot write a file")
    }

    pub(crate) async fn has_mark(&mut self, name: &str, file: &str) -> Result<bool> {
        Ok(self.exec(name, &format!("read {file}")).await?.as_deref() == Some("marked"))
    }

    /// Checks the whole recording, and that every way of asking gives the same answer.
    pub(crate) async fn audit(&mut self) -> Result<()> {
        let driver = self.driver().await?;
        for listed in driver.list().await? {
            let asked = driver.status(&listed.name).await?;
            ensure!(
                asked.revision >= listed.revision,
                "status is older than list: {}",
                summary(&asked)
            );
            self.shows(&asked.name, "as new as its status", |shown| {
                shown.revision >= asked.revision
            })
            .await?;
            for answer in [listed, asked] {
                let same =
                    |shown: &Status| (&shown.id, shown.revision) == (&answer.id, answer.revision);
                let shown = self.tape.statuses().into_iter().find(same);
                ensure!(
                    shown.as_ref() == Some(&answer),
                    "the watch disagrees with {}",
                    summary(&answer)
                );
            }
        }
        let ends = self.tape.audit()?;
        for (run, exit) in &ends {
            match self.vetted.get(run) {
                None => ensure!(exit.cause.is_requested(), "nothing should have ended {exit:#?}"),
                Some(Some(causes)) => ensure!(
                    exit.cause == Cause::Unknown || causes.iter().any(|c| c == exit.cause.as_str()),
                    "expected one of {causes:?}, and later evidence gave {exit:#?}"
                ),
                Some(None) => {}
            }
        }
        for status in driver.list().await? {
            let history = driver.history(&status.name).await?;
            ensure!(history.is_sorted_by(|a, b| a.run < b.run), "the history is out of order");
            for (_, exit) in ends.iter().filter(|((id, _), _)| *id == status.id) {
                ensure!(history.contains(exit), "the history lacks {exit:#?}");
            }
        }
        Ok(())
    }

    /// Audits the recording, and forgets all of it but the present.
    pub(crate) async fn turn_page(&mut self) -> Result<()> {
        self.audit().await?;
        self.tape.trim();
        let ends = self.tape.audit()?;
        self.vetted.retain(|run, _| ends.contains_key(run));
        Ok(())
    }

    /// Deletes every sandbox, and checks that nothing is left.
    pub(crate) async fn clear(&mut self) -> Result<()> {
        let driver = self.driver().await?;
        for status in driver.list().await? {
            driver.delete(&status.name, DeleteOptions::default().volumes(true)).await?;
            let mut changes = self.tape.changes();
            while !self.tape.saw_deleted(&status.id) {
                tokio::time::timeout(patience(), changes.changed())
                    .await
                    .context("the watch shows no deletion")??;
            }
        }
        self.tape.audit()?;
        ensure!(driver.list().await?.is_empty(), "a deleted sandbox is still listed");
        let left: Vec<_> =
            self.harness.containers().await?.into_iter().map(|found| found.id).collect();
        ensure!(
            left == self.strangers,
            "expected the containers {:?} to be left, and found {left:?}",
            self.strangers
        );
        Ok(())
    }

    /// Has the driver collect its garbage, and checks that only this sandbox's containers remain.
    pub(crate) async fn only_containers_of(&mut self, status: &Status) -> Result<()> {
        self.driver().await?.gc(GcOptions::default()).await?;
        let mut found: Vec<_> =
            self.harness.containers().await?.into_iter().map(|found| Some(found.id)).collect();
        let mut own: Vec<_> =
            status.containers.iter().map(|container| container.id.clone()).collect();
        found.sort();
        own.sort();
        ensure!(found == own, "expected just the containers {own:?}, and found {found:?}");
        Ok(())
    }
}

/// The status of a sandbox that was running when it was taken.
pub(crate) struct Live(pub Status);

impl std::ops::Deref for Live {
    type Target = Status;

    fn deref(&self) -> &Status {
        &self.0
    }
}

impl Live {
    pub(crate) fn container(&self, name: &str) -> Result<ContainerId> {
        self.0
            .container(name)
            .and_then(|found| found.id.clone())
            .with_context(|| format!("it has no container {name}"))
    }

    pub(crate) fn main(&self) -> Result<ContainerId> {
        self.container("main")
    }

    pub(crate) fn anchor(&self) -> Result<ContainerId> {
        self.0.anchor().and_then(|anchor| anchor.id.clone()).context("it has no anchor")
    }
}
