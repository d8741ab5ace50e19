//! Sandboxes under gVisor, where the runtime's pid is a kernel of their own.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    ByteSize, Capability, ContainerOptions, ContainerSpec, ErrorKind, FileOptions, Network, Probe,
    Profile, SandboxDriverExt, SandboxSpec, Signal,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::common::grace;
use super::network::fetch;
use crate::fixture::{Fixture, Live, provided, refused, shell};
use crate::puppet::{FIFO, PORT};
use crate::{Fault, Outside};

async fn spec(fixture: &mut Fixture, name: &str, main: ContainerSpec) -> Result<SandboxSpec> {
    Ok(SandboxSpec::new(name, main).runtime(provided(fixture.host().await?.gvisor, "gVisor")?))
}

async fn puppet(fixture: &mut Fixture, name: &str) -> Result<Live> {
    let spec = spec(fixture, name, fixture.puppet("stubborn").memory(ByteSize::mib(128))).await?;
    let live = fixture.launch(spec).await?;
    let listens = format!(
        "until [ -p {FIFO} ]; do sleep 0.05; done; dmesg | grep -q gVisor && ip link show lo | grep -q UP"
    );
    fixture.sh(name, &listens).await.map(|_| live)
}

/// Runs a script that ends the sandbox, and so perhaps itself.
async fn end_with(fixture: &mut Fixture, name: &str, script: &str) -> Result<()> {
    drop(fixture.driver().await?.exec(name, shell(script)).await);
    Ok(())
}

pub(super) async fn deaths(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.require(Capability::KernelWaitStatus).await?;
    let driver = fixture.driver().await?;
    // Its process exits with 128 more than a signal that came inside, so such a code shows no cause.
    for (name, order, cause, code) in [
        ("failed", "exit 7", "exited", 7),
        ("high", "exit 137", "unknown", 137),
        ("crashed", "crash", "unknown", 139),
    ] {
        puppet(fixture, name).await?;
        end_with(fixture, name, &format!("echo {order} >{FIFO}")).await?;
        let exit = fixture.wait_exited(name, &[cause]).await?;
        ensure!((exit.code, exit.signal) == (Some(code), None), "{exit:#?}");
    }

    let killed = puppet(fixture, "killed").await?;
    fixture.inject(Fault::KillTask(killed.main()?)).await?;
    let exit = fixture.wait_exited("killed", &["signaled"]).await?;
    ensure!(exit.signal == Some(Signal::KILL), "{exit:#?}");
    fixture.start("killed").await?;
    driver.kill("killed", Default::default()).await?;
    fixture.wait_exit("killed", 2, &["requested"]).await?;

    let external = puppet(fixture, "external").await?;
    fixture.inject(Fault::Kill(external.main()?)).await?;
    let cause = if fixture.has(Capability::KillRecords) { "external_request" } else { "unknown" };
    fixture.wait_exited("external", &[cause]).await?;

    puppet(fixture, "stopped").await?;
    driver.stop("stopped", grace(200)).await?;
    let exit = fixture.wait_exit("stopped", 1, &["requested"]).await?;
    ensure!(exit.forced && exit.usage.is_some(), "{exit:#?}");

    // A child that outgrows the limit takes the whole kernel along.
    puppet(fixture, "hog").await?;
    end_with(fixture, "hog", "dd if=/dev/urandom of=/dev/null bs=400M count=1").await?;
    fixture.wait_exited("hog", &["oom_killed"]).await.map(drop)
}

pub(super) async fn guest(fixture: &mut Fixture) -> Result<()> {
    let main = fixture
        .script(&format!("exec httpd -f -p {PORT} -h /www"))
        .readiness(Probe::http(PORT, "/").timeout(Duration::from_secs(20)));
    let spec = spec(fixture, "web", main).await?.profile(Profile::Untrusted).guest(true);
    fixture.require(Capability::Guest).await?;
    fixture.assume(Capability::Egress).await?;
    let outside = fixture.harness.outside().await?;
    let [public, private] =
        [outside.public[0], outside.private[0]].map(|at| SocketAddr::new(at, Outside::PORTS[0]));
    fixture.launch(spec.network(Network::Bridge)).await?;
    fixture.wait_for("web", "ready", |status| status.ready).await?;
    let driver = fixture.driver().await?;

    driver.write_file("web", "/work/note", "written".into(), FileOptions::default()).await?;
    let checks = [
        ("dmesg | grep -c 'Starting gVisor'", "1"),
        ("id -u; cat note", "1000\nwritten"),
        (&*fetch(public), Outside::TEXT),
        (&fetch(private), ""),
    ];
    fixture.check_inside("web", &checks).await?;
    let signaled = driver.exec("web", shell("kill -TERM $$")).await?;
    ensure!(signaled.signal == Some(Signal::TERM), "a command gave {signaled:?}");
    let slow = shell("setsid sleep 705 & sleep 706").timeout(Duration::from_millis(500));
    refused(driver.exec("web", slow).await, ErrorKind::Timeout, "")?;
    fixture.check_inside("web", &[("ps | grep -c 'slee[p] 70'", "0")]).await?;

    let (mut connection, mut answer) = (driver.dial("web", PORT).await?, String::new());
    connection.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
    connection.read_to_string(&mut answer).await.context("cannot read from the port")?;
    ensure!(answer.ends_with("hello\n"), "the port answered {answer:?}");
    let stats = driver.stats("web", ContainerOptions::default()).await?;
    ensure!(stats.memory > 0 && !stats.cpu_time.is_zero(), "it has {stats:?}");
    Ok(())
}
