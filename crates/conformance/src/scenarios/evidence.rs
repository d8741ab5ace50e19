//! Deaths that runtimes report alike, or wrongly.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;
use sandbox_driver_api::{
    ByteSize, Capability, ConditionKind, Event, KillOptions, Phase, RecoverOptions, SandboxSpec,
    Signal,
};

use super::grace;
use super::lifecycle::{NET_AND_IPC, WAIT_STATUS, shares_with_anchor};
use crate::Fault;
use crate::puppet::Act;
use crate::stage::{Live, Stage};
use crate::time::patience;

pub(super) const OOM: &[Capability] = &[Capability::KernelOom, Capability::RuntimeOom];

pub(super) async fn exit_137(stage: &mut Stage) -> Result<()> {
    exit_like_a_signal(stage, 137).await
}

pub(super) async fn exit_143(stage: &mut Stage) -> Result<()> {
    exit_like_a_signal(stage, 143).await
}

async fn exit_like_a_signal(stage: &mut Stage, code: i32) -> Result<()> {
    let web = stage.web().await?;
    stage.tell(&web.main()?, Act::Exit(code)).await?;
    let exit = stage.exited("web", &stage.given("exited", WAIT_STATUS)).await?;
    ensure!(
        (exit.code, exit.signal) == (Some(code), None),
        "expected code {code} and no signal: {exit:#?}"
    );
    Ok(())
}

pub(super) async fn crash_segv(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.tell(&web.main()?, Act::Crash).await?;
    let exit = stage.exited("web", &stage.given("signaled", WAIT_STATUS)).await?;
    stage.died_of(&exit, Signal::SEGV)?;
    ensure!(exit.sender.is_none(), "no process sends a fault's signal: {exit:#?}");
    Ok(())
}

pub(super) async fn kill_under_init(stage: &mut Stage) -> Result<()> {
    let web = stage.run(SandboxSpec::new("web", stage.puppet("graceful").init(true))).await?;
    stage.inject(Fault::KillUnderInit(web.main()?)).await?;
    stage.exited("web", &["signaled", "unknown"]).await?;
    stage.driver().await?.start("web").await?;
    stage.running("web", 2).await?;
    stage.tell(&web.main()?, Act::Exit(7)).await?;
    stage.ended("web", 2, &["exited"]).await.map(drop)
}

pub(super) async fn harmless_signal(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.driver().await?.kill("web", KillOptions::default().signal(Signal::HUP)).await?;
    stage.inject(Fault::KillTask(web.main()?)).await?;
    stage.exited("web", &stage.given("signaled", WAIT_STATUS)).await?;

    stage.driver().await?.start("web").await?;
    stage.running("web", 2).await?;
    stage.inject(Fault::Hangup(web.main()?)).await?;
    // The time is the fault: a request explains a death for 2 s.
    tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    stage.tell(&web.main()?, Act::Exit(7)).await?;
    let exit = stage.ended("web", 2, &["exited"]).await?;
    ensure!(exit.sender.is_none(), "a signal that it outlived has a sender: {exit:#?}");
    Ok(())
}

pub(super) async fn stop_external(stage: &mut Stage) -> Result<()> {
    for (name, seconds, looks_like) in [("graceful", 30, "exited"), ("stubborn", 1, "signaled")] {
        let sandbox = stage.run(stage.spec(name, name)).await?;
        stage.inject(Fault::Stop(sandbox.main()?, Duration::from_secs(seconds))).await?;
        stage.exited(name, &stage.external(Capability::StopRecords, looks_like)).await?;
    }
    Ok(())
}

async fn run_limited(stage: &mut Stage) -> Result<Live> {
    stage.run(SandboxSpec::new("web", stage.puppet("graceful").memory(ByteSize::mib(24)))).await
}

pub(super) async fn oom_main(stage: &mut Stage) -> Result<()> {
    let web = run_limited(stage).await?;
    stage.tell(&web.main()?, Act::Hog).await?;
    stage.exited("web", &stage.given("oom_killed", OOM)).await.map(drop)
}

pub(super) async fn oom_child(stage: &mut Stage) -> Result<()> {
    let web = run_limited(stage).await?;
    if !stage.has(Capability::RuntimeOom) {
        stage.require(Capability::KernelOom).await?;
    }
    stage.tell(&web.main()?, Act::ChildHog).await?;
    let status = stage
        .shows("web", "aware of an OOM kill", |status| status.has(ConditionKind::OomEvent))
        .await?;
    ensure!(status.ready && status.run == 1, "a child's death is no failure: {status:#?}");
    // The time is the fault: an OOM kill that is old explains nothing.
    tokio::time::sleep(std::time::Duration::from_millis(1000)).await;
    stage.inject(Fault::KillTask(web.main()?)).await?;
    let sure = stage.has(Capability::KernelOom) && stage.has(Capability::KernelWaitStatus);
    stage.exited("web", if sure { &["signaled"] } else { &["signaled", "unknown"] }).await.map(drop)
}

pub(super) async fn oom_child_exit_zero(stage: &mut Stage) -> Result<()> {
    let web = run_limited(stage).await?;
    stage.tell(&web.main()?, Act::ChildHogThenExit).await?;
    let exit = stage.exited("web", &["exited"]).await?;
    ensure!(exit.code == Some(0), "expected code 0, and got {exit:#?}");
    Ok(())
}

