//! The daemon, the driver or the whole host goes away.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{Capability, ConditionKind, Phase, Status};

use super::grace;
use crate::puppet::Act;
use crate::stage::Stage;
use crate::{Fault, LinkFault};

fn is_ended(status: &Status) -> bool {
    status.exit.is_some() || matches!(status.phase, Phase::Stopping | Phase::Gone)
}

/// Waits until the driver has noticed the outage, which it must not take for a death.
async fn cut_off(stage: &mut Stage, name: &str) -> Result<()> {
    let status = stage
        .shows(name, "cut off", |status| status.has(ConditionKind::RuntimeUnreachable))
        .await?;
    let phase = if stage.has(Capability::KernelLiveness) { Phase::Running } else { Phase::Unknown };
    ensure!(status.phase == phase, "expected {phase}, and got {status:#?}");
    Ok(())
}

/// The right answer once the daemon is back.
async fn after_restart(stage: &mut Stage, name: &str) -> Result<()> {
    let answers = |status: &Status| !status.has(ConditionKind::RuntimeUnreachable);
    if stage.behaviour().restart_ends_tasks {
        stage.exited(name, &["runtime_restart"]).await?;
        stage.driver().await?.start(name).await?;
        return stage.running(name, 2).await.map(drop);
    }
    stage.shows(name, "in touch again", |status| status.ready && answers(status)).await?;
    stage.never(name, "ended", |status| is_ended(status) || status.run > 1)?;
    stage.mark(name, "/mark").await
}

async fn restart_daemon(stage: &mut Stage, names: &[&str]) -> Result<()> {
    stage.inject(Fault::StopDaemon).await?;
    if !stage.behaviour().restart_ends_tasks {
        cut_off(stage, names[0]).await?;
    }
    stage.inject(Fault::StartDaemon).await?;
    for name in names {
        after_restart(stage, name).await?;
    }
    Ok(())
}

pub(super) async fn runtime_restart(stage: &mut Stage) -> Result<()> {
    stage.web().await?;
    restart_daemon(stage, &["web"]).await
}

pub(super) async fn runtime_restart_slow(stage: &mut Stage) -> Result<()> {
    stage.web().await?;
    stage.run(stage.spec("slow", "stubborn")).await?;
    restart_daemon(stage, &["web", "slow"]).await
}

pub(super) async fn runtime_restart_hanging(stage: &mut Stage) -> Result<()> {
    stage.setup.faulty_link = true;
    stage.link(LinkFault::HangWhileDown).await?;
    stage.web().await?;
    restart_daemon(stage, &["web"]).await
}

pub(super) async fn stop_then_runtime_restart(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::Stop(web.main()?, Duration::from_secs(30))).await?;
    stage.inject(Fault::StopDaemon).await?;
    stage.inject(Fault::StartDaemon).await?;
    stage.exited("web", &stage.external(Capability::StopRecords, "exited")).await.map(drop)
}

pub(super) async fn runtime_crash(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::CrashDaemon).await?;
    cut_off(stage, "web").await?;
    stage.tell(&web.main()?, Act::Nothing).await?;
    ensure!(
        !is_ended(&stage.driver().await?.status("web").await?),
        "it is ended while its task lives"
    );
    stage.never("web", "ended while its task lives", is_ended)?;
    stage.inject(Fault::StartDaemon).await?;
    after_restart(stage, "web").await
}

pub(super) async fn exit_while_runtime_down(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::CrashDaemon).await?;
    cut_off(stage, "web").await?;
    // The time is the fault: an exit in the same instant as the crash could be part of a shutdown.
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    stage.tell(&web.main()?, Act::Exit(7)).await?;
    if stage.has(Capability::KernelWaitStatus) {
        stage.ended("web", 1, &["exited"]).await?;
    }
    stage.inject(Fault::StartDaemon).await?;
    let exit = stage.exited("web", &["exited"]).await?;
    ensure!(exit.code == Some(7), "expected code 7, and got {exit:#?}");
    Ok(())
}

