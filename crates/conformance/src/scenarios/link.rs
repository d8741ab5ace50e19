//! Faults between the driver and its runtime.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{Error, Phase, Status};

use super::grace;
use super::lifecycle::WAIT_STATUS;
use crate::puppet::Act;
use crate::stage::Stage;
use crate::{Fault, LinkFault};

pub(super) async fn stop_late_snapshot(stage: &mut Stage) -> Result<()> {
    stage.setup.faulty_link = true;
    stage.web().await?;
    let marker = stage.run(stage.spec("marker", "graceful")).await?;
    stage.link(LinkFault::StallEvents).await?;
    let stopped = stage.driver().await?.stop("web", grace(30_000)).await?;
    stage.link(LinkFault::None).await?;
    // Only an event tells of this restart, and it comes after those that were held.
    stage.tell(&marker.main()?, Act::Exit(0)).await?;
    stage.exited("marker", &["exited"]).await?;
    stage.inject(Fault::Start(marker.main()?)).await?;
    stage.running("marker", 2).await?;
    for _ in 0..2 {
        let status = stage.driver().await?.status("web").await?;
        ensure!(
            status.phase == Phase::Stopped && status.exit == stopped.exit,
            "a late report gave {status:#?}"
        );
        stage.close().await?;
    }
    stage.ended("web", 1, &["requested"]).await.map(drop)
}

pub(super) async fn events_cut(stage: &mut Stage) -> Result<()> {
    without_events(stage, LinkFault::CutEvents).await
}

pub(super) async fn events_stalled(stage: &mut Stage) -> Result<()> {
    without_events(stage, LinkFault::StallEvents).await
}

async fn without_events(stage: &mut Stage, fault: LinkFault) -> Result<()> {
    stage.setup.faulty_link = true;
    stage.setup.relist_interval = Some(Duration::from_millis(500));
    let web = stage.web().await?;
    stage.link(fault.clone()).await?;
    stage.inject(Fault::KillTask(web.main()?)).await?;
    // Without the runtime's events, nothing rules out that another client asked for it.
    stage.exited("web", &["signaled", "unknown"]).await?;
    stage.link(LinkFault::None).await?;
    let causes = stage.given("signaled", WAIT_STATUS);
    let explained = |status: &Status| {
        status.exit.as_ref().is_some_and(|exit| causes.contains(&exit.cause.as_str()))
    };
    stage.shows("web", "explained by the late evidence", explained).await?;

    stage.link(fault).await?;
    stage.inject(Fault::Start(web.main()?)).await?;
    stage.running("web", 2).await?;
    stage.link(LinkFault::None).await
}

fn is_alive_or_unknown(status: &Status) -> bool {
    matches!(status.phase, Phase::Created | Phase::Running | Phase::Unknown)
        && status.exit.is_none()
}

pub(super) async fn inspect_hangs(stage: &mut Stage) -> Result<()> {
    stage.setup.faulty_link = true;
    let (stuck, web) = (stage.run(stage.spec("stuck", "graceful")).await?, stage.web().await?);
    stage.link(LinkFault::HoldReplies(stuck.main()?)).await?;
    let driver = stage.driver().await?;
    let others = async {
        stage.tell(&web.main()?, Act::Exit(7)).await?;
        stage.exited("web", &["exited"]).await?;
        anyhow::Ok(driver.start("web").await?)
    };
    // A driver need not ask the runtime for a status, but must before it acts.
    let asked = async {
        let again = driver.start("stuck").await;
        ensure!(again.as_ref().map_or_else(Error::is_retryable, |status| status.run == 1));
        anyhow::Ok(driver.list().await?)
    };
    let (listed, started) = tokio::join!(asked, others);
    ensure!(listed?.len() == 2 && started?.ready, "one stuck container affected another");
    stage.link(LinkFault::None).await?;
    stage
        .shows("stuck", "in touch again", |status| status.ready && status.conditions.is_empty())
        .await?;
    stage.never("web", "unknown", |status| status.phase == Phase::Unknown)?;
    stage.never("stuck", "ended", |status| !is_alive_or_unknown(status))
}

pub(super) async fn strange_reply(stage: &mut Stage) -> Result<()> {
    stage.setup.faulty_link = true;
    let odd = stage.run(stage.spec("odd", "graceful")).await?;
    stage.web().await?;
    for fault in [LinkFault::UnknownState, LinkFault::NullState] {
        stage.link(fault(odd.main()?)).await?;
        // A driver that has just opened cannot answer from memory.
        stage.close().await?;
        let listed = stage.driver().await?.list().await?;
        let [first, second] = &listed[..] else { anyhow::bail!("list gave {listed:#?}") };
        ensure!(
            !first.conditions.is_empty(),
            "the strange reply was taken at its word: {first:#?}"
        );
        ensure!(
            second.ready && second.conditions.is_empty(),
            "another sandbox is affected: {second:#?}"
        );
        stage.link(LinkFault::None).await?;
        ensure!(stage.driver().await?.status("odd").await?.ready, "it did not come back");
    }
    stage.never("odd", "ended", |status| !is_alive_or_unknown(status))
}
