//! Deadlines. No check needs anything to be quick: where a sandbox must last, another that expires
//! later than it would have shows that the time has passed.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, Desired, ErrorKind, ExecRequest, Exit, Network, OnExpiry, Operation, Phase, Port,
    Probe, RenewOptions, Request, RestartPolicy, SandboxSpec,
};
use tokio::io::AsyncWriteExt;

use super::common::supervise;
use super::network::{CLIENT, begin, published, server};
use crate::fixture::{Fixture, refused, shell};
use crate::puppet::{self, Act, PORT};
use crate::scaled;
use crate::time::eventually;

const HOUR: Duration = Duration::from_secs(3600);
const SHORT: Duration = Duration::from_millis(100);

fn idle_timeout() -> Duration {
    scaled(Duration::from_millis(1500))
}

/// Waits for the end of a run, which an expiry must have brought about.
async fn expired(fixture: &mut Fixture, name: &str, run: u64, by: Operation) -> Result<Exit> {
    let exit = fixture.wait_exit(name, run, &["requested"]).await?;
    let request = exit.cause.request().map(|own| (own.operation, own.reason.as_deref()));
    ensure!(request == Some((by, Some(Request::EXPIRED))), "{name} ended with {exit:#?}");
    Ok(exit)
}

/// Returns once a supervisor has ended a sandbox that was given this long from now.
async fn outlast(fixture: &mut Fixture, time: Duration) -> Result<()> {
    let driver = fixture.driver().await?;
    let timer = driver
        .create(fixture.spec("timer", "graceful").ttl(time).on_expiry(OnExpiry::Delete))
        .await?;
    fixture
        .wait_deleted(&timer.id)
        .await
        .context("the sandbox that was never started is still there")
}

async fn check_still_in_first_run(fixture: &mut Fixture, names: &[&str], why: &str) -> Result<()> {
    for name in names {
        let status = fixture.driver().await?.status(name).await?;
        ensure!(
            (status.phase, status.run) == (Phase::Running, 1),
            "{name} was ended {why}: {status:#?}"
        );
    }
    Ok(())
}

pub(super) async fn ttl(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Expiry).await?;
    let driver = fixture.driver().await?;
    let renew = |ttl| RenewOptions::default().ttl(ttl);
    let web = fixture
        .run(fixture.spec("web", "graceful").ttl(HOUR).restart(RestartPolicy::Always))
        .await?;
    let job = fixture.run(fixture.spec("job", "graceful").on_expiry(OnExpiry::Delete)).await?;
    ensure!(
        web.expires_at.is_some() && job.expires_at.is_none(),
        "{:?} and {:?}",
        web.expires_at,
        job.expires_at
    );
    refused(driver.renew("job", RenewOptions::default()).await, ErrorKind::InvalidInput, "ttl")?;
    ensure!(
        driver.info().await?.supervised != Some(true),
        "it claims a supervisor that is not there"
    );

    // Until a supervisor has acted, a deadline that has passed can be put off.
    fixture.run(fixture.spec("kept", "graceful").ttl(SHORT)).await?;
    driver.renew("kept", renew(HOUR)).await?;
    supervise(fixture).await?;
    eventually(
        "a supervisor",
        || async { Ok(driver.info().await?.supervised) },
        |is| *is != Some(false),
    )
    .await?;
    let deadline = driver.renew("web", renew(SHORT)).await?.expires_at;
    ensure!(deadline < web.expires_at, "renew left the deadline at {deadline:?}");
    driver.renew("job", renew(SHORT)).await?;
    let exit = expired(fixture, "web", 1, Operation::Stop).await?;
    ensure!(Some(exit.at) >= deadline, "it ended at {}, before {deadline:?}", exit.at);
    expired(fixture, "job", 1, Operation::Delete).await?;
    fixture.wait_deleted(&job.id).await?;

    outlast(fixture, Duration::from_secs(1)).await?;
    let ended = fixture.wait_phase("web", Phase::Stopped).await?;
    ensure!(
        (ended.run, ended.desired, ended.expires_at) == (1, Desired::Stopped, None),
        "it is left as {ended:#?}"
    );
    let again = fixture.start("web").await?;
    ensure!(again.expires_at > web.expires_at, "start gave it the deadline {:?}", again.expires_at);
    fixture.wait_ready("web", 2).await?;
    check_still_in_first_run(fixture, &["kept"], "though it was renewed").await
}

