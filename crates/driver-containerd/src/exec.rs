//! A command that runs inside a container, with its streams through FIFOs.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use async_trait::async_trait;
use containerd_client::services::v1::{
    CloseIoRequest, DeleteProcessRequest, ExecProcessRequest, ResizePtyRequest, StartRequest,
    WaitRequest,
};
use containerd_client::tonic::Code;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, TryStreamExt};
use sandbox_driver_api::{
    ContainerId, Error, ExecRequest, Output, OutputStream, Result, StreamKind, TerminalSize, Writer,
};
use sandbox_driver_core::backend::{Spawned, SpawnedProcess, start_failed};
use tokio::io::AsyncWrite;
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_util::io::ReaderStream;

use crate::client::Client;
use crate::data::{file_error, make_fifo};
use crate::{ContainerdBackend, fifos, oci};

const PIECE_BYTES: usize = 1 << 16;
/// More than the pipes between a command and the driver can hold.
const TAIL_BYTES: usize = 4 << 20;

/// How containerd names a command.
#[derive(Clone)]
struct Handle {
    client: Client,
    container_id: String,
    exec_id: String,
}

struct Process {
    handle: Handle,
    pid: u32,
    exit: Shared<BoxFuture<'static, Result<Option<i32>>>>,
}

/// A FIFO's end, which closes on shutdown.
struct Input(Option<pipe::Sender>);

impl ContainerdBackend {
    pub(crate) async fn start_command(
        &self,
        id: &ContainerId,
        request: &ExecRequest,
    ) -> Result<Spawned> {
        let client = &self.client;
        let container = self.existing(id).await?;
        let user = match &request.user {
            Some(named) => Some(self.user(&container, named).await?),
            None => None,
        };
        let spec = oci::exec_process(oci::decode(&container)?, request, user)?;
        let home = self.data().await?.container(id);
        let exec_id = uuid::Uuid::new_v4().simple().to_string();
        let folder =
            fifos::Folder::new(&home, &exec_id).map_err(|error| file_error(&home, &error))?;
        tokio::spawn(clear_abandoned(client.clone(), id.clone(), home.clone()));
        let fifo = |name: &str, wanted: bool| {
            let path = wanted.then(|| folder.path().join(name));
            let made = path.iter().try_for_each(|path| make_fifo(path));
            made.map(|()| path).map_err(|error| file_error(&home, &error))
        };
        let stdin = fifo("stdin", request.stdin)?;
        let (stdout, stderr) = (fifo("stdout", true)?, fifo("stderr", request.tty.is_none())?);
        let outputs = [(&stdout, StreamKind::Stdout), (&stderr, StreamKind::Stderr)];
        let outputs =
            outputs.into_iter().filter_map(|(path, kind)| Some(read(path.as_ref()?, kind)));
        let output = futures::stream::select_all(outputs.collect::<Result<Vec<_>>>()?).boxed();
        let room = Arc::new(Semaphore::new(4 * PIECE_BYTES));
        let output = read_ahead(output, room.clone());
        // The shim opens its ends while the command starts, and waits for these.
        let opening = stdin
            .as_deref()
            .map(|path| fifos::Opening::new(path).map_err(|error| file_error(path, &error)));
        let opening = opening.transpose()?;

        let handle = Handle { client: client.clone(), container_id: id.to_string(), exec_id };
        let Handle { container_id, exec_id, .. } = handle.clone();
        let [stdin, stdout, stderr] =
            [stdin, stdout, stderr].map(|path| path.unwrap_or_default().display().to_string());
        let exec = ExecProcessRequest {
            container_id: container_id.clone(),
            exec_id: exec_id.clone(),
            terminal: request.tty.is_some(),
            stdin,
            stdout,
            stderr,
            spec: Some(spec),
        };
        client.answer(self.unblocked(id, client.api.tasks().exec(client.request(exec))).await)?;
        let start = client.request(StartRequest { container_id, exec_id });
        let pid = match client.answer(self.unblocked(id, client.api.tasks().start(start)).await) {
            Ok(started) => started.pid,
            Err(error) => {
                handle.delete().await?;
                folder.remove();
                return Err(start_failed(error));
            }
        };
        let (reaped, (releasing, released)) = (handle.clone(), oneshot::channel::<()>());
        // Deleting the process closes its output, which its children might otherwise keep open.
        let exit = tokio::spawn(async move {
            let code = reaped.wait().await?;
            // The shim drops what is unread by then, however slow the caller is.
            room.add_permits(TAIL_BYTES);
            // A command may end at once, and `release_input` fails if its process goes meanwhile.
            let _ = released.await;
            reaped.delete().await?;
            folder.remove();
            Ok(code)
        });
        let broke =
            |error| Err(Error::runtime(format!("the wait for a command broke off: {error}")));
        let exit = exit.map(move |joined| joined.unwrap_or_else(broke)).boxed().shared();
        if opening.is_some() {
            handle.release_input().await?;
        }
        drop(releasing);
        let stdin = match opening {
            Some(opening) => Some(opening.finish(exit.clone()).await),
            None => None,
        };
        let stdin = stdin.map(|sender| Box::pin(Input(Some(sender))) as Writer);
        Ok(Spawned::new(stdin, output, Process { handle, pid, exit }))
    }
}

