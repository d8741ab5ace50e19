//! What the guest adds to commands.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver_api::{
    ErrorKind, ExecRequest, ExecResult, Reason, SandboxDriverExt, SandboxSpec, Signal, StreamKind,
    Subject, TerminalSize,
};
use tokio::io::AsyncWriteExt;

use super::exec::read_until;
use crate::fixture::{Fixture, refused, refused_for, shell};
use crate::time::{eventually, scaled, wait_timeout};

/// Prints each `sleep 70N`. Then it waits for there to be no zombie, since a keeper is one for a
/// moment after its command's result.
const LEFT: &str = "ps | grep 'sleep 70[0-9]$'; while ps -o stat | grep -q '^Z'; do :; done";

pub(super) async fn results(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.with_guest(fixture.idle()).await?;
    let exited = |code| ExecResult::default().code(code);
    let killed = |signal: Signal| exited(signal.exit_code()).signal(signal);
    for (script, expected) in [
        ("exit 137", exited(137)),
        ("kill -KILL $$", killed(Signal::KILL)),
        ("kill -SEGV $$", killed(Signal::SEGV)),
    ] {
        let output = driver.exec("web", shell(script)).await?;
        let is_right = (output.code, output.signal) == (expected.code, expected.signal);
        ensure!(is_right, "`{script}` gave {output:?}");
    }

    let waiting =
        |trap: &str| shell(&format!("{trap}; sh -c 'echo up; exec sleep 701'; sleep 702"));
    let mut plain = driver.spawn("web", waiting(":")).await?;
    read_until(&mut plain.output, "up").await?;
    plain.process.signal(Signal::TERM).await?;
    let result = plain.process.result().await?;
    ensure!(result == killed(Signal::TERM), "after SIGTERM it gave {result:?}");
    plain.process.signal(Signal::TERM).await.context("a signal after the end must do nothing")?;

    let mut tidy = driver.spawn("web", waiting("trap 'echo tidied; exit 3' INT")).await?;
    read_until(&mut tidy.output, "up").await?;
    tidy.process.interrupt(Signal::INT, wait_timeout()).await?;
    let output = tidy.communicate(&[]).await?;
    ensure!(output.code == Some(3) && output.stdout.ends_with(b"tidied\n"), "it gave {output:?}");

    let mut deaf = driver.spawn("web", waiting("trap '' INT")).await?;
    read_until(&mut deaf.output, "up").await?;
    deaf.process.interrupt(Signal::INT, Duration::from_millis(100)).await?;
    let result = deaf.process.result().await?;
    ensure!(result == killed(Signal::KILL), "after the grace period it gave {result:?}");
    fixture.check_inside("web", &[(LEFT, "")]).await?;

    // The child holds the output, and writes to it only once the result is in.
    let script = "mkfifo /tmp/go /tmp/done; (read a </tmp/go; seq 99999; echo lives >/tmp/done) & echo started";
    let output = fixture.output("web", shell(script)).await?;
    ensure!(output.stdout == "started\n", "a command with a child gave {output:?}");
    fixture.check_inside("web", &[("echo >/tmp/go; cat /tmp/done", "lives")]).await?;

    let mut noisy = driver.spawn("web", shell("yes & sleep 0.2; echo oops >&2; wait")).await?;
    while noisy.output.try_next().await?.context("the output ended")?.stream != StreamKind::Stderr {
    }
    noisy.process.kill().await?;

    let input = b"a line\n".repeat(1_500_000);
    for _ in 0..30 {
        let head = ExecRequest::new(["head", "-n1"]).stdin(true).timeout(wait_timeout());
        let output = driver.spawn("web", head).await?.communicate(&input).await?;
        let is_right =
            output.is_success() && output.stdout == "a line\n" && output.stderr.is_empty();
        ensure!(is_right, "a command that left its input unread gave {output:?}");
    }
    Ok(())
}

pub(super) async fn refusals(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.with_guest(fixture.idle().workdir("/www")).await?;
    fixture.sh("web", "mkdir -m 700 /closed; printf '\\0\\1' >/junk; chmod +x /junk").await?;
    let run = |program: &str| ExecRequest::new([program]).timeout(wait_timeout());
    for (request, subject, reason) in [
        (run("nosuch"), Subject::Program, Reason::NotFound),
        (run("/no/such"), Subject::Program, Reason::NotFound),
        (run("true").env("PATH", "/nowhere"), Subject::Program, Reason::NotFound),
        (run("/www/index.html"), Subject::Program, Reason::PermissionDenied),
        (run("/www"), Subject::Program, Reason::PermissionDenied),
        (run("/junk"), Subject::Program, Reason::NotExecutable),
        (run("true").workdir("/no/such"), Subject::Workdir, Reason::NotFound),
        (run("true").workdir("/junk"), Subject::Workdir, Reason::NotADirectory),
        (run("true").workdir("/closed").user("app"), Subject::Workdir, Reason::PermissionDenied),
        (run("true").user("nobody-here"), Subject::User, Reason::NotFound),
        (run("true").user("app:no-group"), Subject::User, Reason::NotFound),
    ] {
        let what = format!("{request:?} as {:?} in {:?}", request.user, request.workdir);
        let ran = driver.exec("web", request).await;
        refused_for(ran, ErrorKind::StartFailed, (subject, reason)).context(what)?;
    }

    // A guest of that user's is running, with the groups that the user had.
    fixture.sh("web", "echo late:x:77:app >>/etc/group; rm -r /www").await?;
    let as_app = |request: ExecRequest| request.user("app").workdir("/");
    fixture.check_inside_with("web", as_app, &[("id -G | grep -ow 77", "77")]).await?;
    let homeless = driver.exec("web", run("true")).await;
    refused_for(homeless, ErrorKind::StartFailed, (Subject::Workdir, Reason::NotFound))?;
    fixture.output("web", shell("mkdir /www; touch /www/new").workdir("/")).await?;
    fixture.check_inside("web", &[("pwd; ls", "/www\nnew")]).await?;

    // The container's own folder is open to each of its users, whatever is above it.
    fixture.launch(SandboxSpec::new("shut", fixture.idle().workdir("/closed/inner"))).await?;
    fixture.sh("shut", "chmod 700 /closed; touch seen").await?;
    fixture.check_inside_with("shut", |request| request.user("app"), &[("ls", "seen")]).await
}

