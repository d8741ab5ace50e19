//! Starting, stopping, and the deaths that gateways meet every day.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, ConditionKind, ContainerSpec, DeleteOptions, Desired, ErrorKind, KillOptions,
    Namespace, Operation, Phase, Presence, PullPolicy, SandboxSpec, Signal, TaskState,
};
use tokio::time::Instant;

use super::common::{NET_AND_IPC, WAIT_STATUS, grace, shares_with_anchor};
use crate::Fault;
use crate::fixture::{Fixture, refused};
use crate::puppet::Act;

pub(super) async fn exit_zero(fixture: &mut Fixture) -> Result<()> {
    own_exit(fixture, 0).await
}

pub(super) async fn exit_nonzero(fixture: &mut Fixture) -> Result<()> {
    own_exit(fixture, 7).await
}

async fn own_exit(fixture: &mut Fixture, code: i32) -> Result<()> {
    let web = fixture.web().await?;
    fixture.tell(&web.main()?, Act::Exit(code)).await?;
    let driver = fixture.driver().await?;
    driver.create(fixture.spec("brief", &format!("exit {code}"))).await?;
    fixture.start("brief").await?;
    for name in ["web", "brief"] {
        let exit = fixture.wait_exited(name, &["exited"]).await?;
        ensure!(
            (exit.code, exit.signal) == (Some(code), None),
            "expected code {code}, and got {exit:#?}"
        );
    }
    Ok(())
}

pub(super) async fn stop_graceful(fixture: &mut Fixture) -> Result<()> {
    fixture.web().await?;
    let driver = fixture.driver().await?;
    let stopped = driver.stop("web", grace(30_000).reason("it is \"idle\"")).await?;
    ensure!(
        (stopped.phase, stopped.desired) == (Phase::Stopped, Desired::Stopped),
        "stop gave {stopped:#?}"
    );
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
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
    fixture.ensure_never("web", "exited", |status| status.phase == Phase::Exited)
}

pub(super) async fn stop_forced(fixture: &mut Fixture) -> Result<()> {
    fixture.run(fixture.spec("web", "stubborn")).await?;
    let began = Instant::now();
    let stopped = fixture.driver().await?.stop("web", grace(700)).await?;
    ensure!(began.elapsed() >= Duration::from_millis(700), "the grace period was cut short");
    ensure!(stopped.phase == Phase::Stopped, "stop gave {stopped:#?}");
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
    ensure!(exit.forced && exit.code == Some(137), "expected a forced 137, and got {exit:#?}");
    ensure!(
        !fixture.has(Capability::CompleteWatch)
            || fixture.recorder.statuses().iter().any(|status| status.phase == Phase::Stopping),
        "it was never stopping"
    );
    Ok(())
}

pub(super) async fn stop_then_crash(fixture: &mut Fixture) -> Result<()> {
    fixture.web().await?;
    let driver = fixture.driver().await?;
    driver.stop("web", grace(30_000)).await?;
    fixture.start("web").await?;
    let web = fixture.wait_ready("web", 2).await?;
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    fixture.wait_exit("web", 2, &fixture.cause_or_unknown("signaled", WAIT_STATUS)).await?;
    let status = fixture.wait_phase("web", Phase::Exited).await?;
    ensure!(status.desired == Desired::Running, "a crash changed what is desired");
    Ok(())
}

pub(super) async fn restart_requested(fixture: &mut Fixture) -> Result<()> {
    let before = fixture.web().await?;
    let after = fixture.restart("web", grace(30_000)).await?;
    ensure!(
        (after.phase, after.run, &after.id) == (Phase::Running, 2, &before.id),
        "restart gave {after:#?}"
    );
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
    ensure!(
        exit.cause.request().is_some_and(|request| request.operation == Operation::Restart),
        "{exit:#?}"
    );
    let started = fixture.start("web").await?;
    ensure!(started.run == 2, "start is not idempotent");
    Ok(())
}

pub(super) async fn restart_external(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::PersistentRoot).await?;
    let before = fixture.web().await?;
    fixture.inject(Fault::Restart(before.main()?)).await?;
    let after = fixture.wait_ready("web", 2).await?;
    ensure!(after.id == before.id, "the sandbox's id changed");
    fixture
        .wait_exit("web", 1, &fixture.external_causes(Capability::KillRecords, "exited"))
        .await?;
    fixture.write_marker("web", "/mark").await
}

