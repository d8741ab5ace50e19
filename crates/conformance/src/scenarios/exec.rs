//! Commands in a live container.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandbox_driver_api::{
    ErrorKind, Exec, ExecRequest, OutputStream, SandboxDriverExt, SandboxSpec, StreamKind,
    TerminalSize, limits,
};
use tokio::io::AsyncWriteExt;

use crate::Fault;
use crate::fixture::{Fixture, refused, shell};
use crate::time::wait_timeout;

/// A command with a child, an orphan, and a child in a session of its own. All ignore SIGTERM.
const FAMILY: &str =
    "trap '' TERM HUP; sleep 7001 & (sleep 7002 &); setsid sleep 7003 & echo started; sleep 7004";
/// Waits a while for that family to go, since a signal takes effect a moment after it is sent.
const SURVIVORS: &str = "for _ in $(seq 250); do ps | grep -q 'sleep 700[0-9]' || exit; sleep 0.02; \
                         done; ps | grep 'sleep 700[0-9]'";

/// Bytes of every value, in no short cycle.
pub(super) fn noise(length: usize) -> Vec<u8> {
    (0..length as u32).map(|at| (at.wrapping_mul(0x9e37_79b1) >> 23) as u8).collect()
}

/// Reads until standard output has shown `text`, and returns what came.
pub(super) async fn read_until(output: &mut OutputStream, text: &str) -> Result<String> {
    let mut seen = String::new();
    while !seen.contains(text) {
        let piece =
            tokio::time::timeout(wait_timeout(), output.try_next()).await.unwrap_or(Ok(None))?;
        let piece = piece.with_context(|| format!("expected {text:?}, and got only {seen:?}"))?;
        ensure!(piece.stream == StreamKind::Stdout, "expected {text:?}, and got {piece:?}");
        seen += &String::from_utf8_lossy(&piece.bytes);
    }
    Ok(seen)
}

async fn begin(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.launch(SandboxSpec::new("web", fixture.idle())).await.map(drop)
}

pub(super) async fn streams(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    let driver = fixture.driver().await?;
    let input = noise(3 << 20);
    let echo = shell("tee /in; cat /in >&2; printf end; exit 3").stdin(true);
    let output = driver.spawn("web", echo).await?.communicate(&input).await?;
    let shape = (output.code, output.stdout.len(), output.stderr.len(), output.truncated);
    ensure!(
        shape == (Some(3), input.len() + 3, input.len(), false),
        "its code, sizes and cut are {shape:?}"
    );
    let unchanged = output.stdout == [&input[..], b"end"].concat() && output.stderr == input;
    ensure!(unchanged, "the bytes were changed on their way");

    for stdin in [false, true] {
        let output = fixture.output("web", ExecRequest::new(["wc", "-c"]).stdin(stdin)).await?;
        ensure!(output.stdout == "0\n", "an empty input gave {output:?}");
    }

    let Exec { stdin, mut output, process, .. } =
        driver.spawn("web", shell("cat; echo over").stdin(true)).await?;
    let mut stdin = stdin.context("it has no input")?;
    for line in ["one\n", "two\n"] {
        stdin.write_all(line.as_bytes()).await?;
        stdin.flush().await?;
        read_until(&mut output, line).await?;
    }
    stdin.shutdown().await?;
    read_until(&mut output, "over\n").await?;
    ensure!(process.wait().await? == Some(0), "it did not end with its input");

    // More than one pipe holds, and read only after the command has ended.
    let Exec { output, process, .. } = driver.spawn("web", shell("head -c 100000 /in")).await?;
    ensure!(process.wait().await? == Some(0), "a command whose output waited failed");
    let late = output.try_fold(0, async |sum, piece| Ok(sum + piece.bytes.len())).await?;
    ensure!(late == 100_000, "a late reader got {late} of 100000 bytes");

    let cap = limits::EXEC_OUTPUT_BYTES;
    let flood = format!("dd if=/dev/zero bs=64k count={} 2>&-; echo whole >&2", (cap >> 16) + 16);
    let output = fixture.output("web", shell(&flood)).await?;
    let shape = (output.stdout.len(), output.truncated, &output.stderr[..]);
    ensure!(shape == (cap, true, b"whole\n"), "past the cap, it captured {shape:?}");

    if fixture.guest == Some(false) {
        fixture.unless_on_cluster(
            "containerd may never end an exec that leaves megabytes of input unread",
        )?;
    }
    let deaf = driver.spawn("web", shell("exit 5").stdin(true)).await?.communicate(&input).await?;
    ensure!(deaf.code == Some(5), "a command that read no input gave {deaf:?}");
    Ok(())
}

pub(super) async fn terminal(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    // Some runtimes can size a terminal only once its command runs.
    let script = "tty; until stty size 2>&- | grep '^[1-9]'; do sleep 0.02; done; echo both >&2; read -r line; echo got $line; stty size; \
                  stty raw -echo; echo raw; head -c 4; read -r _; exit 4";
    let request = shell(script).stdin(true).tty(TerminalSize::new(101, 31));
    let Exec { stdin, mut output, process, .. } =
        fixture.driver().await?.spawn("web", request).await?;
    let mut stdin = stdin.context("it has no input")?;
    let seen = read_until(&mut output, "both\r\n").await?;
    ensure!(seen.starts_with("/dev/pts/") && seen.contains("\n31 101\r"), "it began with {seen:?}");
    process.resize(TerminalSize::new(132, 43)).await?;
    stdin.write_all(b"hello\n").await?;
    let seen = read_until(&mut output, "raw\n").await?;
    ensure!(seen.contains("got hello\r\n43 132\r\n"), "after a resize it showed {seen:?}");
    // Ctrl-P and Ctrl-Q are how Docker's and Podman's own clients detach.
    stdin.write_all(b"\x01\x10\x11\x03").await?;
    read_until(&mut output, "\x01\x10\x11\x03").await?;
    stdin.write_all(b"\n").await?;
    ensure!(process.wait().await? == Some(4), "its exit code is lost");

    let output = fixture.output("web", shell("[ -t 0 ] || [ -t 1 ] || echo none")).await?;
    ensure!(output.stdout == "none\n", "it has a terminal that it did not ask for");
    Ok(())
}

