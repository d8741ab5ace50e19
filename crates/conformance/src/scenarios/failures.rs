//! Calls that cannot succeed, and failures that must explain themselves.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    AnchorSpec, Capability, ConditionKind, ErrorKind, ImageInfo, Mount, Namespace, Phase, Probe,
    PullOptions, RecoverOptions, Remedy, ReplaceOptions, SandboxSpec, Status,
};

use super::common::grace;
use crate::fixture::{Fixture, refused, shell};
use crate::time::wait_timeout;
use crate::{Access, Fault, PushedImage, puppet};

fn says(status: &Status, kind: ConditionKind, words: &str) -> bool {
    status.conditions.iter().any(|found| found.kind == kind && found.message.contains(words))
}

pub(super) async fn restart_refused(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    fixture.assume(Capability::SynchronousStart).await?;
    fixture.assume(Capability::Anchors).await?;
    fixture.require(Capability::Volumes).await?;
    let source = host.write("vanishing", "")?;
    let main = fixture.idle().volume(Mount::bind(&source, "/data"));
    let web = fixture.launch(fixture.pod("web", main, fixture.idle())).await?;
    let driver = fixture.driver().await?;
    std::fs::remove_file(&source)?;
    refused(driver.restart("web", grace(0)).await, ErrorKind::InvalidInput, "vanishing")?;
    fixture.inject(Fault::KillTask(web.container("side")?)).await?;
    fixture.wait_phase("web", Phase::Degraded).await?;
    let recovered = driver.recover("web", RecoverOptions::default()).await;
    ensure!(recovered.as_ref().is_err_and(|error| !error.is_outcome_unknown()), "{recovered:?}");
    refused(recovered, ErrorKind::InvalidInput, "vanishing")?;
    let status = driver.status("web").await?;
    ensure!(status.run == 1 && status.containers[0].pid == web.containers[0].pid, "{status:#?}");
    ensure!(fixture.harness.containers().await?.len() == 3, "the refusal left a container");

    host.write("vanishing", "")?;
    ensure!(driver.recover("web", RecoverOptions::default()).await?.ready, "it is not back");
    Ok(())
}

pub(super) async fn program_removed(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.assume(Capability::SynchronousStart).await?;
    fixture.assume(Capability::PersistentRoot).await?;
    fixture.require(Capability::Volumes).await?;
    let main = fixture.script("exec sleep 86400").volume(fixture.volume("/work"));
    fixture.launch(SandboxSpec::new("web", main)).await?;
    fixture.sh("web", "echo kept >/work/mark; rm /bin/sh").await?;
    let driver = fixture.driver().await?;
    let error = driver.restart("web", grace(0)).await.err().context("restart claimed success")?;
    ensure!(error.kind() == ErrorKind::StartFailed && error.is_outcome_unknown(), "{error:?}");
    let status = driver.status("web").await?;
    ensure!(
        status.remedy == Remedy::Recover && says(&status, ConditionKind::StartFailed, "sh"),
        "{status:#?}"
    );

    let status = driver.recover("web", RecoverOptions::default()).await?;
    ensure!(status.ready && status.conditions.is_empty(), "recover gave {status:#?}");
    fixture.check_container_count(1, "the old container is still there").await?;
    fixture.check_inside("web", &[("cat /work/mark", "kept")]).await?;

    fixture.launch(SandboxSpec::new("named", fixture.idle().user("app"))).await?;
    fixture.output("named", shell("rm /etc/passwd").user("0")).await?;
    ensure!(driver.restart("named", grace(0)).await.is_err(), "it runs without its user");
    let status = driver.recover("named", RecoverOptions::default()).await?;
    ensure!(status.ready, "recover gave {status:#?}");
    Ok(())
}

pub(super) async fn probe_answer(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let script = r"[ -e /repaired ] && exit; seq 9999; printf '\033[2Jdb is down\n'; exit 7";
    let probe = Probe::exec(["sh", "-c", script])
        .period(Duration::from_millis(300))
        .timeout(wait_timeout());
    fixture.launch(SandboxSpec::new("ready", fixture.idle().readiness(probe.clone()))).await?;
    let answers = |kind| {
        move |status: &Status| says(status, kind, "db is down") && says(status, kind, "exited 7")
    };
    let status = fixture
        .wait_for("ready", "unready with its reason", answers(ConditionKind::ReadinessFailed))
        .await?;
    ensure!(status.phase == Phase::Running && !status.ready, "{status:#?}");
    let message = &status.conditions[0].message;
    ensure!(message.len() < 4096 && !message.contains(char::is_control), "it says {message:?}");
    let recovered = fixture.recover("ready").await?;
    ensure!(recovered.run == 1, "recover took failed readiness for a fault");
    fixture.sh("ready", "touch /repaired").await?;
    fixture
        .wait_for("ready", "ready", |status| status.ready && status.conditions.is_empty())
        .await?;

    fixture.launch(SandboxSpec::new("alive", fixture.idle().liveness(probe))).await?;
    fixture
        .wait_for("alive", "degraded with its reason", answers(ConditionKind::LivenessFailed))
        .await?;
    Ok(())
}

