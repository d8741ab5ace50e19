//! What a soak does to one sandbox, and the right answer to each.

use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use sandbox_driver_api::{
    ByteSize, Capability, Cause, DeleteOptions, KillOptions, Namespace, Phase, ReplaceOptions,
    SandboxDriver, SandboxDriverExt, SandboxSpec, StopOptions,
};

use crate::fixture::{Fixture, Live};
use crate::puppet::Act;
use crate::{ClusterFault, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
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
    Evict,
    DeletePod,
    KillPause,
    Stop,
    Restart,
    Kill,
    Replace,
    Recreate,
}

impl Action {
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
pub(super) struct Target {
    spec: SandboxSpec,
    pub live: Live,
}

impl Target {
    /// Runs a sandbox. Of every five, one has a memory limit and two have an anchor.
    pub(super) async fn launch(fixture: &mut Fixture, index: usize) -> Result<Self> {
        let name = format!("soak-{index}");
        let spec = match index % 5 {
            1 => SandboxSpec::new(name, fixture.puppet("graceful").memory(ByteSize::mib(24))),
            2 => fixture.anchored_if_able(&name, &[Namespace::Net, Namespace::Ipc]).await?,
            3 => fixture.anchored_if_able(&name, Namespace::ALL).await?,
            _ => fixture.spec(&name, "graceful"),
        };
        Ok(Self { live: fixture.run(spec.clone()).await?, spec })
    }

    pub(super) fn shares_pids(&self) -> bool {
        self.spec.anchor.as_ref().is_some_and(|anchor| anchor.share.contains(&Namespace::Pid))
    }

    pub(super) fn choose(&self, fixture: &Fixture, rng: &mut Rng) -> Action {
        use Action::*;
        let code = [0, 7, 137, 143][rng.usize(..4)];
        let mut actions = vec![Exit(code), Exit(code), Crash, KillTask, KillTask, OutsideKill];
        actions.extend([OutsideStop, OutsideRestart, OutsideRemove]);
        actions.push([Stop, Restart, Kill, Replace, Recreate][rng.usize(..5)]);
        actions.extend(fixture.has(Capability::Pause).then_some(OutsidePause));
        let shows_monitors =
            fixture.behaviour().kills_orphans || fixture.has(Capability::KernelLiveness);
        actions.extend(shows_monitors.then_some(KillMonitor));
        actions.extend(self.spec.containers[0].memory.iter().flat_map(|_| [Hog; 3]));
        actions.extend(self.spec.anchor.iter().flat_map(|_| [KillAnchor; 2]));
        actions.extend(
            [Evict, DeletePod, KillPause].into_iter().filter(|_| fixture.has(Capability::Cluster)),
        );
        actions.retain(|action| match action {
            OutsideRestart => fixture.has(Capability::PersistentRoot),
            Replace => fixture.has(Capability::Replace),
            _ => true,
        });
        actions[rng.usize(..actions.len())]
    }

    pub(super) async fn apply(
        &self,
        action: Action,
        fixture: &Fixture,
        driver: &dyn SandboxDriver,
    ) -> Result<()> {
        let (name, main) = (&self.live.name, self.live.main()?);
        let gently = StopOptions::default().grace(Duration::from_secs(30));
        match action {
            Action::Exit(code) => fixture.tell(&main, Act::Exit(code)).await?,
            Action::Crash => fixture.tell(&main, Act::Crash).await?,
            Action::Hog => fixture.tell(&main, Act::Hog).await?,
            Action::KillTask => fixture.inject(Fault::KillTask(main)).await?,
            Action::KillMonitor => fixture.inject(Fault::KillMonitor(main)).await?,
            Action::KillAnchor => fixture.inject(Fault::KillTask(self.live.anchor()?)).await?,
            Action::OutsideKill => fixture.inject(Fault::Kill(main)).await?,
            Action::OutsideStop => {
                fixture.inject(Fault::Stop(main, Duration::from_secs(30))).await?
            }
            Action::OutsideRestart => fixture.inject(Fault::Restart(main)).await?,
            Action::OutsideRemove => fixture.inject(Fault::Remove(main)).await?,
            Action::OutsidePause => fixture.inject(Fault::Pause(main, true)).await?,
            Action::Evict => fixture.inject(Fault::Cluster(ClusterFault::Evict(main))).await?,
            Action::DeletePod => fixture.inject(Fault::Cluster(ClusterFault::Delete(main))).await?,
            Action::KillPause => {
                fixture.inject(Fault::Cluster(ClusterFault::KillPause(main))).await?
            }
            Action::Stop => _ = driver.stop(name, gently).await?,
            Action::Restart => _ = driver.restart(name, gently).await?,
            Action::Kill => _ = driver.kill(name, KillOptions::default()).await?,
            Action::Replace => {
                _ = driver.replace(self.spec.clone(), ReplaceOptions::default()).await?
            }
            Action::Recreate => {
                driver.delete(name, DeleteOptions::default()).await?;
                driver.run(self.spec.clone()).await?;
            }
        }
        Ok(())
    }

