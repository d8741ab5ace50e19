//! URLs, the registry, and runtimes that are not there.

use std::path::Path;

use sandbox_driver::{Detector, DriverConfig, Endpoint, Error, ErrorKind, Registry};

async fn failure(url: &str) -> Error {
    let state = tempfile::tempdir().expect("a folder");
    let config = DriverConfig::new(state.path());
    let asked = async { sandbox_driver::connect(url, config).await?.info().await };
    asked.await.expect_err("no runtime is there")
}

#[test]
fn a_url_gives_a_scheme_a_path_and_options() {
    let endpoint: Endpoint = "containerd:///run/my%20dir/c.sock?namespace=a".parse().unwrap();
    assert_eq!((endpoint.scheme(), endpoint.option("namespace")), ("containerd", Some("a")));
    assert_eq!(endpoint.socket(), Some(Path::new("/run/my dir/c.sock")));
    assert_eq!("podman".parse::<Endpoint>().unwrap().socket(), None);
}

#[tokio::test]
async fn a_bad_url_is_refused_with_its_fault_and_without_its_password() {
    for (url, named) in [
        ("tcp://user:hunter2@example.invalid:2375", "Unix socket"),
        ("ssh://example.invalid", "Unix socket"),
        ("https://user:hunter2@example.invalid", "SANDBOX_TOKEN"),
        ("http:///run/some.sock", "http+unix"),
        ("/run/some.sock", "no scheme"),
        ("lxc:///no/such.sock", "no backend serves the scheme \"lxc\""),
        ("docker://no/such.sock", "three slashes"),
        #[cfg(feature = "docker")]
        ("docker:///no/such.sock?namespace=a", "no option \"namespace\""),
        #[cfg(feature = "containerd")]
        ("containerd:///no/such.sock?namespace=../a", "not a containerd namespace"),
    ] {
        let error = failure(url).await;
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{url}");
        assert!(
            error.message().contains(named) && !error.message().contains("hunter2"),
            "{url}: {error}"
        );
    }
}

#[tokio::test]
async fn a_missing_or_dead_socket_is_unreachable_and_named() {
    let folder = tempfile::tempdir().unwrap();
    drop(std::os::unix::net::UnixListener::bind(folder.path().join("dead.sock")).unwrap());
    let registry = Registry::default();
    for scheme in
        registry.schemes().filter(|scheme| !matches!(*scheme, "http" | "https" | "kubernetes"))
    {
        for (file, named) in
            [("missing.sock", "does not exist"), ("dead.sock", "nothing is listening")]
        {
            let url = format!("{scheme}://{}", folder.path().join(file).display());
            for error in [failure(&url).await, Detector::new([&url]).detect().await.unwrap_err()] {
                assert_eq!(
                    (error.kind(), error.is_retryable()),
                    (ErrorKind::Unreachable, true),
                    "{url}"
                );
                assert!(
                    error.message().contains(named) && error.message().contains(file),
                    "{error}"
                );
            }
        }
    }
}

#[cfg(feature = "memory")]
#[tokio::test]
async fn another_crate_can_add_a_scheme() {
    use sandbox_driver::memory::{Flavor, Simulation};

    let mut registry = Registry::empty();
    registry.register("pretend", |_, config| async {
        Ok(std::sync::Arc::new(Simulation::new(Flavor::Podman).driver(config).await?) as _)
    });
    let driver = registry.connect("pretend", DriverConfig::new("state")).await.unwrap();
    assert!(driver.info().await.unwrap().simulated);
}

#[cfg(feature = "memory")]
#[tokio::test]
async fn a_driver_with_no_state_folder_opens_and_is_detected_without_one() {
    use sandbox_driver::SandboxDriver;
    use sandbox_driver::memory::{Flavor, Simulation};

    let mut registry = Registry::empty();
    registry.register_stateless("remote", async |_| {
        let driver = Simulation::new(Flavor::Docker).driver(DriverConfig::new("its own")).await?;
        Ok(std::sync::Arc::new(driver) as std::sync::Arc<dyn SandboxDriver>)
    });
    registry.register("local", async |_, _| panic!("it is opened with no state folder"));
    assert!(!registry.needs_state("remote").unwrap() && registry.needs_state("local").unwrap());
    assert!(registry.open("remote").await.unwrap().info().await.unwrap().simulated);
    let error = registry.open("local").await.unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.message().contains("state folder"));

    let parent = tempfile::tempdir().unwrap();
    registry.connect("remote", DriverConfig::new(parent.path().join("state"))).await.unwrap();
    assert!(!parent.path().join("state").exists());
    assert_eq!(Detector::new(["remote"]).registry(registry).detect().await.unwrap(), "remote");
}