pub(super) async fn power_loss(stage: &mut Stage) -> Result<()> {
    if !stage.behaviour().kills_orphans {
        // Such a runtime goes on calling the task alive until the host really reboots.
        stage.require(Capability::KernelLiveness).await?;
    }
    for (name, reboot) in [("blackout", false), ("reboot", true)] {
        let sandbox = stage.run(stage.spec(name, "graceful")).await?;
        let causes = match reboot {
            true => stage.given("host_restart", &[Capability::KernelLiveness]),
            false => vec!["runtime_restart", "unknown"],
        };
        stage.close().await?;
        stage.inject(Fault::PowerLoss(sandbox.main()?)).await?;
        if reboot {
            stage.inject(Fault::NewBoot).await?;
        }
        stage.inject(Fault::StartDaemon).await?;
        let exit = stage.exited(name, &causes).await?;
        ensure!(exit.code.is_none(), "a code that the runtime made up is shown: {exit:#?}");
        stage.driver().await?.start(name).await?;
        stage.running(name, 2).await?;
        stage.driver().await?.stop(name, grace(0)).await?;
    }
    Ok(())
}

pub(super) async fn driver_restart(stage: &mut Stage) -> Result<()> {
    let before = stage.web().await?;
    stage.close().await?;
    let after = stage.driver().await?.status("web").await?;
    ensure!(
        (&after.id, after.run, after.ready) == (&before.id, 1, true),
        "the next driver shows {after:#?}"
    );
    ensure!(after.revision >= before.revision, "the revision went back");
    // The new driver is as good a witness as the old one.
    stage.inject(Fault::KillTask(before.main()?)).await?;
    stage.exited("web", &stage.given("signaled", &[Capability::KernelWaitStatus])).await.map(drop)
}

pub(super) async fn restart_while_driver_down(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.tell(&web.main()?, Act::Exit(7)).await?;
    let exit = stage.exited("web", &["exited"]).await?;
    stage.close().await?;
    stage.inject(Fault::Start(web.main()?)).await?;
    let status = stage.driver().await?.status("web").await?;
    ensure!((status.phase, status.run) == (Phase::Running, 2), "the next driver shows {status:#?}");
    ensure!(status.last_exit == Some(exit), "the failure is forgotten");
    stage.driver().await?.stop("web", grace(0)).await?;
    ensure!(
        stage.ended("web", 2, &["requested"]).await?.gap_before,
        "the history hides that runs may be missing"
    );
    Ok(())
}

pub(super) async fn exit_while_driver_down(stage: &mut Stage) -> Result<()> {
    let (web, killed) = (stage.web().await?, stage.run(stage.spec("killed", "graceful")).await?);
    stage.close().await?;
    stage.tell(&web.main()?, Act::Exit(7)).await?;
    stage.inject(Fault::KillTask(killed.main()?)).await?;
    let exit = stage.exited("web", &["exited"]).await?;
    ensure!(exit.code == Some(7), "expected code 7, and got {exit:#?}");
    stage.exited("killed", &["unknown"]).await.map(drop)
}

pub(super) async fn driver_killed_mid_stop(stage: &mut Stage) -> Result<()> {
    let web = stage.run(stage.spec("web", "stubborn")).await?;
    let driver = stage.driver().await?;
    stage.tasks.spawn(async move { drop(driver.stop("web", grace(600_000)).await) });
    stage.shows("web", "stopping", |status| status.phase == Phase::Stopping).await?;
    stage.close().await?;

    let status = stage.driver().await?.status("web").await?;
    ensure!(status.phase == Phase::Stopping, "the next driver shows {status:#?}");
    stage.tell(&web.main()?, Act::Nothing).await?;
    let stopped = stage.driver().await?.stop("web", grace(200)).await?;
    ensure!(stopped.phase == Phase::Stopped, "stop gave {stopped:#?}");
    stage.ended("web", 1, &["requested"]).await.map(drop)
}
