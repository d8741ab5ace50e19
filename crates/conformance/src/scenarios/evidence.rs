//! Deaths that runtimes report alike, or wrongly.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use sandbox_driver_api::{
    ByteSize, Capability, ConditionKind, Event, KillOptions, Phase, SandboxSpec, Signal,
};

use super::common::{NET_AND_IPC, OOM, WAIT_STATUS, grace, shares_with_anchor};
use crate::Fault;
use crate::fixture::{Fixture, Live};
use crate::puppet::Act;
use crate::time::wait_timeout;

pub(super) async fn exit_137(fixture: &mut Fixture) -> Result<()> {
    exit_like_a_signal(fixture, 137).await
}

pub(super) async fn exit_143(fixture: &mut Fixture) -> Result<()> {
    exit_like_a_signal(fixture, 143).await
}

async fn exit_like_a_signal(fixture: &mut Fixture, code: i32) -> Result<()> {
    let web = fixture.web().await?;
    fixture.tell(&web.main()?, Act::Exit(code)).await?;
    let exit = fixture.wait_exited("web", &fixture.cause_or_unknown("exited", WAIT_STATUS)).await?;
    ensure!(
        (exit.code, exit.signal) == (Some(code), None),
        "expected code {code} and no signal: {exit:#?}"
    );
    Ok(())
}

pub(super) async fn crash_segv(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.tell(&web.main()?, Act::Crash).await?;
    let exit =
        fixture.wait_exited("web", &fixture.cause_or_unknown("signaled", WAIT_STATUS)).await?;
    fixture.check_signal(&exit, Signal::SEGV)?;
    ensure!(exit.sender.is_none(), "no process sends a fault's signal: {exit:#?}");
    Ok(())
}

pub(super) async fn kill_under_init(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.run(SandboxSpec::new("web", fixture.puppet("graceful").init(true))).await?;
    fixture.inject(Fault::KillUnderInit(web.main()?)).await?;
    fixture.wait_exited("web", &["signaled", "unknown"]).await?;
    fixture.start("web").await?;
    let web = fixture.wait_rerun(&web, 2).await?;
    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    fixture.wait_exit("web", 2, &["exited"]).await.map(drop)
}

pub(super) async fn harmless_signal(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.driver().await?.kill("web", KillOptions::default().signal(Signal::HUP)).await?;
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    fixture.wait_exited("web", &fixture.cause_or_unknown("signaled", WAIT_STATUS)).await?;

    fixture.start("web").await?;
    let web = fixture.wait_rerun(&web, 2).await?;
    fixture.inject(Fault::Hangup(web.main()?)).await?;
    // The time is the fault: a request explains a death for 2 s.
    tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    let exit = fixture.wait_exit("web", 2, &["exited"]).await?;
    ensure!(exit.sender.is_none(), "a signal that it outlived has a sender: {exit:#?}");
    Ok(())
}

pub(super) async fn stop_external(fixture: &mut Fixture) -> Result<()> {
    for (name, seconds, looks_like) in [("graceful", 30, "exited"), ("stubborn", 1, "signaled")] {
        let sandbox = fixture.run(fixture.spec(name, name)).await?;
        fixture.inject(Fault::Stop(sandbox.main()?, Duration::from_secs(seconds))).await?;
        fixture
            .wait_exited(name, &fixture.external_causes(Capability::StopRecords, looks_like))
            .await?;
    }
    Ok(())
}

async fn run_limited(fixture: &mut Fixture) -> Result<Live> {
    fixture.run(SandboxSpec::new("web", fixture.puppet("graceful").memory(ByteSize::mib(24)))).await
}

pub(super) async fn oom_main(fixture: &mut Fixture) -> Result<()> {
    let web = run_limited(fixture).await?;
    fixture.tell(&web.main()?, Act::Hog).await?;
    fixture.wait_exited("web", &fixture.cause_or_unknown("oom_killed", OOM)).await.map(drop)
}

pub(super) async fn oom_child(fixture: &mut Fixture) -> Result<()> {
    let web = run_limited(fixture).await?;
    if !fixture.has(Capability::RuntimeOom) {
        fixture.require(Capability::KernelOom).await?;
    }
    fixture.tell(&web.main()?, Act::ChildHog).await?;
    let status = fixture
        .wait_for("web", "aware of an OOM kill", |status| status.has(ConditionKind::OomEvent))
        .await?;
    ensure!(status.ready && status.run == 1, "a child's death is no failure: {status:#?}");
    // The time is the fault: an OOM kill that is old explains nothing.
    tokio::time::sleep(std::time::Duration::from_millis(1000)).await;
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    let sure = fixture.has(Capability::KernelOom) && fixture.has(Capability::KernelWaitStatus);
    fixture
        .wait_exited("web", if sure { &["signaled"] } else { &["signaled", "unknown"] })
        .await
        .map(drop)
}

pub(super) async fn oom_child_exit_zero(fixture: &mut Fixture) -> Result<()> {
    let web = run_limited(fixture).await?;
    fixture.tell(&web.main()?, Act::ChildHogThenExit).await?;
    let exit = fixture.wait_exited("web", &["exited"]).await?;
    ensure!(exit.code == Some(0), "expected code 0, and got {exit:#?}");
    Ok(())
}

