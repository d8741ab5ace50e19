//! What a soak does to one sandbox, and the right answer to each.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use sandbox_driver_api::{
    ByteSize, Capability, Cause, DeleteOptions, KillOptions, Namespace, Phase, RecoverOptions,
    ReplaceOptions, SandboxDriver, SandboxDriverExt, SandboxSpec, StopOptions,
};

use crate::Fault;
use crate::puppet::Act;
use crate::stage::{Live, Stage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Blow {
    Exit(i32),
    Crash,
    Hog,
    KillTask,
    KillMonitor,
    KillAnchor,
    OutsideKill,
    OutsideStop,
    OutsideRestart,
    OutsideRemove,
    OutsidePause,
    Stop,
    Restart,
    Kill,
    Replace,
    Recreate,
}

impl Blow {
    pub(super) fn is_fault(self) -> bool {
        !matches!(self, Self::Stop | Self::Restart | Self::Kill | Self::Replace | Self::Recreate)
    }

    /// Whether the driver may be called before the run's end is checked.
    pub(super) fn may_need_an_operation(self) -> bool {
        !self.is_fault() || matches!(self, Self::KillMonitor | Self::KillAnchor)
    }

    /// The run that the sandbox is in once it has been brought back, from the one that it was in.
    pub(super) fn next_run(self) -> fn(u64) -> u64 {
        match self {
            Self::OutsidePause => |run| run,
            Self::Recreate => |_| 1,
            _ => |run| run + 1,
        }
    }
}

/// One sandbox of a soak.
pub(super) struct Patient {
    spec: SandboxSpec,
    pub live: Live,
}

impl Patient {
    /// Runs a sandbox. Of every five, one has a memory limit and two have an anchor.
    pub(super) async fn admit(stage: &mut Stage, index: usize) -> Result<Self> {
        let name = format!("soak-{index}");
        let spec = match index % 5 {
            1 => SandboxSpec::new(name, stage.puppet("graceful").memory(ByteSize::mib(24))),
            2 => stage.anchored(&name, &[Namespace::Net, Namespace::Ipc]),
            3 => stage.anchored(&name, Namespace::ALL),
            _ => stage.spec(&name, "graceful"),
        };
        Ok(Self { live: stage.run(spec.clone()).await?, spec })
    }

    pub(super) fn shares_pids(&self) -> bool {
        self.spec.anchor.as_ref().is_some_and(|anchor| anchor.share.contains(&Namespace::Pid))
    }

    pub(super) fn choose(&self, stage: &Stage, dice: &mut Rng) -> Blow {
        use Blow::*;
        let code = [0, 7, 137, 143][dice.usize(..4)];
        let mut blows = vec![Exit(code), Exit(code), Crash, KillTask, KillTask, OutsideKill];
        blows.extend([OutsideStop, OutsideRestart, OutsideRemove]);
        blows.push([Stop, Restart, Kill, Replace, Recreate][dice.usize(..5)]);
        blows.extend(stage.has(Capability::Pause).then_some(OutsidePause));
        let shows_monitors =
            stage.behaviour().kills_orphans || stage.has(Capability::KernelLiveness);
        blows.extend(shows_monitors.then_some(KillMonitor));
        blows.extend(self.spec.containers[0].memory.iter().flat_map(|_| [Hog; 3]));
        blows.extend(self.spec.anchor.iter().flat_map(|_| [KillAnchor; 2]));
        blows[dice.usize(..blows.len())]
    }

    pub(super) async fn strike(
        &self,
        blow: Blow,
        stage: &Stage,
        driver: &dyn SandboxDriver,
    ) -> Result<()> {
        let (name, main) = (&self.live.name, self.live.main()?);
        let gently = StopOptions::default().grace(Duration::from_secs(30));
        match blow {
            Blow::Exit(code) => stage.tell(&main, Act::Exit(code)).await?,
            Blow::Crash => stage.tell(&main, Act::Crash).await?,
            Blow::Hog => stage.tell(&main, Act::Hog).await?,
            Blow::KillTask => stage.inject(Fault::KillTask(main)).await?,
            Blow::KillMonitor => stage.inject(Fault::KillMonitor(main)).await?,
            Blow::KillAnchor => stage.inject(Fault::KillTask(self.live.anchor()?)).await?,
            Blow::OutsideKill => stage.inject(Fault::Kill(main)).await?,
            Blow::OutsideStop => stage.inject(Fault::Stop(main, Duration::from_secs(30))).await?,
            Blow::OutsideRestart => stage.inject(Fault::Restart(main)).await?,
            Blow::OutsideRemove => stage.inject(Fault::Remove(main)).await?,
            Blow::OutsidePause => stage.inject(Fault::Pause(main, true)).await?,
            Blow::Stop => _ = driver.stop(name, gently).await?,
            Blow::Restart => _ = driver.restart(name, gently).await?,
            Blow::Kill => _ = driver.kill(name, KillOptions::default()).await?,
            Blow::Replace => {
                _ = driver.replace(self.spec.clone(), ReplaceOptions::default()).await?
            }
            Blow::Recreate => {
                driver.delete(name, DeleteOptions::default()).await?;
                driver.run(self.spec.clone()).await?;
            }
        }
        Ok(())
    }

    /// Waits for the watch to show what the blow did, and returns the cause if it ended the run.
    pub(super) async fn verify(&self, blow: Blow, stage: &mut Stage) -> Result<Option<Cause>> {
        let (name, run) = (&self.live.name, self.live.run);
        let status = [Capability::KernelWaitStatus];
        let causes = match blow {
            Blow::OutsidePause => return stage.phase(name, Phase::Paused).await.map(|_| None),
            Blow::Recreate => {
                return stage
                    .shows(name, "made anew", |now| now.id != self.live.id)
                    .await
                    .map(|_| None);
            }
            Blow::Exit(..=128) => vec!["exited"],
            Blow::Exit(_) => stage.given("exited", &status),
            Blow::KillTask if self.spec.containers[0].memory.is_some() => {
                let sure = stage.has(Capability::KernelOom) || stage.has(Capability::KernelSender);
                stage.given("signaled", if sure { &status } else { &[] })
            }
            Blow::Crash | Blow::KillTask => stage.given("signaled", &status),
            Blow::Hog => stage.given("oom_killed", &[Capability::KernelOom]),
            Blow::KillMonitor if stage.behaviour().kills_orphans => {
                stage.given("monitor_died", &[Capability::KernelLiveness])
            }
            Blow::KillAnchor if self.shares_pids() => vec!["anchor_died"],
            Blow::KillMonitor | Blow::KillAnchor => {
                stage.phase(name, Phase::Degraded).await?;
                stage.driver().await?.recover(name, RecoverOptions::default()).await?;
                vec!["requested"]
            }
            Blow::OutsideKill => stage.external(Capability::KillRecords, "signaled"),
            Blow::OutsideRestart => stage.external(Capability::KillRecords, "exited"),
            Blow::OutsideStop => stage.external(Capability::StopRecords, "exited"),
            // A forced remove begins with SIGKILL on some runtimes, and with SIGTERM on others.
            Blow::OutsideRemove => ["signaled", "exited"]
                .map(|looks_like| stage.external(Capability::StopRecords, looks_like))
                .concat(),
            Blow::Stop | Blow::Restart | Blow::Kill | Blow::Replace => vec!["requested"],
        };

        let exit = stage.ended(name, run, &causes).await?;
        match blow {
            Blow::Exit(code) => {
                ensure!(exit.code == Some(code), "expected code {code}, and got {exit:#?}")
            }
            Blow::OutsideRemove => _ = stage.phase(name, Phase::Gone).await?,
            Blow::OutsideRestart => _ = stage.running(name, run + 1).await?,
            _ => {}
        }
        Ok(Some(exit.cause))
    }
}
