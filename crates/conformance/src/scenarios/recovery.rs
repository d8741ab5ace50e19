//! Probes and restart policies.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    ByteSize, Capability, ConditionKind, DeleteOptions, Namespace, Phase, Probe, RecoverOptions,
    RestartPolicy, SandboxSpec, Status,
};

use super::evidence::OOM;
use super::grace;
use super::lifecycle::WAIT_STATUS;
use crate::inside::offered;
use crate::puppet::{self, Act};
use crate::stage::{Live, Stage};
use crate::{Behaviour, Fault};

const FIRST_DELAY: Duration = Duration::from_millis(100);
/// Holds a probe's command once `/hold` exists, so that the daemon is killed while none is starting.
///
/// dockerd asks the shim to start a command, and is killed; the shim opens the command's FIFOs, and
/// waits 30 s for a reader; the next dockerd serves nobody until that shim answers. A write of more
/// than a pipe holds shows that the shim has opened them.
const GATE: &str = r#"[ -e /hold ] || exec "$@"; seq 40000; seq 40000 >&2; exec sleep 86400"#;

fn brisk(probe: Probe) -> Probe {
    probe.period(Duration::from_millis(200)).timeout(Duration::from_secs(20)).failure_threshold(2)
}

async fn supervise(stage: &mut Stage) -> Result<()> {
    let driver = stage.driver().await?;
    let supervising = offered(stage.harness.supervise(driver, FIRST_DELAY), "supervisor")?;
    stage.tasks.spawn(async move { drop(supervising.await) });
    Ok(())
}

pub(super) async fn readiness(stage: &mut Stage) -> Result<()> {
    stage.require(Capability::NetworkProbes).await?;
    let driver = stage.driver().await?;
    // It answers on the same port, in a network that no other sandbox's probe may reach.
    stage.run(stage.spec("neighbour", "server")).await?;
    for (name, probe) in
        [("tcp", Probe::tcp(puppet::PORT)), ("http", Probe::http(puppet::PORT, "/"))]
    {
        driver
            .create(SandboxSpec::new(name, stage.puppet("graceful").readiness(brisk(probe))))
            .await?;
        let started = Live(driver.start(name).await?);
        ensure!(started.phase == Phase::Running && !started.ready, "start gave {:#?}", started.0);
        stage.tell(&started.main()?, Act::Listen).await?;
        stage.running(name, 1).await?;
        stage.tell(&started.main()?, Act::Deafen).await?;
        let status = stage.shows(name, "not ready", |status| !status.ready).await?;
        ensure!(status.phase == Phase::Running, "failed readiness is no fault: {status:#?}");
        driver.delete(name, DeleteOptions::default()).await?;
    }
    driver.delete("neighbour", DeleteOptions::default()).await?;

    let Behaviour { restart_ends_tasks, crash_stalls_exec, .. } = stage.behaviour();
    let gated = (restart_ends_tasks || crash_stalls_exec) && stage.harness.host().is_some();
    let gate = if gated { &["sh", "-c", GATE, "gate"][..] } else { &[] };
    let exec = |words: [&str; 3]| brisk(Probe::exec(gate.iter().copied().chain(words)));
    let probe = exec([puppet::PATH, "read", "/mark"]);
    let alive = exec([puppet::PATH, "exit", "0"]).failure_threshold(1);
    driver
        .create(SandboxSpec::new("exec", stage.puppet("graceful").readiness(probe).liveness(alive)))
        .await?;
    ensure!(!driver.start("exec").await?.ready, "it is ready before its probe passed");
    stage.mark("exec", "/mark").await?;
    stage.running("exec", 1).await?;
    if gated {
        let both_held =
            r#"touch /hold; until [ "$(pidof sleep | wc -w)" = 2 ]; do usleep 9999; done"#;
        stage.sh("exec", both_held).await?;
    }
    stage.inject(Fault::CrashDaemon).await?;
    // The time is the fault: several probes fall due while the runtime cannot be asked.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    stage.never("exec", "failing its probe", |status| status.has(ConditionKind::LivenessFailed))?;
    stage.inject(Fault::StartDaemon).await?;
    if restart_ends_tasks {
        stage.exited("exec", &["runtime_restart"]).await?;
    }
    Ok(())
}

