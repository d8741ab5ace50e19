//! Replace, with everything that can go wrong in it.

use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, ErrorKind, Event, Phase, PullPolicy, ReplaceOptions, SandboxSpec, Status,
};
use tokio::sync::oneshot;

use super::common::never_two_alive;
use super::identity::{run_marked, with_volume};
use crate::fixture::{Fixture, Live};
use crate::time::wait_timeout;
use crate::{Harness, LinkFault};

const POLL: Duration = Duration::from_millis(10);

fn version(fixture: &Fixture, number: usize) -> SandboxSpec {
    with_volume(fixture, "graceful").label("version", number.to_string())
}

async fn settled(fixture: &mut Fixture, status: &Status) -> Result<Live> {
    fixture.wait_ready("web", status.run).await
}

pub(super) async fn healthy(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Replace).await?;
    let old = run_marked(fixture).await?;
    let driver = fixture.driver().await?;
    let replaced = tokio::select! {
        replaced = driver.replace(version(fixture, 2), ReplaceOptions::default()) => replaced?,
        Err(error) = never_two_alive(&*fixture.harness) => return Err(error),
    };
    let new = settled(fixture, &replaced).await?;
    ensure!(
        (&new.id, new.run) == (&old.id, 2) && new.main()? != old.main()?,
        "replace gave {replaced:#?}"
    );
    ensure!(driver.spec("web").await? == version(fixture, 2), "the spec is still the old one");
    ensure!(fixture.has_marker("web", "/work/mark").await?, "the volume is lost");
    ensure!(!fixture.has_marker("web", "/mark").await?, "it still runs the old files");
    fixture.check_container_count(1, "the old container is still there").await?;
    ensure!(
        !fixture.recorder.events().iter().any(|event| matches!(event, Event::Deleted(_))),
        "it was shown as deleted"
    );
    fixture.ensure_never("web", "broken", |status| {
        matches!(status.phase, Phase::Gone | Phase::Exited | Phase::Degraded)
    })
}

pub(super) async fn rollback(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Replace).await?;
    let old = run_marked(fixture).await?;
    let driver = fixture.driver().await?;
    let (mut missing, mut broken) = (version(fixture, 2), version(fixture, 2));
    missing.containers[0].image = "localhost/no-such-image:1".to_owned();
    missing.pull = PullPolicy::Never;
    broken.containers[0].command = Some(vec!["/no/such/program".to_owned()]);
    let brief = with_volume(fixture, "exit 7");
    let failures = [
        (missing, ErrorKind::ImageNotFound, 1),
        (broken, ErrorKind::StartFailed, 2),
        (brief, ErrorKind::StartFailed, 4),
    ];
    // Any other driver finds a failure only by trying, which may take a run.
    let counts_exactly = fixture.has(Capability::SynchronousStart);
    for (spec, kind, run) in failures {
        let error = driver
            .replace(spec, ReplaceOptions::default())
            .await
            .err()
            .context("replace claimed success")?;
        ensure!(error.kind() == kind, "expected {kind}, and got {error:?}");
        let back = if counts_exactly {
            fixture.wait_ready("web", run).await?
        } else {
            let now = driver.status("web").await?;
            let is_back = |status: &Status| status.revision >= now.revision && status.ready;
            let back = fixture.wait_for("web", "ready again", is_back).await?;
            settled(fixture, &back).await?
        };
        let is_old = back.main()? == old.main()?;
        ensure!(
            is_old || !fixture.has(Capability::PersistentRoot),
            "the old container is not back"
        );
        ensure!(fixture.has_marker("web", "/work/mark").await?, "the volume is lost");
        fixture.check_root_kept("web").await?;
        fixture.check_container_count(1, "the new container is still there").await?;
    }
    ensure!(
        driver.spec("web").await? == with_volume(fixture, "graceful"),
        "the failed spec was kept"
    );
    if counts_exactly {
        return fixture.wait_exit("web", 3, &["exited"]).await.map(drop);
    }
    let history = driver.history("web").await?;
    ensure!(history.iter().any(|exit| exit.code == Some(7)), "the history is {history:#?}");
    history.iter().for_each(|exit| fixture.allow_any_exit(&old.id, exit.run));
    Ok(())
}

/// The fewest calls that change something in a replace. Only a driver that keeps its containers
/// must create the new, stop the old, start the new and remove the old.
fn fewest_steps(fixture: &Fixture) -> usize {
    if fixture.has(Capability::PersistentRoot) { 4 } else { 1 }
}

