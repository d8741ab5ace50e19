//! Calls that take their time, in front of a driver that the test plays by hand.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use futures::{StreamExt, stream};
use sandbox_driver::server::{Limits, Server};
use sandbox_driver::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};
use tokio::sync::{Notify, watch};

use crate::stage::{AUTHORIZED, Running, soon};

type Answer<T> = sandbox_driver::Result<T>;

/// Its `stop` ends when it is let go, and unlike a real driver's, not if its future is dropped. Its
/// command writes without end, and reads nothing until it is killed.
#[derive(Debug, Default)]
struct Played {
    began: Notify,
    go: Notify,
    ended: Notify,
    killed: watch::Sender<bool>,
    written: Arc<AtomicUsize>,
    inputs: Mutex<Vec<DuplexStream>>,
}

struct Command(watch::Sender<bool>);

#[async_trait]
impl ExecProcess for Command {
    async fn wait(&self) -> Answer<Option<i32>> {
        Ok(self.0.subscribe().wait_for(|killed| *killed).await.ok().map(|_| 137))
    }

    async fn resize(&self, _: TerminalSize) -> Answer<()> {
        Err(Error::invalid("it has no terminal"))
    }

    async fn kill(&self) -> Answer<()> {
        self.0.send_replace(true);
        Ok(())
    }
}

