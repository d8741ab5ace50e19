//! What the backends ask of daemons that no testbed can be: newer ones, and ones with another clock.
#![cfg(all(feature = "docker", feature = "podman"))]

use std::io;
use std::path::PathBuf;

use sandbox_driver::backend::Backend;
use sandbox_driver::{ContainerId, DockerBackend, PodmanBackend};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixListener;
use tokio::sync::mpsc;

/// The daemon's clock, in the forms that it gives and takes.
const NOW: (&str, &str, i64) =
    ("2001-09-09T01:46:40.5Z", "Sun, 09 Sep 2001 01:46:40 GMT", 1_000_000_000);

/// A daemon that has one container, and notes each request's target.
struct Daemon {
    socket: PathBuf,
    targets: mpsc::UnboundedReceiver<String>,
    _folder: tempfile::TempDir,
}

impl Daemon {
    fn start(api: &'static str) -> io::Result<Self> {
        let (folder, (note, targets)) = (tempfile::tempdir()?, mpsc::unbounded_channel());
        let socket = folder.path().join("daemon.sock");
        let listener = UnixListener::bind(&socket)?;
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let mut lines = BufReader::new(stream).lines();
                let Ok(Some(first)) = lines.next_line().await else { continue };
                while lines.next_line().await.is_ok_and(|line| line.is_some_and(|l| !l.is_empty()))
                {
                }
                let target = first.split(' ').nth(1).unwrap_or_default().to_owned();
                let body = answer(&target);
                let _ = note.send(target);
                let (date, length) = (NOW.1, body.len());
                let head =
                    format!("Api-Version: {api}\r\nDate: {date}\r\nContent-Length: {length}");
                let reply = format!("HTTP/1.1 200 OK\r\nConnection: close\r\n{head}\r\n\r\n{body}");
                let _ = lines.into_inner().write_all(reply.as_bytes()).await;
            }
        });
        Ok(Self { socket, targets, _folder: folder })
    }

    fn last_target(&mut self) -> String {
        std::iter::from_fn(|| self.targets.try_recv().ok()).last().unwrap_or_default()
    }
}

fn answer(target: &str) -> String {
    let state = json!({
        "Status": "running", "Pid": 1, "ExitCode": 0, "OOMKilled": false,
        "StartedAt": NOW.0, "FinishedAt": "0001-01-01T00:00:00Z",
    });
    let container = json!({
        "Id": "c1", "Created": NOW.0, "Image": "i", "ImageName": "n", "Path": "p",
        "State": state, "Config": {},
    });
    match target {
        _ if target.contains("/events") => String::new(),
        _ if target.contains("/containers/c1/json") => container.to_string(),
        _ => json!({"Id": "1", "SystemTime": NOW.0}).to_string(),
    }
}

#[tokio::test]
async fn only_a_docker_that_is_newer_than_the_backend_is_given_a_version() -> io::Result<()> {
    for (theirs, prefix) in [("1.41", ""), ("1.9", ""), ("1.100", "/v1.53"), ("2.0", "/v1.53")] {
        let mut daemon = Daemon::start(theirs)?;
        let docker = DockerBackend::new(&daemon.socket);
        docker.ping().await.unwrap();
        docker.info().await.unwrap();
        assert_eq!(daemon.last_target(), format!("{prefix}/info"));
        docker.inspect_image("web").await.unwrap();
        assert_eq!(daemon.last_target(), format!("{prefix}/images/web/json"));
    }
    Ok(())
}

#[tokio::test]
async fn dockers_replay_ends_at_the_daemons_own_time() -> io::Result<()> {
    let mut daemon = Daemon::start("1.41")?;
    DockerBackend::new(&daemon.socket).recent_events(&ContainerId::new("c1")).await.unwrap();
    let target = daemon.last_target();
    assert!(target.contains(&format!("until={}.500000000", NOW.2)), "{target}");
    Ok(())
}

#[tokio::test]
async fn podmans_events_begin_at_its_own_time_and_a_replay_near_the_containers() -> io::Result<()> {
    let mut daemon = Daemon::start("1.41")?;
    let podman = PodmanBackend::new(&daemon.socket);
    drop(podman.events(("owner", "me")).await.unwrap());
    let target = daemon.last_target();
    assert!(target.contains(&format!("since={}&", NOW.2 - 1)), "{target}");
    podman.recent_events(&ContainerId::new("c1")).await.unwrap();
    let target = daemon.last_target();
    assert!(target.contains(&format!("since={}&", NOW.2 - 3600)), "{target}");
    Ok(())
}
