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
    sandbox_driver_testbed::run_live_tests(&[("the_site_answers_through_every_fault", |testbed| {
        Box::pin(answers(testbed))
    })])
}

/// Runs a program on the testbed's own network.
fn inside(testbed: &Testbed, program: &str) -> Command {
    let mut command = Command::new("nsenter");
    command
        .arg(format!("--net={}", testbed.network_namespace().display()))
        .arg(program)
        .kill_on_drop(true);
    command
}

/// One request, with no retry.
async fn get(testbed: &Testbed) -> Result<()> {
    let output = inside(testbed, "busybox")
        .args(["wget", "-qO-", "-Y", "off", "http://127.0.0.1:8000/"])
        .output()
        .await?;
    ensure!(output.stdout == b"hello\n", "{output:?}");
    Ok(())
}

async fn answers(testbed: &Testbed) -> Result<()> {
    let mut gateway = inside(testbed, env!("CARGO_BIN_EXE_example-gateway"));
    gateway
        .args(["--runtime", &testbed.url(), "--image", IMAGE, "--anchor-image", IMAGE, "--state"])
        .arg(testbed.scratch("state"));
    let mut gateway = gateway.stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(gateway.stdout.take().context("no output")?).lines();
    output.next_line().await?.context("the gateway did not start")?;
    get(testbed).await?;

    let observer =
        sandbox_driver::connect(&testbed.url(), DriverConfig::new(testbed.scratch("state")))
            .await?;
    let reaches = |run| {
        observer.wait_for("site", DEADLINE, move |status: &Status| {
            (status.ready && status.run == run).then_some(())
        })
    };
    for (run, victim) in [(2, "anchor"), (3, "main")] {
        let status = observer.status("site").await?;
        let container =
            status.container(victim).and_then(|found| found.id.clone()).context("no container")?;
        testbed.inject(Fault::KillTask(container)).await?;
        get(testbed).await.with_context(|| format!("after the death of {victim}"))?;
        reaches(run).await?;
    }
    testbed.inject(Fault::StopDaemon).await?;
    let restart = testbed.inject(Fault::StartDaemon);
    tokio::try_join!(get(testbed), restart).context("during a restart of the daemon")?;
    reaches(if testbed.behaviour().restart_ends_tasks { 4 } else { 3 }).await?;
    get(testbed).await
}