pub(super) async fn member_death(fixture: &mut Fixture) -> Result<()> {
    let side = fixture.puppet("graceful").name("side");
    let web = fixture.run(fixture.anchored("web", NET_AND_IPC).container(side)).await?;
    fixture
        .ensure_never("web", "degraded as it starts", |status| status.phase == Phase::Degraded)?;
    fixture.inject(Fault::KillTask(web.container("side")?)).await?;
    let settled = |status: &sandbox_driver_api::Status| {
        status.container("side").and_then(|side| side.exit.clone())
    };
    let status = fixture
        .wait_for("web", "sure of its member's end", |status| settled(status).is_some())
        .await?;
    ensure!(
        status.phase == Phase::Degraded && status.has(ConditionKind::ContainerDead),
        "{status:#?}"
    );
    let exit = settled(&status).context("the exit is gone")?;
    ensure!(
        fixture.cause_or_unknown("signaled", WAIT_STATUS).contains(&exit.cause.as_str()),
        "{exit:#?}"
    );
    fixture.write_marker("web", "/mark").await.context("exec must work while degraded")?;

    fixture.recover("web").await?;
    let web = fixture.wait_rerun(&web, 2).await?;
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
    let request = exit.cause.request().map(|request| (request.operation, request.condition));
    ensure!(request == Some((Operation::Recover, Some(ConditionKind::ContainerDead))), "{exit:#?}");

    // With no workload alive it has ended, and the first failure is the reason.
    fixture.tell(&web.container("side")?, Act::Exit(7)).await?;
    fixture.wait_phase("web", Phase::Degraded).await?;
    fixture.tell(&web.main()?, Act::Exit(0)).await?;
    let exit = fixture.wait_exit("web", 2, &["exited"]).await?;
    ensure!((exit.container.as_str(), exit.code) == ("side", Some(7)), "{exit:#?}");
    Ok(())
}

pub(super) async fn kill_requested(fixture: &mut Fixture) -> Result<()> {
    fixture.web().await?;
    let driver = fixture.driver().await?;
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
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
    ensure!(
        !exit.forced && exit.cause.request().is_some_and(|r| r.operation == Operation::Kill),
        "{exit:#?}"
    );
    Ok(())
}

pub(super) async fn kill_external(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::Kill(web.main()?)).await?;
    fixture
        .wait_exited("web", &fixture.external_causes(Capability::KillRecords, "signaled"))
        .await
        .map(drop)
}

pub(super) async fn kill_host(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    let exit =
        fixture.wait_exited("web", &fixture.cause_or_unknown("signaled", WAIT_STATUS)).await?;
    fixture.check_signal(&exit, Signal::KILL)?;
    let traced = fixture.has(Capability::KernelSender);
    ensure!(exit.sender.is_some() == traced, "expected a sender just if traced: {exit:#?}");
    Ok(())
}

pub(super) async fn task_missing(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::DeleteTask(web.main()?)).await?;
    let status = fixture.driver().await?.status("web").await?;
    let main = status.container("main").context("the container is not listed")?;
    ensure!(status.phase != Phase::Running && main.presence == Presence::Present, "{status:#?}");
    ensure!(matches!(main.task, TaskState::Missing | TaskState::Exited), "{status:#?}");
    fixture.wait_exited("web", &fixture.cause_or_unknown("signaled", WAIT_STATUS)).await?;
    fixture.start("web").await?;
    fixture.wait_ready("web", 2).await.map(drop)
}

pub(super) async fn pause_death(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Anchors).await?;
    let web = fixture.run(fixture.anchored("web", NET_AND_IPC)).await?;
    shares_with_anchor(fixture, "web", NET_AND_IPC).await?;
    fixture.write_marker("web", "/mark").await?;
    fixture.inject(Fault::KillTask(web.anchor()?)).await?;
    let status = fixture.wait_phase("web", Phase::Degraded).await?;
    ensure!(status.has(ConditionKind::AnchorDead), "{status:#?}");

    fixture.recover("web").await?;
    fixture.wait_ready("web", 2).await?;
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
    ensure!(
        exit.cause.request().is_some_and(|r| r.condition == Some(ConditionKind::AnchorDead)),
        "{exit:#?}"
    );
    fixture.check_root_kept("web").await?;
    shares_with_anchor(fixture, "web", NET_AND_IPC).await
}

