//! Which containers and volumes are the driver's, and what it may do to them.

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, DeleteOptions, Desired, ErrorKind, GcOptions, KillOptions, Phase, Presence, Probe,
    RecoverOptions, SandboxSpec,
};

use super::grace;
use super::lifecycle::NET_AND_IPC;
use crate::stage::{Live, Stage};
use crate::{Fault, puppet};

/// The sandbox `web`, with a volume at `/work`.
pub(super) fn with_volume(stage: &Stage, arguments: &str) -> SandboxSpec {
    SandboxSpec::new("web", stage.puppet(arguments).volume(stage.volume("/work")))
}

/// Runs it, and marks both the volume and the container's own files.
pub(super) async fn run_marked(stage: &mut Stage) -> Result<Live> {
    stage.require(Capability::Volumes).await?;
    let web = stage.run(with_volume(stage, "graceful")).await?;
    stage.mark("web", "/work/mark").await?;
    stage.mark("web", "/mark").await?;
    Ok(web)
}

async fn gone(stage: &mut Stage) -> Result<()> {
    let mut causes = stage.external(Capability::StopRecords, "signaled");
    if !stage.has(Capability::StopRecords) {
        // Some runtimes begin a forced remove with SIGTERM.
        causes.push("exited");
    }
    stage.ended("web", 1, &causes).await?;
    let status = stage.phase("web", Phase::Gone).await?;
    ensure!(
        status.exit.is_some() && status.containers[0].presence == Presence::Absent,
        "{status:#?}"
    );
    Ok(())
}

pub(super) async fn removed_external(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::Remove(web.main()?)).await?;
    gone(stage).await
}

pub(super) async fn impostor(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    stage.inject(Fault::Impostor(web.main()?)).await?;
    let strangers = stage.harness.containers().await?;
    ensure!(strangers.len() == 1 && strangers[0].alive, "the harness made {strangers:?}");
    stage.strangers.push(strangers[0].id.clone());
    gone(stage).await?;

    let driver = stage.driver().await?;
    driver.kill("web", KillOptions::default()).await?;
    ensure!(driver.stop("web", grace(0)).await?.phase == Phase::Gone, "stop brought it back");
    ensure!(driver.gc(GcOptions::default()).await?.is_empty(), "gc found something of its own");
    driver.recover("web", RecoverOptions::default()).await?;
    ensure!(
        stage.running("web", 2).await?.main()? != strangers[0].id,
        "it took the stranger's for its own"
    );
    driver.delete("web", DeleteOptions::default().volumes(true)).await?;
    driver.gc(GcOptions::default()).await?;
    ensure!(stage.harness.containers().await? == strangers, "the stranger's container was touched");
    Ok(())
}

pub(super) async fn delete_unreachable(stage: &mut Stage) -> Result<()> {
    let web = stage.web().await?;
    let driver = stage.driver().await?;
    driver.stop("web", grace(30_000)).await?;
    stage.inject(Fault::StopDaemon).await?;
    let error = driver
        .delete("web", DeleteOptions::default())
        .await
        .err()
        .context("delete claimed success")?;
    ensure!(
        error.kind() == ErrorKind::Unreachable && error.is_retryable(),
        "delete gave {error:?}"
    );
    let status = driver.status("web").await?;
    ensure!(
        (&status.id, status.phase) == (&web.id, Phase::Unknown),
        "the record is lost: {status:#?}"
    );
    ensure!(status.last_known.is_some_and(|known| known.phase == Phase::Stopped), "{status:#?}");
    stage.inject(Fault::StartDaemon).await?;
    ensure!(
        driver.delete("web", DeleteOptions::default()).await?.is_some(),
        "a later delete found nothing"
    );
    Ok(())
}

pub(super) async fn recover_gone(stage: &mut Stage) -> Result<()> {
    let web = run_marked(stage).await?;
    stage.inject(Fault::Remove(web.main()?)).await?;
    gone(stage).await?;
    stage.driver().await?.recover("web", RecoverOptions::default()).await?;
    ensure!(stage.running("web", 2).await?.id == web.id, "the sandbox's id changed");
    ensure!(stage.has_mark("web", "/work/mark").await?, "the volume is lost");
    Ok(())
}

