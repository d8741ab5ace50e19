//! Connections to ports inside a sandbox.

use std::time::Duration;

use anyhow::{Result, ensure};
use futures::future::try_join_all;
use sandbox_driver_api::{
    Capability, ConditionKind, Connection, ErrorKind, Probe, SandboxDriver, SandboxSpec,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::exec::noise;
use crate::fixture::{Fixture, refused};
use crate::time::until;

/// Writes it all, ends the writing, and reads to the end.
async fn exchange(connection: Connection, request: &[u8]) -> Result<Vec<u8>> {
    let ((mut reader, mut writer), mut reply) = (tokio::io::split(connection), Vec::new());
    let write = async { writer.write_all(request).await.and(writer.shutdown().await) };
    futures::try_join!(write, reader.read_to_end(&mut reply))?;
    Ok(reply)
}

/// The first connection to a server that is still starting.
async fn first(driver: &dyn SandboxDriver, port: u16) -> Result<Connection> {
    let listens = || async {
        match driver.dial("web", port).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(false),
            dialled => Ok(dialled.map(|_| true)?),
        }
    };
    until(&format!("a server on port {port}"), listens).await?;
    Ok(driver.dial("web", port).await?)
}

pub(super) async fn dial(fixture: &mut Fixture) -> Result<()> {
    let servers =
        "httpd -p 127.0.0.1:8080 -h /www; nc -ll -p 9001 -e wc -c & exec nc -ll -p 9000 -e cat";
    let driver = fixture.with_guest(fixture.script(servers).user("app")).await?;
    let sent = noise(8 << 20);
    ensure!(exchange(first(&*driver, 9000).await?, &sent).await? == sent, "the bytes were changed");
    // It answers only once its input has ended.
    let counted = exchange(first(&*driver, 9001).await?, &sent).await?;
    ensure!(counted == b"8388608\n", "a half-closed connection gave {counted:?}");

    // One that is never read must hold up no other.
    let mut stalled = driver.dial("web", 9000).await?;
    stalled.write_all(&sent[..1 << 20]).await?;
    let page = async |_| {
        let reply = exchange(driver.dial("web", 8080).await?, b"GET / HTTP/1.0\r\n\r\n").await?;
        ensure!(reply.ends_with(b"\r\n\r\nhello\n"), "{:?}", String::from_utf8_lossy(&reply));
        Ok(())
    };
    try_join_all((0..8).map(page)).await?;

    refused(driver.dial("web", 9).await, ErrorKind::ConnectionRefused, "port 9")?;
    driver.stop("web", Default::default()).await?;
    let mut rest = Vec::new();
    let read = stalled.read_to_end(&mut rest).await;
    ensure!(read.is_err() || rest.len() == 1 << 20, "a connection that was cut off looked whole");
    refused(driver.dial("web", 9000).await, ErrorKind::WrongPhase, "stopped")
}

pub(super) async fn probes(fixture: &mut Fixture) -> Result<()> {
    // Behind the link, a driver cannot tell that it shares the runtime's host.
    fixture.setup.faulty_link = true;
    fixture.host().await?;
    fixture.require(Capability::Guest).await?;
    let often = |mut probe: Probe| {
        probe.period = Duration::from_millis(100);
        probe
    };
    let main = fixture.script("exec sleep 86400").readiness(often(Probe::http(8080, "/ok")));
    fixture.launch(SandboxSpec::new("web", main)).await?;
    let side = fixture.script("exec httpd -f -p 8080").readiness(often(Probe::tcp(8080)));
    fixture.launch(SandboxSpec::new("tcp", side)).await?;
    fixture.wait_for("tcp", "ready", |status| status.ready).await?;

    for (script, words) in [("true", "refused"), ("httpd -p 8080 -h /www", "404")] {
        fixture.sh("web", script).await?;
        let fails = |status: &sandbox_driver_api::Status| {
            let mut all = status.conditions.iter();
            all.any(|c| c.kind == ConditionKind::ReadinessFailed && c.message.contains(words))
        };
        fixture.wait_for("web", &format!("failing with {words:?}"), fails).await?;
    }
    fixture.sh("web", "touch /www/ok").await?;
    fixture.wait_for("web", "ready", |status| status.ready).await?;
    fixture
        .check_inside(
            "web",
            &[("while ps -o stat,args | grep -v httpd | grep -q '^Z'; do :; done", "")],
        )
        .await
}
