//! Many real sandboxes: calls among them, opening on them, watching them idle, and losing them all at once.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver::{Cause, DeleteOptions, Mode, Signal, Status};
use sandbox_driver_testbed::IMAGE;

use crate::figures::{Samples, Target, row, timed, under};
use crate::fixture::{COMMAND, Fixture, OWNER, shows, watch};
use crate::process::{Task, cpu_time, fork_steadily, own_cpu_time, peak_kib};
use crate::{bare, death};

const OPENINGS: usize = 7;
const CALLS: usize = 21;
/// As many as the driver makes.
const INSPECTS_AT_ONCE: usize = 32;
const FORKS_A_SECOND: u32 = 1000;
/// Lets the daemon finish collecting what the last step left.
const CALM: Duration = Duration::from_secs(3);

pub(crate) async fn measure(
    fixture: &Fixture,
    count: usize,
    rounds: usize,
    idle_seconds: u64,
) -> Result<()> {
    let few = one_shot_calls(fixture).await?;
    let fleet = fixture.populate(count).await?;
    tokio::time::sleep(CALM).await;
    let many = one_shot_calls(fixture).await?;
    for (call, ([own_few, bare_few], [own, bare])) in
        ["run", "status"].iter().zip(few.into_iter().zip(many))
    {
        let figure = format!("`sandboxctl {call}` among {count}, against among few");
        let growth = (bare.median() - bare_few.median()).max(0.0);
        row(fixture.name, &figure, &own, &own_few, Target::AtMostTimesBeyond(1.3, growth));
    }
    opening(fixture, count).await?;
    death::measure(fixture, rounds, &format!(" among {count}")).await?;
    idle(fixture, count, Duration::from_secs(idle_seconds)).await?;
    massacre(fixture, &fleet).await
}

/// The times of `sandboxctl run` and `status`, each beside that of the bare client's like call.
async fn one_shot_calls(fixture: &Fixture) -> Result<[[Samples; 2]; 2]> {
    let (client, driver) = (bare::client(fixture)?, fixture.driver(Mode::OnDemand).await?);
    let call = async |arguments: &[&str]| {
        let output = fixture.sandboxctl()?.args(arguments).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    };
    let run = [&["run", "--name", "one", IMAGE], &COMMAND[..]].concat();
    let mut times: [[Vec<Duration>; 2]; 2] = Default::default();
    // It keeps the guest's volume, as the many do.
    call(&[&["run", "--name", "other", IMAGE], &COMMAND[..]].concat()).await?;
    let other = driver.status("other").await?.containers.remove(0).id.context("it has no id")?;
    for _ in 0..CALLS {
        let [[own_runs, runs], [statuses, inspects]] = &mut times;
        own_runs.push(timed(call(&run)).await?);
        statuses.push(timed(call(&["status", "one"])).await?);
        driver.delete("one", DeleteOptions::default()).await?;
        let began = Instant::now();
        let id = client.run("bare").await?;
        runs.push(began.elapsed());
        inspects.push(timed(fixture.backend.inspect(&other)).await?);
        client.end(&id).await?;
    }
    driver.delete("other", DeleteOptions::default()).await?;
    Ok(times.map(|pair| pair.map(Samples::times)))
}

async fn opening(fixture: &Fixture, count: usize) -> Result<()> {
    let (mut own, mut base) = (Vec::new(), Vec::new());
    for _ in 0..OPENINGS {
        let began = Instant::now();
        let driver = fixture.driver(Mode::Watching).await?;
        watch(&*driver).await?;
        own.push(began.elapsed());
        // The kernel takes a while to undo what the witness has set up.
        drop(driver);
        tokio::time::sleep(CALM / 3).await;
        let inspected = timed(async {
            let listed = fixture.backend.list(OWNER).await?;
            let inspects = stream::iter(&listed).map(|listed| fixture.backend.inspect(&listed.id));
            anyhow::Ok(inspects.buffer_unordered(INSPECTS_AT_ONCE).try_collect::<Vec<_>>().await?)
        });
        base.push(inspected.await?);
        tokio::time::sleep(CALM / 3).await;
    }
    let figure = format!("Opening on {count}, against a list and {count} inspects");
    let [own, base] = [own, base].map(Samples::times);
    row(fixture.name, &figure, &own, &base, Target::AtMostTimes(0.8));
    Ok(())
}

