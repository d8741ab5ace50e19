//! The gateway on the three real runtimes, through one fault after another.

use std::process::{ExitCode, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver::{DriverConfig, ExecRequest, SandboxDriver, SandboxDriverExt, Status};
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::{IMAGE, Testbed};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

const DEADLINE: Duration = Duration::from_secs(60);

fn main() -> ExitCode {
    sandbox_driver_testbed::run_live_tests(&[
        ("the_site_answers_through_every_fault", |testbed| Box::pin(answers(testbed))),
        ("users_are_listed_and_kept_apart", |testbed| Box::pin(apart(testbed))),
    ])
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
async fn fetch(testbed: &Testbed, path: &str) -> Result<String> {
    let output = inside(testbed, "busybox")
        .args(["wget", "-qO-", "-Y", "off", &format!("http://127.0.0.1:8000/{path}")])
        .output()
        .await?;
    ensure!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stdout)?)
}

async fn get(testbed: &Testbed) -> Result<()> {
    let page = fetch(testbed, "a/index.html").await?;
    ensure!(page == "hello\n", "{page}");
    Ok(())
}

/// The gateway, and another driver on its state.
async fn start(testbed: &Testbed, flags: &[&str]) -> Result<(Child, Arc<dyn SandboxDriver>)> {
    let mut gateway = inside(testbed, env!("CARGO_BIN_EXE_example-gateway"));
    gateway
        .args(flags)
        .args(["--runtime", &testbed.url(), "--image", IMAGE, "--state"])
        .arg(testbed.scratch("state"));
    let mut gateway = gateway.stdout(Stdio::piped()).spawn()?;
    let mut output = BufReader::new(gateway.stdout.take().context("no output")?).lines();
    output.next_line().await?.context("the gateway did not start")?;
    let config = DriverConfig::new(testbed.scratch("state"));
    Ok((gateway, sandbox_driver::connect(&testbed.url(), config).await?))
}

async fn apart(testbed: &Testbed) -> Result<()> {
    let (_gateway, observer) = start(testbed, &[]).await?;
    tokio::try_join!(get(testbed), get(testbed), fetch(testbed, "b"))?;
    let table = fetch(testbed, "").await?;
    let users: Vec<_> = table
        .lines()
        .filter_map(|line| line.split_once(" running memory="))
        .map(|(user, _)| user)
        .collect();
    ensure!(users == ["a", "b"], "{table}");
    for (user, is_reached) in [("user-a", true), ("user-b", false)] {
        let url = format!("http://{}:8080/", observer.status(user).await?.addresses[0]);
        let request = ExecRequest::new(["timeout", "2", "wget", "-qO-", &url]);
        let output = observer.exec("user-a", request).await?;
        ensure!((output.stdout == "hello\n") == is_reached, "{user}: {output:?}");
    }
    Ok(())
}

async fn answers(testbed: &Testbed) -> Result<()> {
    let (_gateway, observer) = start(testbed, &["--anchor-image", IMAGE]).await?;
    get(testbed).await?;
    let reaches = |run| {
        observer.wait_for("user-a", DEADLINE, move |status: &Status| {
            (status.ready && status.run == run).then_some(())
        })
    };
    for (run, victim) in [(2, "anchor"), (3, "main")] {
        let status = observer.status("user-a").await?;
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
