//! Operations that are cut short, or meet a stuck runtime, on the simulation.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::*;
use sandbox_driver_core::memory::{Flavor, Inside, Link, LinkState, Simulation, Workloads};
use sandbox_driver_core::{DriverConfig, Supervisor};
use tokio::time::sleep;

/// Through exec, `write PATH` makes a file, and `read PATH` succeeds if it is there.
struct Files;

impl Workloads for Files {
    fn exec(&self, command: &[String], inside: &mut Inside<'_>) -> Option<(i32, Vec<u8>)> {
        let path = &command[1];
        let done = if command[0] == "write" {
            inside.write(path, b"")
        } else {
            inside.read(path).is_some()
        };
        Some((i32::from(!done), Vec::new()))
    }
}

struct Scene {
    simulation: Simulation,
    link: Link,
    driver: Arc<dyn SandboxDriver>,
}

impl Scene {
    async fn new(spec: SandboxSpec) -> Result<Self> {
        let (simulation, link) =
            (Simulation::with_workloads(Flavor::Podman, Files), Link::default());
        let driver = Arc::new(simulation.driver_through(&link, DriverConfig::new("state")).await?);
        driver.create(spec).await?;
        Ok(Self { simulation, link, driver })
    }

    /// Lets the driver die once the runtime has acted on `skip` + 1 of the call's changes.
    async fn cut_short<T>(
        self,
        skip: usize,
        call: impl AsyncFnOnce(&dyn SandboxDriver) -> T,
    ) -> Result<Self> {
        let Self { simulation, link, driver } = self;
        link.set(LinkState::ChangeHeld { skip, applied: true });
        assert!(
            tokio::time::timeout(Duration::from_secs(30), call(&*driver)).await.is_err(),
            "the call ended"
        );
        drop(driver);
        link.set(LinkState::Sound);
        let driver = Arc::new(simulation.driver_through(&link, DriverConfig::new("state")).await?);
        Ok(Self { simulation, link, driver })
    }

    async fn file(&self, verb: &str, path: &str) -> Result<bool> {
        Ok(self.driver.exec("web", ExecRequest::new([verb, path])).await?.is_success())
    }

    fn running(&self) -> Vec<ContainerId> {
        self.simulation
            .containers()
            .into_iter()
            .filter(|found| found.running)
            .map(|found| found.id)
            .collect()
    }

    /// Leaves the runtime calling a dead task alive for ever.
    async fn get_stuck(&self) -> Result<()> {
        let id = &self.running()[0];
        self.simulation.kill_monitor(id);
        sleep(Duration::from_secs(1)).await;
        self.simulation.signal_task(id, Signal::KILL);
        self.driver.wait_exit("web", Duration::from_secs(30)).await.map(drop)
    }
}

fn web() -> SandboxSpec {
    SandboxSpec::new("web", ContainerSpec::new("old"))
}

#[tokio::test(start_paused = true)]
async fn gc_spares_preserved_files_until_they_have_a_container_again() -> Result<()> {
    let scene = Scene::new(web()).await?;
    scene.driver.start("web").await?;
    scene.file("write", "/mine").await?;
    scene.get_stuck().await?;
    let scene = scene.cut_short(1, async |driver| driver.start("web").await).await?;
    assert_eq!(scene.driver.gc(GcOptions::default()).await?, []);
    scene.driver.start("web").await?;
    assert!(scene.file("read", "/mine").await? && scene.simulation.containers().len() == 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_stuck_sandbox_can_be_replaced() -> Result<()> {
    let scene = Scene::new(web()).await?;
    scene.driver.start("web").await?;
    scene.get_stuck().await?;
    assert!(scene.driver.replace(web(), ReplaceOptions::default()).await?.ready);
    assert_eq!(scene.simulation.containers().len(), 1);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_abandoned_trial_is_not_the_spec_and_its_volume_outlives_the_rollback() -> Result<()> {
    let new =
        SandboxSpec::new("web", ContainerSpec::new("new").volume(Mount::volume("work", "/work")));
    let scene = Scene::new(web()).await?;
    scene.driver.start("web").await?;
    let scene = scene
        .cut_short(3, async |driver| driver.replace(new.clone(), Default::default()).await)
        .await?;
    assert!(scene.file("write", "/work/mine").await?);
    assert_eq!(scene.driver.spec("web").await?, web());

    scene.simulation.exit(&scene.running()[0], 1);
    sleep(Duration::from_secs(5)).await;
    scene.driver.start("web").await?;
    assert!(!scene.file("read", "/work/mine").await?, "it was not rolled back");
    scene.driver.replace(new, ReplaceOptions::default()).await?;
    assert!(scene.file("read", "/work/mine").await?);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn finishing_an_abandoned_start_does_not_run_a_job_twice() -> Result<()> {
    let scene =
        Scene::new(web()).await?.cut_short(0, async |driver| driver.start("web").await).await?;
    scene.simulation.exit(&scene.running()[0], 0);
    scene.driver.wait_exit("web", Duration::from_secs(30)).await?;
    tokio::spawn(Supervisor::new(scene.driver.clone()).run());
    sleep(Duration::from_secs(30)).await;
    let status = scene.driver.status("web").await?;
    assert_eq!((status.phase, status.run, status.operation), (Phase::Exited, 1, None));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn adopt_keeps_the_anchor_of_a_workload_that_has_lost_its_fellows() -> Result<()> {
    let scene = Scene::new(web().container(ContainerSpec::new("old").name("side"))).await?;
    scene.driver.start("web").await?;
    scene.simulation.remove(&scene.running()[2]);
    let mut config = DriverConfig::new("another state");
    config.owner = Some(scene.driver.info().await?.owner);
    let heir = scene.simulation.driver(config).await?;
    assert!(heir.adopt().await?[0].anchor().is_some());
    assert_eq!((heir.gc(GcOptions::default()).await?, scene.running().len()), (vec![], 2));
    Ok(())
}
