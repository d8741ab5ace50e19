//! What a busy host does to a driver: late requests, late replies, and time that it misses.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{ByteSize, Capability, KillOptions, Phase, SandboxSpec};

use super::grace;
use super::lifecycle::WAIT_STATUS;
use crate::puppet::Act;
use crate::stage::Stage;
use crate::time::until;
use crate::{Fault, LinkFault};

/// Longer than a signal explains a death for by its time alone.
const LATE: Duration = Duration::from_millis(3000);
/// Long enough for a driver to notice that it was frozen.
const FREEZE: Duration = Duration::from_millis(1000);

pub(super) async fn kill_slow(stage: &mut Stage) -> Result<()> {
    stage.require_load_faults()?;
    stage.setup.faulty_link = true;
    stage.web().await?;
    stage.link(LinkFault::SlowSignals(LATE)).await?;
    let status = stage.driver().await?.kill("web", KillOptions::default()).await?;
    ensure!(status.phase == Phase::Stopped, "kill gave {status:#?}");
    stage.link(LinkFault::None).await?;
    stage.ended("web", 1, &["requested"]).await.map(drop)
}

pub(super) async fn stop_slow_driver_killed(stage: &mut Stage) -> Result<()> {
    stage.require_load_faults()?;
    stage.setup.faulty_link = true;
    // The first signal of one stop is SIGKILL, and of the other SIGTERM.
    for (name, milliseconds) in [("forced", 0), ("gentle", 100)] {
        stage.run(stage.spec(name, "graceful")).await?;
        stage.link(LinkFault::HoldChange { skip: 0, applied: false }).await?;
        let driver = stage.driver().await?;
        stage.tasks.spawn(async move { drop(driver.stop(name, grace(milliseconds)).await) });
        until("the stop's signal", || async { Ok(stage.harness.is_holding()) }).await?;
        stage.close().await?;
        stage.driver().await?;
        // The time is the fault.
        tokio::time::sleep(LATE).await;
        stage.link(LinkFault::None).await?;
        stage.ended(name, 1, &["requested", "unknown"]).await?;
    }
    Ok(())
}

pub(super) async fn watcher_frozen(stage: &mut Stage) -> Result<()> {
    stage.require_load_faults()?;
    let limited = |stage: &Stage, name| {
        SandboxSpec::new(name, stage.puppet("graceful").memory(ByteSize::mib(24)))
    };
    let killed = stage.run(limited(stage, "killed")).await?.main()?;
    let hog = stage.run(limited(stage, "hog")).await?.main()?;
    let exits = stage.run(stage.spec("exits", "graceful")).await?.main()?;
    let orphan = stage.run(stage.spec("orphan", "graceful")).await?.main()?;
    let kills_orphans = stage.behaviour().kills_orphans;

    stage.inject(Fault::FreezeDrivers(true)).await?;
    // With no witness, only the time between the two tells a child's OOM kill from the task's.
    if stage.has(Capability::KernelOom) {
        stage.tell(&killed, Act::ChildHog).await?;
    }
    stage.tell(&hog, Act::Hog).await?;
    stage.tell(&exits, Act::Exit(137)).await?;
    let mut dying = vec![hog, exits];
    if kills_orphans {
        stage.inject(Fault::KillMonitor(orphan.clone())).await?;
        dying.push(orphan);
    }
    stage.all_dead(&dying).await?;
    // The time is the fault.
    tokio::time::sleep(FREEZE).await;
    stage.inject(Fault::KillTask(killed)).await?;
    stage.inject(Fault::FreezeDrivers(false)).await?;

    // Only a trace orders what happened in the meantime.
    let traced = [Capability::KernelSender];
    stage.exited("killed", &stage.given("signaled", &traced)).await?;
    stage.exited("hog", &stage.given("oom_killed", &traced)).await?;
    stage.exited("exits", &stage.given("exited", WAIT_STATUS)).await?;
    if kills_orphans {
        stage.exited("orphan", &stage.given("monitor_died", &traced)).await?;
    }
    Ok(())
}