pub(super) async fn liveness(stage: &mut Stage) -> Result<()> {
    stage.require(Capability::NetworkProbes).await?;
    let probe = brisk(Probe::http(puppet::PORT, "/"));
    let main = stage
        .puppet("server")
        .readiness(probe.clone())
        .liveness(probe.start_period(Duration::from_secs(2)));
    let web = stage.run(SandboxSpec::new("web", main)).await?;
    stage.tell(&web.main()?, Act::Deafen).await?;
    let status = stage.phase("web", Phase::Degraded).await?;
    ensure!(status.has(ConditionKind::LivenessFailed), "{status:#?}");
    stage.tell(&web.main()?, Act::Listen).await?;
    stage.running("web", 1).await.context("no failure is final")?;

    stage.tell(&web.main()?, Act::Deafen).await?;
    stage.phase("web", Phase::Degraded).await?;
    stage.driver().await?.recover("web", RecoverOptions::default()).await?;
    stage.running("web", 2).await?;
    let exit = stage.ended("web", 1, &["requested"]).await?;
    ensure!(
        exit.cause.request().is_some_and(|r| r.condition == Some(ConditionKind::LivenessFailed)),
        "{exit:#?}"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Blow {
    Exit(i32),
    Signal,
    Oom,
    External,
    Anchor,
    Removal,
}

impl Blow {
    /// Strikes a sandbox, and returns the causes that are right for it.
    async fn strike(self, stage: &Stage, sandbox: &Live) -> Result<Vec<&'static str>> {
        let main = sandbox.main()?;
        let (fault, causes) = match self {
            Self::Exit(code) => (Fault::Tell(main, Act::Exit(code)), vec!["exited"]),
            Self::Signal => (Fault::KillTask(main), stage.given("signaled", WAIT_STATUS)),
            Self::Oom => (Fault::Tell(main, Act::Hog), stage.given("oom_killed", OOM)),
            Self::External => {
                (Fault::Kill(main), stage.external(Capability::KillRecords, "signaled"))
            }
            Self::Anchor => (Fault::KillTask(sandbox.anchor()?), vec!["anchor_died"]),
            Self::Removal => (Fault::Remove(main), Vec::new()),
        };
        stage.inject(fault).await?;
        Ok(causes)
    }
}

/// The mildest policy that names this end.
fn mildest(cause: &str, code: Option<i32>) -> RestartPolicy {
    match (cause, code) {
        ("anchor_died", _) => RestartPolicy::OnInterruption,
        ("external_request", _) | ("exited", Some(0)) => RestartPolicy::Always,
        _ => RestartPolicy::OnFailure,
    }
}

pub(super) async fn policy(stage: &mut Stage) -> Result<()> {
    let mut sandboxes = Vec::new();
    for policy in RestartPolicy::ALL {
        let mut spec = stage.anchored(policy.as_str(), Namespace::ALL).restart(*policy);
        spec.containers[0].memory = Some(ByteSize::mib(24));
        sandboxes.push(stage.run(spec).await?);
    }
    let driver = stage.driver().await?;
    // On containerd a removal takes several calls, between which a supervisor could start it again.
    let removed =
        stage.run(stage.spec("removed", "graceful").restart(RestartPolicy::Always)).await?;
    Blow::Removal.strike(stage, &removed).await?;
    stage.ended("removed", 1, &["external_request", "signaled", "exited", "unknown"]).await?;
    supervise(stage).await?;
    stage.running("removed", 2).await?;
    for blow in
        [Blow::Exit(0), Blow::Exit(7), Blow::Signal, Blow::Oom, Blow::External, Blow::Anchor]
    {
        let mut causes = Vec::new();
        for sandbox in &sandboxes {
            causes = blow.strike(stage, sandbox).await?;
        }
        // `always` comes first, so its restart shows that the supervisor has had its chance.
        for sandbox in sandboxes.iter_mut().rev() {
            let (name, run) = (sandbox.name.clone(), sandbox.run);
            let exit = stage.ended(&name, run, &causes).await?;
            if sandbox.restart < mildest(exit.cause.as_str(), exit.code) {
                let status = driver.status(&name).await?;
                ensure!(
                    status.run == run && status.backoff.is_none(),
                    "{name} must not act on {blow:?}: {status:#?}"
                );
                driver.start(&name).await?;
            }
            *sandbox = stage.running(&name, run + 1).await?;
            let by_policy = sandbox.restart >= mildest(exit.cause.as_str(), exit.code);
            ensure!(
                sandbox.backoff.is_some() == by_policy,
                "{name} shows the wrong backoff after {blow:?}"
            );
            if by_policy {
                // A caller's own restart starts the backoff over, which keeps the scenario short.
                driver.restart(&name, grace(0)).await?;
                *sandbox = stage.running(&name, run + 2).await?;
            }
        }
    }

    for sandbox in &sandboxes[..3] {
        driver.stop(&sandbox.name, grace(0)).await?;
    }
    let always = sandboxes.pop().context("there is no policy")?;
    driver.stop(&always.name, grace(0)).await?;
    for status in driver.list().await?.iter().filter(|status| status.name != "removed") {
        ensure!(
            status.phase == Phase::Stopped,
            "a policy acted while desired is stopped: {status:#?}"
        );
    }
    Ok(())
}

pub(super) async fn backoff(stage: &mut Stage) -> Result<()> {
    let second = stage.harness.open(&stage.setup).await?;
    let harness = stage.harness.clone();
    supervise(stage).await?;
    let rival = offered(harness.supervise(second, FIRST_DELAY), "supervisor")?;
    stage.tasks.spawn(async move { drop(rival.await) });
    stage.run(stage.spec("web", "graceful").restart(RestartPolicy::OnFailure)).await?;

    for run in 1..=4 {
        let web = stage.running("web", run).await?;
        let attempts = web.backoff.map_or(0, |backoff| u64::from(backoff.attempt));
        ensure!(attempts == run - 1, "run {run} came after {attempts} restarts");
        stage.tell(&web.main()?, Act::Exit(7)).await?;
        let exit = stage.ended("web", run, &["exited"]).await?;
        if run == 3 {
            stage.close().await?;
            supervise(stage).await?;
        }
        let next: Status = stage.running("web", run + 1).await?.0;
        let waited =
            next.started_at.context("it has no start time")?.duration_since(exit.at).unsigned_abs();
        let least = FIRST_DELAY * (1 << (run - 1)) * 3 / 4;
        ensure!(waited >= least, "restart {run} came after {waited:?}, and not {least:?} or more");
    }
    Ok(())
}
