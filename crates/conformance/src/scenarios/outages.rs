//! The daemon, the driver or the whole host goes away.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{Capability, ConditionKind, Phase, Status};

use super::common::grace;
use crate::fixture::Fixture;
use crate::puppet::Act;
use crate::{Fault, LinkFault};

fn is_ended(status: &Status) -> bool {
    status.exit.is_some() || matches!(status.phase, Phase::Stopping | Phase::Gone)
}

/// Waits until the driver has noticed the outage, which it must not take for a death.
async fn cut_off(fixture: &mut Fixture, name: &str) -> Result<()> {
    let status = fixture
        .wait_for(name, "cut off", |status| status.has(ConditionKind::RuntimeUnreachable))
        .await?;
    let phase =
        if fixture.has(Capability::KernelLiveness) { Phase::Running } else { Phase::Unknown };
    ensure!(status.phase == phase, "expected {phase}, and got {status:#?}");
    Ok(())
}

/// The right answer once the daemon is back.
async fn after_restart(fixture: &mut Fixture, name: &str) -> Result<()> {
    let answers = |status: &Status| !status.has(ConditionKind::RuntimeUnreachable);
    if fixture.behaviour().restart_ends_tasks {
        fixture.wait_exited(name, &["runtime_restart"]).await?;
        fixture.start(name).await?;
        return fixture.wait_ready(name, 2).await.map(drop);
    }
    fixture.wait_for(name, "in touch again", |status| status.ready && answers(status)).await?;
    fixture.ensure_never(name, "ended", |status| is_ended(status) || status.run > 1)?;
    fixture.write_marker(name, "/mark").await
}

async fn restart_daemon(fixture: &mut Fixture, names: &[&str]) -> Result<()> {
    fixture.inject(Fault::StopDaemon).await?;
    if !fixture.behaviour().restart_ends_tasks {
        cut_off(fixture, names[0]).await?;
    }
    fixture.inject(Fault::StartDaemon).await?;
    for name in names {
        after_restart(fixture, name).await?;
    }
    Ok(())
}

pub(super) async fn runtime_restart(fixture: &mut Fixture) -> Result<()> {
    fixture.web().await?;
    restart_daemon(fixture, &["web"]).await
}

pub(super) async fn runtime_restart_slow(fixture: &mut Fixture) -> Result<()> {
    fixture.web().await?;
    fixture.run(fixture.spec("slow", "stubborn")).await?;
    restart_daemon(fixture, &["web", "slow"]).await
}

pub(super) async fn runtime_restart_hanging(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.faulty_link = true;
    fixture.link(LinkFault::HangWhileDown).await?;
    fixture.web().await?;
    restart_daemon(fixture, &["web"]).await
}

pub(super) async fn stop_then_runtime_restart(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::Stop(web.main()?, Duration::from_secs(30))).await?;
    fixture.inject(Fault::StopDaemon).await?;
    fixture.inject(Fault::StartDaemon).await?;
    fixture
        .wait_exited("web", &fixture.external_causes(Capability::StopRecords, "exited"))
        .await
        .map(drop)
}

pub(super) async fn runtime_crash(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::CrashDaemon).await?;
    cut_off(fixture, "web").await?;
    fixture.tell(&web.main()?, Act::Nothing).await?;
    ensure!(
        !is_ended(&fixture.driver().await?.status("web").await?),
        "it is ended while its task lives"
    );
    fixture.ensure_never("web", "ended while its task lives", is_ended)?;
    fixture.inject(Fault::StartDaemon).await?;
    after_restart(fixture, "web").await
}

pub(super) async fn exit_while_runtime_down(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::CrashDaemon).await?;
    cut_off(fixture, "web").await?;
    // The time is the fault: an exit in the same instant as the crash could be part of a shutdown.
    tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    if fixture.has(Capability::KernelWaitStatus) {
        fixture.wait_exit("web", 1, &["exited"]).await?;
    }
    fixture.inject(Fault::StartDaemon).await?;
    let exit = fixture.wait_exited("web", &["exited"]).await?;
    ensure!(exit.code == Some(7), "expected code 7, and got {exit:#?}");
    Ok(())
}