pub(super) async fn timeouts(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.with_guest(fixture.script("exec sleep 86400").pids(30)).await?;
    let brief = |script: &str| shell(script).timeout(Duration::from_millis(300));
    let hidden = "(env -i setsid sleep 705 &); env -i setsid sleep 706 & sleep 707";
    let eight = "for _ in 1 2 3 4 5 6 7 8; do sleep 708 & done; wait";
    // The last has stopped the process that is to enforce the timeout.
    for script in [hidden, eight, eight, eight, eight, eight, "kill -STOP $PPID; sleep 709"] {
        let exec = driver.spawn("web", brief(script)).await?;
        let result = exec.process.result().await?;
        ensure!(result.timed_out && result.signal == Some(Signal::KILL), "it gave {result:?}");
        refused(exec.communicate(&[]).await, ErrorKind::Timeout, "300ms")?;
        fixture
            .check_inside("web", &[(LEFT, "")])
            .await
            .with_context(|| format!("after `{script}`"))?;
    }
    let failed = driver.spawn("web", shell("exit 1")).await?.process.result().await?;
    ensure!(failed == ExecResult::default().code(1), "a plain failure gave {failed:?}");

    let script = format!("echo up; {hidden}");
    let mut orphan =
        driver.spawn("web", shell(&script).timeout(scaled(Duration::from_secs(2)))).await?;
    read_until(&mut orphan.output, "up").await?;
    drop((orphan, driver));
    fixture.close_if_shared().await?;
    let gone = format!("while ps | grep -q 'sleep 70[0-9]$'; do sleep 0.05; done; {LEFT}");
    fixture.check_inside("web", &[(&gone, "")]).await.context("after its driver has gone")
}

pub(super) async fn many(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.with_guest(fixture.script("exec sleep 86400")).await?;

    // It starts no two programs at once, so that the numbers do not depend on a race.
    let census = "g=$(awk '/PPid/ {print $2}' /proc/$PPID/status); set -- /proc/$g/fd/*; echo $#; set -- /proc/[0-9]*; echo $#";
    let before = fixture.sh("web", census).await?;

    // A terminal that is full of input, and whose caller and then command go.
    let typed = shell("sleep 0.5").stdin(true).tty(TerminalSize::default());
    let mut keys = driver.spawn("web", typed).await?.stdin.context("it has no input")?;
    // On a busy host the command may be over first.
    let _ = keys.write_all(&b"typed ahead\n".repeat(20_000)).await;
    drop(keys);

    let mut unread = driver.spawn("web", shell("seq 2000000")).await?;
    let deaf = driver.spawn("web", shell("sleep 701").stdin(true)).await?;
    let (stop_deaf, flood) = (deaf.process.clone(), vec![0; 8 << 20]);
    let echo = async |number: usize| {
        let output = driver.exec("web", shell(&format!("echo {number}"))).await?;
        ensure!(output.stdout == format!("{number}\n"), "command {number} gave {output:?}");
        Ok(())
    };
    let others = async {
        let each: Vec<_> = (0..400).map(echo).collect();
        stream::iter(each).buffer_unordered(100).try_collect::<()>().await?;
        Ok::<_, anyhow::Error>(stop_deaf.kill().await?)
    };
    futures::try_join!(others, async { Ok(deaf.communicate(&flood).await?) })?;
    let bytes = unread.output.by_ref().try_fold(0, async |sum, piece| Ok(sum + piece.bytes.len()));
    ensure!(bytes.await? == 14_888_896, "the output that had waited is not whole");
    drop((unread, stop_deaf));

    let count = || async {
        let said = driver.exec("web", shell(census)).await?.stdout;
        Ok(String::from_utf8_lossy(&said).trim().to_owned())
    };
    let numbers = |text: &str| text.lines().flat_map(str::parse).collect::<Vec<u32>>();
    let is_no_more = |now: &String| {
        numbers(now).len() == 2 && numbers(now).iter().zip(numbers(&before)).all(|(a, b)| *a <= b)
    };
    let what = format!("at most {before:?} descriptors and processes");
    eventually(&what, count, is_no_more).await.map(drop)
}