async fn held(harness: &dyn Harness) {
    while !harness.is_holding() {
        tokio::time::sleep(POLL).await;
    }
}

pub(super) async fn interrupted(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.faulty_link = true;
    fixture.assume(Capability::Replace).await?;
    fixture.assume(Capability::SharedState).await?;
    let first = run_marked(fixture).await?;
    for skip in 0.. {
        fixture.link(LinkFault::HoldChange { skip, applied: true }).await?;
        let driver = fixture.driver().await?;
        let finished = tokio::select! {
            replaced = driver.replace(version(fixture, skip), ReplaceOptions::default()) => Some(replaced?),
            () = held(&*fixture.harness) => None,
        };
        drop(driver);
        fixture.close().await?;
        fixture.link(LinkFault::None).await?;

        let recovered = fixture.recover("web").await?;
        let web =
            settled(fixture, &recovered).await.with_context(|| format!("after step {skip}"))?;
        ensure!(
            web.id == first.id && fixture.has_marker("web", "/work/mark").await?,
            "step {skip} lost the sandbox"
        );
        fixture.check_container_count(1, &format!("step {skip} left two containers")).await?;
        if finished.is_some() {
            let least = fewest_steps(fixture);
            ensure!(
                skip >= least,
                "a replace has at least {least} steps, and {skip} were interrupted"
            );
            break;
        }
    }
    Ok(())
}

pub(super) async fn contended(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Replace).await?;
    fixture.assume(Capability::SharedState).await?;
    run_marked(fixture).await?;
    let driver = fixture.driver().await?;
    let options = ReplaceOptions::default;
    let (a, b) = tokio::join!(
        driver.replace(version(fixture, 1), options()),
        driver.replace(version(fixture, 2), options())
    );
    ensure!(a?.run.max(b?.run) == 3, "two replaces at once did not take turns");

    // The frozen process's call is held on its way: first an early one, then ever later ones.
    for skip in 0..fewest_steps(fixture) {
        fixture.link(LinkFault::HoldChange { skip, applied: false }).await?;
        let mut loser = Replacer::start(fixture, version(fixture, 100 + skip));
        tokio::time::timeout(wait_timeout(), held(&*fixture.harness))
            .await
            .context("the first replace never got that far")?;
        let frozen = loser.freeze().await?;
        let won = driver.replace(version(fixture, skip), options()).await?;
        fixture.link(LinkFault::None).await?;
        drop(frozen);

        let lost = tokio::time::timeout(wait_timeout(), loser.result).await??;
        ensure!(lost.is_err(), "the replace that lost its lease claimed success");
        let status = driver.status("web").await?;
        ensure!(status.ready && status.labels == won.labels, "the loser had its way: {status:#?}");
        ensure!(status.containers[0].id == won.containers[0].id, "the winner's container is gone");
        fixture.check_container_count(1, "a late call was not repaired").await?;
        settled(fixture, &status).await?;
    }
    ensure!(fixture.has_marker("web", "/work/mark").await?, "the volume is lost");
    let status = driver.status("web").await?;
    fixture.only_containers_of(&status).await
}

/// A second driver that is replacing the sandbox. It has a runtime of its own, on one thread, so
/// that it can be frozen as a process can.
struct Replacer {
    runtime: oneshot::Receiver<tokio::runtime::Handle>,
    result: oneshot::Receiver<Result<Status>>,
}

impl Replacer {
    fn start(fixture: &Fixture, spec: SandboxSpec) -> Self {
        let (harness, mut setup) = (fixture.harness.clone(), fixture.setup.clone());
        (setup.faulty_link, setup.lease_ttl) = (true, Some(Duration::from_secs(1)));
        setup.on_this_runtime = true;
        let ((send_runtime, runtime), (send_result, result)) =
            (oneshot::channel(), oneshot::channel());
        let replace = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let _ = send_runtime.send(runtime.handle().clone());
            runtime.block_on(async {
                Ok(harness.open(&setup).await?.replace(spec, ReplaceOptions::default()).await?)
            })
        };
        std::thread::spawn(move || send_result.send(replace()).is_ok());
        Self { runtime, result }
    }

    /// Freezes the driver until the returned sender is dropped.
    async fn freeze(&mut self) -> Result<mpsc::Sender<()>> {
        let ((thaw, thawed), (send_frozen, frozen)) = (mpsc::channel(), oneshot::channel());
        (&mut self.runtime)
            .await?
            .spawn(async move { send_frozen.send(()).map(|()| thawed.recv()) });
        frozen.await?;
        Ok(thaw)
    }
}
