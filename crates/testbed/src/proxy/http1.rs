//! One connection to Docker or Podman. Their clients send one request on each.

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::link::{Link, Treatment, pause};

pub(super) async fn relay(
    mut client: UnixStream,
    mut daemon: UnixStream,
    link: &Link,
) -> Result<()> {
    let mut request = Vec::new();
    let (method, target) = loop {
        ensure!(client.read_buf(&mut request).await? > 0, "the client sent no request");
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut head = httparse::Request::new(&mut headers);
        if head.parse(&request)?.is_complete() {
            break (
                head.method.unwrap_or_default().to_owned(),
                head.path.unwrap_or_default().to_owned(),
            );
        }
    };
    let path = target.split('?').next().unwrap_or_default();
    let treatment =
        link.treatment(method != "GET" && !path.contains("/exec"), path.ends_with("/json"), path);
    if matches!(treatment, Treatment::UnknownState | Treatment::NullState) {
        return garble(client, daemon, &target, treatment).await;
    }
    if treatment == Treatment::HoldRequest {
        link.hold().await;
    }
    let (on_its_way, answer) = link.delays(path.ends_with("/kill"));
    pause(on_its_way).await;
    daemon.write_all(&request).await?;

    let ((mut from_client, to_client), (from_daemon, mut to_daemon)) =
        (client.split(), daemon.split());
    let is_events = path.ends_with("/events");
    let replies = link.relay_reply(from_daemon, to_client, (treatment, is_events), answer);
    tokio::select! {
        biased;
        () = link.events_cut(), if is_events => Ok(()),
        ended = replies => ended,
        ended = tokio::io::copy(&mut from_client, &mut to_daemon) => Ok(ended.map(drop)?),
    }
}

/// Asks in HTTP/1.0, so that the reply comes whole and without chunks.
async fn garble(
    mut client: UnixStream,
    mut daemon: UnixStream,
    target: &str,
    how: Treatment,
) -> Result<()> {
    daemon.write_all(format!("GET {target} HTTP/1.0\r\nHost: daemon\r\n\r\n").as_bytes()).await?;
    let mut reply = String::new();
    daemon.read_to_string(&mut reply).await?;
    let mut container: Value =
        serde_json::from_str(reply.split_once("\r\n\r\n").context("the reply has no body")?.1)?;
    match how {
        Treatment::UnknownState => container["State"]["Status"] = "levitating".into(),
        _ => container["State"] = Value::Null,
    }
    let body = container.to_string();
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    Ok(client.write_all((head + &body).as_bytes()).await?)
}
