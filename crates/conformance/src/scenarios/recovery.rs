//! Probes and restart policies.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    ByteSize, Capability, ConditionKind, DeleteOptions, Namespace, Phase, Probe, RestartPolicy,
    SandboxSpec, Status,
};

use super::common::{FIRST_DELAY, supervise};
use super::common::{OOM, WAIT_STATUS, grace};
use crate::fixture::{Fixture, Live, provided};
use crate::puppet::{self, Act};
use crate::{Behaviour, Fault};

/// Holds a probe's command once `/hold` exists, so that the daemon is killed while none is starting.
///
/// dockerd asks the shim to start a command, and is killed; the shim opens the command's FIFOs, and
/// waits 30 s for a reader; the next dockerd serves nobody until that shim answers. A write of more
/// than a pipe holds shows that the shim has opened them.
const GATE: &str = r#"[ -e /hold ] || exec "$@"; seq 40000; seq 40000 >&2; exec sleep 86400"#;

fn frequent(probe: Probe) -> Probe {
    probe.period(Duration::from_millis(200)).timeout(Duration::from_secs(20)).failure_threshold(2)
}

pub(super) async fn readiness(fixture: &mut Fixture) -> Result<()> {
    fixture.require(Capability::NetworkProbes).await?;
    let driver = fixture.driver().await?;
    // It answers on the same port, in a network that no other sandbox's probe may reach.
    fixture.run(fixture.spec("neighbour", "server")).await?;
    for (name, probe) in
        [("tcp", Probe::tcp(puppet::PORT)), ("http", Probe::http(puppet::PORT, "/"))]
    {
        driver
            .create(SandboxSpec::new(name, fixture.puppet("graceful").readiness(frequent(probe))))
            .await?;
        let started = Live(fixture.start(name).await?);
        ensure!(started.phase == Phase::Running && !started.ready, "start gave {:#?}", started.0);
        fixture.tell(&started.main()?, Act::Listen).await?;
        fixture.wait_ready(name, 1).await?;
        fixture.tell(&started.main()?, Act::Deafen).await?;
        let status = fixture.wait_for(name, "not ready", |status| !status.ready).await?;
        ensure!(status.phase == Phase::Running, "failed readiness is no fault: {status:#?}");
        driver.delete(name, DeleteOptions::default()).await?;
    }
    driver.delete("neighbour", DeleteOptions::default()).await?;

    let Behaviour { restart_ends_tasks, crash_stalls_exec, .. } = fixture.behaviour();
    let gated = (restart_ends_tasks || crash_stalls_exec) && fixture.harness.host().is_some();
    let gate = if gated { &["sh", "-c", GATE, "gate"][..] } else { &[] };
    let exec = |words: [&str; 3]| frequent(Probe::exec(gate.iter().copied().chain(words)));
    let probe = exec([puppet::PATH, "read", "/mark"]);
    let alive = exec([puppet::PATH, "exit", "0"]).failure_threshold(1);
    driver
        .create(SandboxSpec::new(
            "exec",
            fixture.puppet("graceful").readiness(probe).liveness(alive),
        ))
        .await?;
    ensure!(!fixture.start("exec").await?.ready, "it is ready before its probe passed");
    fixture.write_marker("exec", "/mark").await?;
    fixture.wait_ready("exec", 1).await?;
    if gated {
        let both_held =
            r#"touch /hold; until [ "$(pidof sleep | wc -w)" = 2 ]; do usleep 9999; done"#;
        fixture.sh("exec", both_held).await?;
    }
    fixture.inject(Fault::CrashDaemon).await?;
    // The time is the fault: several probes fall due while the runtime cannot be asked.
    tokio::time::sleep(Duration::from_millis(1200)).await;
    fixture.ensure_never("exec", "failing its probe", |status| {
        status.has(ConditionKind::LivenessFailed)
    })?;
    fixture.inject(Fault::StartDaemon).await?;
    if restart_ends_tasks {
        fixture.wait_exited("exec", &["runtime_restart"]).await?;
    }
    Ok(())
}

pub(super) async fn liveness(fixture: &mut Fixture) -> Result<()> {
    fixture.require(Capability::NetworkProbes).await?;
    let probe = frequent(Probe::http(puppet::PORT, "/"));
    let main = fixture
        .puppet("server")
        .readiness(probe.clone())
        .liveness(probe.start_period(Duration::from_secs(2)));
    let web = fixture.run(SandboxSpec::new("web", main)).await?;
    fixture.tell(&web.main()?, Act::Deafen).await?;
    let status = fixture.wait_phase("web", Phase::Degraded).await?;
    ensure!(status.has(ConditionKind::LivenessFailed), "{status:#?}");
    fixture.tell(&web.main()?, Act::Listen).await?;
    fixture.wait_ready("web", 1).await.context("no failure is final")?;

    fixture.tell(&web.main()?, Act::Deafen).await?;
    fixture.wait_phase("web", Phase::Degraded).await?;
    fixture.recover("web").await?;
    fixture.wait_ready("web", 2).await?;
    let exit = fixture.wait_exit("web", 1, &["requested"]).await?;
    ensure!(
        exit.cause.request().is_some_and(|r| r.condition == Some(ConditionKind::LivenessFailed)),
        "{exit:#?}"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug)]
