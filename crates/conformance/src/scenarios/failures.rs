//! Calls that cannot succeed, and failures that must explain themselves.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    AnchorSpec, Capability, ConditionKind, ErrorKind, ImageInfo, Mount, Namespace, Phase, Probe,
    PullOptions, RecoverOptions, Remedy, ReplaceOptions, SandboxDriverExt, SandboxSpec, Status,
};

use super::grace;
use crate::inside::{refused, shell};
use crate::stage::Stage;
use crate::time::patience;
use crate::{Access, Fault, PushedImage, puppet};

fn says(status: &Status, kind: ConditionKind, words: &str) -> bool {
    status.conditions.iter().any(|found| found.kind == kind && found.message.contains(words))
}

pub(super) async fn restart_refused(stage: &mut Stage) -> Result<()> {
    let host = stage.host().await?;
    stage.require(Capability::Volumes).await?;
    let source = host.write("vanishing", "")?;
    let main = stage.idle().volume(Mount::bind(&source, "/data"));
    let web = stage.launch(stage.pod("web", main, stage.idle())).await?;
    let driver = stage.driver().await?;
    std::fs::remove_file(&source)?;
    refused(driver.restart("web", grace(0)).await, ErrorKind::InvalidInput, "vanishing")?;
    stage.inject(Fault::KillTask(web.container("side")?)).await?;
    stage.phase("web", Phase::Degraded).await?;
    let recovered = driver.recover("web", RecoverOptions::default()).await;
    ensure!(recovered.as_ref().is_err_and(|error| !error.is_outcome_unknown()), "{recovered:?}");
    refused(recovered, ErrorKind::InvalidInput, "vanishing")?;
    let status = driver.status("web").await?;
    ensure!(status.run == 1 && status.containers[0].pid == web.containers[0].pid, "{status:#?}");
    ensure!(stage.harness.containers().await?.len() == 3, "the refusal left a container");

    host.write("vanishing", "")?;
    ensure!(driver.recover("web", RecoverOptions::default()).await?.ready, "it is not back");
    Ok(())
}

pub(super) async fn program_removed(stage: &mut Stage) -> Result<()> {
    stage.host().await?;
    stage.require(Capability::Volumes).await?;
    let main = stage.script("exec sleep 86400").volume(stage.volume("/work"));
    stage.launch(SandboxSpec::new("web", main)).await?;
    stage.sh("web", "echo kept >/work/mark; rm /bin/sh").await?;
    let driver = stage.driver().await?;
    let error = driver.restart("web", grace(0)).await.err().context("restart claimed success")?;
    ensure!(error.kind() == ErrorKind::StartFailed && error.is_outcome_unknown(), "{error:?}");
    let status = driver.status("web").await?;
    ensure!(
        status.remedy == Remedy::Recover && says(&status, ConditionKind::StartFailed, "sh"),
        "{status:#?}"
    );

    let status = driver.recover("web", RecoverOptions::default()).await?;
    ensure!(status.ready && status.conditions.is_empty(), "recover gave {status:#?}");
    ensure!(stage.harness.containers().await?.len() == 1, "the old container is still there");
    stage.sees("web", &[("cat /work/mark", "kept")]).await?;

    stage.launch(SandboxSpec::new("named", stage.idle().user("app"))).await?;
    stage.output("named", shell("rm /etc/passwd").user("0")).await?;
    ensure!(driver.restart("named", grace(0)).await.is_err(), "it runs without its user");
    let status = driver.recover("named", RecoverOptions::default()).await?;
    ensure!(status.ready, "recover gave {status:#?}");
    Ok(())
}

pub(super) async fn probe_answer(stage: &mut Stage) -> Result<()> {
    stage.host().await?;
    let script = r"[ -e /mended ] && exit; seq 9999; printf '\033[2Jdb is down\n'; exit 7";
    let probe =
        Probe::exec(["sh", "-c", script]).period(Duration::from_millis(300)).timeout(patience());
    stage.launch(SandboxSpec::new("ready", stage.idle().readiness(probe.clone()))).await?;
    let answers = |kind| {
        move |status: &Status| says(status, kind, "db is down") && says(status, kind, "exited 7")
    };
    let status = stage
        .shows("ready", "unready with its reason", answers(ConditionKind::ReadinessFailed))
        .await?;
    ensure!(status.phase == Phase::Running && !status.ready, "{status:#?}");
    let message = &status.conditions[0].message;
    ensure!(message.len() < 4096 && !message.contains(char::is_control), "it says {message:?}");
    let recovered = stage.driver().await?.recover("ready", RecoverOptions::default()).await?;
    ensure!(recovered.run == 1, "recover took failed readiness for a fault");
    stage.sh("ready", "touch /mended").await?;
    stage.shows("ready", "ready", |status| status.ready && status.conditions.is_empty()).await?;

    stage.launch(SandboxSpec::new("alive", stage.idle().liveness(probe))).await?;
    stage
        .shows("alive", "degraded with its reason", answers(ConditionKind::LivenessFailed))
        .await?;
    Ok(())
}

