//! The driver's calls on the simulation, on virtual time.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::*;
use sandbox_driver_core::memory::{
    Flavor, Inside, Link, LinkState, Program, Simulation, Workloads,
};
use sandbox_driver_core::{DriverConfig, Mode, Supervisor};
use tokio::time::{Instant, sleep};

const MINUTE: Duration = Duration::from_secs(60);

/// The image `stubborn` ignores SIGTERM. Through exec, `hang` never ends and `flood` writes a lot.
struct Scripts;

impl Workloads for Scripts {
    fn program(&self, spec: &ContainerSpec) -> Option<Program> {
        let mut program = Program::default();
        program.on_term.take_if(|_| spec.image == "stubborn");
        Some(program)
    }

    fn exec(&self, command: &[String], _: &mut Inside<'_>) -> Option<(i32, Vec<u8>)> {
        (command[0] != "hang").then(|| {
            (0, vec![0; if command[0] == "flood" { limits::EXEC_OUTPUT_BYTES + 1 } else { 0 }])
        })
    }
}

fn web(image: &str) -> SandboxSpec {
    SandboxSpec::new("web", ContainerSpec::new(image))
}

async fn open(simulation: &Simulation, link: &Link) -> Result<Arc<dyn SandboxDriver>> {
    Ok(Arc::new(simulation.driver_through(link, DriverConfig::new("state")).await?))
}

async fn running(spec: SandboxSpec) -> Result<(Simulation, Arc<dyn SandboxDriver>, ContainerId)> {
    let simulation = Simulation::with_workloads(Flavor::Containerd, Scripts);
    let driver = open(&simulation, &Link::default()).await?;
    let id = driver
        .run(spec)
        .await?
        .containers
        .remove(0)
        .id
        .ok_or_else(|| Error::runtime("no container"))?;
    Ok((simulation, driver, id))
}

