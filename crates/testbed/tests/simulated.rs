//! The whole suite on each flavor of the simulation, with the witness on and off.

use std::sync::Arc;

use sandbox_driver::Capability;
use sandbox_driver::memory::Flavor;
use sandbox_driver_conformance::{Group, Harness, Outcome, run, scenarios, subject};
use sandbox_driver_testbed::Simulated;

/// Returns the scenarios that the driver declares unsupported.
async fn suite(flavor: Flavor, witness: bool) -> Vec<String> {
    let runs = scenarios().iter().map(async |scenario| {
        let scenario_run = async move {
            let harness: Arc<dyn Harness> = Arc::new(Simulated::new(flavor));
            run(&harness, scenario, witness).await
        };
        if !scenario.name.contains("runtime-restart") {
            return scenario_run.await;
        }
        // A simulated daemon goes down at once. Only virtual time makes sure that the driver gets to
        // ask it in between, however busy the machine is.
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().start_paused(true).build().expect("a runtime");
        tokio::task::spawn_blocking(move || runtime.block_on(scenario_run)).await.expect("a result")
    });
    let results = futures::future::join_all(runs).await;
    let failures: Vec<_> =
        results.iter().filter(|result| result.outcome == Outcome::Fail).collect();
    assert!(
        failures.is_empty(),
        "{}",
        failures.iter().map(|f| format!("{}: {}\n", f.scenario, f.detail)).collect::<String>()
    );
    for (scenario, result) in scenarios().iter().zip(&results) {
        let needs_real_containers =
            !matches!(scenario.group, Group::Lifecycle | Group::Provenance | Group::Recovery);
        assert_eq!(result.outcome == Outcome::NotApplicable, needs_real_containers, "{result:?}");
    }
    results
        .into_iter()
        .filter(|result| result.outcome == Outcome::Unsupported)
        .map(|result| result.scenario)
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_passes_with_the_witness() {
    for flavor in [Flavor::Docker, Flavor::Podman, Flavor::Containerd] {
        assert_eq!(suite(flavor, true).await, [""; 0], "{flavor:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn without_it_only_what_the_kernel_alone_shows_is_unsupported() {
    for flavor in [Flavor::Docker, Flavor::Containerd] {
        assert_eq!(suite(flavor, false).await, [""; 0], "{flavor:?}");
    }
    let blind_spots = ["oom-child", "monitor-death", "monitor-then-task-death", "power-loss"];
    assert_eq!(suite(Flavor::Podman, false).await, blind_spots);
}

/// Each one that went missing would relax checks, and no scenario would fail for it.
#[tokio::test(start_paused = true)]
async fn the_core_declares_every_promise_that_the_suite_can_check() {
    use Capability::*;
    let promises = [
        SynchronousStart,
        PersistentRoot,
        SharedState,
        CompleteWatch,
        Anchors,
        Replace,
        Gc,
        Adopt,
        Supervision,
        IfId,
    ];
    for flavor in [Flavor::Docker, Flavor::Podman, Flavor::Containerd] {
        for witness in [true, false] {
            let subject = subject(&Simulated::new(flavor), witness).await.expect("a subject");
            let missing =
                Vec::from_iter(promises.iter().filter(|p| !subject.capabilities.has(**p)));
            assert!(missing.is_empty(), "{flavor:?} lacks {missing:?}");
        }
    }
}
