//! The status as Kubernetes would put it.

use anyhow::{Result, ensure};
use sandbox_driver_api::{Capability, KubeStatus, Namespace, Phase, Status};

use super::common::grace;
use crate::Fault;
use crate::fixture::Fixture;
use crate::puppet::Act;

fn reads(status: &Status, holds: KubeStatus, reason: &str) -> Result<()> {
    let found = status.ready_condition();
    ensure!(
        (&*found.kind, found.status, &*found.reason) == ("Ready", holds, reason)
            && !found.message.is_empty(),
        "expected Ready={holds} for {reason}, and got {found:?}"
    );
    Ok(())
}

pub(super) async fn ready(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.driver().await?;
    let created = driver.create(fixture.anchored_if_able("web", &[Namespace::Net]).await?).await?;
    reads(&created, KubeStatus::False, "Created")?;
    fixture.start("web").await?;
    let web = fixture.wait_ready("web", 1).await?;
    reads(&web, KubeStatus::True, "Running")?;
    if fixture.has(Capability::Anchors) {
        fixture.inject(Fault::KillTask(web.anchor()?)).await?;
        reads(&fixture.wait_phase("web", Phase::Degraded).await?, KubeStatus::False, "AnchorDead")?;
    } else {
        reads(&driver.stop("web", grace(0)).await?, KubeStatus::False, "Stopped")?;
    }

    for (run, code, reason) in [(2, 0, "Completed"), (3, 7, "Failed")] {
        fixture.recover("web").await?;
        let web = fixture.wait_ready("web", run).await?;
        reads(&web, KubeStatus::True, "Running")?;
        fixture.tell(&web.main()?, Act::Exit(code)).await?;
        fixture.wait_exit("web", run, &["exited"]).await?;
        reads(&fixture.wait_phase("web", Phase::Exited).await?, KubeStatus::False, reason)?;
    }

    let before = driver.status("web").await?.ready_condition();
    drop(driver);
    fixture.close_if_shared().await?;
    let driver = fixture.driver().await?;
    let after = driver.status("web").await?.ready_condition();
    ensure!(after == before, "with the same facts, {before:?} became {after:?}");
    reads(&driver.stop("web", grace(0)).await?, KubeStatus::False, "Stopped")
}
