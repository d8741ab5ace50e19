//! What the driver adds to each call. Its turns alternate with the bare client's.

use std::time::Duration;

use anyhow::{Context, Result};
use sandbox_driver::{DeleteOptions, Mode, SandboxDriverExt, StopOptions};

use crate::bare;
use crate::figures::{Samples, Target, row, timed};
use crate::fixture::{Fixture, spec};

/// Times two calls in turn.
pub(crate) async fn race(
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

pub(crate) async fn measure(fixture: &Fixture, rounds: usize) -> Result<()> {
    let (driver, client) = (fixture.driver(Mode::Watching).await?, bare::client(fixture)?);
    let own = async || {
        driver.run(spec("brief")).await?;
        driver.stop("brief", StopOptions::default().grace(Duration::ZERO)).await?;
        Ok(driver.delete("brief", DeleteOptions::default()).await.map(drop)?)
    };
    let bare = async || client.end(&client.run("bare").await?).await;
    let target = || Target::AtMostTimes(1.15);
    // An owner's only sandbox makes and removes the guest's volume too.
    let (alone, base) = race(rounds, own, bare).await?;
    row(fixture.name, "Create, start, stop and delete the only sandbox", &alone, &base, target());

    let id = driver.run(spec("web")).await?.containers.remove(0).id.context("it has no id")?;
    let (beside, base) = race(rounds, own, bare).await?;
    row(fixture.name, "The same beside another", &beside, &base, target());

    let status = async || Ok(driver.status("web").await.map(drop)?);
    let inspect = async || Ok(fixture.backend.inspect(&id).await.map(drop)?);
    let (own, base) = race(rounds * 10, status, inspect).await?;
    row(fixture.name, "`status`, against one inspect", &own, &base, Target::Faster(20.0));
    Ok(())
}