pub(super) async fn power_loss(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::SharedState).await?;
    if !fixture.behaviour().kills_orphans {
        // Such a runtime goes on calling the task alive until the host really reboots.
        fixture.require(Capability::KernelLiveness).await?;
    }
    for (name, reboot) in [("blackout", false), ("reboot", true)] {
        let sandbox = fixture.run(fixture.spec(name, "graceful")).await?;
        let causes = match reboot {
            true => fixture.cause_or_unknown("host_restart", &[Capability::KernelLiveness]),
            false => vec!["runtime_restart", "unknown"],
        };
        fixture.close().await?;
        fixture.inject(Fault::PowerLoss(sandbox.main()?)).await?;
        if reboot {
            fixture.inject(Fault::NewBoot).await?;
        }
        fixture.inject(Fault::StartDaemon).await?;
        let exit = fixture.wait_exited(name, &causes).await?;
        ensure!(exit.code.is_none(), "a code that the runtime made up is shown: {exit:#?}");
        fixture.start(name).await?;
        fixture.wait_ready(name, 2).await?;
        fixture.driver().await?.stop(name, grace(0)).await?;
    }
    Ok(())
}

pub(super) async fn driver_restart(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::SharedState).await?;
    let before = fixture.web().await?;
    fixture.close().await?;
    let after = fixture.driver().await?.status("web").await?;
    ensure!(
        (&after.id, after.run, after.ready) == (&before.id, 1, true),
        "the next driver shows {after:#?}"
    );
    ensure!(after.revision >= before.revision, "the revision went back");
    // The new driver is as good a witness as the old one.
    fixture.inject(Fault::KillTask(before.main()?)).await?;
    fixture
        .wait_exited("web", &fixture.cause_or_unknown("signaled", &[Capability::KernelWaitStatus]))
        .await
        .map(drop)
}

pub(super) async fn restart_while_driver_down(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::SharedState).await?;
    fixture.assume(Capability::PersistentRoot).await?;
    let web = fixture.web().await?;
    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    let exit = fixture.wait_exited("web", &["exited"]).await?;
    fixture.close().await?;
    fixture.inject(Fault::Start(web.main()?)).await?;
    let status = fixture.driver().await?.status("web").await?;
    ensure!((status.phase, status.run) == (Phase::Running, 2), "the next driver shows {status:#?}");
    ensure!(status.last_exit == Some(exit), "the failure is forgotten");
    fixture.driver().await?.stop("web", grace(0)).await?;
    ensure!(
        fixture.wait_exit("web", 2, &["requested"]).await?.gap_before,
        "the history hides that runs may be missing"
    );
    Ok(())
}

pub(super) async fn exit_while_driver_down(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::SharedState).await?;
    let (web, killed) =
        (fixture.web().await?, fixture.run(fixture.spec("killed", "graceful")).await?);
    fixture.close().await?;
    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    fixture.inject(Fault::KillTask(killed.main()?)).await?;
    let exit = fixture.wait_exited("web", &["exited"]).await?;
    ensure!(exit.code == Some(7), "expected code 7, and got {exit:#?}");
    fixture.wait_exited("killed", &["unknown"]).await.map(drop)
}

pub(super) async fn driver_killed_mid_stop(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::SharedState).await?;
    let web = fixture.run(fixture.spec("web", "stubborn")).await?;
    let driver = fixture.driver().await?;
    fixture.tasks.spawn(async move { drop(driver.stop("web", grace(600_000)).await) });
    fixture.wait_for("web", "stopping", |status| status.phase == Phase::Stopping).await?;
    fixture.close().await?;

    let status = fixture.driver().await?.status("web").await?;
    ensure!(status.phase == Phase::Stopping, "the next driver shows {status:#?}");
    fixture.tell(&web.main()?, Act::Nothing).await?;
    let stopped = fixture.driver().await?.stop("web", grace(200)).await?;
    ensure!(stopped.phase == Phase::Stopped, "stop gave {stopped:#?}");
    fixture.wait_exit("web", 1, &["requested"]).await.map(drop)
}