/// Implements the trait with these methods, and has the other required ones fail.
macro_rules! played {
    ({ $($own:tt)+ } $($method:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[async_trait]
        impl SandboxDriver for Played {
            $($own)+
            $(async fn $method(&self, $(_: $argument),*) -> Answer<$result> {
                Err(Error::unsupported(stringify!($method)))
            })+
        }
    };
}

played! {
    {
        async fn stop(&self, name: &str, _: StopOptions) -> Answer<Status> {
            self.began.notify_one();
            self.go.notified().await;
            self.ended.notify_one();
            Ok(Status::new(name, SandboxId::new("a")))
        }

        async fn spawn(&self, _: &str, _: ExecRequest) -> Answer<Exec> {
            let ((ours, theirs), written) = (tokio::io::duplex(1 << 10), self.written.clone());
            self.inputs.lock().expect("no test has panicked").push(ours);
            let output = stream::repeat_with(move || {
                written.fetch_add(1 << 16, Ordering::SeqCst);
                Ok(Output::new(StreamKind::Stdout, vec![0; 1 << 16]))
            });
            Ok(Exec::new(Some(Box::pin(theirs)), output.boxed(), Arc::new(Command(self.killed.clone()))))
        }

        async fn copy_in(&self, _: &str, folder: &str, mut archive: Reader, _: CopyOptions) -> Answer<()> {
            if folder == "/late" {
                // It fails while it waits for more.
                while futures::FutureExt::now_or_never(archive.read(&mut [0; 1 << 10])).is_some() {}
            }
            Err(Error::new(ErrorKind::PathNotFound, "there is no such folder"))
        }

        async fn copy_out(&self, _: &str, _: &str, _: CopyOptions) -> Answer<Reader> {
            let error = Error::new(ErrorKind::PermissionDenied, "é is closed").about(Subject::Path, Reason::PermissionDenied);
            let pieces = stream::iter([Ok(Bytes::from("half")), Err(std::io::Error::other(error))]);
            Ok(Box::pin(tokio_util::io::StreamReader::new(pieces)))
        }
    }
    info() -> DriverInfo;
    create(SandboxSpec) -> Status;
    start(&str) -> Status;
    restart(&str, StopOptions) -> Status;
    kill(&str, KillOptions) -> Status;
    pause(&str) -> Status;
    resume(&str) -> Status;
    recover(&str, RecoverOptions) -> Status;
    delete(&str, DeleteOptions) -> Option<Deleted>;
    status(&str) -> Status;
    list() -> Vec<Status>;
    watch() -> EventStream;
    history(&str) -> Vec<Exit>;
    spec(&str) -> SandboxSpec;
}

async fn start(shutdown: Duration) -> Result<(Arc<Played>, Running)> {
    let (played, mut limits) = (Arc::<Played>::default(), Limits::default());
    limits.shutdown = shutdown;
    Ok((played.clone(), Running::start(Server::new(played).limits(limits)).await?))
}

const LONG: Duration = Duration::from_secs(600);

#[tokio::test]
async fn a_call_goes_on_when_its_caller_hangs_up() -> Result<()> {
    let (played, server) = start(LONG).await?;
    let mut caller = server.send("POST /v1/sandboxes/web/stop", AUTHORIZED, "{}").await?;
    caller.shutdown().await?;
    // The server has given the connection up.
    assert_eq!(soon(caller.read(&mut [0])).await??, 0);
    played.go.notify_one();
    soon(played.ended.notified()).await
}

#[tokio::test]
async fn a_shutdown_finishes_a_call_or_says_that_it_has_not() -> Result<()> {
    for patience in [LONG, Duration::ZERO] {
        let (played, server) = start(patience).await?;
        let (remote, late) = (server.client("root")?, server.client("root")?);
        let call = tokio::spawn(async move { remote.stop("web", StopOptions::default()).await });
        soon(played.began.notified()).await?;
        let stopped = server.stop();
        soon(async { while late.list().await.unwrap_err().kind() != ErrorKind::Unreachable {} })
            .await?;
        if patience == LONG {
            assert!(!stopped.is_finished());
            played.go.notify_one();
            soon(call).await???;
        } else {
            assert!(soon(call).await??.unwrap_err().is_outcome_unknown());
        }
        soon(stopped).await??;
    }
    Ok(())
}

#[tokio::test]
async fn a_kill_gets_through_while_both_streams_are_blocked() -> Result<()> {
    let (played, server) = start(LONG).await?;
    let request = ExecRequest::new(["yes"]).stdin(true);
    let Exec { stdin, output: _unread, process, .. } =
        server.client("root")?.spawn("web", request).await?;
    let (mut stdin, sent) = (stdin.unwrap(), Arc::new(watch::Sender::new(0)));
    let count = sent.clone();
    let feeding = tokio::spawn(async move {
        while stdin.write_all(&[0; 1 << 16]).await.is_ok() {
            count.send_modify(|count| *count += 1 << 16);
        }
    });
    soon(sent.subscribe().wait_for(|sent| *sent > 1 << 20)).await??;
    // Each of these goes there and back, behind whatever had been sent.
    for _ in 0..50 {
        assert!(soon(process.resize(TerminalSize::default())).await?.is_err());
    }
    soon(process.kill()).await??;
    assert_eq!(soon(process.wait()).await??, Some(137));
    let moved = (*sent.borrow(), played.written.load(Ordering::SeqCst));
    assert!(moved.0 < 2 << 20 && moved.1 < 1 << 20, "{moved:?}");

    // A command that no longer reads is a closed pipe.
    played.inputs.lock().unwrap().clear();
    Ok(soon(feeding).await??)
}

#[tokio::test]
async fn input_arrives_whole_and_a_dropped_session_kills_nothing() -> Result<()> {
    let (played, server) = start(LONG).await?;
    let mut exec =
        server.client("root")?.spawn("web", ExecRequest::new(["cat"]).stdin(true)).await?;
    exec.stdin.as_mut().unwrap().write_all(&[7; 100_000]).await?;
    drop(exec);
    let (mut input, mut read) = (played.inputs.lock().unwrap().remove(0), Vec::new());
    soon(input.read_to_end(&mut read)).await??;
    soon(server.stop()).await??;
    assert!(read == [7; 100_000] && !*played.killed.borrow(), "{}", read.len());
    Ok(())
}

#[tokio::test]
async fn a_copys_error_comes_whole_and_before_anything_is_read() -> Result<()> {
    let (_, server) = start(LONG).await?;
    let (remote, reads) = (server.client("root")?, Arc::new(AtomicUsize::new(0)));
    let count = reads.clone();
    let archive = tokio_util::io::InspectReader::new(tokio::io::repeat(0), move |_| {
        _ = count.fetch_add(1, Ordering::SeqCst)
    });
    let error =
        remote.copy_in("web", "/a", Box::pin(archive), CopyOptions::default()).await.unwrap_err();
    assert_eq!((error.kind(), reads.load(Ordering::SeqCst)), (ErrorKind::PathNotFound, 0));

    let (mut archive, mut read) =
        (remote.copy_out("web", "/a", CopyOptions::default()).await?, Vec::new());
    let error = Error::from_io(archive.read_to_end(&mut read).await.unwrap_err());
    assert_eq!(
        (&read[..], error.message(), error.subject()),
        (&b"half"[..], "é is closed", Some(Subject::Path))
    );
    // A client that takes no trailer must see a body that is not finished.
    let mut reply = Vec::new();
    server
        .send("GET /v1/sandboxes/web/archive?path=/a", AUTHORIZED, "")
        .await?
        .read_to_end(&mut reply)
        .await?;
    assert!(!reply.ends_with(b"0\r\n\r\n"));
    Ok(())
}

#[tokio::test]
async fn a_client_that_writes_all_before_it_reads_gets_the_error() -> Result<()> {
    let (_, server) = start(LONG).await?;
    let body = " ".repeat(32 << 20);
    let (status, reply) =
        server.ask("PUT /v1/sandboxes/web/archive?path=/late", AUTHORIZED, &body).await?;
    assert!(status == 404 && reply.contains("path_not_found"), "{reply}");
    Ok(())
}
