//! A command in a live container.

use std::process::Stdio;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver_api::{
    Error, ErrorKind, ExecRequest, Output, OutputStream, Result, StreamKind, Writer,
};
use sandbox_driver_core::backend::{Spawned, SpawnedProcess};
use tokio::io::AsyncRead;
use tokio::process::Child;
use tokio::sync::Mutex;
use tokio_util::io::ReaderStream;

use crate::command::failed;
use crate::container::{Container, STARTING_POLL};

struct Process {
    runc: Mutex<Child>,
    pid: Option<u32>,
}

fn pieces(pipe: Option<impl AsyncRead + Send + 'static>, kind: StreamKind) -> OutputStream {
    let bytes = stream::iter(pipe).flat_map(ReaderStream::new);
    bytes.map_ok(move |bytes| Output::new(kind, bytes)).map_err(failed).boxed()
}

pub(crate) async fn start(container: &Container, request: &ExecRequest) -> Result<Spawned> {
    if request.tty.is_some() || request.user.is_some() {
        return Err(Error::unsupported("`tty` or `user` in an exec"));
    }
    let scratch = tempfile::tempdir().map_err(failed)?;
    let (mut runc, pid_file) = (container.command(), scratch.path().join("pid"));
    runc.args(["exec", "--pid-file"]).arg(&pid_file);
    runc.args(request.env.entries().iter().map(|entry| format!("--env={entry}")));
    runc.args(request.workdir.iter().map(|folder| format!("--cwd={folder}")));
    runc.arg(container.id.as_str()).args(&request.command);
    runc.stdin(if request.stdin { Stdio::piped() } else { Stdio::null() });
    let mut runc = runc.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().map_err(failed)?;

    // Only the pid file tells runc's own failure from the command's exit code.
    let pid = loop {
        let ended = runc.try_wait().map_err(failed)?.is_some();
        match tokio::fs::read_to_string(&pid_file).await {
            Ok(pid) => break pid.parse().ok(),
            Err(_) if !ended => tokio::time::sleep(STARTING_POLL).await,
            Err(_) => {
                let words = runc.wait_with_output().await.map_err(failed)?.stderr;
                return Err(Error::new(ErrorKind::StartFailed, String::from_utf8_lossy(&words)));
            }
        }
    };
    let stdin = runc.stdin.take().map(|stdin| Box::pin(stdin) as Writer);
    let output = stream::select(
        pieces(runc.stdout.take(), StreamKind::Stdout),
        pieces(runc.stderr.take(), StreamKind::Stderr),
    );
    Ok(Spawned::new(stdin, output.boxed(), Process { runc: Mutex::new(runc), pid }))
}

#[async_trait]
impl SpawnedProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        Ok(self.runc.lock().await.wait().await.map_err(failed)?.code())
    }

    async fn pid(&self) -> Result<Option<u32>> {
        Ok(self.pid)
    }
}
