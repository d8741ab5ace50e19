//! What a sandbox uses.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{Capability, ContainerOptions, ErrorKind, SandboxSpec, Stats, Tmpfs};

use super::common::grace;
use crate::fixture::{Fixture, refused};
use crate::puppet::Act;

const HELD: u64 = 24 << 20;
/// It spins until its own clock shows 300 ms of CPU time.
const SPIN: &str = "while :; do set -- $(cat /proc/$$/stat); [ $((${14} + ${15} + ${16} + ${17})) -ge 30 ] && break; done";

async fn stats(fixture: &mut Fixture) -> Result<Stats> {
    Ok(fixture.driver().await?.stats("web", ContainerOptions::default()).await?)
}

pub(super) async fn figures(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.assume(Capability::Stats).await?;
    let web = fixture
        .run(SandboxSpec::new("web", fixture.puppet("graceful").tmpfs(Tmpfs::new("/held"))))
        .await?;
    fixture.run(fixture.spec("neighbour", "graceful")).await?;
    let before = stats(fixture).await?;
    ensure!(before.memory < HELD && before.pids >= 1, "at its start it has {before:?}");

    fixture.sh("web", &format!("head -c {HELD} /dev/zero >/held/file; for n in 1 2 3 4 5 6; do sleep 86400 >&- 2>&- & done; {SPIN}")).await?;
    let full = stats(fixture).await?;
    let has_worked = full.cpu_time >= before.cpu_time + Duration::from_millis(250);
    let is_counted = (HELD..4 * HELD).contains(&full.memory) && (7..40).contains(&full.pids);
    ensure!(has_worked && is_counted, "it went from {before:?} to {full:?}");
    fixture.sh("web", "rm /held/file").await?;
    let freed = stats(fixture).await?;
    ensure!(
        freed.memory < full.memory && freed.memory_peak.is_none_or(|peak| peak >= HELD),
        "then it has {freed:?}"
    );
    let other = fixture.driver().await?.stats("neighbour", ContainerOptions::default()).await?;
    ensure!(other.memory < HELD && other.cpu_time < full.cpu_time, "its neighbour has {other:?}");

    fixture.tell(&web.main()?, Act::Exit(7)).await?;
    let first = fixture.wait_exited("web", &["exited"]).await?;
    refused(stats(fixture).await, ErrorKind::WrongPhase, "web")?;
    if !fixture.has(Capability::ExitUsage) {
        return Ok(());
    }
    let used = first.usage.context("its exit has no usage")?;
    ensure!(
        used.cpu_time >= freed.cpu_time && used.memory_peak >= freed.memory_peak,
        "its exit has {used:?}"
    );
    fixture.start("web").await?;
    fixture.wait_ready("web", 2).await?;
    fixture.driver().await?.stop("web", grace(0)).await?;
    let used = fixture
        .wait_exit("web", 2, &["requested"])
        .await?
        .usage
        .context("a stop's exit has no usage")?;
    let is_its_own = used.memory_peak < Some(HELD) && !used.cpu_time.is_zero();
    ensure!(is_its_own, "the next run's exit has {used:?}");
    Ok(())
}
