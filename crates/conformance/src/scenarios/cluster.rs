//! What a cluster does to Pods, and what happens to its nodes and its API server.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    ByteSize, Capability, ConditionKind, Cpus, DeleteOptions, ErrorKind, LogOptions, Phase,
    PodSettings, RecoverOptions, Remedy, ReplaceOptions, RestartPolicy, SandboxSpec, Status,
};

use super::common::{grace, never_two_alive, supervise};
use super::exec::read_until;
use crate::fixture::{Fixture, Live, refused};
use crate::puppet::Act;
use crate::{ClusterFault, Fault, LinkFault};

/// Says when it starts and when it is stopped, and then exits 0, so that its Pod "succeeds".
const POLITE: &str = "trap 'echo bye; exit 0' TERM; echo hello; puppet graceful & wait";

async fn begin(fixture: &mut Fixture, restart: RestartPolicy) -> Result<Live> {
    fixture.assume(Capability::Cluster).await?;
    let main = fixture.script(POLITE).stop_grace(Duration::from_secs(30));
    let pod = PodSettings::default().cpu_request(Cpus::from_millis(100));
    fixture.run(SandboxSpec::new("web", main).restart(restart).pod(pod)).await
}

async fn inject(fixture: &Fixture, fault: ClusterFault) -> Result<()> {
    fixture.inject(Fault::Cluster(fault)).await
}

/// Checks that the log has its last words once its Pod is gone.
async fn has_last_words(fixture: &mut Fixture) -> Result<()> {
    fixture.check_container_count(0, "the Pod is still there").await?;
    let mut log = fixture.driver().await?.logs("web", LogOptions::default()).await?;
    read_until(&mut log, "hello\nbye\n")
        .await
        .map(drop)
        .context("the end of the log went with the Pod")
}

async fn taken_off(
    fixture: &mut Fixture,
    fault: fn(sandbox_driver_api::ContainerId) -> ClusterFault,
) -> Result<()> {
    let web = begin(fixture, RestartPolicy::OnInterruption).await?;
    inject(fixture, fault(web.main()?)).await?;
    let exit = fixture.wait_exited("web", &["evicted"]).await?;
    ensure!(
        exit.code == Some(0) && exit.is_failure(),
        "expected a failure with code 0, and got {exit:#?}"
    );
    has_last_words(fixture).await?;
    supervise(fixture).await?;
    let web = fixture.wait_ready("web", 2).await?;

    // The cause must not go with the Pod while no driver is there to see it.
    fixture.close().await?;
    inject(fixture, fault(web.main()?)).await?;
    fixture.wait_all_dead(&[web.main()?]).await?;
    fixture.wait_exit("web", 2, &["evicted"]).await.map(drop)
}

pub(super) async fn eviction(fixture: &mut Fixture) -> Result<()> {
    taken_off(fixture, ClusterFault::Evict).await
}

pub(super) async fn preemption(fixture: &mut Fixture) -> Result<()> {
    taken_off(fixture, ClusterFault::Preempt).await
}

pub(super) async fn deletion(fixture: &mut Fixture) -> Result<()> {
    let web = begin(fixture, RestartPolicy::Never).await?;
    inject(fixture, ClusterFault::Delete(web.main()?)).await?;
    let exit = fixture.wait_exit("web", 1, &["external_request"]).await?;
    ensure!(exit.code == Some(0) && !exit.is_success(), "a deleted Pod did not succeed: {exit:#?}");
    fixture.wait_phase("web", Phase::Gone).await?;
    has_last_words(fixture).await?;

    fixture.recover("web").await?;
    fixture.wait_ready("web", 2).await?;
    fixture.driver().await?.stop("web", grace(30_000)).await?;
    has_last_words(fixture).await.context("after a stop")?;

    // With no driver up, one Pod is deleted as it runs, and one after it has ended by itself.
    fixture.start("web").await?;
    let (web, job) =
        (fixture.wait_ready("web", 3).await?, fixture.run(fixture.spec("job", "graceful")).await?);
    fixture.close().await?;
    fixture.tell(&job.main()?, Act::Exit(7)).await?;
    inject(fixture, ClusterFault::Delete(web.main()?)).await?;
    // The time is the fault: the kubelet is done with both, and has overwritten when the first was deleted.
    tokio::time::sleep(crate::scaled(Duration::from_secs(5))).await;
    inject(fixture, ClusterFault::Delete(job.main()?)).await?;
    fixture.wait_exit("web", 3, &["external_request", "unknown"]).await?;
    fixture.wait_exited("job", &["exited", "unknown"]).await.map(drop)
}