pub(super) async fn options(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let main = fixture.idle().user("app").workdir("/www").env("KEPT", "own").env("CHANGED", "own");
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let seen = "echo $(id -u):$(id -g) $(pwd) \"$KEPT\" \"$CHANGED\" \"$ADDED\"";
    let changed = |request: ExecRequest| {
        request.user("root").workdir("/tmp").env("CHANGED", "a b=c").env("ADDED", "é\n$x")
    };
    fixture.check_inside_with("web", changed, &[(seen, "0:0 /tmp own a b=c é\n$x")]).await?;
    fixture
        .check_inside_with("web", |request| request.user("7:8"), &[(seen, "7:8 /www own own")])
        .await?;
    fixture.check_inside("web", &[(seen, "1000:100 /www own own")]).await?;
    let words =
        fixture.output("web", ExecRequest::new(["printf", "[%s]", "a b", "", "$x*"])).await?;
    ensure!(words.stdout == "[a b][][$x*]", "its arguments were changed: {words:?}");

    let driver = fixture.driver().await?;
    for (what, request) in [
        ("a missing command", ExecRequest::new(["/no/such/program"])),
        ("a file that is no program", ExecRequest::new(["/www/index.html"])),
        ("a missing folder", ExecRequest::new(["true"]).workdir("/no/such/folder")),
        ("a missing user", ExecRequest::new(["true"]).user("nobody-here")),
    ] {
        let ran = driver.exec("web", request.timeout(wait_timeout())).await;
        let failed = match &ran {
            Ok(output) => matches!(output.code, Some(126 | 127)),
            Err(error) => error.kind() == ErrorKind::StartFailed,
        };
        ensure!(failed, "{what} gave {ran:?}");
    }
    refused(driver.exec("web", shell("true").container("x")).await, ErrorKind::InvalidInput, "x")?;
    driver.stop("web", Default::default()).await?;
    refused(driver.exec("web", shell("true")).await, ErrorKind::WrongPhase, "stopped")
}

/// Checks that a timeout ends a command with all its children, and no other command.
pub(super) async fn times_out(fixture: &mut Fixture, name: &str) -> Result<()> {
    let driver = fixture.driver().await?;
    let neighbour = driver.spawn(name, shell("cat").stdin(true)).await?;
    let late = driver.exec(name, shell(FAMILY).timeout(Duration::from_secs(1))).await;
    refused(late, ErrorKind::Timeout, "1s")?;
    fixture.check_inside(name, &[(SURVIVORS, "")]).await.context("after a timeout")?;
    let output = neighbour.communicate(b"alive").await?;
    ensure!(output.is_success() && output.stdout == "alive", "another command gave {output:?}");
    Ok(())
}

pub(super) async fn timeout(fixture: &mut Fixture) -> Result<()> {
    begin(fixture).await?;
    times_out(fixture, "web").await?;
    let mut exec = fixture.driver().await?.spawn("web", shell(FAMILY)).await?;
    read_until(&mut exec.output, "started").await?;
    exec.process.kill().await?;
    let process = exec.process.clone();
    let output = exec.communicate(&[]).await?;
    ensure!(output.code == Some(137), "a command that was killed gave {output:?}");
    process.kill().await.context("a second kill must do nothing")?;
    fixture.check_inside("web", &[(SURVIVORS, "")]).await.context("after a kill")
}

pub(super) async fn cut_short(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let driver = fixture.driver().await?;
    for name in ["killed", "removed", "orphaned", "crashed"] {
        if name == "orphaned" {
            fixture.require_orphan_detection().await?;
        }
        let main = fixture.run(fixture.spec(name, "graceful")).await?.main()?;
        let mut exec = driver.spawn(name, shell("echo started; sleep 86400")).await?;
        read_until(&mut exec.output, "started").await?;
        let kill = Fault::KillTask(main.clone());
        let faults = match name {
            "killed" => vec![kill],
            "removed" => vec![Fault::Remove(main)],
            "orphaned" => vec![Fault::KillMonitor(main), kill],
            _ => vec![Fault::CrashDaemon, kill, Fault::StartDaemon],
        };
        for fault in faults {
            fixture.inject(fault).await?;
        }
        // Its output may have broken off with an error, so its code is asked for separately.
        let process = exec.process.clone();
        for code in [exec.communicate(&[]).await.map(|output| output.code), process.wait().await] {
            let honest = match &code {
                Ok(code) => *code != Some(0),
                Err(error) => error.kind() != ErrorKind::Timeout,
            };
            ensure!(honest, "a command in {name} gave {code:?}");
        }
        driver.stop(name, Default::default()).await?;
        fixture.wait_any_exit(name, 1).await?;
    }
    Ok(())
}