pub(super) async fn replace_output(stage: &mut Stage) -> Result<()> {
    stage.host().await?;
    stage.require(Capability::Logs).await?;
    stage.launch(SandboxSpec::new("web", stage.idle())).await?;
    let broken = SandboxSpec::new("web", stage.script("seq 500; echo no such table; exit 3"));
    let replaced = stage.driver().await?.replace(broken, ReplaceOptions::default()).await;
    refused(replaced.clone(), ErrorKind::StartFailed, "code 3")?;
    refused(replaced, ErrorKind::StartFailed, "no such table")?;
    stage.shows("web", "back", |status| status.ready && status.run == 3).await?;

    stage.close().await?;
    let driver = stage.driver().await?;
    let rollback = driver.status("web").await?.rollback.context("the rollback is not shown")?;
    let last = rollback.output.last().map(String::as_str);
    ensure!(rollback.reason.contains("code 3") && last == Some("no such table"), "{rollback:#?}");
    stage.ended("web", 2, &["exited"]).await?;
    let status =
        driver.replace(SandboxSpec::new("web", stage.idle()), ReplaceOptions::default()).await?;
    ensure!(status.rollback.is_none(), "a replace that worked shows a rollback");
    Ok(())
}

/// Pushes an image that runs the puppet with these arguments.
async fn push(stage: &mut Stage, arguments: &[&str]) -> Result<PushedImage> {
    stage.host().await?;
    stage.require(Capability::Images).await?;
    let mut config = ImageInfo::default();
    config.command =
        [puppet::PATH].iter().chain(arguments).map(|word| (*word).to_owned()).collect();
    config.env.insert("PATH".into(), "/bin".into());
    stage.harness.push_image("web", &config, Access::Open).await
}

pub(super) async fn image_pinned(stage: &mut Stage) -> Result<()> {
    let old = push(stage, &["hang"]).await?;
    let mut main = stage.idle();
    main.image.clone_from(&old.name);
    let anchor = AnchorSpec::default().image(stage.harness.image());
    let web = stage.launch(SandboxSpec::new("web", main).anchor(anchor)).await?;
    let names: Vec<_> = web.containers.iter().map(|found| found.image.as_deref()).collect();
    ensure!(names == [Some(&*old.name), Some(stage.harness.image())], "the images are {names:?}");

    let (new, driver) = (push(stage, &["hang"]).await?, stage.driver().await?);
    ensure!(
        driver.pull_image(&old.name, PullOptions::default()).await?.id == new.id,
        "the tag did not move"
    );
    stage.inject(Fault::Remove(web.main()?)).await?;
    stage.over("web", 1).await?;
    stage.phase("web", Phase::Gone).await?;
    let status = driver.recover("web", RecoverOptions::default()).await?;
    let main = &status.containers[0];
    ensure!(
        (&main.image, &main.image_id) == (&Some(old.name), &Some(old.id)),
        "recover gave {main:#?}"
    );
    stage.sees("web", &[(&format!("cat {}", PushedImage::STAMP), &old.stamp)]).await
}

pub(super) async fn anchor_exits(stage: &mut Stage) -> Result<()> {
    let brief = push(stage, &["exit", "0"]).await?;
    let anchor = AnchorSpec::default().image(&brief.name).share([Namespace::Net, Namespace::Ipc]);
    let spec = SandboxSpec::new("web", stage.idle()).anchor(anchor);
    let words = format!("{} exited", brief.name);
    // The workload may join the anchor before that exits.
    match stage.driver().await?.run(spec).await {
        Ok(_) => {
            let named = |status: &Status| says(status, ConditionKind::AnchorDead, &words);
            stage.shows("web", "degraded by its anchor's image", named).await.map(drop)
        }
        failed => refused(failed, ErrorKind::StartFailed, &words),
    }
}
