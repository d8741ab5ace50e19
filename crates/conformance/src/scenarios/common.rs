//! What scenarios of several files share.

use std::time::Duration;

use anyhow::{Result, ensure};
use sandbox_driver_api::{Capability, Namespace, StopOptions};

use crate::Harness;
use crate::fixture::{Fixture, provided};

pub(super) const NET_AND_IPC: &[Namespace] = &[Namespace::Net, Namespace::Ipc];
pub(super) const WAIT_STATUS: &[Capability] = &[Capability::KernelWaitStatus];
pub(super) const OOM: &[Capability] = &[Capability::KernelOom, Capability::RuntimeOom];

pub(super) const FIRST_DELAY: Duration = Duration::from_millis(100);

/// Has a supervisor work on the fixture's driver for as long as that is up.
pub(super) async fn supervise(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.driver().await?;
    let supervising = provided(fixture.harness.supervise(driver, FIRST_DELAY), "supervisor")?;
    fixture.tasks.spawn(async move { drop(supervising.await) });
    Ok(())
}

pub(super) fn grace(milliseconds: u64) -> StopOptions {
    StopOptions::default().grace(Duration::from_millis(milliseconds))
}

/// Checks that the workload is in the namespaces that its anchor holds now.
pub(super) async fn shares_with_anchor(
    fixture: &mut Fixture,
    name: &str,
    namespaces: &[Namespace],
) -> Result<()> {
    for namespace in namespaces {
        let command = format!("namespace {namespace}");
        let (own, anchors) =
            (fixture.exec(name, &command).await?, fixture.exec_in(name, "anchor", &command).await?);
        ensure!(
            own.is_some() && own == anchors,
            "the workload is in {own:?}, and its anchor in {anchors:?}"
        );
    }
    Ok(())
}

/// Ends only with an error: when two containers are alive at once.
pub(super) async fn never_two_alive(harness: &dyn Harness) -> Result<std::convert::Infallible> {
    let alive =
        async || anyhow::Ok(harness.containers().await?.iter().filter(|found| found.alive).count());
    loop {
        // A list is not taken in one instant, so only two in a row count.
        ensure!(
            alive().await? < 2 || alive().await? < 2,
            "the old and the new container were alive together"
        );
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}