#[tokio::test(start_paused = true)]
async fn a_stop_runs_to_its_end_after_its_caller_stops_waiting() -> Result<()> {
    let (_, driver, _) = running(web("stubborn")).await?;
    let stop = driver.stop("web", StopOptions::default().grace(MINUTE));
    assert!(tokio::time::timeout(MINUTE / 2, stop).await.is_err());
    assert!(driver.wait_exit("web", MINUTE).await?.forced);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn kill_cuts_short_another_calls_grace_period() -> Result<()> {
    let ((_, driver, _), began) = (running(web("stubborn")).await?, Instant::now());
    let kill = async {
        sleep(MINUTE).await;
        driver.kill("web", KillOptions::default()).await
    };
    let (stopped, _) =
        tokio::try_join!(driver.stop("web", StopOptions::default().grace(MINUTE * 60)), kill)?;
    assert!(stopped.phase == Phase::Stopped && began.elapsed() < MINUTE * 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_stop_during_an_outage_is_kept_and_a_supervisor_finishes_it() -> Result<()> {
    let (simulation, driver, _) = running(web("any").restart(RestartPolicy::Always)).await?;
    tokio::spawn(Supervisor::new(driver.clone()).run());
    simulation.crash_daemon();
    let error = driver.stop("web", StopOptions::default()).await.unwrap_err();
    assert_eq!(
        (error.kind(), driver.status("web").await?.desired),
        (ErrorKind::Unreachable, Desired::Stopped)
    );
    simulation.start_daemon().await;
    assert!(driver.wait_exit("web", MINUTE).await?.cause.is_requested());
    sleep(MINUTE * 10).await;
    assert_eq!(driver.status("web").await?.phase, Phase::Stopped);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn waits_end_with_a_reason() -> Result<()> {
    let (simulation, driver, id) = running(web("any")).await?;
    assert_eq!(driver.wait_exit("web", MINUTE).await.unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!(driver.wait_ready("nobody", MINUTE).await.unwrap_err().kind(), ErrorKind::NotFound);
    simulation.exit(&id, 7);
    assert_eq!(driver.wait_exit("web", MINUTE).await?.code, Some(7));
    assert_eq!(driver.wait_ready("web", MINUTE).await.unwrap_err().kind(), ErrorKind::WrongPhase);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn exec_has_a_time_limit_and_a_cap() -> Result<()> {
    let (_, driver, _) = running(web("any")).await?;
    let hung = driver.exec("web", ExecRequest::new(["hang"]).timeout(MINUTE)).await;
    assert_eq!(hung.unwrap_err().kind(), ErrorKind::Timeout);
    let flood = driver.exec("web", ExecRequest::new(["flood"])).await?;
    assert_eq!((flood.truncated, flood.stdout.len()), (true, limits::EXEC_OUTPUT_BYTES));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn liveness_waits_out_the_start_period_and_the_threshold_and_then_a_policy_acts() -> Result<()>
{
    let probe = Probe::tcp(80).start_period(MINUTE).period(MINUTE / 6).failure_threshold(3);
    let spec = SandboxSpec::new("web", ContainerSpec::new("any").liveness(probe))
        .restart(RestartPolicy::OnFailure);
    let ((_, driver, _), began) = (running(spec).await?, Instant::now());
    tokio::spawn(Supervisor::new(driver.clone()).run());
    let exit = driver.wait_exit("web", MINUTE * 5).await?;
    assert_eq!(
        exit.cause.request().and_then(|request| request.condition),
        Some(ConditionKind::LivenessFailed)
    );
    assert!((80..=92).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_driver_on_demand_runs_due_probes_and_settles_causes() -> Result<()> {
    let simulation = Simulation::new(Flavor::Docker);
    let mut config = DriverConfig::new("state");
    config.mode = Mode::OnDemand;
    let spec = SandboxSpec::new("web", ContainerSpec::new("any").readiness(Probe::exec(["true"])));
    simulation.driver(config.clone()).await?.run(spec).await?;
    assert!(simulation.driver(config.clone()).await?.status("web").await?.ready);
    simulation.exit(&simulation.containers()[0].id, 7);
    let exit = simulation.driver(config).await?.status("web").await?.exit;
    assert_eq!(exit.map(|exit| (exit.cause, exit.code)), Some((Cause::Exited, Some(7))));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn gc_spares_a_create_in_flight_and_clears_one_that_was_abandoned() -> Result<()> {
    let (simulation, link) = (Simulation::new(Flavor::Docker), Link::default());
    let (creator, collector) =
        (open(&simulation, &link).await?, open(&simulation, &Link::default()).await?);
    link.set(LinkState::ChangeHeld { skip: 0, applied: true });
    assert!(tokio::time::timeout(MINUTE / 2, creator.create(web("any"))).await.is_err());
    assert_eq!(
        (collector.gc(GcOptions::default()).await?, collector.list().await?),
        (vec![], vec![])
    );

    drop(creator);
    let found = collector.gc(GcOptions::default().dry_run(true)).await?;
    assert_eq!((found.len(), found[0].removed, simulation.containers().len()), (1, false, 1));
    assert!(collector.gc(GcOptions::default()).await?[0].removed);
    assert!(simulation.containers().is_empty() && collector.list().await?.is_empty());
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn every_operation_can_be_cut_short_at_every_call_and_still_be_finished() -> Result<()> {
    for (operation, skip, applied) in
        (0..5).flat_map(|op| (0..9).flat_map(move |skip| [(op, skip, false), (op, skip, true)]))
    {
        let (simulation, link) = (Simulation::new(Flavor::Podman), Link::default());
        let spec = web("any").container(ContainerSpec::new("any").name("side"));
        let driver = open(&simulation, &link).await?;
        let id = driver.run(spec.clone()).await?.id;
        link.set(LinkState::ChangeHeld { skip, applied });
        let call = async {
            match operation {
                0 => driver.stop("web", StopOptions::default()).await.map(drop),
                1 => driver.restart("web", StopOptions::default()).await.map(drop),
                2 => driver.replace(spec.clone(), ReplaceOptions::default()).await.map(drop),
                3 => driver.delete("web", DeleteOptions::default()).await.map(drop),
                _ => driver
                    .create(SandboxSpec::new("other", ContainerSpec::new("any")))
                    .await
                    .map(drop),
            }
        };
        drop(tokio::time::timeout(Duration::from_secs(5), call).await);
        drop(driver);

        let next = open(&simulation, &Link::default()).await?;
        let case = format!("operation {operation}, call {skip}, applied {applied}");
        next.delete("other", DeleteOptions::default()).await?;
        match next.start("web").await {
            Ok(status) => {
                assert!(status.ready && status.id == id && operation != 3, "{case}: {status:#?}")
            }
            Err(error) => assert_eq!((error.kind(), operation), (ErrorKind::NotFound, 3), "{case}"),
        }
        let alive: Vec<bool> = simulation.containers().iter().map(|found| found.running).collect();
        assert_eq!(alive, vec![true; if operation == 3 { 0 } else { 3 }], "{case}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_slow_operation_delays_no_other_sandbox() -> Result<()> {
    let (_, driver, _) = running(web("stubborn")).await?;
    let stop = driver.stop("web", StopOptions::default().grace(60 * MINUTE));
    assert!(tokio::time::timeout(MINUTE, stop).await.is_err());
    let began = Instant::now();
    driver.run(SandboxSpec::new("other", ContainerSpec::new("any"))).await?;
    driver.restart("other", StopOptions::default()).await?;
    assert_eq!(driver.list().await?[1].phase, Phase::Stopping);
    driver.delete("other", DeleteOptions::default()).await?;
    assert!(began.elapsed() < Duration::from_secs(1));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn status_asks_no_runtime_while_the_kernel_vouches_and_is_never_stale() -> Result<()> {
    let (simulation, driver, id) = running(web("any")).await?;
    sleep(MINUTE).await;
    // Every call to the simulated runtime takes time.
    let began = Instant::now();
    assert!(driver.status("web").await?.ready && driver.list().await?[0].ready);
    assert_eq!(began.elapsed(), Duration::ZERO);
    // No other task of the driver's gets to run between these two lines.
    simulation.signal_task(&id, Signal::KILL);
    assert!(!driver.status("web").await?.ready);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_driver_that_opens_on_many_finds_all_that_happened_while_none_ran() -> Result<()> {
    let simulation = Simulation::new(Flavor::Docker);
    let (first, mut ids) = (open(&simulation, &Link::default()).await?, Vec::new());
    for number in 0..40 {
        let spec = SandboxSpec::new(format!("s-{number:02}"), ContainerSpec::new("any"));
        ids.extend(first.run(spec).await?.containers.remove(0).id);
    }
    drop(first);
    simulation.exit(&ids[0], 7);
    simulation.set_paused(&ids[1], true)?;
    simulation.restart(&ids[2], MINUTE).await?;
    simulation.remove(&ids[3]);
    simulation.oom(&ids[4], true);
    sleep(MINUTE).await;

    let found = open(&simulation, &Link::default()).await?.list().await?;
    let outline: Vec<_> = found.iter().map(|status| (status.phase, status.run)).collect();
    let changed = [(Phase::Exited, 1), (Phase::Paused, 1), (Phase::Running, 2), (Phase::Gone, 1)];
    assert_eq!(outline, [&changed[..], &[(Phase::Running, 1); 36]].concat());
    assert!(found[4].has(ConditionKind::OomEvent) && !found[5].has(ConditionKind::OomEvent));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn status_does_not_ask_the_runtime_while_the_kernel_vouches() -> Result<()> {
    let (simulation, link) = (Simulation::new(Flavor::Docker), Link::default());
    let driver = open(&simulation, &link).await?;
    let id = driver.run(web("any")).await?.containers.remove(0).id.expect("an id");
    sleep(Duration::from_millis(100)).await;
    link.set(LinkState::RepliesHeld(id.clone()));
    let began = Instant::now();
    assert!(driver.status("web").await?.ready && began.elapsed().is_zero());
    link.set(LinkState::Sound);
    simulation.signal_task(&id, Signal::KILL);
    assert!(!driver.status("web").await?.ready);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_death_has_its_cause_while_docker_answers_nothing_about_the_container() -> Result<()> {
    for cause in [Cause::Signaled, Cause::Exited, Cause::ExternalRequest] {
        let (simulation, link) = (Simulation::new(Flavor::Docker), Link::default());
        let first = open(&simulation, &link).await?;
        let id = first.run(web("any")).await?.containers.remove(0).id.expect("an id");
        drop(first);
        sleep(Duration::from_secs(1)).await;
        // This one is younger than the task, so the kernel's word alone is not enough.
        let driver = open(&simulation, &link).await?;
        driver.list().await?;
        link.set(LinkState::RepliesHeld(id.clone()));
        match cause {
            Cause::Signaled => simulation.signal_task(&id, Signal::KILL),
            Cause::Exited => simulation.exit(&id, 0),
            _ => simulation.stop(&id, MINUTE).await,
        }
        assert_eq!(driver.wait_exit("web", MINUTE).await?.cause, cause);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_young_watcher_names_a_strangers_kill_before_docker_has_noticed() -> Result<()> {
    for is_stopping in [false, true] {
        let simulation = Simulation::with_workloads(Flavor::Docker, Scripts);
        let link = Link::default();
        let first = open(&simulation, &link).await?;
        let id = first.run(web("stubborn")).await?.containers.remove(0).id.expect("an id");
        drop(first);
        if is_stopping {
            let (simulation, id) = (simulation.clone(), id.clone());
            tokio::spawn(async move { simulation.stop(&id, MINUTE).await });
        }
        sleep(Duration::from_secs(5)).await;
        let driver = open(&simulation, &link).await?;
        driver.list().await?;
        simulation.overload(Duration::from_secs(2));
        simulation.signal_task(&id, Signal::KILL);
        let began = Instant::now();
        let cause = driver.wait_exit("web", MINUTE).await?.cause;
        // The time is virtual. Only a stop from before the watcher's time is a reason to wait.
        let has_waited = began.elapsed() > Duration::from_secs(1);
        assert_eq!((cause, has_waited), (Cause::Signaled, is_stopping));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_death_that_waited_for_its_turn_gets_more_than_one_question() -> Result<()> {
    let (simulation, link) = (Simulation::new(Flavor::Docker), Link::default());
    let driver = open(&simulation, &link).await?;
    let names = Vec::from_iter((0..400).map(|number| format!("s{number}")));
    for name in &names {
        driver.run(SandboxSpec::new(name, ContainerSpec::new("any"))).await?;
    }
    // The last have their first turn after more than 10 s, and it comes to nothing.
    link.set(LinkState::ReplaysSlow(MINUTE));
    simulation.containers().iter().for_each(|container| simulation.exit(&container.id, 0));
    sleep(Duration::from_millis(11_500)).await;
    link.set(LinkState::Sound);
    let exits = names.iter().map(|name| driver.wait_exit(name, MINUTE));
    let exits = futures::future::try_join_all(exits).await?;
    assert_eq!(exits.iter().find(|exit| exit.cause != Cause::Exited), None);
    Ok(())
}