pub(super) async fn while_away(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Expiry).await?;
    let brief = |name| fixture.spec(name, "graceful").ttl(SHORT).restart(RestartPolicy::Always);
    let [web, crashed] = ["web", "crashed"].map(brief);
    fixture.run(web).await?;
    let crashed = fixture.run(crashed).await?;
    fixture.tell(&crashed.main()?, Act::Exit(7)).await?;
    fixture.wait_exited("crashed", &["exited"]).await?;
    fixture.close().await?;
    tokio::time::sleep(SHORT).await;

    supervise(fixture).await?;
    expired(fixture, "web", 1, Operation::Stop).await?;
    outlast(fixture, Duration::from_secs(1)).await?;
    for name in ["web", "crashed"] {
        fixture.wait_phase(name, Phase::Stopped).await?;
        fixture.ensure_never(name, "restarted past its deadline", |status| status.run > 1)?;
    }
    Ok(())
}

pub(super) async fn idle(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Expiry).await?;
    fixture.assume(Capability::SharedState).await?;
    fixture.require(Capability::Exec).await?;
    for name in ["unused", "busy"] {
        fixture.run(fixture.spec(name, "graceful").idle_timeout(idle_timeout())).await?;
    }
    // The supervisor's driver knows of the command only through what the two share.
    let other = fixture.harness.open(&fixture.setup).await?;
    let command = other.spawn("busy", ExecRequest::new([puppet::PATH, "hang"])).await?;
    supervise(fixture).await?;
    expired(fixture, "unused", 1, Operation::Stop).await?;
    outlast(fixture, idle_timeout() * 3 / 2).await?;
    check_still_in_first_run(fixture, &["busy"], "under a running command").await?;

    // As when the caller is killed: nobody stores that the use has ended.
    match command.process.kill().await {
        // Closing the driver must then do.
        Err(error) if error.kind() == ErrorKind::Unsupported => {}
        killed => killed?,
    }
    drop((command, other));
    expired(fixture, "busy", 1, Operation::Stop).await.map(drop)
}

pub(super) async fn connections(fixture: &mut Fixture) -> Result<()> {
    fixture.host().await?;
    fixture.assume(Capability::Expiry).await?;
    fixture.require(Capability::Guest).await?;
    begin(fixture).await?;
    let (driver, names) = (fixture.driver().await?, ["detached", "dialled", "published"]);
    let spec = |name, main| SandboxSpec::new(name, main).idle_timeout(idle_timeout());
    let [detached, dialled] =
        [names[0], names[1]].map(|name| spec(name, server(fixture, name, PORT)));
    // Its probe connects all the time, which is no use of it.
    let probed =
        server(fixture, "web", PORT).readiness(Probe::tcp(PORT).period(Duration::from_millis(200)));
    let probed = spec(names[2], probed).network(Network::Bridge).port(Port::new(PORT));
    fixture.run(detached).await?;
    fixture.run(dialled).await?;
    let at = published(&*fixture.run(probed).await?, PORT)?;

    let job = driver.spawn_detached("detached", ExecRequest::new([puppet::PATH, "hang"])).await?;
    let mut connection = driver.dial("dialled", PORT).await?;
    let client =
        driver.spawn(CLIENT, shell(&format!("sleep 86400 | nc {} {}", at.ip(), at.port()))).await?;
    let accepted = format!(
        "until netstat -tn | grep -v 127.0.0.1 | grep -q ':{PORT} .*ESTABLISHED'; do sleep 0.05; done"
    );
    fixture.sh("published", &accepted).await?;
    supervise(fixture).await?;
    outlast(fixture, idle_timeout() * 3).await?;
    check_still_in_first_run(fixture, &names, "while in use").await?;

    driver.remove_command("detached", &job.id, Default::default()).await?;
    connection.shutdown().await?;
    drop(connection);
    client.process.kill().await?;
    for name in names {
        expired(fixture, name, 1, Operation::Stop).await?;
    }
    Ok(())
}