pub(super) async fn monitor_death(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.mark("web", "/mark").await?;
    if stage.behaviour().kills_orphans {
        stage.inject(Fault::KillMonitor(web.main()?)).await?;
        stage.exited("web", &stage.given("monitor_died", &[Capability::KernelLiveness])).await?;
    } else {
        stage.require(Capability::KernelLiveness).await?;
        stage.inject(Fault::KillMonitor(web.main()?)).await?;
        let status = stage.phase("web", Phase::Degraded).await?;
        ensure!(status.has(ConditionKind::MonitorDead), "{status:#?}");
        let stopped = stage.driver().await?.stop("web", grace(30_000)).await?;
        ensure!(
            stopped.phase == Phase::Stopped && stopped.conditions.is_empty(),
            "stop gave {stopped:#?}"
        );
        ensure!(
            stage.harness.containers().await?.iter().all(|found| !found.alive),
            "the runtime is left stuck"
        );
    }
    stage.driver().await?.start("web").await?;
    stage.running("web", 2).await?;
    ensure!(stage.has_mark("web", "/mark").await?, "the container's files are lost");
    Ok(())
}

pub(super) async fn monitor_then_task_death(stage: &mut Stage) -> Result<()> {
    let web = stage.run(stage.anchored("web", NET_AND_IPC)).await?;
    stage.mark("web", "/mark").await?;
    let mut causes = stage.given("signaled", WAIT_STATUS);
    if stage.behaviour().kills_orphans {
        // The runtime's kill and the scenario's race, and either may win.
        causes.extend(["monitor_died", "unknown"]);
        stage.inject(Fault::KillMonitor(web.main()?)).await?;
    } else {
        stage.require(Capability::KernelLiveness).await?;
        stage.inject(Fault::KillMonitor(web.main()?)).await?;
        stage.phase("web", Phase::Degraded).await?;
    }
    stage.inject(Fault::KillTask(web.main()?)).await?;
    stage.exited("web", &causes).await?;
    let status = stage.driver().await?.status("web").await?;
    ensure!(status.phase == Phase::Exited, "the runtime's word won over the kernel's: {status:#?}");
    // A runtime that kills orphans is only slow to admit the death. Any other may never do so.
    let (main, found) = (web.main()?, stage.harness.containers().await?);
    if !stage.behaviour().kills_orphans && found.iter().any(|c| c.alive && c.id == main) {
        stage
            .shows("web", "at odds with its runtime", |status| {
                status.has(ConditionKind::StateMismatch)
            })
            .await?;
    }
    stage.driver().await?.recover("web", RecoverOptions::default()).await?;
    ensure!(stage.running("web", 2).await?.id == web.id, "the sandbox's id changed");
    ensure!(stage.has_mark("web", "/mark").await?, "the container's files are lost");
    Ok(())
}

pub(super) async fn pause_restarted(stage: &mut Stage) -> Result<()> {
    let web = stage.run(stage.anchored("web", NET_AND_IPC)).await?;
    stage.inject(Fault::Restart(web.anchor()?)).await?;
    let status = stage
        .shows("web", "in a replaced anchor", |status| status.has(ConditionKind::AnchorReplaced))
        .await?;
    ensure!((status.phase, status.run) == (Phase::Degraded, 1), "{status:#?}");
    stage.driver().await?.recover("web", RecoverOptions::default()).await?;
    stage.running("web", 2).await?;
    shares_with_anchor(stage, "web", NET_AND_IPC).await
}

pub(super) async fn freeze(stage: &mut Stage) -> Result<()> {
    stage.require(Capability::Pause).await?;
    let web = stage.web().await?;
    stage.inject(Fault::Pause(web.main()?, true)).await?;
    stage.phase("web", Phase::Paused).await?;
    stage.inject(Fault::Pause(web.main()?, false)).await?;
    stage.running("web", 1).await?;

    let driver = stage.driver().await?;
    for _ in 0..2 {
        ensure!(driver.pause("web").await?.phase == Phase::Paused, "pause did not pause");
    }
    ensure!(driver.resume("web").await?.ready, "resume did not resume");
    driver.pause("web").await?;
    driver.stop("web", grace(30_000)).await?;
    ensure!(
        !stage.ended("web", 1, &["requested"]).await?.forced,
        "a frozen task got no chance to end by itself"
    );
    Ok(())
}

pub(super) async fn stop_start_race(stage: &mut Stage) -> Result<()> {
    stage.run(stage.spec("web", "stubborn")).await?;
    let driver = stage.driver().await?;
    for run in 2..=9 {
        driver.stop("web", grace(0)).await?;
        let status = driver.start("web").await?;
        ensure!((status.phase, status.run) == (Phase::Running, run), "start gave {status:#?}");
    }
    stage.running("web", 9).await?;
    let history = driver.history("web").await?;
    ensure!(
        history.len() == 8 && history.iter().all(|exit| exit.cause.is_requested()),
        "{history:#?}"
    );
    Ok(())
}

pub(super) async fn slow_consumer(stage: &mut Stage) -> Result<()> {
    stage.run(stage.spec("web", "stubborn")).await?;
    let driver = stage.driver().await?;
    let mut stalled = driver.watch().await?;
    for _ in 0..6 {
        driver.restart("web", grace(0)).await?;
    }
    let truth = stage.running("web", 7).await?;
    let mut revision = 0;
    while revision < truth.revision {
        if let Event::Status { status, .. } =
            tokio::time::timeout(patience(), stalled.next()).await?.unwrap_or(Event::Synced)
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
