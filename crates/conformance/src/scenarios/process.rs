//! The fields that shape a container's process.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sandbox_driver_api::{ByteSize, Cpus, ErrorKind, SandboxSpec, Signal, StopOptions};

use super::exec::times_out;
use crate::Host;
use crate::fixture::{Fixture, provided, refused};

/// The task's user and group.
const IDS: &str = "awk '/^[UG]id:/ { printf \"%s \", $2 }' /proc/1/status";
const TERMINAL: &str = "readlink /proc/1/fd/1 | grep -c '^/dev/pts/'";
const ENVIRONMENT: &str = "tr '\\0' '\\n' </proc/1/environ";

pub(super) async fn identity(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.launch(SandboxSpec::new("plain", fixture.idle())).await?;
    let defaults =
        [(IDS, "0 0"), ("readlink /proc/1/cwd", "/"), ("hostname", "plain"), (TERMINAL, "0")];
    fixture.check_inside("plain", &defaults).await?;

    let main = fixture.idle().user("app").workdir("/made/for it").tty(true);
    let side = fixture.idle().user("1234:5678").workdir("/tmp");
    fixture.launch(fixture.pod("pod", main, side).hostname("box.example")).await?;
    let by_name = [
        (IDS, "1000 100"),
        ("id -u; id -g", "1000\n100"),
        ("echo $HOME", "/tmp"),
        ("readlink /proc/1/cwd; pwd", "/made/for it\n/made/for it"),
        ("hostname; cat /etc/hostname", "box.example\nbox.example"),
        (TERMINAL, "1"),
    ];
    fixture.check_inside("pod", &by_name).await?;
    let by_number = [
        (IDS, "1234 5678"),
        ("id -u; id -G", "1234\n5678"),
        ("readlink /proc/1/cwd", "/tmp"),
        ("hostname", "box.example"),
        (TERMINAL, "0"),
    ];
    fixture.check_inside_side("pod", &by_number).await?;

    let stranger = SandboxSpec::new("stranger", fixture.idle().user("nobody-here"));
    let ran = fixture.try_run(stranger).await;
    ensure!(
        ran.as_ref().is_err_and(|error| error.to_string().contains("nobody-here")),
        "a user that the image lacks gave {ran:#?}"
    );
    Ok(())
}

pub(super) async fn stop_settings(fixture: &mut Fixture) -> Result<()> {
    const GRACE: Duration = Duration::from_millis(700);
    const DEFAULT_GRACE: Duration = Duration::from_secs(10);
    fixture.host().await?;
    let driver = fixture.driver().await?;
    let polite = fixture.script("trap 'exit 42' INT; touch /up; sleep 86400 & wait");
    let polite = polite.stop_signal(Signal::INT).stop_grace(DEFAULT_GRACE);
    fixture.launch(SandboxSpec::new("polite", polite)).await?;
    fixture.sh("polite", "until [ -e /up ]; do sleep 0.02; done").await?;
    driver.stop("polite", StopOptions::default()).await?;
    let exit = fixture.wait_exit("polite", 1, &["requested"]).await?;
    ensure!(exit.code == Some(42) && !exit.forced, "its own stop signal gave {exit:#?}");

    fixture.run(SandboxSpec::new("stubborn", fixture.puppet("stubborn").stop_grace(GRACE))).await?;
    let began = Instant::now();
    driver.stop("stubborn", StopOptions::default()).await?;
    let (took, exit) = (began.elapsed(), fixture.wait_exit("stubborn", 1, &["requested"]).await?);
    ensure!(exit.forced && (GRACE..DEFAULT_GRACE).contains(&took), "after {took:?}: {exit:#?}");
    Ok(())
}

pub(super) async fn env_files(fixture: &mut Fixture) -> Result<()> {
    let host = fixture.host().await?;
    let windows = "\u{feff}T_BOM=first\r\n# T_COMMENT=1\r\n\r\nT_LATER=old\r\nT_OWN=file\r\n\
                   T_QUOTED=\"a b\" # c=d\r\nT_EMPTY=\r\n";
    let files = [host.write("a.env", windows)?, host.write("b.env", "T_LATER=né")?];
    let main = fixture.idle().env_file(&files[0]).env_file(&files[1]).env("T_OWN", "spec");
    let spec = SandboxSpec::new("web", main);
    fixture.launch(spec.clone()).await?;
    // They are read once, so the next run does not need them.
    files.iter().try_for_each(std::fs::remove_file)?;
    let driver = fixture.driver().await?;
    fixture.restart("web", StopOptions::default()).await?;
    let expected = "T_BOM=first|T_EMPTY=|T_LATER=né|T_OWN=spec|T_QUOTED=\"a b\" # c=d|";
    let of = |source| format!("{source} | grep ^T_ | sort | tr '\\n' '|'");
    fixture.check_inside("web", &[(&of(ENVIRONMENT), expected), (&of("env"), expected)]).await?;

    let again = SandboxSpec::new("again", spec.containers[0].clone());
    refused(driver.create(again).await, ErrorKind::InvalidInput, ".env")
}

pub(super) async fn resources(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    let main = fixture.idle().memory(ByteSize::mib(48)).cpus(Cpus::from_millis(500)).pids(24);
    fixture.launch(SandboxSpec::new("web", main)).await?;
    // Each has its form for cgroup v2, and then for v1.
    let read = |files| format!("cd /sys/fs/cgroup; cat {files} 2>/dev/null | xargs");
    let checks = [
        (&*read("memory.max memory/memory.limit_in_bytes"), "50331648"),
        (&read("cpu.max cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us"), "50000 100000"),
        (&read("pids.max pids/pids.max"), "24"),
        // A shell that has 128 MiB in a variable is killed, with or without swap on the host.
        ("(x=x; for _ in $(seq 27); do x=$x$x; done) 2>&- & wait $! 2>&-; echo $?", "137"),
        ("(for _ in $(seq 24); do sleep 600 >&- & done; echo unlimited) 2>&-; echo", ""),
    ];
    fixture.check_inside("web", &checks).await
}

pub(super) async fn oci_runtime(fixture: &mut Fixture) -> Result<()> {
    let other = provided(fixture.host().await?.oci_runtime, "other OCI runtime")?;
    let marked = format!("{ENVIRONMENT} | grep -cx {}", Host::RUNTIME_MARK);
    fixture.launch(SandboxSpec::new("usual", fixture.idle())).await?;
    fixture.check_inside("usual", &[(&marked, "0")]).await?;
    fixture.launch(fixture.pod("other", fixture.idle(), fixture.idle()).runtime(other)).await?;
    fixture.check_inside("other", &[(&marked, "1")]).await?;
    fixture.check_inside_side("other", &[(&marked, "1")]).await?;
    // Such a runtime may have a kernel of its own, where the host's signals do not reach.
    times_out(fixture, "other").await?;

    let unknown = SandboxSpec::new("unknown", fixture.idle()).runtime("no-such-runtime");
    refused(fixture.try_run(unknown).await, ErrorKind::Unsupported, "no-such-runtime")
}
