//! Two replicas of the server as Pods, from the manifest and the image of `deploy/`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::future::{join_all, try_join_all};
use sandbox_driver::{
    ContainerId, ContainerSpec, DeleteOptions, ExecRequest, RemoteDriver, RemoteOptions,
    RestartPolicy, SandboxDriver, SandboxDriverExt, SandboxSpec, StopOptions,
};
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::{Cluster, CustomImage, IMAGE};
use tokio::process::Command;

const SERVER: &str = "sandbox-driver";
const TOKEN: &str = "a-token-that-is-long-enough-0123456789";
const DEADLINE: Duration = Duration::from_secs(120);

struct Deployed {
    cluster: Cluster,
    url: String,
}

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

async fn succeed(command: &mut Command) -> Result<()> {
    ensure!(command.kill_on_drop(true).status().await?.success(), "{command:?} has failed");
    Ok(())
}

impl Deployed {
    async fn start() -> Result<Self> {
        let cluster = Cluster::start(None).await?;
        let [image, tokens, cert, key] = ["image.tar", "tokens", "cert.pem", "key.pem"]
            .map(|name| cluster.scratch(name).display().to_string());
        let mut build = Command::new(in_checkout("deploy/build-image"));
        succeed(build.args([&image, env!("CARGO_BIN_EXE_sandboxctl")])).await?;
        cluster.load_image(image.as_ref()).await?;
        CustomImage::new("docker.io/library/busybox:latest", "testbed").write(image.as_ref())?;
        cluster.load_image(image.as_ref()).await?;

        let signed = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
        std::fs::write(&cert, signed.cert.pem())?;
        std::fs::write(&key, signed.signing_key.serialize_pem())?;
        std::fs::write(&tokens, TOKEN)?;
        let url = format!("https://{}", cluster.expose(SERVER, SERVER).await?);
        let (manifest, deployed) = (cluster.scratch("server.yaml"), Self { cluster, url });
        // The one change that the manifest itself suggests.
        let text = std::fs::read_to_string(in_checkout("deploy/server.yaml"))?;
        std::fs::write(&manifest, text.replace("=sandboxes\n", "=sandboxes&policies=enforced\n"))?;
        deployed.kubectl(&format!("create secret generic tokens --from-file {tokens}")).await?;
        deployed.kubectl(&format!("create secret tls tls --cert {cert} --key {key}")).await?;
        deployed.kubectl(&format!("apply -f {}", manifest.display())).await?;
        deployed.await_replicas().await?;
        Ok(deployed)
    }

    async fn kubectl(&self, arguments: &str) -> Result<String> {
        self.cluster
            .kubectl(&Vec::from_iter(["-n", SERVER].into_iter().chain(arguments.split(' '))))
            .await
    }

    async fn await_replicas(&self) -> Result<()> {
        self.kubectl("rollout status deployment/sandbox-driver --timeout 120s").await.map(drop)
    }

    /// One value of each replica's Pod.
    async fn replicas(&self, path: &str) -> Result<Vec<String>> {
        let said = self.kubectl(&format!("get pods -o jsonpath={{.items[*]{path}}}")).await?;
        Ok(said.split(' ').map(String::from).collect())
    }

    fn driver(&self) -> Result<RemoteDriver> {
        let mut options = RemoteOptions::default();
        (options.token, options.ca_file) =
            (Some(TOKEN.into()), Some(self.cluster.scratch("cert.pem")));
        Ok(RemoteDriver::new(&self.url, options)?)
    }
}