pub(super) async fn pause_death_shared_pid(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Anchors).await?;
    let web = fixture.run(fixture.anchored("web", Namespace::ALL)).await?;
    fixture.inject(Fault::KillTask(web.anchor()?)).await?;
    fixture.wait_exited("web", &["anchor_died"]).await?;
    fixture.start("web").await?;
    let web = fixture.wait_ready("web", 2).await?;
    shares_with_anchor(fixture, "web", Namespace::ALL).await?;
    // The anchor is not to blame for a workload that dies alone.
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    fixture.wait_exit("web", 2, &fixture.cause_or_unknown("signaled", WAIT_STATUS)).await.map(drop)
}

pub(super) async fn stop_start_after_failure(fixture: &mut Fixture) -> Result<()> {
    let spec = fixture.anchored_if_able("web", NET_AND_IPC).await?;
    let web = fixture.run(spec).await?;
    fixture.write_marker("web", "/mark").await?;
    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    let exit = fixture.wait_exited("web", &["exited"]).await?;
    let driver = fixture.driver().await?;
    let stopped = driver.stop("web", grace(30_000)).await?;
    ensure!(
        stopped.phase == Phase::Stopped && stopped.exit == Some(exit),
        "stop gave {stopped:#?}"
    );
    fixture.start("web").await?;
    let second = fixture.wait_rerun(&web, 2).await?;

    if fixture.has(Capability::Anchors) {
        fixture.inject(Fault::KillTask(second.anchor()?)).await?;
        fixture.wait_phase("web", Phase::Degraded).await?;
    }
    ensure!(
        driver.stop("web", grace(30_000)).await?.phase == Phase::Stopped,
        "stop from degraded did not stop"
    );
    fixture.start("web").await?;
    ensure!(fixture.wait_ready("web", 3).await?.id == web.id, "the sandbox's id changed");
    fixture.check_root_kept("web").await
}

pub(super) async fn bad_input(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.driver().await?;
    let missing = ContainerSpec::new("localhost/no-such-image:1");
    let spec = match fixture.has(Capability::Anchors) {
        // The anchor and the first workload are made before the second turns out to be impossible.
        true => fixture.anchored("web", NET_AND_IPC).container(missing.name("side")),
        false => SandboxSpec::new("web", missing),
    };
    let created = fixture.try_create(spec.pull(PullPolicy::Never)).await;
    refused(created, ErrorKind::ImageNotFound, "no-such-image")?;
    refused(driver.create(fixture.spec("a/b", "graceful")).await, ErrorKind::InvalidInput, "a/b")?;
    refused(driver.status("web").await, ErrorKind::NotFound, "web")?;
    refused(driver.start("web").await, ErrorKind::NotFound, "web")?;
    ensure!(
        driver.delete("web", DeleteOptions::default()).await?.is_none(),
        "nothing was there to delete"
    );
    ensure!(fixture.harness.containers().await?.is_empty(), "a failed create left a container");

    let broken = SandboxSpec::new(
        "w",
        ContainerSpec::new(fixture.harness.image()).command(["/no/such/program"]),
    );
    driver.create(broken.clone()).await?;
    refused(driver.create(broken).await, ErrorKind::AlreadyExists, "w")?;
    refused(fixture.start("w").await, ErrorKind::StartFailed, "/no/such/program")?;
    let status = driver.status("w").await?;
    if fixture.has(Capability::SynchronousStart) {
        ensure!(
            (status.phase, status.run) == (Phase::Created, 0),
            "a start that failed gave {status:#?}"
        );
    } else {
        // The run may have been counted before its command turned out to be missing.
        fixture.allow_any_exit(&status.id, 1);
    }
    ensure!(status.phase != Phase::Running, "a start that failed gave {status:#?}");
    Ok(())
}
