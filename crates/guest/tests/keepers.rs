//! The real guest as a plain process, with commands that kill their keepers.
#![cfg(target_os = "linux")]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;

use futures::StreamExt;
use sandbox_driver_api::{Error, ExecRequest, Output, Reason, Result, Signal, StreamKind};
use sandbox_driver_guest::{Guest, PROGRAM, Timeouts, arguments};
use tokio::process::{Child, Command};
use tokio_util::io::ReaderStream;

/// Written before any test forks, since a file that a child has open for writing cannot be run.
static PATH: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("guest");
    let new = path.with_extension(std::process::id().to_string());
    fs::write(&new, PROGRAM).expect("cannot write the guest");
    fs::set_permissions(&new, fs::Permissions::from_mode(0o755)).expect("cannot set its mode");
    fs::rename(new, &path).expect("cannot rename it");
    path
});

async fn start() -> (Guest, Child) {
    let scope = uuid::Uuid::new_v4().simple().to_string();
    let mut command = Command::new(&*PATH);
    command.args(arguments(&scope, None)).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().expect("cannot start the guest");
    let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("it has no streams");
    let output = ReaderStream::new(output).map(|read| match read {
        Ok(bytes) => Ok(Output::new(StreamKind::Stdout, bytes)),
        Err(error) => Err(Error::runtime(error.to_string())),
    });
    let guest = Guest::connect(Box::pin(input), output.boxed(), (), Timeouts::default());
    (guest.await.expect("it said no hello"), child)
}

/// A guest that has lost its driver stays for as long as any of its descendants.
async fn assert_nothing_is_left(guest: Guest, mut child: Child) {
    drop(guest);
    let left = tokio::time::timeout(Duration::from_secs(30), child.wait()).await;
    assert!(left.expect("a command has outlived its keeper").is_ok_and(|status| status.success()));
}

fn shell(script: &str) -> ExecRequest {
    ExecRequest::new(["sh", "-c", script])
}

#[track_caller]
fn assert_lost<T>(result: Result<T>) {
    let error = result.err().expect("it succeeded");
    assert!(error.reason() == Some(Reason::Lost) && error.is_outcome_unknown(), "{error:?}");
}

#[tokio::test]
async fn a_command_that_kills_its_keeper_in_its_first_instant_is_killed() {
    let (guest, child) = start().await;
    let request = shell("kill -KILL $PPID; exec sleep 60");
    let run = |_| async { guest.spawn(&request).await?.communicate(&[]).await };
    let runs = futures::stream::iter(0..500).map(run).buffer_unordered(16);
    runs.for_each(async |ran| assert_lost(ran)).await;
    assert_nothing_is_left(guest, child).await;
}

#[tokio::test]
async fn so_is_one_whose_caller_has_gone() {
    let (guest, child) = start().await;
    // Its input ends when the guest has let go of the channel.
    let request = shell("setsid sleep 60 & cat; kill -KILL $PPID; wait").stdin(true);
    let exec = guest.spawn(&request).await.unwrap();
    drop(exec);
    assert_nothing_is_left(guest, child).await;
}

#[tokio::test]
async fn so_is_a_detached_one_and_its_follower_gets_an_error() {
    let (guest, child) = start().await;
    let script = "trap 'kill -KILL $PPID' HUP; \
                  setsid sh -c 'echo up; exec sleep 60' & wait; exec sleep 60";
    let id = guest.spawn_detached(&shell(script), None).await.unwrap().id;
    let (_, mut exec) = guest.attach_command(&id).await.unwrap();
    assert_eq!(exec.output.next().await.unwrap().unwrap().bytes, "up\n");
    // The keeper may not live to say that it has sent it.
    let _ = exec.process.signal(Signal::HUP).await;
    assert_lost(exec.communicate(&[]).await);
    assert_nothing_is_left(guest, child).await;
}

#[tokio::test]
async fn what_a_command_left_behind_outlives_its_keeper() {
    let (guest, child) = start().await;
    let run = async |script: &str| guest.spawn(&shell(script)).await?.communicate(&[]).await;
    let pids = run("sleep 60 & echo $PPID $!").await.unwrap().stdout;
    let (keeper, left) = str::from_utf8(&pids).unwrap().trim().split_once(' ').unwrap();
    // The guest has dealt with the keeper's end by the time that it starts another command.
    run(&format!("while kill -0 {keeper}; do sleep 0.01; done")).await.unwrap();
    let found = run(&format!("grep -q '^State:.[RSD]' /proc/{left}/status && kill {left}")).await;
    assert!(found.unwrap().is_success(), "it was killed");
    assert_nothing_is_left(guest, child).await;
}
