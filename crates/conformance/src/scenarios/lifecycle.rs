//! Starting, stopping, and the deaths that gateways meet every day.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, ConditionKind, ContainerSpec, DeleteOptions, Desired, ErrorKind, KillOptions,
    Namespace, Operation, Phase, Presence, PullPolicy, RecoverOptions, SandboxSpec, Signal,
    TaskState,
};

use tokio::time::Instant;

use super::grace;
use crate::Fault;
use crate::inside::refused;
use crate::puppet::Act;
use crate::stage::Stage;

pub(super) const NET_AND_IPC: &[Namespace] = &[Namespace::Net, Namespace::Ipc];
pub(super) const WAIT_STATUS: &[Capability] = &[Capability::KernelWaitStatus];

pub(super) async fn exit_zero(stage: &mut Stage) -> Result<()> {
    own_exit(stage, 0).await
}

pub(super) async fn exit_nonzero(stage: &mut Stage) -> Result<()> {
    own_exit(stage, 7).await
}

async fn own_exit(stage: &mut Stage, code: i32) -> Result<()> {
    let web = stage.web().await?;
    stage.tell(&web.main()?, Act::Exit(code)).await?;
    let driver = stage.driver().await?;
    driver.create(stage.spec("brief", &format!("exit {code}"))).await?;
    driver.start("brief").await?;
    for name in ["web", "brief"] {
        let exit = stage.exited(name, &["exited"]).await?;
        ensure!(
            (exit.code, exit.signal) == (Some(code), None),
            "expected code {code}, and got {exit:#?}"
        );
    }
    Ok(())
}

pub(super) async fn stop_graceful(stage: &mut Stage) -> Result<()> {
    stage.web().await?;
    let driver = stage.driver().await?;
    let stopped = driver.stop("web", grace(30_000).reason("it is \"idle\"")).await?;
    ensure!(
        (stopped.phase, stopped.desired) == (Phase::Stopped, Desired::Stopped),
        "stop gave {stopped:#?}"
    );
    let exit = stage.ended("web", 1, &["requested"]).await?;
    let request =
        exit.cause.request().map(|request| (request.operation, request.reason.as_deref()));
    ensure!(
        request == Some((Operation::Stop, Some("it is \"idle\""))),
        "the request is lost: {exit:#?}"
    );
    ensure!(!exit.forced && exit.code == Some(143), "expected an unforced 143, and got {exit:#?}");
    let again = driver.stop("web", grace(0)).await?;
    ensure!(
        again.phase == Phase::Stopped && again.exit == Some(exit),
        "a second stop gave {again:#?}"
    );
    stage.never("web", "exited", |status| status.phase == Phase::Exited)
}

pub(super) async fn stop_forced(stage: &mut Stage) -> Result<()> {
    stage.run(stage.spec("web", "stubborn")).await?;
    let began = Instant::now();
    let stopped = stage.driver().await?.stop("web", grace(700)).await?;
    ensure!(began.elapsed() >= Duration::from_millis(700), "the grace period was cut short");
    ensure!(stopped.phase == Phase::Stopped, "stop gave {stopped:#?}");
    let exit = stage.ended("web", 1, &["requested"]).await?;
    ensure!(exit.forced && exit.code == Some(137), "expected a forced 137, and got {exit:#?}");
    ensure!(
        stage.tape.statuses().iter().any(|status| status.phase == Phase::Stopping),
        "it was never stopping"
    );
    Ok(())
}

pub(super) async fn stop_then_crash(stage: &mut Stage) -> Result<()> {
    stage.web().await?;
    let driver = stage.driver().await?;
    driver.stop("web", grace(30_000)).await?;
    driver.start("web").await?;
    let web = stage.running("web", 2).await?;
    stage.inject(Fault::KillTask(web.main()?)).await?;
    stage.ended("web", 2, &stage.given("signaled", WAIT_STATUS)).await?;
    let status = stage.phase("web", Phase::Exited).await?;
    ensure!(status.desired == Desired::Running, "a crash changed what is desired");
    Ok(())
}

pub(super) async fn restart_requested(stage: &mut Stage) -> Result<()> {
    let before = stage.web().await?;
    let after = stage.driver().await?.restart("web", grace(30_000)).await?;
    ensure!(
        (after.phase, after.run, &after.id) == (Phase::Running, 2, &before.id),
        "restart gave {after:#?}"
    );
    let exit = stage.ended("web", 1, &["requested"]).await?;
    ensure!(
        exit.cause.request().is_some_and(|request| request.operation == Operation::Restart),
        "{exit:#?}"
    );
    let started = stage.driver().await?.start("web").await?;
    ensure!(started.run == 2, "start is not idempotent");
    Ok(())
}