pub(super) async fn volumes(stage: &mut Stage) -> Result<()> {
    run_marked(stage).await?;
    let driver = stage.driver().await?;
    driver.delete("web", DeleteOptions::default()).await?;

    let read_only = stage.puppet("graceful").volume(stage.volume("/work").read_only(true));
    stage.run(SandboxSpec::new("reader", read_only)).await?;
    ensure!(stage.has_mark("reader", "/work/mark").await?, "delete removed a volume unasked");
    ensure!(
        stage.mark("reader", "/work/other").await.is_err(),
        "a read-only volume can be written"
    );

    driver.create(with_volume(stage, "graceful")).await?;
    driver.delete("web", DeleteOptions::default().volumes(true)).await?;
    ensure!(
        stage.has_mark("reader", "/work/mark").await?,
        "delete removed a volume that is in use"
    );

    driver.delete("reader", DeleteOptions::default().volumes(true)).await?;
    stage.run(with_volume(stage, "graceful")).await?;
    ensure!(
        !stage.has_mark("web", "/work/mark").await?,
        "delete kept a volume that it was asked to remove"
    );
    Ok(())
}

async fn lose_state(stage: &mut Stage) -> Result<()> {
    stage.setup.owner = Some(stage.driver().await?.info().await?.owner);
    stage.close().await?;
    // Revisions start over with the state, so the recording does too.
    stage.setup.state += 1;
    stage.tape = crate::tape::Tape::new();
    Ok(())
}

pub(super) async fn adopt_probes(stage: &mut Stage) -> Result<()> {
    stage.require(Capability::Exec).await?;
    let probe =
        Probe::exec([puppet::PATH, "write", "/probed", "hunter2"]).timeout(crate::time::patience());
    let spec = SandboxSpec::new("web", stage.puppet("graceful").readiness(probe));
    stage.run(spec.clone()).await?;
    for found in stage.harness.containers().await? {
        let labels: String = found.labels.into_values().collect();
        ensure!(!labels.contains("hunter2"), "the labels hold a probe's command");
    }
    lose_state(stage).await?;
    let driver = stage.driver().await?;
    driver.adopt().await?;
    let adopted = driver.spec("web").await?;
    ensure!(adopted == spec, "the spec came back as {adopted:#?}");
    stage.running("web", 1).await.map(drop)
}

pub(super) async fn adopt(stage: &mut Stage) -> Result<()> {
    let side = stage.puppet("graceful").name("side").env("TOKEN", "a secret=1").init(true);
    let spec = stage.anchored("web", NET_AND_IPC).container(side).label("team", "a \"b\"");
    let web = stage.run(spec.clone()).await?;
    let idle = stage.driver().await?.create(stage.spec("idle", "graceful")).await?;
    for found in stage.harness.containers().await? {
        ensure!(
            !found.labels.values().any(|value| value.contains("a secret")),
            "a label holds an env value"
        );
    }
    lose_state(stage).await?;
    let driver = stage.driver().await?;
    ensure!(
        driver.gc(GcOptions::default()).await?.is_empty(),
        "gc took sandboxes that await adoption"
    );
    let adopted = driver.adopt().await?;
    let found: Vec<_> =
        adopted.iter().map(|status| (&status.id, status.phase, status.desired)).collect();
    let expected =
        [(&idle.id, Phase::Created, Desired::Stopped), (&web.id, Phase::Running, Desired::Running)];
    ensure!(found == expected, "adopt gave {adopted:#?}");
    ensure!(
        driver.spec("web").await? == spec,
        "the spec came back as {:#?}",
        driver.spec("web").await?
    );
    ensure!(driver.adopt().await?.is_empty(), "adopt is not idempotent");
    driver.restart("web", grace(30_000)).await?;
    ensure!(stage.running("web", 2).await?.main()? == web.main()?, "it runs another container");
    Ok(())
}
