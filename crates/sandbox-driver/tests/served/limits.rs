//! The limits on bodies, calls and connections.

use std::time::Duration;

use anyhow::Result;
use sandbox_driver::server::{Limits, Server};
use sandbox_driver::{ErrorKind, FileOptions, SandboxDriver, WatchOptions};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::stage::{AUTHORIZED, Running, simulated, soon, until_synced};

async fn start(set: impl FnOnce(&mut Limits)) -> Result<Running> {
    let mut limits = Limits::default();
    set(&mut limits);
    Running::start(Server::new(simulated().await?).limits(limits)).await
}

#[tokio::test]
async fn a_body_past_its_limit_is_refused_before_it_has_come() -> Result<()> {
    let server = start(|limits| (limits.json_bytes, limits.file_bytes) = (16, 1 << 10)).await?;
    let announced =
        format!("{AUTHORIZED}Content-Length: {}\r\nExpect: 100-continue\r\n", 1_u64 << 40);
    let at = "/v1/sandboxes/web";
    for route in [
        "POST /v1/sandboxes",
        "POST /v1/images/load",
        &format!("PUT {at}/file?path=/a"),
        &format!("PUT {at}/archive?path=/"),
    ] {
        let (status, reply) = server.ask(route, &announced, "").await?;
        assert!(status == 413 && reply.contains("larger than the limit"), "{route}: {reply}");
    }
    let chunked = format!("{AUTHORIZED}Transfer-Encoding: chunked\r\n");
    let body = format!("20\r\n{:32}\r\n0\r\n\r\n", "{}");
    assert_eq!(server.ask("POST /v1/gc", &chunked, &body).await?.0, 413);

    let large = vec![0; 8 << 20].into();
    let error = server
        .client("root")?
        .write_file("web", "/a", large, FileOptions::default())
        .await
        .unwrap_err();
    assert!(error.message().contains("limit") && !error.is_outcome_unknown(), "{error:?}");
    Ok(())
}

#[tokio::test]
async fn a_client_that_stalls_is_sent_away() -> Result<()> {
    let server = start(|limits| limits.stall = Duration::from_millis(500)).await?;
    let half = format!("{AUTHORIZED}Content-Length: 2\r\n");
    assert_eq!(server.ask("POST /v1/gc", &half, "{").await?.0, 408);
    // Without a token there is one request, however many are sent.
    let (mut stranger, mut replies) = (server.connect().await?, String::new());
    stranger.write_all("GET /health HTTP/1.1\r\nHost: here\r\n\r\n".repeat(2).as_bytes()).await?;
    soon(stranger.read_to_string(&mut replies)).await??;
    assert_eq!(replies.matches("200 OK").count(), 1);
    assert_eq!(soon(server.connect().await?.read(&mut [0])).await??, 0);
    Ok(())
}

#[tokio::test]
async fn one_tenants_streams_cost_no_other_its_calls() -> Result<()> {
    let server = start(|limits| limits.calls = 1).await?;
    let (acme, zeta) = (server.client("first")?, server.client("second")?);
    let mut events = acme.watch_with(WatchOptions::default()).await?;
    until_synced(&mut events).await?;
    let error = acme.start("web").await.unwrap_err();
    assert!(
        error.is_retryable()
            && !error.is_outcome_unknown()
            && error.message().contains("limit of 1")
    );
    zeta.list().await?;
    drop(events);
    soon(async { while acme.list().await.is_err() {} }).await
}

#[tokio::test]
async fn a_connection_past_the_limit_is_told_so() -> Result<()> {
    let server = start(|limits| limits.connections = 2).await?;
    let (held, remote) =
        ([server.connect().await?, server.connect().await?], server.client("root")?);
    let error = remote.list().await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unreachable && error.message().contains("2 connections"),
        "{error}"
    );
    drop(held);
    soon(async { while remote.list().await.is_err() {} }).await
}
