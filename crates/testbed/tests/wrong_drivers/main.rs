//! Proof that the suite can fail: drivers with one mistake each, and the scenario that catches it.

mod mistakes;
mod wrong;

use std::sync::Arc;

use mistakes::{Mistake, NONE};
use sandbox_driver::memory::Flavor;
use sandbox_driver_conformance::{Harness, Outcome, Report, ScenarioResult, Soak, run, scenarios};
use wrong::WrongHarness;

fn harness(flavor: Flavor, mistake: Mistake) -> Arc<dyn Harness> {
    Arc::new(WrongHarness::new(flavor, mistake))
}

async fn run_scenario(flavor: Flavor, mistake: Mistake, name: &str) -> ScenarioResult {
    let scenario = scenarios().iter().find(|scenario| scenario.name == name).expect("a scenario");
    run(&harness(flavor, mistake), scenario, true).await
}

/// The scenario passes without the mistake, and fails with it for the right reason. Another
/// scenario passes with it, so the wrong driver is not simply broken.
async fn caught(flavor: Flavor, mistake: Mistake, by: &str, complaint: &str, unnoticed_in: &str) {
    for (mistake, name) in [(NONE, by), (mistake, unnoticed_in)] {
        let result = run_scenario(flavor, mistake, name).await;
        assert_eq!(result.outcome, Outcome::Pass, "{name}: {}", result.detail);
    }
    let ScenarioResult { outcome, detail, .. } = run_scenario(flavor, mistake, by).await;
    let (words, diagnostics) = detail.split_once("\n\nscenario: ").expect("a failure");
    assert!(outcome == Outcome::Fail && words.contains(complaint), "{detail}");
    assert!(diagnostics.contains("last fault: ") && diagnostics.contains("run 1 running"));
}

macro_rules! caught {
    ($($mistake:ident on $flavor:ident: $by:literal says $complaint:literal, unlike $other:literal;)+) => {
        $(#[tokio::test(start_paused = true)]
        async fn $mistake() {
            caught(Flavor::$flavor, mistakes::$mistake(), $by, $complaint, $other).await;
        })+
    };
}

caught! {
    the_container_exists_so_it_runs on Containerd: "task-missing" says "phase: Running", unlike "stop-graceful";
    codes_137_and_143_mean_a_runtime_restart on Docker: "exit-137" says "RuntimeRestart", unlike "runtime-restart";
    a_failure_is_final on Docker: "restart-while-driver-down" says "phase: Exited", unlike "exit-nonzero";
    unreachable_means_gone on Containerd: "runtime-crash" says "phase: Gone", unlike "removed-external";
    a_name_is_an_identity on Docker: "impostor" says "the stranger's container was touched", unlike "removed-external";
    a_prefix_is_a_name on Docker: "watch-one" says "gave another sandbox", unlike "exit-zero";
    the_oom_flag_is_the_cause on Docker: "oom-child-exit-zero" says "OomKilled", unlike "oom-main";
    the_anchor_is_not_watched on Podman: "pause-death" says "expected web to be degraded", unlike "member-death";
    a_late_snapshot_wins on Containerd: "stop-late-snapshot" says "a late report", unlike "exit-zero";
    no_relist_after_a_reconnect on Containerd: "exit-while-runtime-down" says "past the end of run 1", unlike "exit-nonzero";
    always_answer_unknown on Docker: "exit-zero" says "cause: Unknown", unlike "stop-forced";
    an_old_stop_explains_a_new_crash on Podman: "stop-then-crash" says "Requested", unlike "kill-host";
    a_made_up_code_is_passed_on on Docker: "power-loss" says "made up", unlike "exit-nonzero";
    the_runtime_knows_best on Podman: "monitor-then-task-death" says "past the end of run 1", unlike "monitor-death";
    a_shutdown_is_an_operators_stop on Docker: "runtime-restart" says "ExternalRequest", unlike "stop-external";
    revisions_start_over_with_the_driver on Docker: "driver-restart" says "the revision went back", unlike "restart-requested";
    a_deadline_is_a_timer on Docker: "expiry-unattended" says "past the end of run 1", unlike "expiry";
    an_expiry_is_a_kill on Podman: "expiry" says "expected one of [\"requested\"]", unlike "stop-graceful";
    idle_means_old on Containerd: "expiry-idle" says "under a running command", unlike "expiry";
    a_guess_is_shown_until_the_evidence_is_in on Docker: "oom-main" says "cause: Signaled", unlike "stop-graceful";
}

#[tokio::test(start_paused = true)]
async fn a_driver_that_declares_no_capabilities_does_not_conform() {
    let (harness, mut report) = (harness(Flavor::Docker, mistakes::modesty()), Report::default());
    for scenario in scenarios() {
        report.results.push(run(&harness, scenario, true).await);
    }
    let failures: Vec<_> = report.with(Outcome::Fail).collect();
    assert!(!report.is_success());
    assert!(failures.iter().any(|result| result.detail.contains("lacks the capability exec")));
}

#[tokio::test(start_paused = true)]
async fn a_driver_that_predates_the_promises_still_conforms() {
    let harness = harness(Flavor::Docker, mistakes::first_release());
    let mut report = Report::default();
    for scenario in scenarios() {
        report.results.push(run(&harness, scenario, true).await);
    }
    assert!(report.is_success(), "{}", report.to_markdown());
    assert!(report.with(Outcome::Pass).count() >= 40, "{}", report.to_markdown());
}

#[tokio::test(start_paused = true)]
async fn a_soak_passes_a_right_driver_and_catches_a_wrong_cause() {
    let mut soak = Soak::default();
    (soak.faults, soak.sandboxes) = (200, 10);
    for flavor in [Flavor::Docker, Flavor::Podman, Flavor::Containerd] {
        let report = soak.run(&harness(flavor, NONE), |_| {}).await;
        // Other tests share this process, so its growth says nothing.
        let failure = report.failure.filter(|why| !why.starts_with("the process grew"));
        assert_eq!((failure, report.causes.get("unknown")), (None, None), "{flavor:?}");
        assert!(report.faults >= 200 && report.causes.len() >= 5, "{:?}", report.causes);
    }
    let wrong = harness(Flavor::Docker, mistakes::codes_137_and_143_mean_a_runtime_restart());
    assert!(
        soak.run(&wrong, |_| {}).await.failure.is_some_and(|why| why.contains("RuntimeRestart"))
    );
}
