//! Faults between the driver and its runtime.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{Capability, Error, Phase, Status};

use super::common::{WAIT_STATUS, grace};
use crate::fixture::Fixture;
use crate::puppet::Act;
use crate::{Fault, LinkFault};

pub(super) async fn stop_late_snapshot(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.faulty_link = true;
    fixture.web().await?;
    let marker = fixture.run(fixture.spec("marker", "graceful")).await?;
    fixture.link(LinkFault::StallEvents).await?;
    let stopped = fixture.driver().await?.stop("web", grace(30_000)).await?;
    fixture.link(LinkFault::None).await?;
    // Only an event tells of this restart, and it comes after those that were held.
    fixture.tell(&marker.main()?, Act::Exit(0)).await?;
    fixture.wait_exited("marker", &["exited"]).await?;
    if fixture.has(Capability::PersistentRoot) {
        fixture.inject(Fault::Start(marker.main()?)).await?;
        fixture.wait_ready("marker", 2).await?;
    }
    for _ in 0..2 {
        let status = fixture.driver().await?.status("web").await?;
        ensure!(
            status.phase == Phase::Stopped && status.exit == stopped.exit,
            "a late report gave {status:#?}"
        );
        fixture.close_if_shared().await?;
    }
    fixture.wait_exit("web", 1, &["requested"]).await.map(drop)
}

pub(super) async fn events_cut(fixture: &mut Fixture) -> Result<()> {
    without_events(fixture, LinkFault::CutEvents).await
}

pub(super) async fn events_stalled(fixture: &mut Fixture) -> Result<()> {
    without_events(fixture, LinkFault::StallEvents).await
}

async fn without_events(fixture: &mut Fixture, fault: LinkFault) -> Result<()> {
    fixture.setup.faulty_link = true;
    fixture.setup.relist_interval = Some(Duration::from_millis(500));
    let web = fixture.web().await?;
    fixture.link(fault.clone()).await?;
    fixture.inject(Fault::KillTask(web.main()?)).await?;
    // Without the runtime's events, nothing rules out that another client asked for it.
    fixture.wait_exited("web", &["signaled", "unknown"]).await?;
    fixture.link(LinkFault::None).await?;
    let causes = fixture.cause_or_unknown("signaled", WAIT_STATUS);
    let explained = |status: &Status| {
        status.exit.as_ref().is_some_and(|exit| causes.contains(&exit.cause.as_str()))
    };
    fixture.wait_for("web", "explained by the late evidence", explained).await?;

    if !fixture.has(Capability::PersistentRoot) {
        // No container is left for another client to start.
        return Ok(());
    }
    fixture.link(fault).await?;
    fixture.inject(Fault::Start(web.main()?)).await?;
    fixture.wait_ready("web", 2).await?;
    fixture.link(LinkFault::None).await
}

fn is_alive_or_unknown(status: &Status) -> bool {
    matches!(status.phase, Phase::Created | Phase::Starting | Phase::Running | Phase::Unknown)
        && status.exit.is_none()
}

pub(super) async fn inspect_hangs(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.faulty_link = true;
    let (stuck, web) =
        (fixture.run(fixture.spec("stuck", "graceful")).await?, fixture.web().await?);
    fixture.link(LinkFault::HoldReplies(stuck.main()?)).await?;
    let driver = fixture.driver().await?;
    let others = async {
        fixture.tell(&web.main()?, Act::Exit(7)).await?;
        fixture.wait_exited("web", &["exited"]).await?;
        fixture.start("web").await
    };
    // A driver need not ask the runtime for a status, but must before it acts.
    let stuck_calls = async {
        let again = driver.start("stuck").await;
        ensure!(again.as_ref().map_or_else(Error::is_retryable, |status| status.run == 1));
        anyhow::Ok(driver.list().await?)
    };
    let (listed, started) = tokio::join!(stuck_calls, others);
    ensure!(listed?.len() == 2 && started?.ready, "one stuck container affected another");
    fixture.link(LinkFault::None).await?;
    fixture
        .wait_for("stuck", "in touch again", |status| status.ready && status.conditions.is_empty())
        .await?;
    fixture.ensure_never("web", "unknown", |status| status.phase == Phase::Unknown)?;
    fixture.ensure_never("stuck", "ended", |status| !is_alive_or_unknown(status))
}

pub(super) async fn strange_reply(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.faulty_link = true;
    fixture.assume(Capability::SharedState).await?;
    let odd = fixture.run(fixture.spec("odd", "graceful")).await?;
    fixture.web().await?;
    for fault in [LinkFault::UnknownState, LinkFault::NullState] {
        fixture.link(fault(odd.main()?)).await?;
        // A driver that has just opened cannot answer from memory.
        fixture.close().await?;
        let listed = fixture.driver().await?.list().await?;
        let [first, second] = &listed[..] else { anyhow::bail!("list gave {listed:#?}") };
        ensure!(
            !first.conditions.is_empty(),
            "the strange reply was taken at its word: {first:#?}"
        );
        ensure!(
            second.ready && second.conditions.is_empty(),
            "another sandbox is affected: {second:#?}"
        );
        fixture.link(LinkFault::None).await?;
        ensure!(fixture.driver().await?.status("odd").await?.ready, "it did not come back");
    }
    fixture.ensure_never("odd", "ended", |status| !is_alive_or_unknown(status))
}