pub(super) async fn force_deletion(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Cluster).await?;
    let web = fixture.run(fixture.spec("web", "stubborn")).await?;
    fixture.inject(Fault::Remove(web.main()?)).await?;
    let driver = fixture.driver().await?;
    tokio::select! {
        recovered = driver.recover("web", RecoverOptions::default()) => drop(recovered?),
        Err(error) = never_two_alive(&*fixture.harness) => return Err(error),
    }
    let exit = fixture.wait_exit("web", 1, &["external_request"]).await?;
    ensure!(exit.code == Some(137), "expected its true code, and got {exit:#?}");
    fixture.wait_ready("web", 2).await.map(drop)
}

pub(super) async fn pause_process(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Cluster).await?;
    let main = fixture.puppet("stubborn").stop_grace(Duration::from_secs(5));
    let web =
        fixture.run(SandboxSpec::new("web", main).restart(RestartPolicy::OnInterruption)).await?;
    inject(fixture, ClusterFault::KillPause(web.main()?)).await?;
    let status = fixture.wait_phase("web", Phase::Degraded).await?;
    ensure!(status.has(ConditionKind::AnchorDead), "{status:#?}");
    fixture.wait_exited("web", &["anchor_died"]).await?;

    // One that obeys its kubelet exits 0, and no driver is there to see why.
    let job = fixture.run(fixture.spec("job", "graceful")).await?;
    fixture.close().await?;
    inject(fixture, ClusterFault::KillPause(job.main()?)).await?;
    fixture.wait_all_dead(&[job.main()?]).await?;
    // The task is dead already, and this waits until the API says so.
    fixture.inject(Fault::DeleteTask(job.main()?)).await?;
    fixture.wait_exited("job", &["anchor_died"]).await?;
    supervise(fixture).await?;
    fixture.wait_ready("web", 2).await.map(drop)
}

pub(super) async fn child_oom(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Cluster).await?;
    let web = fixture
        .run(SandboxSpec::new("web", fixture.puppet("graceful").memory(ByteSize::mib(24))))
        .await?;
    fixture.tell(&web.main()?, Act::ChildHogThenExit).await?;
    let exit = fixture.wait_exited("web", &["exited", "oom_killed"]).await?;
    // On cgroup v2 a kubelet has the kernel kill the whole container.
    if exit.code != Some(137) {
        let status = fixture
            .wait_for("web", "aware of an OOM kill", |now| now.has(ConditionKind::OomEvent))
            .await?;
        ensure!(exit.is_success() && status.remedy == Remedy::None, "{status:#?}");
    }
    fixture.start("web").await?;
    let web = fixture.wait_ready("web", 2).await?;
    fixture.tell(&web.main()?, Act::Hog).await?;
    fixture.wait_exit("web", 2, &["oom_killed", "unknown"]).await?;
    let is_named =
        |now: &Status| now.exit.as_ref().is_some_and(|exit| exit.cause.as_str() == "oom_killed");
    fixture.allow_any_exit(&web.id, 2);
    fixture.wait_for("web", "killed for lack of memory", is_named).await.map(drop)
}

pub(super) async fn cut_off_node(fixture: &mut Fixture) -> Result<()> {
    let web = begin(fixture, RestartPolicy::Always).await?;
    supervise(fixture).await?;
    inject(fixture, ClusterFault::CutOffNode(web.main()?)).await?;
    let status = fixture.wait_phase("web", Phase::Unknown).await?;
    ensure!(status.last_known.is_some_and(|known| known.phase == Phase::Running), "{status:#?}");
    let driver = fixture.driver().await?;
    refused(driver.restart("web", grace(0)).await, ErrorKind::Unreachable, "node")?;
    refused(
        driver.recover("web", RecoverOptions::default()).await,
        ErrorKind::Unreachable,
        "node",
    )?;

    // Its Pod is as good as gone from the API, and runs on.
    fixture.inject(Fault::Remove(web.main()?)).await?;
    refused(
        driver.recover("web", RecoverOptions::default()).await,
        ErrorKind::Unreachable,
        "node",
    )?;
    fixture.tell(&web.main()?, Act::Nothing).await?;
    fixture.ensure_never("web", "ended while its task lives", |now| {
        now.exit.is_some() || now.run > 1
    })?;
    let harness = fixture.harness.clone();
    let healing = async {
        inject(fixture, ClusterFault::Repair).await?;
        fixture.wait_exit("web", 1, &["external_request"]).await?;
        fixture.wait_ready("web", 2).await.map(drop)
    };
    tokio::select! {
        healed = healing => healed,
        Err(error) = never_two_alive(&*harness) => Err(error),
    }
}

