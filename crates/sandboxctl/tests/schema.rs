//! The schemas in `schema/`. The live tests check each real status against them too.

#[path = "common/schemas.rs"]
mod schemas;

use std::process::Command;
use std::time::Duration;

use sandbox_driver::memory::{Flavor, Simulation};
use sandbox_driver::{
    ContainerSpec, DriverConfig, Phase, SandboxDriver, SandboxDriverExt, SandboxSpec, Signal,
    Status, StopOptions,
};
use serde_json::{Value, json};

const FLAT: &str = r#"
    name = "web"
    image = "busybox"
    network = "bridge"
    ports = ["8080:80", { port = 53, protocol = "udp" }]
    extra_hosts = { db = "10.0.0.2" }
    dns = ["::1"]
    pull = "never"
    restart = "on-failure"
    env = { A = "b" }
    stop_signal = "USR1"
    stop_grace = "3s"
    volumes = ["data:/data:ro", { source = "/srv", target = "/srv", relabel = "shared" }]
    tmpfs = ["/tmp", { target = "/run", size = "1m", mode = "755" }]
    files = [{ target = "/a", content = "text", mode = 0o600 }, { target = "/b", content = [255] }]
    memory = "64Mi"
    cpus = 1.5
    log_size = 2097152
    seccomp = "unconfined"
    devices = ["/dev/fuse"]
    readiness = { http = { port = 80 }, period = "1s" }
"#;
const LISTED: &str = r#"
    name = "pod"
    anchor = { share = ["net", "pid"] }
    [[containers]]
    image = "busybox"
    liveness = { exec = ["true"] }
    [[containers]]
    name = "side"
    image = "busybox"
    stop_signal = 2
"#;

#[test]
fn the_published_schemas_are_current() {
    for name in ["spec", "status"] {
        let mut ctl = Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
        let generated = ctl.args(["schema", name]).output().unwrap().stdout;
        let published = std::fs::read(schemas::path(name)).unwrap();
        let [generated, published] =
            [generated, published].map(|text| serde_json::from_slice::<Value>(&text).unwrap());
        assert!(
            generated == published,
            "run `sandboxctl schema {name} >schema/{name}.schema.json`"
        );
    }
}

#[test]
#[cfg(feature = "server")]
fn the_published_openapi_document_is_current() {
    let published = std::fs::read(schemas::path("spec").with_file_name("openapi.json")).unwrap();
    assert!(
        serde_json::from_slice::<Value>(&published).unwrap() == *sandbox_driver::server::openapi(),
        "run `sandboxctl schema openapi >schema/openapi.json`"
    );
}

#[test]
fn a_spec_is_valid_as_people_write_it_and_as_the_driver_gives_it_back() {
    for text in [FLAT, LISTED] {
        schemas::validate("spec", &toml::from_str(text).unwrap()).unwrap();
        schemas::validate("spec", &json!(SandboxSpec::from_toml(text).unwrap())).unwrap();
    }
}

#[test]
fn the_schema_refuses_what_the_parser_refuses() {
    for spec in [
        json!({"image": "b"}),
        json!({"name": "a", "imgae": "b"}),
        json!({"name": "a", "image": "b", "restart": "sometimes"}),
        json!({"name": "a", "containers": [{"image": "b", "ports": ["80"]}]}),
        json!({"name": "a", "image": "b", "tmpfs": [{"path": "/tmp"}]}),
    ] {
        assert!(schemas::validate("spec", &spec).is_err(), "{spec}");
        assert!(serde_json::from_value::<SandboxSpec>(spec.clone()).is_err(), "{spec}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_status_is_valid_all_through_a_sandboxs_life() {
    let simulation = Simulation::new(Flavor::Docker);
    let driver = simulation.driver(DriverConfig::new("state")).await.unwrap();
    let reaches = |phase| {
        let found = move |status: &Status| (status.phase == phase).then(|| status.clone());
        driver.wait_for("pod", Duration::from_secs(60), found)
    };
    let spec = SandboxSpec::new("pod", ContainerSpec::new("any"));
    let spec = spec.container(ContainerSpec::new("any").name("side")).label("a", "b");
    let mut seen = vec![driver.create(spec).await.unwrap(), driver.start("pod").await.unwrap()];
    for (container, phase) in [(0, Phase::Degraded), (1, Phase::Exited)] {
        simulation.signal_task(seen[1].containers[container].id.as_ref().unwrap(), Signal::KILL);
        seen.push(reaches(phase).await.unwrap());
    }
    seen.push(driver.start("pod").await.unwrap());
    seen.push(driver.stop("pod", StopOptions::default().reason("done")).await.unwrap());
    simulation.stop_daemon().await;
    seen.push(reaches(Phase::Unknown).await.unwrap());

    for status in &seen {
        schemas::validate("status", &json!(status)).unwrap();
    }
    let mut wrong = json!(seen[3]);
    wrong["exit"]["cause"] = json!("boredom");
    assert!(schemas::validate("status", &wrong).is_err());
}
