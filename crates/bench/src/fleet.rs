//! Many real sandboxes: watching them idle, opening on them, and losing them all at once.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver::{Mode, SandboxDriverExt, Status};

use crate::figures::{Samples, Target, row, timed};
use crate::fixture::{Fixture, OWNER, shows, spec, watch};
use crate::process::{Task, cpu_time, peak_kib};

const OPENINGS: usize = 5;
/// As many as the driver makes.
const INSPECTS_AT_ONCE: usize = 32;
/// Lets the daemon finish collecting what the last step left.
const CALM: Duration = Duration::from_secs(3);

pub(crate) async fn measure(fixture: &Fixture, count: usize, idle_seconds: u64) -> Result<()> {
    let driver = fixture.driver(Mode::OnDemand).await?;
    let runs = stream::iter(0..count).map(|number| driver.run(spec(&format!("idle-{number}"))));
    let fleet: Vec<Status> = runs.buffer_unordered(4).try_collect().await?;
    drop(driver);
    opening(fixture, count).await?;
    idle(fixture, count, idle_seconds).await?;
    massacre(fixture, &fleet).await
}

async fn opening(fixture: &Fixture, count: usize) -> Result<()> {
    let (mut own, mut base) = (Vec::new(), Vec::new());
    for _ in 0..OPENINGS {
        own.push(timed(async { watch(&*fixture.driver(Mode::Watching).await?).await }).await?);
        let inspected = timed(async {
            let listed = fixture.backend.list(OWNER).await?;
            let inspects = stream::iter(&listed).map(|listed| fixture.backend.inspect(&listed.id));
            anyhow::Ok(inspects.buffer_unordered(INSPECTS_AT_ONCE).try_collect::<Vec<_>>().await?)
        });
        base.push(inspected.await?);
    }
    let figure = format!("Opening on {count}, against a list and {count} inspects");
    row(
        fixture.name,
        &figure,
        &Samples::times(own),
        &Samples::times(base),
        Target::AtMostTimes(1.0),
    );
    Ok(())
}

/// The CPU that a client and the daemons use during `work`, in milliseconds for each second.
async fn load(
    fixture: &Fixture,
    client: u32,
    work: impl Future<Output = Result<()>>,
) -> Result<Samples> {
    let pids = [fixture.testbed.daemon_pids(), vec![client]].concat();
    tokio::time::sleep(CALM).await;
    let before = cpu_time(&pids)?;
    let time = timed(work).await?;
    Ok(Samples::of("ms/s", [(cpu_time(&pids)? - before).div_duration_f64(time) * 1000.0]))
}

async fn idle(fixture: &Fixture, count: usize, seconds: u64) -> Result<()> {
    let listing = async {
        let mut second = tokio::time::interval(Duration::from_secs(1));
        second.tick().await;
        for _ in 0..seconds / 4 {
            ensure!(fixture.backend.list(OWNER).await?.len() == count, "the list is not whole");
            second.tick().await;
        }
        Ok(())
    };
    let base = load(fixture, std::process::id(), listing).await?;

    let (mut child, _events) = fixture.watch_elsewhere().await?;
    let pid = child.id().context("sandboxctl has ended")?;
    let waiting = async {
        tokio::time::sleep(Duration::from_secs(seconds)).await;
        Ok(())
    };
    let figure = format!("CPU for {count} idle sandboxes, against a list each second");
    row(
        fixture.name,
        &figure,
        &load(fixture, pid, waiting).await?,
        &base,
        Target::AtMostTimes(0.1),
    );
    let [own, limit] = [peak_kib(pid)? / 1024.0, 40.0].map(|size| Samples::of("MiB", [size]));
    let figure = "The peak memory of that `sandboxctl watch`, against the limit";
    row(fixture.name, figure, &own, &limit, Target::AtMostTimes(1.0));
    Ok(child.kill().await?)
}

async fn massacre(fixture: &Fixture, fleet: &[Status]) -> Result<()> {
    let driver = fixture.driver(Mode::Watching).await?;
    let (mut events, mut deaths) = (watch(&*driver).await?, fixture.deaths().await?);
    let tasks = fleet.iter().map(Task::of).collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    tasks.iter().try_for_each(Task::kill)?;

    let (mut reported, mut announced) = (HashSet::new(), HashSet::new());
    let own = events.until(|event| {
        shows(event, |now| !now.ready && reported.insert(now.id.clone()))
            && reported.len() == fleet.len()
    });
    let own = own.await?;
    let base = deaths
        .until(|event| announced.insert(event.container.clone()) && announced.len() == fleet.len());
    let [own, base] = [own, base.await?].map(|at| Samples::times([at - began]));
    let figure =
        format!("All {} killed, until the last is reported, against the last event", fleet.len());
    row(fixture.name, &figure, &own, &base, Target::AtMostTimes(1.0));
    Ok(())
}
