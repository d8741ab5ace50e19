//! What a busy host does to a driver: late requests, late replies, and time that it misses.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{ByteSize, Capability, KillOptions, Phase, SandboxSpec};

use super::common::{WAIT_STATUS, grace};
use crate::fixture::Fixture;
use crate::puppet::Act;
use crate::time::until;
use crate::{Fault, LinkFault};

/// Longer than a signal explains a death for by its time alone.
const LATE: Duration = Duration::from_millis(3000);
/// Long enough for a driver to notice that it was frozen.
const FREEZE: Duration = Duration::from_millis(1000);

pub(super) async fn kill_slow(fixture: &mut Fixture) -> Result<()> {
    fixture.require_load_faults()?;
    fixture.setup.faulty_link = true;
    fixture.web().await?;
    fixture.link(LinkFault::SlowSignals(LATE)).await?;
    let status = fixture.driver().await?.kill("web", KillOptions::default()).await?;
    ensure!(status.phase == Phase::Stopped, "kill gave {status:#?}");
    fixture.link(LinkFault::None).await?;
    fixture.wait_exit("web", 1, &["requested"]).await.map(drop)
}

pub(super) async fn stop_slow_driver_killed(fixture: &mut Fixture) -> Result<()> {
    fixture.require_load_faults()?;
    fixture.setup.faulty_link = true;
    fixture.assume(Capability::SharedState).await?;
    // The first signal of one stop is SIGKILL, and of the other SIGTERM.
    for (name, milliseconds) in [("forced", 0), ("gentle", 100)] {
        fixture.run(fixture.spec(name, "graceful")).await?;
        fixture.link(LinkFault::HoldChange { skip: 0, applied: false }).await?;
        let driver = fixture.driver().await?;
        fixture.tasks.spawn(async move { drop(driver.stop(name, grace(milliseconds)).await) });
        until("the stop's signal", || async { Ok(fixture.harness.is_holding()) }).await?;
        fixture.close().await?;
        fixture.driver().await?;
        // The time is the fault.
        tokio::time::sleep(LATE).await;
        fixture.link(LinkFault::None).await?;
        fixture.wait_exit(name, 1, &["requested", "unknown"]).await?;
    }
    Ok(())
}

pub(super) async fn watcher_frozen(fixture: &mut Fixture) -> Result<()> {
    fixture.require_load_faults()?;
    let limited = |fixture: &Fixture, name| {
        SandboxSpec::new(name, fixture.puppet("graceful").memory(ByteSize::mib(24)))
    };
    let killed = fixture.run(limited(fixture, "killed")).await?.main()?;
    let hog = fixture.run(limited(fixture, "hog")).await?.main()?;
    let exits = fixture.run(fixture.spec("exits", "graceful")).await?.main()?;
    let orphan = fixture.run(fixture.spec("orphan", "graceful")).await?.main()?;
    let kills_orphans = fixture.behaviour().kills_orphans;

    fixture.inject(Fault::FreezeDrivers(true)).await?;
    // With no witness, only the time between the two tells a child's OOM kill from the task's.
    if fixture.has(Capability::KernelOom) {
        fixture.tell(&killed, Act::ChildHog).await?;
    }
    fixture.tell(&hog, Act::Hog).await?;
    fixture.tell(&exits, Act::Exit(137)).await?;
    let mut dying = vec![hog, exits];
    if kills_orphans {
        fixture.inject(Fault::KillMonitor(orphan.clone())).await?;
        dying.push(orphan);
    }
    fixture.wait_all_dead(&dying).await?;
    // The time is the fault.
    tokio::time::sleep(FREEZE).await;
    fixture.inject(Fault::KillTask(killed)).await?;
    fixture.inject(Fault::FreezeDrivers(false)).await?;

    // Only a trace orders what happened in the meantime.
    let traced = [Capability::KernelSender];
    fixture.wait_exited("killed", &fixture.cause_or_unknown("signaled", &traced)).await?;
    fixture.wait_exited("hog", &fixture.cause_or_unknown("oom_killed", &traced)).await?;
    fixture.wait_exited("exits", &fixture.cause_or_unknown("exited", WAIT_STATUS)).await?;
    if kills_orphans {
        fixture.wait_exited("orphan", &fixture.cause_or_unknown("monitor_died", &traced)).await?;
    }
    Ok(())
}
