//! How soon a death is known, and how soon its cause.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use sandbox_driver::{Event, Mode, Status};

use crate::figures::{Samples, Target, row};
use crate::process::Task;
use crate::rig::{Rig, Stamped, shows, spec, watch};

/// Lets the runtime finish what a start has left it to do.
const CALM: Duration = Duration::from_millis(60);

/// The times from one SIGKILL.
struct Times {
    pidfd: Duration,
    event: Duration,
    not_ready: Duration,
    settled: Duration,
}

pub(crate) async fn measure(rig: &Rig, rounds: usize) -> Result<()> {
    let driver = rig.driver(Mode::Watching).await?;
    driver.create(spec("web")).await?;
    let mut events = watch(&*driver).await?;
    let start = async || Ok(driver.start("web").await?);
    let times = kill_again_and_again(rig, rounds, &mut events, start).await?;
    report(rig, "`watch`", &times);
    let (settled, event) = (column(&times, |t| t.settled), column(&times, |t| t.event));
    let figure = "SIGKILL until the cause is settled, against the runtime's event";
    row(rig.name, figure, &settled, &event, Target::AtMostMore(50.0));
    drop(driver);

    let (_child, mut events) = rig.watch_elsewhere().await?;
    // This driver is gone by the time of the kill, so only `sandboxctl` witnesses it.
    let start = async || Ok(rig.driver(Mode::OnDemand).await?.start("web").await?);
    report(
        rig,
        "`sandboxctl watch`",
        &kill_again_and_again(rig, rounds, &mut events, start).await?,
    );
    Ok(())
}

fn column(times: &[Times], of: fn(&Times) -> Duration) -> Samples {
    Samples::times(times.iter().map(of))
}

fn report(rig: &Rig, through: &str, times: &[Times]) {
    let own = column(times, |t| t.not_ready);
    let figure = |against| format!("SIGKILL until {through} gives not ready, against {against}");
    row(rig.name, &figure("a pidfd"), &own, &column(times, |t| t.pidfd), Target::AtMostTimes(3.0));
    let event = column(times, |t| t.event);
    row(rig.name, &figure("the runtime's event"), &own, &event, Target::AtMostTimes(1.0));
}

async fn kill_again_and_again(
    rig: &Rig,
    rounds: usize,
    events: &mut Stamped<Event>,
    start: impl AsyncFn() -> Result<Status>,
) -> Result<Vec<Times>> {
    let (mut deaths, mut times) = (rig.deaths().await?, Vec::new());
    for _ in 0..rounds {
        let started = start().await?;
        events.until(|event| shows(event, |now| now.ready && now.run == started.run)).await?;
        let (task, since) = (Task::of(&started)?, sandbox_driver::Timestamp::now());
        let floor = task.await_death()?;
        // The jitter keeps the kills from falling in step with a runtime that polls.
        tokio::time::sleep(CALM.mul_f64(1.0 + fastrand::f64())).await;
        let began = std::time::Instant::now();
        task.kill()?;
        let not_ready = events.until(|event| shows(event, |now| !now.ready)).await?;
        let mut cause = None;
        let settled = events.until(|event| {
            shows(event, |now| {
                cause = now.exit.as_ref().map(|exit| exit.cause.as_str());
                cause.is_some()
            })
        });
        let (settled, event) = (settled.await?, deaths.until(|event| event.at > since).await?);
        ensure!(matches!(cause, Some("signaled" | "unknown")), "the cause is {cause:?}");
        let pidfd = floor.join().map_err(|_| anyhow!("the thread panicked"))??;
        let [pidfd, event, not_ready, settled] =
            [pidfd, event, not_ready, settled].map(|at| at - began);
        times.push(Times { pidfd, event, not_ready, settled });
    }
    Ok(times)
}
