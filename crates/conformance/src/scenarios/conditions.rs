//! The status as Kubernetes would put it.

use anyhow::{Result, ensure};
use sandbox_driver_api::{KubeStatus, Namespace, Phase, RecoverOptions, Status};

use super::grace;
use crate::Fault;
use crate::puppet::Act;
use crate::stage::Stage;

fn reads(status: &Status, holds: KubeStatus, reason: &str) -> Result<()> {
    let found = status.ready_condition();
    ensure!(
        (&*found.kind, found.status, &*found.reason) == ("Ready", holds, reason)
            && !found.message.is_empty(),
        "expected Ready={holds} for {reason}, and got {found:?}"
    );
    Ok(())
}

pub(super) async fn ready(stage: &mut Stage) -> Result<()> {
    let driver = stage.driver().await?;
    let created = driver.create(stage.anchored("web", &[Namespace::Net])).await?;
    reads(&created, KubeStatus::False, "Created")?;
    driver.start("web").await?;
    let web = stage.running("web", 1).await?;
    reads(&web, KubeStatus::True, "Running")?;
    stage.inject(Fault::KillTask(web.anchor()?)).await?;
    reads(&stage.phase("web", Phase::Degraded).await?, KubeStatus::False, "AnchorDead")?;

    for (run, code, reason) in [(2, 0, "Completed"), (3, 7, "Failed")] {
        driver.recover("web", RecoverOptions::default()).await?;
        let web = stage.running("web", run).await?;
        reads(&web, KubeStatus::True, "Running")?;
        stage.tell(&web.main()?, Act::Exit(code)).await?;
        stage.ended("web", run, &["exited"]).await?;
        reads(&stage.phase("web", Phase::Exited).await?, KubeStatus::False, reason)?;
    }

    let before = driver.status("web").await?.ready_condition();
    drop(driver);
    stage.close().await?;
    let driver = stage.driver().await?;
    let after = driver.status("web").await?.ready_condition();
    ensure!(after == before, "with the same facts, {before:?} became {after:?}");
    reads(&driver.stop("web", grace(0)).await?, KubeStatus::False, "Stopped")
}