    /// Waits for the watch to show what the action did, and returns the cause if it ended the run.
    pub(super) async fn verify(
        &self,
        action: Action,
        fixture: &mut Fixture,
    ) -> Result<Option<Cause>> {
        let (name, run) = (&self.live.name, self.live.run);
        let status = [Capability::KernelWaitStatus];
        let causes = match action {
            Action::OutsidePause => {
                return fixture.wait_phase(name, Phase::Paused).await.map(|_| None);
            }
            Action::Recreate => {
                return fixture
                    .wait_for(name, "made anew", |now| now.id != self.live.id)
                    .await
                    .map(|_| None);
            }
            Action::Exit(..=128) => vec!["exited"],
            Action::Exit(_) => fixture.cause_or_unknown("exited", &status),
            Action::KillTask if self.spec.containers[0].memory.is_some() => {
                let sure =
                    fixture.has(Capability::KernelOom) || fixture.has(Capability::KernelSender);
                fixture.cause_or_unknown("signaled", if sure { &status } else { &[] })
            }
            Action::Crash | Action::KillTask => fixture.cause_or_unknown("signaled", &status),
            Action::Hog => fixture.cause_or_unknown("oom_killed", &[Capability::KernelOom]),
            Action::KillMonitor if fixture.behaviour().kills_orphans => {
                fixture.cause_or_unknown("monitor_died", &[Capability::KernelLiveness])
            }
            Action::KillAnchor if self.shares_pids() => vec!["anchor_died"],
            Action::KillMonitor | Action::KillAnchor => {
                fixture.wait_phase(name, Phase::Degraded).await?;
                fixture.recover(name).await?;
                vec!["requested"]
            }
            Action::Evict => vec!["evicted"],
            Action::DeletePod => vec!["external_request"],
            Action::OutsideRemove if fixture.has(Capability::Cluster) => vec!["external_request"],
            // A kubelet may have ended the workload before it has said what became of the sandbox.
            Action::KillPause => vec!["anchor_died", "unknown"],
            Action::OutsideKill => fixture.external_causes(Capability::KillRecords, "signaled"),
            Action::OutsideRestart => fixture.external_causes(Capability::KillRecords, "exited"),
            Action::OutsideStop => fixture.external_causes(Capability::StopRecords, "exited"),
            // A forced remove begins with SIGKILL on some runtimes, and with SIGTERM on others.
            Action::OutsideRemove => ["signaled", "exited"]
                .map(|looks_like| fixture.external_causes(Capability::StopRecords, looks_like))
                .concat(),
            Action::Stop | Action::Restart | Action::Kill | Action::Replace => vec!["requested"],
        };

        let exit = fixture.wait_exit(name, run, &causes).await?;
        match action {
            Action::Exit(code) => {
                ensure!(exit.code == Some(code), "expected code {code}, and got {exit:#?}")
            }
            Action::OutsideRemove | Action::DeletePod => {
                _ = fixture.wait_phase(name, Phase::Gone).await?
            }
            Action::OutsideRestart => _ = fixture.wait_ready(name, run + 1).await?,
            _ => {}
        }
        Ok(Some(exit.cause))
    }
}
