//! What the remote driver makes of a server that is gone, silent, later, or something else.

use anyhow::Result;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver::{
    CopyOptions, ErrorKind, Event, LogOptions, Phase, RemoteDriver, SandboxDriver, SandboxId,
    Status,
};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

use crate::stage::{client, soon};

/// A driver for a server that answers each request with these bytes and hangs up, or with `None`
/// says nothing.
async fn scripted(reply: Option<String>) -> Result<RemoteDriver> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let remote = client(&format!("http://{}", listener.local_addr()?), "")?;
    tokio::spawn(async move {
        let mut held = Vec::new();
        while let Ok((mut stream, _)) = listener.accept().await {
            let _head = stream.read(&mut [0; 4096]).await?;
            if let Some(reply) = &reply {
                stream.write_all(reply.as_bytes()).await?;
                stream.shutdown().await?;
            }
            held.push(stream);
        }
        std::io::Result::Ok(())
    });
    Ok(remote)
}

fn reply(status: &str, headers: &str, body: &str) -> Option<String> {
    Some(format!("HTTP/1.1 {status}\r\nConnection: close\r\n{headers}\r\n{body}"))
}

#[tokio::test]
async fn a_lost_or_foreign_reply_is_never_an_answer_about_a_sandbox() -> Result<()> {
    for reply in [
        Some(String::new()),
        reply("200 OK", "Content-Length: 100\r\n", "null"),
        reply("404 Not Found", "", "<h1>Not Found</h1>"),
        reply("404 Not Found", "", r#"{"message": "no such container"}"#),
        reply("502 Bad Gateway", "", ""),
        reply("302 Found", "Location: /login\r\n", ""),
    ] {
        let remote = scripted(reply.clone()).await?;
        let read = remote.status("web").await.unwrap_err();
        let change = remote.delete("web", Default::default()).await.unwrap_err();
        let both = [read, change].map(|error| (error.kind(), error.is_outcome_unknown()));
        assert_eq!(
            both,
            [(ErrorKind::Unreachable, false), (ErrorKind::Unreachable, true)],
            "{reply:?}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_frozen_server_hangs_no_call() -> Result<()> {
    let remote = scripted(None).await?;
    let call = tokio::spawn(async move { remote.start("web").await });
    tokio::time::pause();
    let error = call.await?.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
    Ok(())
}

#[tokio::test]
async fn a_stream_that_is_cut_off_does_not_pass_for_whole() -> Result<()> {
    let piece = "data: {\"event\":\"output\",\"stream\":\"stdout\",\"text\":\"a\"}\n\n";
    let logs =
        scripted(reply("200 OK", "", piece)).await?.logs("web", LogOptions::default()).await?;
    assert_eq!(logs.try_collect::<Vec<_>>().await.unwrap_err().kind(), ErrorKind::Unreachable);

    let chunked = "Transfer-Encoding: chunked\r\nTrailer: sandbox-error\r\n";
    for body in ["1\r\na\r\n", "1\r\na\r\n0\r\n\r\n"] {
        let remote = scripted(reply("200 OK", chunked, body)).await?;
        let mut archive = remote.copy_out("web", "/a", CopyOptions::default()).await?;
        assert!(archive.read_to_end(&mut Vec::new()).await.is_err(), "{body:?}");
    }
    Ok(())
}

#[tokio::test]
async fn a_later_servers_words_and_fields_are_tolerated() -> Result<()> {
    let mut status = json!(Status::new("web", SandboxId::new("a")));
    (status["phase"], status["colour"]) = (json!("hibernating"), json!("blue"));
    let broken = json!({"event": "status", "status": {"name": "other"}});
    let events = [
        broken,
        json!({"event": "migrated"}),
        json!({"event": "status", "status": status, "more": 1}),
    ];
    let body: String =
        events.iter().map(|event| format!(": ping\r\nid: 1\r\ndata:{event}\r\n\r\n")).collect();
    let remote = scripted(reply("200 OK", "", &body)).await?;
    let events: Vec<_> = soon(remote.watch().await?.take(2).collect()).await?;
    assert!(
        matches!(&events[..], [Event::Other, Event::Status { status, .. }] if status.phase == Phase::Unknown)
    );

    let error = r#"{"error": {"kind": "over_quota", "message": "full", "limit": 3}}"#;
    let error =
        scripted(reply("402 Payment Required", "", error)).await?.start("web").await.unwrap_err();
    assert_eq!((error.kind(), error.message()), (ErrorKind::Other, "full"));
    Ok(())
}
