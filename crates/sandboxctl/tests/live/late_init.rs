//! A `runc init` that outlives its create, and makes its mount points in a bundle that has gone.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use sandbox_driver::ContainerId;
use sandbox_driver_testbed::Testbed;

use crate::ctl::{Ctl, DEADLINE, id};
use crate::interruptions::clear;

/// runc takes long enough over these to be stopped among them.
const MOUNTS: usize = 1000;

/// The next call, a start or a removal, meets the process itself or the folders that it has made.
pub(crate) async fn leaves_nothing(testbed: &Testbed) -> Result<()> {
    let (ctl, before) = (Ctl::new(testbed), testbed.traces().await?);
    let mounts: String = (0..MOUNTS).map(|number| format!(" --tmpfs /held/{number}")).collect();
    for (has_ended, starts) in [(false, false), (false, true), (true, false), (true, true)] {
        let round = async {
            let web = ctl.status(&format!("run --name web{mounts} IMAGE")).await?;
            ctl.text("stop --grace 0s web").await?;
            let container = id(&web, "main")?;

            let mut caller = ctl.command("start web").stdout(Stdio::null()).spawn()?;
            let init = until("runc mounts nothing", || mounting(&container)).await?;
            kill_process(init, Signal::STOP)?;
            caller.kill().await?;
            if has_ended {
                // The test makes the folders: runc does so only if it was stopped between two mounts.
                kill_process(init, Signal::KILL)?;
                let bundle = bundle(testbed, &container)?;
                until("containerd keeps the bundle", || (!bundle.exists()).then_some(())).await?;
                // containerd clears up twice, and would take a folder that is half made.
                let draft = bundle.with_extension("draft");
                fs::create_dir_all(draft.join("rootfs/held/0"))?;
                fs::rename(draft, bundle)?;
            }
            if starts {
                let started = tokio::time::timeout(DEADLINE, ctl.status("start web")).await;
                ensure!(started.context("the start hangs")??.ready, "it does not run");
            }
            clear(testbed, &ctl, &before).await
        };
        round.await.with_context(|| format!("it has ended: {has_ended}, a start: {starts}"))?;
    }
    Ok(())
}

fn bundle(testbed: &Testbed, container: &ContainerId) -> Result<PathBuf> {
    let daemon = testbed.daemon_pids().pop().context("containerd does not run")?;
    let tasks = "run/containerd/io.containerd.runtime.v2.task/testbed";
    Ok(format!("/proc/{daemon}/root/{tasks}/{container}").into())
}

/// The container's process, once it has begun with [`MOUNTS`].
fn mounting(container: &ContainerId) -> Option<Pid> {
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let has = |file, text| {
            fs::read_to_string(entry.path().join(file)).is_ok_and(|all| all.contains(text))
        };
        (has("cgroup", container.as_str()) && has("mountinfo", "/held/")).then_some(pid)
    })
}

async fn until<T>(failure: &str, found: impl Fn() -> Option<T>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = found() {
            return Ok(found);
        }
        ensure!(began.elapsed() < DEADLINE, "{failure}");
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
