//! The testbed leaves nothing behind, however its program ends.

use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};
use sandbox_driver_testbed::Testbed;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::ctl::DEADLINE;

/// The processes that are in a cgroup with this name.
fn processes(name: &str) -> Result<usize> {
    // One that has been killed and waits for the host's init to reap it has no program.
    let alive = std::fs::read_dir("/proc")?
        .flatten()
        .filter(|entry| entry.path().join("exe").read_link().is_ok());
    let cgroups =
        alive.filter_map(|entry| std::fs::read_to_string(entry.path().join("cgroup")).ok());
    Ok(cgroups.filter(|cgroups| cgroups.contains(name)).count())
}

pub(crate) async fn interrupted_suite(testbed: &Testbed) -> Result<()> {
    for signal in [Signal::INT, Signal::KILL] {
        let temp = tempfile::Builder::new().prefix("t").tempdir()?;
        let mut suite = std::process::Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
        suite
            .args(["conformance", "--backend", testbed.runtime().as_str()])
            .env("TMPDIR", temp.path());
        suite.process_group(0).stderr(Stdio::piped());
        let mut suite = tokio::process::Command::from(suite).kill_on_drop(true).spawn()?;
        let mut progress = BufReader::new(suite.stderr.take().context("no output")?).lines();
        progress.next_line().await?.context("the suite did not start")?;
        let folder = std::fs::read_dir(&temp)?.next().context("the testbed has no folder")??;
        let name = folder.file_name().to_string_lossy().into_owned();
        ensure!(processes(&name)? > 0, "the testbed's processes are not found");

        // As a terminal does, to the whole group.
        let group = suite
            .id()
            .and_then(|pid| Pid::from_raw(pid.cast_signed()))
            .context("the suite has ended")?;
        rustix::process::kill_process_group(group, signal)?;
        ensure!(!suite.wait().await?.success());
        let cleaned = async {
            while folder.path().exists() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(DEADLINE, cleaned).await.context("the folder is left")?;
        let cgroups = std::process::Command::new("find")
            .args(["/sys/fs/cgroup", "-name", &name])
            .output()?
            .stdout;
        ensure!(processes(&name)? == 0 && cgroups.is_empty(), "processes or cgroups are left");
        ensure!(
            !std::fs::read_to_string("/proc/self/mountinfo")?.contains(&name),
            "mounts are left"
        );
    }
    Ok(())
}
