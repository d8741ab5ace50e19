//! Proof that the suite assumes only the trait, and holds a driver to all that it declares.

mod driver;
mod harness;
mod store;

use std::time::Duration;

use driver::Profile;
use harness::Cluster;
use sandbox_driver::Capability::{self, *};
use sandbox_driver::ContainerSpec;
use sandbox_driver_conformance::{Group, Host, Outcome, ScenarioResult, Soak, run, scenarios};

/// It makes none of the optional promises.
const BARE: Profile =
    Profile { keeps: &[], claims: None, refuses: |_| false, lag: Duration::from_secs(1) };
/// It makes those that an asynchronous driver with no lasting root can.
const FULL: Profile =
    Profile { keeps: &[SharedState, Anchors, Replace, Gc, Adopt, Supervision, IfId], ..BARE };

/// Its second driver has a thread of its own, so it cannot run on virtual time.
const CONTENDED: &str = "replace-contended";

async fn run_scenario(profile: Profile, host: Option<Host>, name: &str) -> ScenarioResult {
    let scenario = scenarios().iter().find(|scenario| scenario.name == name).expect("a scenario");
    run(&Cluster::harness(profile, host), scenario, true).await
}

/// Runs each scenario that a simulation can. Returns those that do not pass, each with the promise
/// that makes it not applicable.
async fn not_applicable(profile: Profile) -> Vec<String> {
    let (mut left_out, mut failures) = (Vec::new(), String::new());
    for scenario in scenarios() {
        let simulated =
            matches!(scenario.group, Group::Lifecycle | Group::Provenance | Group::Recovery);
        if !simulated || scenario.name == CONTENDED && profile.keeps.contains(&Replace) {
            continue;
        }
        let ScenarioResult { outcome, detail, .. } =
            run_scenario(profile, None, scenario.name).await;
        match (outcome, detail.strip_prefix("the driver does not declare ")) {
            (Outcome::Pass, _) => {}
            (Outcome::NotApplicable, Some(promise)) => {
                left_out.push(format!("{}: {promise}", scenario.name))
            }
            _ => failures += &format!("{}: {detail}\n", scenario.name),
        }
    }
    assert!(failures.is_empty(), "{failures}");
    left_out
}

#[tokio::test(start_paused = true)]
async fn an_asynchronous_driver_that_loses_its_root_conforms() {
    let expected = [
        "restart-external: persistent_root",
        "restart-while-driver-down: persistent_root",
        "pause-restarted: persistent_root",
        "expiry: expiry",
        "expiry-unattended: expiry",
        "expiry-idle: expiry",
        "selectors: relabel",
    ];
    assert_eq!(not_applicable(FULL).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_of_them_take_turns_to_replace() {
    let profile = Profile { lag: Duration::from_millis(20), ..FULL };
    let result = run_scenario(profile, None, CONTENDED).await;
    assert_eq!(result.outcome, Outcome::Pass, "{}", result.detail);
}

#[tokio::test(start_paused = true)]
async fn a_driver_that_promises_nothing_more_than_the_trait_conforms() {
    let expected = [
        "restart-external: persistent_root",
        "restart-while-driver-down: shared_state",
        "member-death: anchors",
        "pause-death: anchors",
        "pause-death-shared-pid: anchors",
        "pause-restarted: persistent_root",
        "power-loss: shared_state",
        "driver-restart: shared_state",
        "exit-while-driver-down: shared_state",
        "driver-killed-mid-stop: shared_state",
        "stop-slow-driver-killed: shared_state",
        "strange-reply: shared_state",
        "stale-id: if_id",
        "adopt: adopt",
        "adopt-probes: adopt",
        "replace-healthy: replace",
        "replace-rollback: replace",
        "replace-interrupted: replace",
        "replace-contended: replace",
        "policy: supervision",
        "backoff: supervision",
        "expiry: expiry",
        "expiry-unattended: expiry",
        "expiry-idle: expiry",
        "selectors: relabel",
    ];
    assert_eq!(not_applicable(BARE).await, expected);
}

#[tokio::test(start_paused = true)]
async fn both_pass_a_soak() {
    let mut soak = Soak::default();
    (soak.faults, soak.sandboxes) = (200, 10);
    for profile in [FULL, BARE] {
        let report = soak.run(&Cluster::harness(profile, None), |_| {}).await;
        // Other tests share this process, so its growth says nothing.
        let failure = report.failure.filter(|why| !why.starts_with("the process grew"));
        assert!(failure.is_none(), "{profile:?}: {}", failure.unwrap_or_default());
        assert!(report.faults >= 200 && report.causes.len() >= 4, "{:?}", report.causes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_promise_that_is_declared_and_not_kept_is_a_failure() {
    let caught: [(Capability, &str, &str); _] = [
        (SynchronousStart, "restart-requested", "restart gave"),
        (SynchronousStart, "bad-input", "expected start_failed"),
        (PersistentRoot, "stop-start-after-failure", "run 2 has the containers"),
        (PersistentRoot, "monitor-death", "the container's files are lost"),
        (SharedState, "driver-restart", "there is no sandbox named"),
        (CompleteWatch, "stop-forced", "it was never stopping"),
        (Anchors, "pause-death", "does not support anchors"),
        (Replace, "replace-healthy", "does not support replace"),
        (Gc, "impostor", "does not support gc"),
        (Adopt, "adopt-probes", "does not support adopt"),
        (IfId, "stale-id", "stop with a stale id gave Ok"),
        (Supervision, "policy", "expected removed to be ready in run 2"),
    ];
    for (promise, name, complaint) in caught {
        let result = run_scenario(Profile { claims: Some(promise), ..BARE }, None, name).await;
        let words = result.detail.split("\n\nscenario: ").next().unwrap_or_default();
        assert!(result.outcome == Outcome::Fail && words.contains(complaint), "{result:#?}");
    }
}

async fn launch_refusing(refuses: fn(&ContainerSpec) -> bool, name: &str) -> ScenarioResult {
    let folder = tempfile::tempdir().expect("a folder");
    run_scenario(Profile { refuses, ..BARE }, Some(Host::new(folder.path())), name).await
}

#[tokio::test(start_paused = true)]
async fn a_launch_that_refuses_what_is_declared_is_a_failure() {
    let volumes = launch_refusing(|container| !container.volumes.is_empty(), "binds").await;
    let everything = launch_refusing(|_| true, "read-only-root").await;
    for result in [volumes, everything] {
        assert_eq!(result.outcome, Outcome::Fail, "{}", result.detail);
        assert!(result.detail.contains("nothing but what the driver declares"), "{result:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_launch_may_refuse_a_key_that_no_capability_covers() {
    let relabels =
        |container: &ContainerSpec| container.volumes.iter().any(|m| m.relabel.is_some());
    let relabel = launch_refusing(relabels, "binds").await;
    let tmpfs = launch_refusing(|container| !container.tmpfs.is_empty(), "read-only-root").await;
    for result in [relabel, tmpfs] {
        assert_eq!(result.outcome, Outcome::Unsupported, "{}", result.detail);
        assert_eq!(result.detail, "this driver does not support such a container");
    }
}