pub(super) async fn lost_node(fixture: &mut Fixture) -> Result<()> {
    let web = begin(fixture, RestartPolicy::OnInterruption).await?;
    supervise(fixture).await?;
    inject(fixture, ClusterFault::RemoveNode(web.main()?)).await?;
    let exit = fixture.wait_exit("web", 1, &["node_lost"]).await?;
    ensure!(exit.code.is_none(), "nobody knows its code: {exit:#?}");
    fixture.wait_ready("web", 2).await?;
    inject(fixture, ClusterFault::Repair).await
}

pub(super) async fn kubelet_restart(fixture: &mut Fixture) -> Result<()> {
    begin(fixture, RestartPolicy::Never).await?;
    let job = fixture.run(fixture.spec("job", "graceful")).await?;
    inject(fixture, ClusterFault::KillKubelets).await?;
    fixture.tell(&job.main()?, Act::Exit(7)).await?;
    inject(fixture, ClusterFault::Repair).await?;
    let exit = fixture.wait_exited("job", &["exited"]).await?;
    ensure!(exit.code == Some(7), "expected code 7, and got {exit:#?}");
    fixture.write_marker("web", "/mark").await?;
    fixture.ensure_never("web", "ended", |now| {
        now.exit.is_some() || matches!(now.phase, Phase::Degraded | Phase::Stopping)
    })
}

pub(super) async fn api_server_restart(fixture: &mut Fixture) -> Result<()> {
    let web = begin(fixture, RestartPolicy::Never).await?;
    let job = fixture.run(fixture.spec("job", "graceful")).await?;
    fixture.inject(Fault::CrashDaemon).await?;
    let blind = fixture.wait_phase("web", Phase::Unknown).await?;
    fixture.tell(&job.main()?, Act::Exit(7)).await?;
    fixture.inject(Fault::StartDaemon).await?;
    fixture.wait_exited("job", &["exited"]).await?;
    let back = fixture.wait_ready("web", 1).await?;
    ensure!(
        back.revision > blind.revision && back.main()? == web.main()?,
        "it came back as {:#?}",
        back.0
    );
    fixture.close().await?;
    let next = fixture.driver().await?.status("web").await?;
    ensure!(next == back.0, "the next driver shows {next:#?}");
    Ok(())
}

/// Starts a sandbox that cannot, and checks that it says why.
async fn is_blocked(fixture: &mut Fixture, spec: SandboxSpec, words: &str) -> Result<()> {
    let driver = fixture.driver().await?;
    let name = driver.create(spec).await?.name;
    let status = driver.start(&name).await?;
    let says = status
        .conditions
        .iter()
        .any(|own| own.kind == ConditionKind::StartFailed && own.message.contains(words));
    ensure!(
        (status.phase, status.run) == (Phase::Starting, 0) && says,
        "expected it to say {words:?}: {status:#?}"
    );
    Ok(())
}

pub(super) async fn cannot_start(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Cluster).await?;
    let with_image = |name, image: &str| {
        let mut spec = fixture.spec(name, "graceful");
        image.clone_into(&mut spec.containers[0].image);
        spec
    };
    let with_pod = |name, pod| fixture.spec(name, "graceful").pod(pod);
    let blocked = [
        (with_pod("nowhere", PodSettings::default().node_label("no", "such")), "Unschedulable"),
        // Nothing listens on the node's own port 1.
        (with_image("unpulled", "127.0.0.1:1/absent:1"), "127.0.0.1:1/absent"),
        (with_image("misnamed", "localhost/CAPITALS:1"), "InvalidImageName"),
        (with_pod("refused", PodSettings::default().service_account("nobody")), "nobody"),
    ];
    let driver = fixture.driver().await?;
    for (spec, words) in blocked {
        let name = spec.name.clone();
        is_blocked(fixture, spec, words).await?;
        let stopped = driver.stop(&name, grace(0)).await?;
        ensure!(
            stopped.phase == Phase::Created && stopped.conditions.is_empty(),
            "stop gave {stopped:#?}"
        );
        driver.delete(&name, DeleteOptions::default()).await?;
    }

    // A rollback to a spec that is kept out leaves the way open for a good one.
    let good = fixture.spec("mended", "graceful");
    is_blocked(
        fixture,
        good.clone().pod(PodSettings::default().service_account("nobody")),
        "nobody",
    )
    .await?;
    let bad = SandboxSpec::new("mended", fixture.idle().entrypoint(["/absent"]));
    refused(
        driver.replace(bad, ReplaceOptions::default()).await,
        ErrorKind::Timeout,
        "going back",
    )?;
    let mended = driver.replace(good, ReplaceOptions::default()).await?;
    ensure!(mended.ready, "{mended:#?}");

    inject(fixture, ClusterFault::ExhaustQuota).await?;
    is_blocked(fixture, fixture.spec("web", "graceful"), "quota").await?;
    supervise(fixture).await?;
    inject(fixture, ClusterFault::Repair).await?;
    fixture.wait_ready("web", 1).await.map(drop)
}