pub(super) async fn monitor_death(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.write_marker("web", "/mark").await?;
    if fixture.behaviour().kills_orphans {
        fixture.inject(Fault::KillMonitor(web.main()?)).await?;
        fixture
            .wait_exited(
                "web",
                &fixture.cause_or_unknown("monitor_died", &[Capability::KernelLiveness]),
            )
            .await?;
    } else {
        fixture.require(Capability::KernelLiveness).await?;
        fixture.inject(Fault::KillMonitor(web.main()?)).await?;
        let status = fixture.wait_phase("web", Phase::Degraded).await?;
        ensure!(status.has(ConditionKind::MonitorDead), "{status:#?}");
        let stopped = fixture.driver().await?.stop("web", grace(30_000)).await?;
        ensure!(
            stopped.phase == Phase::Stopped && stopped.conditions.is_empty(),
            "stop gave {stopped:#?}"
        );
        ensure!(
            fixture.harness.containers().await?.iter().all(|found| !found.alive),
            "the runtime is left stuck"
        );
    }
    fixture.start("web").await?;
    fixture.wait_ready("web", 2).await?;
    fixture.check_root_kept("web").await
}

pub(super) async fn monitor_then_task_death(fixture: &mut Fixture) -> Result<()> {
    let spec = fixture.anchored_if_able("web", NET_AND_IPC).await?;
    let web = fixture.run(spec).await?;
    fixture.write_marker("web", "/mark").await?;
    let mut causes = fixture.cause_or_unknown("signaled", WAIT_STATUS);
    if fixture.behaviour().kills_orphans {
        // The runtime's kill and the scenario's race, and either may win.
        causes.extend(["monitor_died", "unknown"]);
        fixture.inject(Fault::KillMonitor(web.main()?)).await?;
    } else {
        fixture.require(Capability::KernelLiveness).await?;
        fixture.inject(Fault::KillMonitor(web.main()?)).await?;
        fixture.wait_phase("web", Phase::Degraded).await?;
    }
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    fixture.wait_exited("web", &causes).await?;
    let status = fixture.driver().await?.status("web").await?;
    ensure!(status.phase == Phase::Exited, "the runtime's word won over the kernel's: {status:#?}");
    // A runtime that kills orphans is only slow to admit the death. Any other may never do so.
    let (main, found) = (web.main()?, fixture.harness.containers().await?);
    if !fixture.behaviour().kills_orphans && found.iter().any(|c| c.alive && c.id == main) {
        fixture
            .wait_for("web", "at odds with its runtime", |status| {
                status.has(ConditionKind::StateMismatch)
            })
            .await?;
    }
    fixture.recover("web").await?;
    ensure!(fixture.wait_ready("web", 2).await?.id == web.id, "the sandbox's id changed");
    fixture.check_root_kept("web").await
}

pub(super) async fn pause_restarted(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::PersistentRoot).await?;
    let web = fixture.run(fixture.anchored("web", NET_AND_IPC)).await?;
    fixture.inject(Fault::Restart(web.anchor()?)).await?;
    let status = fixture
        .wait_for("web", "in a replaced anchor", |status| status.has(ConditionKind::AnchorReplaced))
        .await?;
    ensure!((status.phase, status.run) == (Phase::Degraded, 1), "{status:#?}");
    fixture.recover("web").await?;
    fixture.wait_ready("web", 2).await?;
    shares_with_anchor(fixture, "web", NET_AND_IPC).await
}

pub(super) async fn freeze(fixture: &mut Fixture) -> Result<()> {
    fixture.require(Capability::Pause).await?;
    let web = fixture.web().await?;
    fixture.inject(Fault::Pause(web.main()?, true)).await?;
    fixture.wait_phase("web", Phase::Paused).await?;
    fixture.inject(Fault::Pause(web.main()?, false)).await?;
    fixture.wait_ready("web", 1).await?;

    let driver = fixture.driver().await?;
    for _ in 0..2 {
        ensure!(driver.pause("web").await?.phase == Phase::Paused, "pause did not pause");
    }
    ensure!(driver.resume("web").await?.ready, "resume did not resume");
    driver.pause("web").await?;
    driver.stop("web", grace(30_000)).await?;
    ensure!(
        !fixture.wait_exit("web", 1, &["requested"]).await?.forced,
        "a frozen task got no chance to end by itself"
    );
    Ok(())
}

pub(super) async fn stop_start_race(fixture: &mut Fixture) -> Result<()> {
    fixture.run(fixture.spec("web", "stubborn")).await?;
    let driver = fixture.driver().await?;
    for run in 2..=9 {
        driver.stop("web", grace(0)).await?;
        let status = fixture.start("web").await?;
        ensure!((status.phase, status.run) == (Phase::Running, run), "start gave {status:#?}");
    }
    fixture.wait_ready("web", 9).await?;
    let history = driver.history("web").await?;
    ensure!(
        history.len() == 8 && history.iter().all(|exit| exit.cause.is_requested()),
        "{history:#?}"
    );
    Ok(())
}

pub(super) async fn slow_consumer(fixture: &mut Fixture) -> Result<()> {
    fixture.run(fixture.spec("web", "stubborn")).await?;
    let driver = fixture.driver().await?;
    let mut stalled = driver.watch().await?;
    for _ in 0..6 {
        fixture.restart("web", grace(0)).await?;
    }
    let truth = fixture.wait_ready("web", 7).await?;
    let mut revision = 0;
    while revision < truth.revision {
        if let Event::Status { status, .. } = tokio::time::timeout(wait_timeout(), stalled.next())
            .await?
            .context("the watch ended")?
        {
            ensure!(
                status.revision > revision,
                "revision {} came after {revision}",
                status.revision
            );
            revision = status.revision;
        }
    }
    let runs: Vec<u64> = driver.history("web").await?.iter().map(|exit| exit.run).collect();
    ensure!(runs == [1, 2, 3, 4, 5, 6], "the history has the runs {runs:?}");
    Ok(())
}
