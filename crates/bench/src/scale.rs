//! Whether the cost of a sandbox grows with their number, on the simulation.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver::memory::{Flavor, Simulation};
use sandbox_driver::{DriverConfig, Event, SandboxDriver, SandboxDriverExt, Signal};
use tokio::task::JoinSet;

use crate::figures::{Samples, Target, row};
use crate::fixture::spec;
use crate::process::peak_kib;

const WATCHERS: usize = 100;
const AT_ONCE: usize = 16;
const REPEATS: usize = 3;

pub(crate) fn measure() -> Result<()> {
    let sample = |count: usize| {
        let mut child = Command::new(std::env::current_exe()?);
        let output = child.args(["--simulate", &count.to_string()]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice::<[f64; 2]>(&output.stdout)?)
    };
    let samples = |count| (0..REPEATS).map(|_| sample(count)).collect::<Result<Vec<_>>>();
    let (many, few) = (samples(10_000)?, samples(1000)?);
    for (index, (what, unit)) in [("Time", "ms"), ("Memory", "KiB")].into_iter().enumerate() {
        let [many, few] =
            [&many, &few].map(|all| Samples::of(unit, all.iter().map(|one| one[index])));
        let figure = format!("{what} for each of 10,000 sandboxes, against each of 1,000");
        row("simulated", &figure, &many, &few, Target::AtMostTimes(1.3));
    }
    Ok(())
}

/// Runs and then kills each sandbox, and prints the milliseconds and KiB that each cost.
pub(crate) fn simulate(count: usize) -> Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build()?.block_on(async {
        let simulation = Simulation::new(Flavor::Docker);
        let driver = simulation.driver(DriverConfig::new("bench")).await?;
        let mut watchers = JoinSet::new();
        for _ in 0..WATCHERS {
            let ends = driver.watch().await?.filter(|event| {
                std::future::ready(
                    matches!(event, Event::Status { status, .. } if status.exit.is_some()),
                )
            });
            watchers.spawn(ends.take(count).count());
        }
        let (began, before) = (Instant::now(), peak_kib(std::process::id())?);
        let runs = stream::iter(0..count).map(|number| driver.run(spec(&format!("s-{number}"))));
        let containers: Vec<_> = runs
            .buffer_unordered(AT_ONCE)
            .map_ok(|mut s| s.containers.remove(0).id)
            .try_collect()
            .await?;
        for batch in containers.chunks(AT_ONCE) {
            for container in batch {
                simulation.signal_task(container.as_ref().context("it has no id")?, Signal::KILL);
            }
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
        ensure!(watchers.join_all().await == [count; WATCHERS], "a watcher missed a death");
        let each = [began.elapsed().as_secs_f64() * 1000.0, peak_kib(std::process::id())? - before];
        println!("{:?}", each.map(|total| total / count as f64));
        Ok(())
    })
}
