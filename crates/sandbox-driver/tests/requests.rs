//! What the backends ask of daemons that no testbed can be: newer ones, ones with another clock, and
//! ones that lose a race of their own.
#![cfg(all(feature = "docker", feature = "podman"))]

use std::io;
use std::path::PathBuf;

use sandbox_driver::backend::Backend;
use sandbox_driver::{ContainerId, DockerBackend, PodmanBackend};
use serde_json::{Value, json};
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
        Self::failing_first(api, Vec::new())
    }

    /// Its first answers are these errors.
    fn failing_first(api: &'static str, errors: Vec<Value>) -> io::Result<Self> {
        let mut errors = errors.into_iter();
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
                let (status, body) = match errors.next() {
                    Some(error) => ("500 Internal Server Error", error.to_string()),
                    None => ("200 OK", answer(&target)),
                };
                let _ = note.send(target);
                let (date, length) = (NOW.1, body.len());
                let head =
                    format!("Api-Version: {api}\r\nDate: {date}\r\nContent-Length: {length}");
                let reply =
                    format!("HTTP/1.1 {status}\r\nConnection: close\r\n{head}\r\n\r\n{body}");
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
        "State": state, "Config": {"Labels": {}},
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

#[tokio::test]
async fn podman_is_asked_again_when_the_task_is_reaped_during_an_inspect() -> io::Result<()> {
    let inspect = async |errors| {
        let daemon = Daemon::failing_first("1.41", errors)?;
        io::Result::Ok(PodmanBackend::new(&daemon.socket).inspect(&ContainerId::new("c1")).await)
    };
    let reaped =
        json!({"cause": "no such process", "message": "read /proc/7/cgroup: no such process"});
    assert!(inspect(vec![reaped.clone()]).await?.unwrap().is_some());

    // Neither a second one nor any other failure is hidden, or taken for a missing container.
    let other = json!({"cause": "disk full", "message": "saving its state: disk full"});
    for (errors, words) in [(vec![reaped; 2], "no such process"), (vec![other], "disk full")] {
        let error = inspect(errors).await?.unwrap_err();
        assert!(error.message().contains(words), "{error}");
    }
    Ok(())
}