pub(super) async fn restart_external(stage: &mut Stage) -> Result<()> {
    let before = stage.web().await?;
    stage.inject(Fault::Restart(before.main()?)).await?;
    let after = stage.running("web", 2).await?;
    ensure!(after.id == before.id, "the sandbox's id changed");
    stage.ended("web", 1, &stage.external(Capability::KillRecords, "exited")).await?;
    stage.mark("web", "/mark").await
}

pub(super) async fn member_death(stage: &mut Stage) -> Result<()> {
    let side = stage.puppet("graceful").name("side");
    let web = stage.run(stage.anchored("web", NET_AND_IPC).container(side)).await?;
    stage.never("web", "degraded as it starts", |status| status.phase == Phase::Degraded)?;
    stage.inject(Fault::KillTask(web.container("side")?)).await?;
    let settled = |status: &sandbox_driver_api::Status| {
        status.container("side").and_then(|side| side.exit.clone())
    };
    let status =
        stage.shows("web", "sure of its member's end", |status| settled(status).is_some()).await?;
    ensure!(
        status.phase == Phase::Degraded && status.has(ConditionKind::ContainerDead),
        "{status:#?}"
    );
    let exit = settled(&status).context("the exit is gone")?;
    ensure!(stage.given("signaled", WAIT_STATUS).contains(&exit.cause.as_str()), "{exit:#?}");
    stage.mark("web", "/mark").await.context("exec must work while degraded")?;

    stage.driver().await?.recover("web", RecoverOptions::default()).await?;
    stage.running("web", 2).await?;
    let exit = stage.ended("web", 1, &["requested"]).await?;
    let request = exit.cause.request().map(|request| (request.operation, request.condition));
    ensure!(request == Some((Operation::Recover, Some(ConditionKind::ContainerDead))), "{exit:#?}");

    // With no workload alive it has ended, and the first failure is the reason.
    stage.tell(&web.container("side")?, Act::Exit(7)).await?;
    stage.phase("web", Phase::Degraded).await?;
    stage.tell(&web.main()?, Act::Exit(0)).await?;
    let exit = stage.ended("web", 2, &["exited"]).await?;
    ensure!((exit.container.as_str(), exit.code) == ("side", Some(7)), "{exit:#?}");
    Ok(())
}

pub(super) async fn kill_requested(stage: &mut Stage) -> Result<()> {
    stage.web().await?;
    let driver = stage.driver().await?;
    let status = driver.kill("web", KillOptions::default().signal(Signal::HUP)).await?;
    ensure!(
        (status.phase, status.desired) == (Phase::Running, Desired::Running),
        "a hangup gave {status:#?}"
    );
    let status = driver.kill("web", KillOptions::default()).await?;
    ensure!(
        (status.phase, status.desired) == (Phase::Stopped, Desired::Stopped),
        "kill gave {status:#?}"
    );
    let exit = stage.ended("web", 1, &["requested"]).await?;
    ensure!(
        !exit.forced && exit.cause.request().is_some_and(|r| r.operation == Operation::Kill),
        "{exit:#?}"
    );
    Ok(())
}

pub(super) async fn kill_external(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::Kill(web.main()?)).await?;
    stage.exited("web", &stage.external(Capability::KillRecords, "signaled")).await.map(drop)
}

pub(super) async fn kill_host(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::KillTask(web.main()?)).await?;
    let exit = stage.exited("web", &stage.given("signaled", WAIT_STATUS)).await?;
    stage.died_of(&exit, Signal::KILL)?;
    let traced = stage.has(Capability::KernelSender);
    ensure!(exit.sender.is_some() == traced, "expected a sender just if traced: {exit:#?}");
    Ok(())
}

pub(super) async fn task_missing(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::DeleteTask(web.main()?)).await?;
    let status = stage.driver().await?.status("web").await?;
    let main = status.container("main").context("the container is not listed")?;
    ensure!(status.phase != Phase::Running && main.presence == Presence::Present, "{status:#?}");
    ensure!(matches!(main.task, TaskState::Missing | TaskState::Exited), "{status:#?}");
    stage.exited("web", &stage.given("signaled", WAIT_STATUS)).await?;
    stage.driver().await?.start("web").await?;
    stage.running("web", 2).await.map(drop)
}

/// Checks that the workload is in the namespaces that its anchor holds now.
pub(super) async fn shares_with_anchor(
    stage: &mut Stage,
    name: &str,
    namespaces: &[Namespace],
) -> Result<()> {
    for namespace in namespaces {
        let ask = format!("namespace {namespace}");
        let (own, anchors) =
            (stage.exec(name, &ask).await?, stage.exec_in(name, "anchor", &ask).await?);
        ensure!(
            own.is_some() && own == anchors,
            "the workload is in {own:?}, and its anchor in {anchors:?}"
        );
    }
    Ok(())
}

