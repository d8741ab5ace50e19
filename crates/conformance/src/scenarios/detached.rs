//! Commands that go on apart from their driver.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    ContainerOptions, ErrorKind, ExecRequest, Reason, SandboxSpec, Signal, Subject,
};

use super::exec::read_until;
use crate::fixture::{Fixture, refused, refused_for, shell};

pub(super) async fn commands(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.with_guest(fixture.script("exec sleep 86400").read_only(true)).await?;
    let options = ContainerOptions::default;
    let script = "trap 'echo late; exit 6' HUP; echo early; while :; do sleep 0.05; done 2>&-";
    let talker = driver.spawn_detached("web", shell(script).user("app")).await?;
    let family = driver.spawn_detached("web", shell("setsid sleep 701 & sleep 702")).await?;
    let brief = shell("sleep 703").timeout(Duration::from_millis(200));
    let brief = driver.spawn_detached("web", brief).await?;
    let flood = driver.spawn_detached("web", shell("seq 1000000")).await?;
    let missing = driver.spawn_detached("web", ExecRequest::new(["nosuch"])).await;
    refused_for(missing, ErrorKind::StartFailed, (Subject::Program, Reason::NotFound))?;
    refused(
        driver.spawn_detached("web", shell("cat").stdin(true)).await,
        ErrorKind::InvalidInput,
        "input",
    )?;
    let user = format!("stat -c %u /proc/{}", talker.pid);
    fixture.check_inside("web", &[(&user, "1000")]).await?;
    drop(driver);
    fixture.close_if_shared().await?;

    let driver = fixture.driver().await?;
    let listed = driver.list_commands("web", options()).await?;
    let ids: Vec<_> = listed.iter().map(|command| &command.id).collect();
    ensure!(ids == [&talker.id, &family.id, &brief.id, &flood.id], "it listed {listed:?}");
    let first = &listed[0];
    let is_right =
        first.command == ["sh", "-c", script] && first.uid == 1000 && first.result.is_none();
    ensure!(is_right, "it listed {first:?}");

    let (_, mut exec) = driver.attach_command("web", &talker.id, options()).await?;
    read_until(&mut exec.output, "early\n").await?;
    exec.process.signal(Signal::HUP).await?;
    let output = exec.communicate(&[]).await?;
    ensure!(output.code == Some(6) && output.stdout == "late\n", "it ended with {output:?}");
    let (found, exec) = driver.attach_command("web", &talker.id, options()).await?;
    let output = exec.communicate(&[]).await?;
    let is_whole = output.stdout == "early\nlate\n" && output.code == Some(6);
    ensure!(is_whole && found.result.is_some(), "after its end it gave {found:?} and {output:?}");

    let result =
        driver.attach_command("web", &brief.id, options()).await?.1.process.result().await?;
    ensure!(result.timed_out, "a command past its timeout gave {result:?}");

    let process = driver.attach_command("web", &flood.id, options()).await?.1.process;
    ensure!(
        process.wait().await? == Some(0),
        "a command whose output nobody read did not end well"
    );
    let (found, exec) = driver.attach_command("web", &flood.id, options()).await?;
    let kept = exec.communicate(&[]).await?.stdout;
    let is_accounted = found.dropped_bytes + kept.len() as u64 == 6_888_896;
    let is_right = is_accounted && kept.len() >= 1 << 20 && kept.ends_with(b"\n1000000\n");
    ensure!(is_right, "it kept {} bytes, and dropped {}", kept.len(), found.dropped_bytes);

    let process = driver.attach_command("web", &family.id, options()).await?.1.process;
    process.kill().await?;
    ensure!(process.result().await?.signal == Some(Signal::KILL), "a kill is not in its result");
    fixture.check_inside("web", &[("pidof sleep", "1")]).await.context("after a kill")?;

    for command in &listed {
        driver.remove_command("web", &command.id, options()).await?;
    }
    let left = driver.list_commands("web", options()).await?;
    ensure!(left.is_empty(), "it still lists {left:?}");
    for id in [&*talker.id, "../nonsense"] {
        refused(driver.attach_command("web", id, options()).await, ErrorKind::CommandNotFound, id)?;
    }

    // Those that have ended must not use up the container's pids.
    fixture.launch(SandboxSpec::new("few", fixture.script("exec sleep 86400").pids(30))).await?;
    for code in 0..50 {
        let id = driver.spawn_detached("few", shell(&format!("exit {code}"))).await?.id;
        let process = driver.attach_command("few", &id, options()).await?.1.process;
        ensure!(process.wait().await? == Some(code), "the last to end is not remembered");
    }
    Ok(())
}
