//! Which containers and volumes are the driver's, and what it may do to them.

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, DeleteOptions, Desired, ErrorKind, GcOptions, KillOptions, Leftover, Phase,
    Presence, Probe, SandboxSpec,
};

use super::common::{NET_AND_IPC, grace};
use crate::fixture::{Fixture, Live};
use crate::{Fault, puppet};

/// The sandbox `web`, with a volume at `/work`.
pub(super) fn with_volume(fixture: &Fixture, arguments: &str) -> SandboxSpec {
    SandboxSpec::new("web", fixture.puppet(arguments).volume(fixture.volume("/work")))
}

/// Runs it, and marks both the volume and the container's own files.
pub(super) async fn run_marked(fixture: &mut Fixture) -> Result<Live> {
    fixture.require(Capability::Volumes).await?;
    let web = fixture.run(with_volume(fixture, "graceful")).await?;
    fixture.write_marker("web", "/work/mark").await?;
    fixture.write_marker("web", "/mark").await?;
    Ok(web)
}

async fn gone(fixture: &mut Fixture) -> Result<()> {
    let mut causes = fixture.external_causes(Capability::StopRecords, "signaled");
    if !fixture.has(Capability::StopRecords) {
        // Some runtimes begin a forced remove with SIGTERM.
        causes.push("exited");
    }
    fixture.wait_exit("web", 1, &causes).await?;
    let status = fixture.wait_phase("web", Phase::Gone).await?;
    ensure!(
        status.exit.is_some() && status.containers[0].presence == Presence::Absent,
        "{status:#?}"
    );
    Ok(())
}

/// What `gc` finds, in a scenario that is about something else.
async fn gc(fixture: &mut Fixture) -> Result<Vec<Leftover>> {
    if !fixture.declares(Capability::Gc).await? {
        return Ok(Vec::new());
    }
    Ok(fixture.driver().await?.gc(GcOptions::default()).await?)
}

pub(super) async fn removed_external(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::Remove(web.main()?)).await?;
    gone(fixture).await
}

pub(super) async fn impostor(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    fixture.inject(Fault::Impostor(web.main()?)).await?;
    let strangers = fixture.harness.containers().await?;
    ensure!(strangers.len() == 1 && strangers[0].alive, "the harness made {strangers:?}");
    fixture.strangers.push(strangers[0].id.clone());
    gone(fixture).await?;

    let driver = fixture.driver().await?;
    driver.kill("web", KillOptions::default()).await?;
    ensure!(driver.stop("web", grace(0)).await?.phase == Phase::Gone, "stop brought it back");
    ensure!(gc(fixture).await?.is_empty(), "gc found something of its own");
    fixture.recover("web").await?;
    ensure!(
        fixture.wait_ready("web", 2).await?.main()? != strangers[0].id,
        "it took the stranger's for its own"
    );
    driver.delete("web", DeleteOptions::default().volumes(true)).await?;
    gc(fixture).await?;
    ensure!(
        fixture.harness.containers().await? == strangers,
        "the stranger's container was touched"
    );
    Ok(())
}

pub(super) async fn delete_unreachable(fixture: &mut Fixture) -> Result<()> {
    let web = fixture.web().await?;
    let driver = fixture.driver().await?;
    driver.stop("web", grace(30_000)).await?;
    fixture.inject(Fault::StopDaemon).await?;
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
    fixture.inject(Fault::StartDaemon).await?;
    ensure!(
        driver.delete("web", DeleteOptions::default()).await?.is_some(),
        "a later delete found nothing"
    );
    Ok(())
}

pub(super) async fn recover_gone(fixture: &mut Fixture) -> Result<()> {
    let web = run_marked(fixture).await?;
    fixture.inject(Fault::Remove(web.main()?)).await?;
    gone(fixture).await?;
    fixture.recover("web").await?;
    ensure!(fixture.wait_ready("web", 2).await?.id == web.id, "the sandbox's id changed");
    ensure!(fixture.has_marker("web", "/work/mark").await?, "the volume is lost");
    Ok(())
}

pub(super) async fn volumes(fixture: &mut Fixture) -> Result<()> {
    run_marked(fixture).await?;
    let driver = fixture.driver().await?;
    driver.delete("web", DeleteOptions::default()).await?;

    let read_only = fixture.puppet("graceful").volume(fixture.volume("/work").read_only(true));
    fixture.run(SandboxSpec::new("reader", read_only)).await?;
    ensure!(fixture.has_marker("reader", "/work/mark").await?, "delete removed a volume unasked");
    ensure!(
        fixture.write_marker("reader", "/work/other").await.is_err(),
        "a read-only volume can be written"
    );

    driver.create(with_volume(fixture, "graceful")).await?;
    driver.delete("web", DeleteOptions::default().volumes(true)).await?;
    ensure!(
        fixture.has_marker("reader", "/work/mark").await?,
        "delete removed a volume that is in use"
    );

    driver.delete("reader", DeleteOptions::default().volumes(true)).await?;
    fixture.run(with_volume(fixture, "graceful")).await?;
    ensure!(
        !fixture.has_marker("web", "/work/mark").await?,
        "delete kept a volume that it was asked to remove"
    );
    Ok(())
}

async fn lose_state(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.owner = Some(fixture.driver().await?.info().await?.owner);
    fixture.drop_driver().await?;
    // Revisions start over with the state, so the recording does too.
    fixture.setup.state += 1;
    fixture.recorder = crate::recorder::Recorder::new();
    Ok(())
}

pub(super) async fn adopt_probes(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Adopt).await?;
    fixture.require(Capability::Exec).await?;
    let probe = Probe::exec([puppet::PATH, "write", "/probed", "hunter2"])
        .timeout(crate::time::wait_timeout());
    let spec = SandboxSpec::new("web", fixture.puppet("graceful").readiness(probe));
    fixture.run(spec.clone()).await?;
    for found in fixture.harness.containers().await? {
        let labels: String = found.labels.into_values().collect();
        ensure!(!labels.contains("hunter2"), "the labels hold a probe's command");
    }
    lose_state(fixture).await?;
    let driver = fixture.driver().await?;
    driver.adopt().await?;
    let adopted = driver.spec("web").await?;
    ensure!(adopted == spec, "the spec came back as {adopted:#?}");
    fixture.wait_ready("web", 1).await.map(drop)
}

pub(super) async fn adopt(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Adopt).await?;
    let side = fixture.puppet("graceful").name("side").env("TOKEN", "a secret=1").init(true);
    let spec = fixture.anchored("web", NET_AND_IPC).container(side).label("team", "a \"b\"");
    let web = fixture.run(spec.clone()).await?;
    let idle = fixture.driver().await?.create(fixture.spec("idle", "graceful")).await?;
    for found in fixture.harness.containers().await? {
        ensure!(
            !found.labels.values().any(|value| value.contains("a secret")),
            "a label holds an env value"
        );
    }
    lose_state(fixture).await?;
    let driver = fixture.driver().await?;
    ensure!(gc(fixture).await?.is_empty(), "gc took sandboxes that await adoption");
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
    fixture.restart("web", grace(30_000)).await?;
    fixture.wait_rerun(&web, 2).await.map(drop)
}