/// Deletes the commands that have ended after their callers went, as the guest of each short-lived
/// driver does. The shim refuses to delete one that still runs.
async fn clear_abandoned(client: Client, id: ContainerId, home: PathBuf) {
    for (exec_id, folder) in fifos::Folder::abandoned(&home) {
        let handle = Handle { client: client.clone(), container_id: id.to_string(), exec_id };
        if handle.delete().await.is_ok() {
            folder.remove();
        }
    }
}

fn read(path: &Path, kind: StreamKind) -> Result<OutputStream> {
    let path = path.to_owned();
    let receiver = pipe::OpenOptions::new().open_receiver(&path);
    let receiver = receiver.map_err(|error| file_error(&path, &error))?;
    let pieces = ReaderStream::with_capacity(receiver, PIECE_BYTES);
    let pieces = pieces.map_ok(move |bytes| Output::new(kind, bytes));
    Ok(pieces.map_err(move |error| file_error(&path, &error)).boxed())
}

/// Reads ahead of the caller by as many bytes as there is `room` for.
fn read_ahead(mut output: OutputStream, room: Arc<Semaphore>) -> OutputStream {
    let (sender, mut received) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let pump = async {
            while let Some(piece) = output.next().await {
                let size = piece.as_ref().map_or(0, |piece| piece.bytes.len().min(PIECE_BYTES));
                let _ = sender.send((piece, room.clone().acquire_many_owned(size as u32).await));
            }
        };
        tokio::select! {
            () = pump => {}
            () = sender.closed() => {}
        }
    });
    futures::stream::poll_fn(move |cx| received.poll_recv(cx))
        .map(|(piece, _)| piece)
        .fuse()
        .boxed()
}

impl AsyncWrite for Input {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<std::io::Result<usize>> {
        let sender = self.0.as_mut().ok_or(std::io::ErrorKind::BrokenPipe)?;
        Pin::new(sender).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<std::io::Result<()>> {
        self.0 = None;
        Poll::Ready(Ok(()))
    }
}

impl Handle {
    async fn wait(&self) -> Result<Option<i32>> {
        let Self { client, container_id, exec_id } = self.clone();
        let request = client.request(WaitRequest { container_id, exec_id });
        let ended = client.unless(Code::NotFound, client.api.tasks().wait(request).await)?;
        Ok(ended.and_then(|ended| ended.exit_status.try_into().ok()))
    }

    async fn delete(&self) -> Result<()> {
        let Self { client, container_id, exec_id } = self.clone();
        let request = client.request(DeleteProcessRequest { container_id, exec_id });
        client.unless(Code::NotFound, client.api.tasks().delete_process(request).await).map(drop)
    }

    /// The shim holds the input open too. Once it lets go, the input ends when the driver's does.
    async fn release_input(&self) -> Result<()> {
        let Self { client, container_id, exec_id } = self.clone();
        let request = client.request(CloseIoRequest { container_id, exec_id, stdin: true });
        client.unless(Code::NotFound, client.api.tasks().close_io(request).await).map(drop)
    }
}

#[async_trait]
impl SpawnedProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        self.exit.clone().await
    }

    async fn pid(&self) -> Result<Option<u32>> {
        Ok(Some(self.pid))
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let Handle { client, container_id, exec_id } = self.handle.clone();
        let (width, height) = (size.columns.into(), size.rows.into());
        let request = client.request(ResizePtyRequest { container_id, exec_id, width, height });
        client.answer(client.api.tasks().resize_pty(request).await)
    }
}