enum Failure {
    Exit(i32),
    Signal,
    Oom,
    External,
    Anchor,
    Removal,
}

impl Failure {
    /// Injects the fault, and returns the causes that are right for it.
    async fn inject(self, fixture: &Fixture, sandbox: &Live) -> Result<Vec<&'static str>> {
        let main = sandbox.main()?;
        let (fault, causes) = match self {
            Self::Exit(code) => (Fault::Tell(main, Act::Exit(code)), vec!["exited"]),
            Self::Signal => {
                (Fault::KillTask(main), fixture.cause_or_unknown("signaled", WAIT_STATUS))
            }
            Self::Oom => (Fault::Tell(main, Act::Hog), fixture.cause_or_unknown("oom_killed", OOM)),
            Self::External => {
                (Fault::Kill(main), fixture.external_causes(Capability::KillRecords, "signaled"))
            }
            Self::Anchor => (Fault::KillTask(sandbox.anchor()?), vec!["anchor_died"]),
            Self::Removal => (Fault::Remove(main), Vec::new()),
        };
        fixture.inject(fault).await?;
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

pub(super) async fn policy(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Supervision).await?;
    let mut sandboxes = Vec::new();
    for policy in RestartPolicy::ALL {
        let mut spec =
            fixture.anchored_if_able(policy.as_str(), Namespace::ALL).await?.restart(*policy);
        spec.containers[0].memory = Some(ByteSize::mib(24));
        sandboxes.push(fixture.run(spec).await?);
    }
    let driver = fixture.driver().await?;
    // On containerd a removal takes several calls, between which a supervisor could start it again.
    let removed =
        fixture.run(fixture.spec("removed", "graceful").restart(RestartPolicy::Always)).await?;
    Failure::Removal.inject(fixture, &removed).await?;
    fixture.wait_exit("removed", 1, &["external_request", "signaled", "exited", "unknown"]).await?;
    supervise(fixture).await?;
    fixture.wait_ready("removed", 2).await?;
    for failure in [
        Failure::Exit(0),
        Failure::Exit(7),
        Failure::Signal,
        Failure::Oom,
        Failure::External,
        Failure::Anchor,
    ] {
        if matches!(failure, Failure::Anchor) && !fixture.has(Capability::Anchors) {
            continue;
        }
        let mut causes = Vec::new();
        for sandbox in &sandboxes {
            causes = failure.inject(fixture, sandbox).await?;
        }
        // `always` comes first, so its restart shows that the supervisor has had its chance.
        for sandbox in sandboxes.iter_mut().rev() {
            let (name, run) = (sandbox.name.clone(), sandbox.run);
            let exit = fixture.wait_exit(&name, run, &causes).await?;
            if sandbox.restart < mildest(exit.cause.as_str(), exit.code) {
                let status = driver.status(&name).await?;
                ensure!(
                    status.run == run && status.backoff.is_none(),
                    "{name} must not act on {failure:?}: {status:#?}"
                );
                fixture.start(&name).await?;
            }
            *sandbox = fixture.wait_ready(&name, run + 1).await?;
            let by_policy = sandbox.restart >= mildest(exit.cause.as_str(), exit.code);
            ensure!(
                sandbox.backoff.is_some() == by_policy,
                "{name} shows the wrong backoff after {failure:?}"
            );
            if by_policy {
                // A caller's own restart starts the backoff over, which keeps the scenario short.
                fixture.restart(&name, grace(0)).await?;
                *sandbox = fixture.wait_ready(&name, run + 2).await?;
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

pub(super) async fn backoff(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Supervision).await?;
    fixture.assume(Capability::SharedState).await?;
    let second = fixture.harness.open(&fixture.setup).await?;
    let harness = fixture.harness.clone();
    supervise(fixture).await?;
    let rival = provided(harness.supervise(second, FIRST_DELAY), "supervisor")?;
    fixture.tasks.spawn(async move { drop(rival.await) });
    fixture.run(fixture.spec("web", "graceful").restart(RestartPolicy::OnFailure)).await?;

    for run in 1..=4 {
        let web = fixture.wait_ready("web", run).await?;
        let attempts = web.backoff.map_or(0, |backoff| u64::from(backoff.attempt));
        ensure!(attempts == run - 1, "run {run} came after {attempts} restarts");
        fixture.tell(&web.main()?, Act::Exit(7)).await?;
        let exit = fixture.wait_exit("web", run, &["exited"]).await?;
        if run == 3 {
            fixture.close().await?;
            supervise(fixture).await?;
        }
        let next: Status = fixture.wait_ready("web", run + 1).await?.0;
        let waited =
            next.started_at.context("it has no start time")?.duration_since(exit.at).unsigned_abs();
        let least = FIRST_DELAY * (1 << (run - 1)) * 3 / 4;
        ensure!(waited >= least, "restart {run} came after {waited:?}, and not {least:?} or more");
    }
    Ok(())
}
