//! The gateway on the three real runtimes, through one fault after another.

use std::process::{ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver::{DriverConfig, SandboxDriverExt, Status};
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::{IMAGE, Testbed};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

const DEADLINE: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    sandbox_driver_testbed::run_live_tests(&[("the_site_answers_through_every_fault", |bed| {
        Box::pin(answers(bed))
    })])
}

/// Runs a program on the testbed's own network.
fn inside(bed: &Testbed, program: &str) -> Command {
    let mut command = Command::new("nsenter");
    command
        .arg(format!("--net={}", bed.network_namespace().display()))
        .arg(program)
        .kill_on_drop(true);
    command
}

/// One request, with no retry.
async fn get(bed: &Testbed) -> Result<()> {
    let output = inside(bed, "busybox")
        .args(["wget", "-qO-", "-Y", "off", "http://127.0.0.1:8000/"])
        .output()
        .await?;
    ensure!(output.stdout == b"hello\n", "{output:?}");
    Ok(())
}

async fn answers(bed: &Testbed) -> Result<()> {
    let mut gateway = inside(bed, env!("CARGO_BIN_EXE_example-gateway"));
    gateway
        .args(["--runtime", &bed.url(), "--image", IMAGE, "--anchor-image", IMAGE, "--state"])
        .arg(bed.scratch("state"));
    let mut gateway = gateway.stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(gateway.stdout.take().context("no output")?).lines();
    output.next_line().await?.context("the gateway did not start")?;
    get(bed).await?;

    let observer =
        sandbox_driver::connect(&bed.url(), DriverConfig::new(bed.scratch("state"))).await?;
    let reaches = |run| {
        observer.wait_for("site", DEADLINE, move |status: &Status| {
            (status.ready && status.run == run).then_some(())
        })
    };
    for (run, victim) in [(2, "anchor"), (3, "main")] {
        let status = observer.status("site").await?;
        let container =
            status.container(victim).and_then(|found| found.id.clone()).context("no container")?;
        bed.inject(Fault::KillTask(container)).await?;
        get(bed).await.with_context(|| format!("after the death of {victim}"))?;
        reaches(run).await?;
    }
    bed.inject(Fault::StopDaemon).await?;
    let restart = bed.inject(Fault::StartDaemon);
    tokio::try_join!(get(bed), restart).context("during a restart of the daemon")?;
    reaches(if bed.behaviour().restart_ends_tasks { 4 } else { 3 }).await?;
    get(bed).await
}