pub(super) async fn pause_death(stage: &mut Stage) -> Result<()> {
    let web = stage.run(stage.anchored("web", NET_AND_IPC)).await?;
    shares_with_anchor(stage, "web", NET_AND_IPC).await?;
    stage.mark("web", "/mark").await?;
    stage.inject(Fault::KillTask(web.anchor()?)).await?;
    let status = stage.phase("web", Phase::Degraded).await?;
    ensure!(status.has(ConditionKind::AnchorDead), "{status:#?}");

    stage.driver().await?.recover("web", RecoverOptions::default()).await?;
    stage.running("web", 2).await?;
    let exit = stage.ended("web", 1, &["requested"]).await?;
    ensure!(
        exit.cause.request().is_some_and(|r| r.condition == Some(ConditionKind::AnchorDead)),
        "{exit:#?}"
    );
    ensure!(stage.has_mark("web", "/mark").await?, "recover lost the container's files");
    shares_with_anchor(stage, "web", NET_AND_IPC).await
}

pub(super) async fn pause_death_shared_pid(stage: &mut Stage) -> Result<()> {
    let web = stage.run(stage.anchored("web", Namespace::ALL)).await?;
    stage.inject(Fault::KillTask(web.anchor()?)).await?;
    stage.exited("web", &["anchor_died"]).await?;
    stage.driver().await?.start("web").await?;
    let web = stage.running("web", 2).await?;
    shares_with_anchor(stage, "web", Namespace::ALL).await?;
    // The anchor is not to blame for a workload that dies alone.
    stage.inject(Fault::KillTask(web.main()?)).await?;
    stage.ended("web", 2, &stage.given("signaled", WAIT_STATUS)).await.map(drop)
}

pub(super) async fn stop_start_after_failure(stage: &mut Stage) -> Result<()> {
    let web = stage.run(stage.anchored("web", NET_AND_IPC)).await?;
    stage.mark("web", "/mark").await?;
    stage.tell(&web.main()?, Act::Exit(7)).await?;
    let exit = stage.exited("web", &["exited"]).await?;
    let driver = stage.driver().await?;
    let stopped = driver.stop("web", grace(30_000)).await?;
    ensure!(
        stopped.phase == Phase::Stopped && stopped.exit == Some(exit),
        "stop gave {stopped:#?}"
    );
    driver.start("web").await?;
    stage.running("web", 2).await?;

    stage.inject(Fault::KillTask(web.anchor()?)).await?;
    stage.phase("web", Phase::Degraded).await?;
    ensure!(
        driver.stop("web", grace(30_000)).await?.phase == Phase::Stopped,
        "stop from degraded did not stop"
    );
    driver.start("web").await?;
    ensure!(stage.running("web", 3).await?.id == web.id, "the sandbox's id changed");
    ensure!(stage.has_mark("web", "/mark").await?, "the container's files are lost");
    Ok(())
}

pub(super) async fn bad_input(stage: &mut Stage) -> Result<()> {
    let driver = stage.driver().await?;
    // The anchor and the first workload are made before the second turns out to be impossible.
    let missing = ContainerSpec::new("localhost/no-such-image:1").name("side");
    refused(
        driver
            .create(stage.anchored("web", NET_AND_IPC).container(missing).pull(PullPolicy::Never))
            .await,
        ErrorKind::ImageNotFound,
        "no-such-image",
    )?;
    refused(driver.create(stage.spec("a/b", "graceful")).await, ErrorKind::InvalidInput, "a/b")?;
    refused(driver.status("web").await, ErrorKind::NotFound, "web")?;
    refused(driver.start("web").await, ErrorKind::NotFound, "web")?;
    ensure!(
        driver.delete("web", DeleteOptions::default()).await?.is_none(),
        "nothing was there to delete"
    );
    ensure!(stage.harness.containers().await?.is_empty(), "a failed create left a container");

    let broken = SandboxSpec::new(
        "w",
        ContainerSpec::new(stage.harness.image()).command(["/no/such/program"]),
    );
    driver.create(broken.clone()).await?;
    refused(driver.create(broken).await, ErrorKind::AlreadyExists, "w")?;
    refused(driver.start("w").await, ErrorKind::StartFailed, "/no/such/program")?;
    let status = driver.status("w").await?;
    ensure!(
        (status.phase, status.run) == (Phase::Created, 0),
        "a start that failed gave {status:#?}"
    );
    Ok(())
}
