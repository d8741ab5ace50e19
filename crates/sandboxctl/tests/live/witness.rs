//! The witness in a watcher of its own process, with each choice of sources.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use sandbox_driver::WitnessSource::{PidfdInfo, ProcessEvents};
use sandbox_driver::{Capability, Cause, DriverInfo, Exit, Status};
use sandbox_driver_conformance::puppet::{self, Act};
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::Testbed;

use crate::ctl::{Ctl, Follower, id, send};

/// Runs a puppet, and waits until the watcher holds it and it can be told things.
async fn run(testbed: &Testbed, watch: &mut Follower, name: &str, flags: &str) -> Result<Status> {
    let script = format!("exec {} graceful", puppet::PATH);
    let status =
        Ctl::new(testbed).status(&format!("run --name {name} {flags}IMAGE -- {script}")).await?;
    testbed.inject(Fault::Tell(id(&status, "main")?, Act::Nothing)).await?;
    // It takes hold of a task before it shows it.
    watch.until(|shown| shown.name == name && shown.revision >= status.revision).await
}

async fn exit(watch: &mut Follower, name: &str) -> Result<Exit> {
    let ended = watch.until(|status| status.name == name && status.exit.is_some()).await?;
    ended.exit.context("it has no exit")
}

pub(crate) async fn sender(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    for (name, flags) in [("traced", ""), ("untraced", " --witness-without signal_trace")] {
        let mut watch = ctl.follow(&format!("watch{flags}")).await?;
        let status = run(testbed, &mut watch, name, "").await?;
        let task = status.containers[0].pid.context("it has no pid")?;
        let script = format!(
            "kill -HUP {task}; cp /bin/sh earlyoom; ./earlyoom -c 'echo $$; kill -KILL {task}'"
        );
        let words = format!("killed by pid {} (earlyoom), uid 0", ctl.shell(&script).await?);
        let exit = exit(&mut watch, name).await?;
        let told = ctl.shell(&format!("sandboxctl explain {name}")).await?;
        let traced = flags.is_empty();
        ensure!(exit.cause == Cause::Signaled && exit.sender.is_some() == traced, "{exit:#?}");
        ensure!(told.contains(&words) == traced, "{told}");
        ctl.status(&format!("status {name}")).await?;
    }
    Ok(())
}

pub(crate) async fn old_kernel(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    // The second is a gateway in a container that shares only the host's pids.
    for prefix in ["", "unshare --net "] {
        let call = format!("{prefix}sandboxctl --json --witness-without pidfd_info info");
        let info: DriverInfo = serde_json::from_str(&ctl.shell(&call).await?)?;
        let uses = |source| info.witness_sources.contains(&source);
        let able = info.capabilities.has(Capability::KernelWaitStatus);
        ensure!(able && uses(ProcessEvents) && !uses(PidfdInfo), "{info:#?}");
    }
    let told = ctl.shell("sandboxctl --witness-without pidfd_info,process_events doctor").await?;
    ensure!(told.contains("gives no wait status") && told.contains("Linux 6.15"), "{told}");
    Ok(())
}

/// A child is OOM-killed and then the host kills the task, all while the watcher is stopped.
pub(crate) async fn stopped_watcher(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    for (name, flags, cause) in [
        ("traced", "", Cause::Signaled),
        ("logged", " --witness-without signal_trace", Cause::Unknown),
        ("counted", " --witness-without signal_trace,kernel_log", Cause::Unknown),
    ] {
        let mut watch = ctl.follow(&format!("watch{flags}")).await?;
        let status = run(testbed, &mut watch, name, "--memory 24Mi ").await?;
        let (main, task) = (id(&status, "main")?, status.containers[0].pid.context("no pid")?);
        send(&watch.child, Signal::STOP)?;
        testbed.inject(Fault::Tell(main.clone(), Act::ChildHog)).await?;
        // The puppet starts its server only once its child is gone.
        testbed.inject(Fault::Tell(main.clone(), Act::Listen)).await?;
        ctl.shell(&format!("until grep -q ' 0A ' /proc/{task}/net/tcp*; do sleep 0.05; done"))
            .await?;
        // The time is the fault.
        tokio::time::sleep(Duration::from_millis(600)).await;
        testbed.inject(Fault::KillTask(main)).await?;
        send(&watch.child, Signal::CONT)?;
        let exit = exit(&mut watch, name).await?;
        ensure!(exit.cause == cause, "{name}: {exit:#?}");
    }
    Ok(())
}
