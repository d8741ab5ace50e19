//! What the driver adds to each call. Its turns alternate with the bare client's.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandbox_driver::{
    DeleteOptions, ExecRequest, Mode, SandboxDriver, SandboxDriverExt, StopOptions,
};

use crate::bare;
use crate::figures::{Samples, Target, row, timed};
use crate::fixture::{Fixture, spec};

const FLOOD: [&str; 5] = ["dd", "if=/dev/zero", "bs=64k", "count=1024", "status=none"];
const FLOOD_BYTES: usize = 64 << 20;

/// Times two calls in turn.
async fn race(
    rounds: usize,
    own: impl AsyncFn() -> Result<()>,
    bare: impl AsyncFn() -> Result<()>,
) -> Result<(Samples, Samples)> {
    let (mut owns, mut bares) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        owns.push(timed(own()).await?);
        bares.push(timed(bare()).await?);
    }
    Ok((Samples::times(owns), Samples::times(bares)))
}

async fn exec(driver: &dyn SandboxDriver, command: &[&str]) -> Result<usize> {
    let started = driver.spawn("web", ExecRequest::new(command.iter().copied())).await?;
    let bytes = started.output.try_fold(0, async |sum, piece| Ok(sum + piece.bytes.len())).await?;
    ensure!(started.process.wait().await? == Some(0), "{command:?} failed");
    Ok(bytes)
}

pub(crate) async fn measure(fixture: &Fixture, rounds: usize) -> Result<()> {
    let (driver, client) = (fixture.driver(Mode::Watching).await?, bare::client(fixture)?);
    let own = async || {
        driver.run(spec("brief")).await?;
        driver.stop("brief", StopOptions::default().grace(Duration::ZERO)).await?;
        Ok(driver.delete("brief", DeleteOptions::default()).await.map(drop)?)
    };
    let (own, base) =
        race(rounds, own, async || client.end(&client.run("bare").await?).await).await?;
    row(fixture.name, "Create, start, stop and delete", &own, &base, Target::AtMostTimes(1.15));

    let id = driver.run(spec("web")).await?.containers.remove(0).id.context("it has no id")?;
    let status = async || Ok(driver.status("web").await.map(drop)?);
    let inspect = async || Ok(fixture.backend.inspect(&id).await.map(drop)?);
    let (own, base) = race(rounds * 10, status, inspect).await?;
    row(fixture.name, "`status`, against one inspect", &own, &base, Target::Faster(20.0));

    for (figure, command, bytes, rounds) in [
        ("Exec of `true`", &["true"][..], 0, rounds),
        ("Exec that writes 64 MiB", &FLOOD, FLOOD_BYTES, rounds.div_ceil(4)),
    ] {
        let whole = |got: usize| (got == bytes).then_some(()).context("output is missing");
        let own = async || whole(exec(&*driver, command).await?);
        let (own, base) =
            race(rounds, own, async || whole(client.exec(&id, command).await?)).await?;
        row(fixture.name, figure, &own, &base, Target::AtMostTimes(1.1));
    }
    Ok(())
}