/// The request that makes a Pod, or the one that lets it start, arrives after the next run has begun.
pub(super) async fn late_start(fixture: &mut Fixture) -> Result<()> {
    fixture.setup.faulty_link = true;
    fixture.assume(Capability::Cluster).await?;
    fixture.driver().await?.create(fixture.spec("web", "graceful")).await?;
    for (run, skip) in (1..).zip(0..3) {
        fixture.setup.faulty_link = true;
        fixture.close().await?;
        fixture.link(LinkFault::HoldChange { skip, applied: false }).await?;
        let driver = fixture.driver().await?;
        fixture.tasks.spawn(async move { drop(driver.start("web").await) });
        crate::time::until("the held request", || async { Ok(fixture.harness.is_holding()) })
            .await?;
        fixture.close().await?;

        fixture.setup.faulty_link = false;
        let driver = fixture.driver().await?;
        driver.stop("web", grace(0)).await?;
        fixture.start("web").await?;
        fixture.wait_ready("web", run).await?;
        fixture.link(LinkFault::None).await?;
        // The time is the fault: a Pod that could start has done so by then.
        let waited =
            tokio::time::timeout(Duration::from_secs(3), never_two_alive(&*fixture.harness)).await;
        waited.ok().transpose().with_context(|| format!("after request {skip}"))?;
        let status = driver.status("web").await?;
        fixture.only_containers_of(&status).await?;
        driver.stop("web", grace(0)).await?;
    }
    Ok(())
}

pub(super) async fn one_restart(fixture: &mut Fixture) -> Result<()> {
    let mut web = begin(fixture, RestartPolicy::Always).await?;
    let harness = fixture.harness.clone();
    for _ in 0..3 {
        let rival =
            harness.supervise(harness.open(&fixture.setup).await?, Duration::from_millis(1));
        let rival = crate::fixture::provided(rival, "supervisor")?;
        fixture.tasks.spawn(async move { drop(rival.await) });
    }
    let rounds = async {
        for run in 1..=3 {
            inject(fixture, ClusterFault::Evict(web.main()?)).await?;
            fixture.wait_exit("web", run, &["evicted"]).await?;
            web = fixture.wait_ready("web", run + 1).await?;
            ensure!(
                web.backoff.map(|own| u64::from(own.attempt)) == Some(run),
                "it came back as {:#?}",
                web.0
            );
        }
        fixture.check_container_count(1, "there is a second Pod").await
    };
    tokio::select! {
        done = rounds => done,
        Err(error) = never_two_alive(&*harness) => Err(error),
    }
}

pub(super) async fn settings(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Cluster).await?;
    let token = "ls /var/run/secrets/kubernetes.io/serviceaccount/token 2>&- | wc -l";
    // A kubelet would expand the first, and halve the second.
    let main = fixture
        .idle()
        .command(["sh", "-c", "echo \"$0\" >/tmp/said; exec sleep 86400", "$(A) $$"])
        .env("A", "$(B)");
    fixture.launch(SandboxSpec::new("Odd_name.1", main.name("Main_1"))).await?;
    let checks = [
        (token, "0"),
        ("until cat /tmp/said 2>&-; do :; done; echo \"$A\"", "$(A) $$\n$(B)"),
        ("hostname", "odd-name-1"),
    ];
    fixture.check_inside("Odd_name.1", &checks).await?;

    let pod = PodSettings::default()
        .mount_token(true)
        .node_label("kubernetes.io/os", "linux")
        .toleration("gpu:NoSchedule".parse()?);
    let main = fixture.idle().user("1000:100").volume(fixture.volume("/data"));
    fixture.launch(SandboxSpec::new("odd-name-1", main).pod(pod)).await?;
    fixture
        .check_inside("odd-name-1", &[(token, "1"), ("touch /data/own && ls /data", "own")])
        .await
}
