//! SIGKILL to the caller at each point of each operation. Nothing may be stuck, and nothing left.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox_driver::Leftover;
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::{Runtime, Testbed};

use crate::ctl::{Ctl, DEADLINE};

/// Set to a number of milliseconds for a kill that often, in place of [`POINTS`] in each call.
const STEP: &str = "KILL_EVERY_MS";
/// Set to some of the calls' first words, such as `run,start`, to try only those.
const ONLY: &str = "KILL_CALLS";
const POINTS: u32 = 3;
/// The step for containerd's `start`, where the driver does most and the bad moments are short.
const FINE_STEP: Duration = Duration::from_millis(8);

const RUN: &str = "run --name web --network bridge -v work:/work IMAGE";
const STOP: &str = "stop --grace 0s web";
/// Each call, after those that set its stage. A `run` is a create and then a start.
const CALLS: [(&[&str], &str); 6] = [
    (&[], RUN),
    (&[RUN, STOP], "start web"),
    (&[RUN], STOP),
    (&[RUN], "restart --grace 0s web"),
    (&[RUN], "replace --grace 0s web"),
    (&[RUN], REMOVE),
];
const REMOVE: &str = "rm --grace 0s --volumes web";
const NOT_FOUND: Option<i32> = Some(3);

/// With no caller killed, nothing waits for `gc`.
pub(crate) async fn whole_calls(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    for call in [RUN, "replace --grace 0s web", REMOVE] {
        ctl.text(call).await?;
        let left = ctl.text("gc --dry-run").await?;
        ensure!(left.trim() == "[]", "`{call}` left {left}");
    }
    Ok(())
}

pub(crate) async fn killed_callers(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let step = std::env::var(STEP).ok().map(|ms| ms.parse().map(Duration::from_millis));
    let (step, only) = (step.transpose().context(STEP)?, std::env::var(ONLY).ok());
    let chosen = |call: &str| {
        only.as_ref().is_none_or(|only| only.split(',').any(|word| call.starts_with(word)))
    };
    let (before, mut kills) = (testbed.traces().await?, 0);
    for (stage, call) in CALLS.into_iter().filter(|(_, call)| chosen(call)) {
        // A whole run shows how wide the call's window is, and how much of it is the start-up.
        let start_up = timed(&ctl, "list").await?;
        set(&ctl, stage).await?;
        let window = timed(&ctl, call).await?.saturating_sub(start_up / 2);
        clear(testbed, &ctl, &before).await.with_context(|| format!("after a whole `{call}`"))?;

        let is_fine = testbed.runtime() == Runtime::Containerd && call.starts_with("start");
        let usual = if is_fine { FINE_STEP } else { window / POINTS };
        let step = step.unwrap_or(usual).max(Duration::from_millis(1));
        let mut moment = start_up / 2 + step.mul_f64(fastrand::f64());
        while moment < start_up / 2 + window {
            // What a start does not trip over must still go with the sandbox, so both are tried.
            let starts = kills % 2 == 0;
            let round = async {
                set(&ctl, stage).await?;
                kill_into(&ctl, call, moment).await?;
                if starts {
                    start_again(&ctl, call).await?;
                }
                clear(testbed, &ctl, &before).await
            };
            round.await.with_context(|| format!("after SIGKILL {moment:?} into `{call}`"))?;
            (moment, kills) = (moment + step, kills + 1);
        }
    }
    ensure!(kills > 0, "{ONLY} names no call");
    println!("{kills} kills on {}", testbed.name());
    Ok(())
}

/// A command's start is a short part of the call, so the kills are close together.
pub(crate) async fn killed_execs(testbed: &Testbed) -> Result<()> {
    const KILLS: u32 = 16;
    let (ctl, call) = (Ctl::new(testbed), "exec web -- true");
    ctl.text("run --name web IMAGE").await?;
    let window = timed(&ctl, call).await?;
    for moment in (1..=KILLS).map(|point| window * point / KILLS) {
        kill_into(&ctl, call, moment).await?;
        // A blocked shim of containerd's gives up by itself after 30 s, which must not pass.
        let next = tokio::time::timeout(DEADLINE / 3, ctl.text("exec web -- echo up")).await;
        let next = next.context("the next command hangs").flatten();
        let said = next.with_context(|| format!("after SIGKILL {moment:?} into `{call}`"))?;
        ensure!(said == "up\n", "the next command said {said:?}");
    }
    Ok(())
}

async fn kill_into(ctl: &Ctl, call: &str, moment: Duration) -> Result<()> {
    let mut victim = ctl.command(call).stdout(Stdio::null()).spawn()?;
    if tokio::time::timeout(moment, victim.wait()).await.is_err() {
        victim.kill().await?;
    }
    Ok(())
}

async fn set(ctl: &Ctl, stage: &[&str]) -> Result<()> {
    for call in stage {
        ctl.text(call).await?;
    }
    Ok(())
}

async fn timed(ctl: &Ctl, call: &str) -> Result<Duration> {
    let began = Instant::now();
    ctl.text(call).await.map(|_| began.elapsed())
}

/// Checks that the sandbox starts and serves, unless the call may have left none.
async fn start_again(ctl: &Ctl, call: &str) -> Result<()> {
    let started = tokio::time::timeout(DEADLINE, ctl.command("start web").output()).await;
    let started = started.context("the start hangs")??;
    if started.status.code() == NOT_FOUND && matches!(call, RUN | REMOVE) {
        return Ok(());
    }
    ensure!(started.status.success(), "{started:?}");
    ensure!(ctl.text("exec web -- echo up").await? == "up\n", "it does not run");
    Ok(())
}

/// Removes the sandbox, and checks that the runtime and the state folder are as they were before.
pub(crate) async fn clear(testbed: &Testbed, ctl: &Ctl, before: &BTreeSet<String>) -> Result<()> {
    let removed = ctl.command(REMOVE).output().await?;
    ensure!(removed.status.success() || removed.status.code() == NOT_FOUND, "{removed:?}");
    // A request that the dead caller had sent may land at any time, even after a `gc`.
    let began = Instant::now();
    loop {
        ctl.json::<Vec<Leftover>>("gc").await?;
        let mut left: Vec<_> = testbed.traces().await?.difference(before).cloned().collect();
        let staged = std::fs::read_dir(ctl.state.join("files")).into_iter().flatten().flatten();
        left.extend(staged.map(|file| file.path().display().to_string()));
        if left.is_empty() {
            return Ok(());
        }
        if began.elapsed() >= DEADLINE / 3 {
            let log = testbed.daemon_log().await.unwrap_or_default();
            anyhow::bail!("this is left: {left:#?}\nThe daemon's log ends:\n{log}");
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// `gc` runs without a pause, for this owner and for another, while sandboxes are made.
pub(crate) async fn gc_beside_create(testbed: &Testbed) -> Result<()> {
    let (ctl, other) =
        (Ctl::new(testbed), Ctl { url: testbed.url(), state: testbed.scratch("other") });
    ctl.text("list").await?;
    let collect = async |ctl: &Ctl| -> Result<()> {
        loop {
            let found: Vec<Leftover> = ctl.json("gc").await?;
            ensure!(found.is_empty(), "gc took {found:?}");
        }
    };
    let create = async {
        for number in 0..4 {
            ctl.text(&format!("run --name web{number} -v work{number}:/work IMAGE")).await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        ended = collect(&ctl) => ended?,
        ended = collect(&other) => ended?,
        created = create => created?,
    }
    ensure!(
        ctl.status("restart --grace 0s web0").await?.ready,
        "the first one does not start again"
    );
    Ok(())
}