async fn until<T>(what: &str, probe: impl AsyncFn() -> Option<T>) -> Result<T> {
    let polling = async {
        loop {
            match probe().await {
                Some(found) => return found,
                None => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
    };
    tokio::time::timeout(DEADLINE, polling)
        .await
        .with_context(|| format!("gave up waiting for {what}"))
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs root, and the Python client's tools"]
async fn the_python_clients_tests_pass_while_a_replica_is_replaced() -> Result<()> {
    let deployed = Deployed::start().await?;
    let mut tests = Command::new(in_checkout("clients/python/check"));
    tests.args(["test", "-p", "tools.on_cluster", "-rx"]).env("SANDBOX_TEST_IMAGE", IMAGE);
    tests.env("SANDBOX_RUNTIME", &deployed.url).env("SANDBOX_TOKEN", TOKEN);
    tests.env("SANDBOX_CA_FILE", deployed.cluster.scratch("cert.pem"));
    tests.env("SANDBOXCTL", env!("CARGO_BIN_EXE_sandboxctl"));
    let driver = deployed.driver()?;
    let replacing = async {
        until("the tests to be at work", async || {
            (driver.list().await.ok()?.len() > 2).then_some(())
        })
        .await?;
        let victim = deployed.replicas(".metadata.name").await?.remove(0);
        deployed.kubectl(&format!("delete pod {victim}")).await?;
        deployed.await_replicas().await
    };
    tokio::try_join!(succeed(&mut tests), replacing)?;
    let left = deployed.driver()?.list().await?;
    ensure!(left.is_empty(), "{left:#?} are left");
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it needs root"]
async fn a_replica_that_gets_sigkill_in_the_middle_of_calls_loses_nothing() -> Result<()> {
    let deployed = Deployed::start().await?;
    let (cluster, observer) = (&deployed.cluster, deployed.driver()?);
    let names = Vec::from_iter((0..8).map(|number| format!("s-{number}")));
    let main =
        ContainerSpec::new(IMAGE).command(["sleep", "86400"]).stop_grace(Duration::from_secs(6));
    let spec = |name| SandboxSpec::new(name, main.clone()).restart(RestartPolicy::Always);
    try_join_all(names.iter().map(|name| observer.run(spec(name)))).await?;
    let job = observer.run(spec(&"job".to_owned())).await?;
    let command = observer.spawn_detached("job", ExecRequest::new(["sleep", "600"])).await?;

    // Each call has a connection of its own, and lasts for the grace period.
    let (mut run, mut cut_off) = (1, 0);
    for victim in deployed.replicas(".status.containerStatuses[0].containerID").await? {
        let restarts = join_all(names.iter().map(async |name| {
            anyhow::Ok(deployed.driver()?.restart(name, StopOptions::default().reason("why")).await)
        }));
        let killing = async {
            let have_begun = async || {
                let all = observer.list().await.ok()?;
                (all.iter().filter(|own| own.operation.is_some()).count() == names.len())
                    .then_some(())
            };
            until("the restarts to begin", have_begun).await?;
            cluster
                .inject(Fault::KillTask(ContainerId::new(
                    victim.trim_start_matches("containerd://"),
                )))
                .await
        };
        let (answers, killed) = tokio::join!(restarts, killing);
        killed?;
        for answer in answers {
            let failure = answer?.err();
            ensure!(failure.as_ref().is_none_or(|error| error.is_outcome_unknown()), "{failure:?}");
            cut_off += failure.iter().len();
        }
        run += 1;
        for name in &names {
            let is_back =
                async || observer.status(name).await.ok().filter(|now| now.ready && now.run >= run);
            let status = until("a restart to be finished", is_back).await?;
            let reason =
                status.last_exit.as_ref().and_then(|exit| exit.cause.request()?.reason.as_deref());
            ensure!((status.run, reason) == (run, Some("why")), "{status:#?}");
        }
        deployed.await_replicas().await?;
    }
    ensure!(cut_off > 0, "no call was cut off");
    let commands = observer.list_commands("job", Default::default()).await?;
    ensure!(
        commands.iter().any(|own| own.id == command.id && own.result.is_none()),
        "{commands:?}"
    );

    // Both replicas supervise it.
    cluster.inject(Fault::KillTask(job.containers[0].id.clone().context("it has no id")?)).await?;
    let is_back = async || observer.status("job").await.ok().filter(|now| now.ready && now.run > 1);
    let status = until("the supervisors", is_back).await?;
    ensure!(status.run == 2 && status.backoff.is_some_and(|own| own.attempt == 1), "{status:#?}");
    let alive = cluster.containers().await?.iter().filter(|own| own.alive).count();
    ensure!(alive == names.len() + 1 + 2, "{alive} containers run, with the two replicas");

    let all = observer.list().await?;
    try_join_all(all.iter().map(|own| observer.delete(&own.name, DeleteOptions::default())))
        .await?;
    deployed.kubectl("delete deployment sandbox-driver").await?;
    cluster.reset().await
}