pub(super) async fn replace_output(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.assume(Capability::Replace).await?;
    fixture.require(Capability::Logs).await?;
    fixture.launch(SandboxSpec::new("web", fixture.idle())).await?;
    let broken = SandboxSpec::new("web", fixture.script("seq 500; echo no such table; exit 3"));
    let replaced = fixture.driver().await?.replace(broken, ReplaceOptions::default()).await;
    refused(replaced.clone(), ErrorKind::StartFailed, "code 3")?;
    refused(replaced, ErrorKind::StartFailed, "no such table")?;
    fixture.wait_for("web", "back", |status| status.ready && status.run == 3).await?;

    fixture.close_if_shared().await?;
    let driver = fixture.driver().await?;
    let rollback = driver.status("web").await?.rollback.context("the rollback is not shown")?;
    let last = rollback.output.last().map(String::as_str);
    ensure!(rollback.reason.contains("code 3") && last == Some("no such table"), "{rollback:#?}");
    fixture.wait_exit("web", 2, &["exited"]).await?;
    let status =
        driver.replace(SandboxSpec::new("web", fixture.idle()), ReplaceOptions::default()).await?;
    ensure!(status.rollback.is_none(), "a replace that worked shows a rollback");
    Ok(())
}

/// Pushes an image that runs the puppet with these arguments.
async fn push(fixture: &mut Fixture, arguments: &[&str]) -> Result<PushedImage> {
    fixture.host().await?;
    fixture.require(Capability::Images).await?;
    let mut config = ImageInfo::default();
    config.command =
        [puppet::PATH].iter().chain(arguments).map(|word| (*word).to_owned()).collect();
    config.env.insert("PATH".into(), "/bin".into());
    fixture.harness.push_image("web", &config, Access::Open).await
}

pub(super) async fn image_pinned(fixture: &mut Fixture) -> Result<()> {
    let old = push(fixture, &["hang"]).await?;
    fixture.assume(Capability::Anchors).await?;
    let mut main = fixture.idle();
    main.image.clone_from(&old.name);
    let anchor = AnchorSpec::default().image(fixture.harness.image());
    let web = fixture.launch(SandboxSpec::new("web", main).anchor(anchor)).await?;
    let names: Vec<_> = web.containers.iter().map(|found| found.image.as_deref()).collect();
    ensure!(names == [Some(&*old.name), Some(fixture.harness.image())], "the images are {names:?}");

    let (new, driver) = (push(fixture, &["hang"]).await?, fixture.driver().await?);
    ensure!(
        driver.pull_image(&old.name, PullOptions::default()).await?.id == new.id,
        "the tag did not move"
    );
    fixture.inject(Fault::Remove(web.main()?)).await?;
    fixture.wait_any_exit("web", 1).await?;
    fixture.wait_phase("web", Phase::Gone).await?;
    let status = fixture.recover("web").await?;
    let main = &status.containers[0];
    ensure!(
        (&main.image, &main.image_id) == (&Some(old.name), &Some(old.id)),
        "recover gave {main:#?}"
    );
    fixture.check_inside("web", &[(&format!("cat {}", PushedImage::STAMP), &old.stamp)]).await
}

pub(super) async fn anchor_exits(fixture: &mut Fixture) -> Result<()> {
    let brief = push(fixture, &["exit", "0"]).await?;
    fixture.assume(Capability::Anchors).await?;
    let anchor = AnchorSpec::default().image(&brief.name).share([Namespace::Net, Namespace::Ipc]);
    let spec = SandboxSpec::new("web", fixture.idle()).anchor(anchor);
    let words = format!("{} exited", brief.name);
    // The workload may join the anchor before that exits.
    match fixture.try_run(spec).await {
        Ok(_) => {
            let named = |status: &Status| says(status, ConditionKind::AnchorDead, &words);
            fixture.wait_for("web", "degraded by its anchor's image", named).await.map(drop)
        }
        failed => refused(failed, ErrorKind::StartFailed, &words),
    }
}