/// The CPU that a client and the daemons use during `work`, in milliseconds for each second: the
/// client's own, and that of all together.
async fn load<T>(
    fixture: &Fixture,
    client: u32,
    work: impl Future<Output = Result<T>>,
) -> Result<(f64, Samples)> {
    let daemons = fixture.testbed.daemon_pids();
    tokio::time::sleep(CALM).await;
    let before = (own_cpu_time(client)?, cpu_time(&daemons)?);
    let time = timed(work).await?;
    let [own, theirs] = [own_cpu_time(client)? - before.0, cpu_time(&daemons)? - before.1]
        .map(|used| used.div_duration_f64(time) * 1000.0);
    Ok((own, Samples::of("ms/s", [own + theirs])))
}

async fn idle(fixture: &Fixture, count: usize, time: Duration) -> Result<()> {
    let listing = async {
        let mut second = tokio::time::interval(Duration::from_secs(1));
        second.tick().await;
        for _ in 0..(time.as_secs() / 4).min(10) {
            ensure!(fixture.backend.list(OWNER).await?.len() == count, "the list is not whole");
            second.tick().await;
        }
        Ok(())
    };
    let (_, base) = load(fixture, std::process::id(), listing).await?;

    let (mut child, _events) = fixture.watch_elsewhere().await?;
    let pid = child.id().context("sandboxctl has ended")?;
    // This comes first, since the watcher's first reading of the cgroups is a whole one.
    let forking = async {
        let rate =
            tokio::task::spawn_blocking(move || fork_steadily(FORKS_A_SECOND, time)).await??;
        ensure!(
            rate > f64::from(FORKS_A_SECOND) * 0.95,
            "the host forked {rate:.0} times a second"
        );
        Ok(())
    };
    let figure =
        format!("The watcher's own CPU for {count}, on a host that forks 1,000 times a second");
    under(fixture.name, &figure, "ms/s", load(fixture, pid, forking).await?.0, 5.0);

    let waiting = async {
        tokio::time::sleep(time).await;
        Ok(())
    };
    let (own, all) = load(fixture, pid, waiting).await?;
    under(fixture.name, "The same on an idle host", "ms/s", own, 1.0);
    let figure = "That and the daemons', against a list each second";
    row(fixture.name, figure, &all, &base, Target::AtMostTimes(0.1));
    under(fixture.name, "The watcher's peak memory", "MiB", peak_kib(pid)? / 1024.0, 60.0);
    Ok(child.kill().await?)
}

async fn massacre(fixture: &Fixture, fleet: &[Status]) -> Result<()> {
    let ((child, mut events), mut deaths) =
        (fixture.watch_elsewhere().await?, fixture.deaths().await?);
    let tasks = fleet.iter().map(Task::of).collect::<Result<Vec<_>>>()?;
    let began = Instant::now();
    tasks.iter().try_for_each(Task::kill)?;

    let (mut reported, mut exits, mut announced) = (HashSet::new(), HashMap::new(), HashSet::new());
    let mut times = Vec::new();
    while exits.len() < fleet.len() {
        let mut is_last = false;
        let seen = events.until(|event| {
            shows(event, |now| {
                // An `unknown` counts, even if a cause takes its place later.
                if let Some(exit) = &now.exit {
                    exits.entry(now.id.clone()).or_insert_with(|| exit.clone());
                }
                is_last =
                    !now.ready && reported.insert(now.id.clone()) && reported.len() == fleet.len();
                is_last || exits.len() == fleet.len()
            })
        });
        let at = seen.await?;
        times.extend([is_last, exits.len() == fleet.len()].iter().filter(|due| **due).map(|_| at));
    }
    let last = deaths
        .until(|event| announced.insert(event.container.clone()) && announced.len() == fleet.len());
    let base = Samples::times([last.await? - began]);
    for (what, at) in ["is reported", "has its cause"].iter().zip(times) {
        let figure =
            format!("All {} killed, until the last {what}, against the last event", fleet.len());
        row(fixture.name, &figure, &Samples::times([at - began]), &base, Target::AtMostTimes(1.0));
    }
    let wrong = exits.values().filter(|exit| {
        let sender = exit.sender.as_ref().map(|sender| sender.pid);
        (&exit.cause, exit.signal, sender)
            != (&Cause::Signaled, Some(Signal::KILL), Some(std::process::id()))
    });
    let wrong: Vec<_> = wrong.collect();
    wrong.first().into_iter().for_each(|exit| eprintln!("{exit:#?}"));
    under(
        fixture.name,
        "Exits that lack the cause or the sender",
        "exits",
        wrong.len() as f64,
        1.0,
    );
    let peak = peak_kib(child.id().context("sandboxctl has ended")?)? / 1024.0;
    under(fixture.name, "The watcher's peak memory through that", "MiB", peak, 60.0);
    Ok(())
}
