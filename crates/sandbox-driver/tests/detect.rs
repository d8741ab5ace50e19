//! Choosing a runtime. Every test gives its own candidates, so none meets a daemon of the host.
#![cfg(all(feature = "docker", feature = "memory"))]

use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sandbox_driver::memory::{Flavor, Simulation};
use sandbox_driver::{Capability, Detector, ErrorKind, Registry};

/// The built-in schemes, and two simulated runtimes, of which only `full` records stop requests.
fn detector(candidates: &[&str]) -> Detector {
    let mut registry = Registry::default();
    for (scheme, flavor) in [("bare", Flavor::Containerd), ("full", Flavor::Docker)] {
        registry.register(scheme, move |_, config| async move {
            Ok(Arc::new(Simulation::new(flavor).driver(config).await?) as _)
        });
    }
    Detector::new(candidates.iter().copied()).registry(registry)
}

fn missing(folder: &tempfile::TempDir) -> String {
    format!("docker://{}/missing.sock", folder.path().display())
}

#[tokio::test]
async fn the_first_candidate_that_answers_is_chosen() {
    let folder = tempfile::tempdir().unwrap();
    let detector = detector(&[&missing(&folder), "bare", "full"]);
    // On a task of its own, which shows that the future is `Send`.
    let url = tokio::spawn(async move { detector.detect().await });
    assert_eq!(url.await.unwrap().unwrap(), "bare");
}

#[tokio::test]
async fn a_runtime_that_lacks_a_required_capability_is_passed_over() {
    let detector = detector(&["bare", "full"]).require([Capability::StopRecords]);
    assert_eq!(detector.detect().await.unwrap(), "full");
}

#[tokio::test]
async fn if_none_will_do_the_error_says_why_for_each() {
    let folder = tempfile::tempdir().unwrap();
    let detector = detector(&[&missing(&folder), "full"]).require([Capability::KernelLiveness]);
    let error = detector.witness(false).detect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    for reason in ["missing.sock does not exist", "full lacks kernel_liveness"] {
        assert!(error.message().contains(reason), "{error}");
    }
}

#[tokio::test]
async fn a_malformed_candidate_is_never_passed_over() {
    for (candidates, named) in [
        (&["tcp://me:hunter2@example.invalid", "full"][..], "Unix socket"),
        (&["lxc", "full"], "no backend serves"),
        (&[], "no candidate"),
    ] {
        let error = detector(candidates).detect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
        assert!(error.message().contains(named) && !error.message().contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn a_survey_tells_of_every_candidate_and_outlasts_a_silent_one() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("silent.sock");
    let _listener = UnixListener::bind(&socket).unwrap();
    let silent = format!("docker://{}", socket.display());
    let detector = detector(&[&silent, "bare", &missing(&folder)])
        .require([Capability::StopRecords, Capability::Pause])
        .timeout(Duration::from_millis(200));
    let findings = tokio::spawn(async move { detector.survey().await }).await.unwrap();

    let [first, bare, last] = &findings[..] else { panic!("{findings:#?}") };
    assert_eq!(first.candidate.url, silent);
    assert!(first.runtime.as_ref().unwrap_err().message().contains("does not answer"));
    assert_eq!(bare.runtime.as_ref().unwrap().lacks, [Capability::StopRecords]);
    assert!(last.runtime.as_ref().unwrap_err().message().contains("does not exist"));
}

#[tokio::test]
async fn the_temporary_state_folder_is_removed() {
    let (mut registry, used) = (Registry::empty(), Arc::new(Mutex::new(None)));
    let noted = used.clone();
    registry.register("pretend", move |_, config| {
        std::fs::create_dir(&config.state_dir).unwrap();
        *noted.lock().unwrap() = Some(config.state_dir.clone());
        async { Ok(Arc::new(Simulation::new(Flavor::Podman).driver(config).await?) as _) }
    });
    Detector::new(["pretend"]).registry(registry).detect().await.unwrap();
    assert!(!used.lock().unwrap().as_ref().unwrap().exists());
}
