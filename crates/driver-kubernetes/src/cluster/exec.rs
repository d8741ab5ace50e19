//! A command through the API's own exec, over a WebSocket.
//!
//! kube's `AttachedProcess` reads and writes in one loop, so a command that is blocked on its
//! output while input is being sent would hold both for ever. Here each direction goes on alone.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::future::OptionFuture;
use futures::stream::BoxStream;
use futures::{Sink, SinkExt, Stream, StreamExt, stream};
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Status;
use sandbox_driver_api::{
    Error, ErrorKind, Exec, ExecProcess, ExecRequest, Output, Result, StreamKind, TerminalSize,
    Writer,
};
use tokio::io::{AsyncReadExt, DuplexStream};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use super::call::Kind;
use super::login::Login;
use crate::quote;

/// The first byte of each message.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const STATUS: u8 = 3;
const RESIZE: u8 = 4;
const CLOSE: u8 = 255;

const INPUT_BYTES: usize = 64 << 10;
/// How many messages, of up to 32 KiB, wait for a reader that is late.
const OUTPUT_MESSAGES: usize = 128;
/// containerd's shim waits for ever on a command's input if that is closed before the shim has
/// opened its pipe. A write waits for that, but an empty input has none, and nothing shows when it is.
const PIPE_OPENS: Duration = Duration::from_secs(1);

type Outgoing = std::pin::Pin<Box<dyn Sink<Vec<u8>, Error = tower::BoxError> + Send>>;
type End = Result<Option<i32>>;

struct Process {
    end: watch::Receiver<Option<End>>,
    sizes: mpsc::UnboundedSender<TerminalSize>,
    _relay: AbortOnDropHandle<()>,
}

impl Api {
    /// Starts the request's command with its input and terminal. The API can set nothing else, and
    /// the command goes on if the connection is dropped.
    pub(crate) async fn exec(
        &self,
        (pod, container): (&str, &str),
        request: &ExecRequest,
    ) -> Result<Exec> {
        let has_terminal = request.tty.is_some();
        let call = (self.call(Method::GET, "get", Kind::Pod, &format!("{pod}/exec")))
            .query("container", container)
            .query("stdin", request.stdin)
            .query("stdout", true)
            .query("stderr", !has_terminal)
            .query("tty", has_terminal);
        let call = &request.command.iter().fold(call, |call, word| call.query("command", word));
        let attempt = |login: Login| async move {
            match login.client.connect(call.request()?).await {
                Ok(connection) => Ok(Ok(connection)),
                Err(kube::Error::Api(said)) => {
                    let body = serde_json::json!({"kind": "Status", "reason": said.reason, "message": said.message});
                    Ok(Err((said.code, None, body.to_string().into())))
                }
                Err(error) => Err(self.broken(call, &error)),
            }
        };
        let connection = self.persist(call, self.patience(false), attempt).await?;
        if request.stdin && !connection.supports_stream_close() {
            return Err(Error::unsupported(
                "a command's input on a cluster before Kubernetes 1.30",
            ));
        }
        let (sink, messages) = connection.into_stream().split();
        let sink =
            sink.with(|bytes: Vec<u8>| std::future::ready(Ok::<_, tower::BoxError>(bytes.into())));
        let messages =
            messages.take_while(|read| std::future::ready(read.is_ok())).filter_map(|read| {
                std::future::ready(
                    read.ok()
                        .filter(|message| message.is_binary())
                        .map(|message| message.into_data()),
                )
            });

        let (sink, messages): (Outgoing, BoxStream<'static, Bytes>) =
            (Box::pin(sink), messages.boxed());

        let (stdin, input) = request.stdin.then(|| tokio::io::duplex(INPUT_BYTES)).unzip();
        let ((sizes, resizes), (pieces, output)) =
            (mpsc::unbounded_channel(), mpsc::channel(OUTPUT_MESSAGES));
        request.tty.into_iter().for_each(|size| _ = sizes.send(size));
        let (ended, end) = watch::channel(None);
        let relay = tokio::spawn(async move {
            // The command may have ended without reading, and its output is still to come.
            let sending = async {
                let _ = send(sink, input, resizes).await;
                std::future::pending().await
            };
            let end = tokio::select! {
                end = receive(messages, &pieces) => end,
                end = sending => end,
            };
            let failure = end
                .as_ref()
                .map_or_else(|error| Some(error.clone()), |code| code.is_none().then(cut_off));
            ended.send_replace(Some(end));
            if let Some(error) = failure {
                let _ = pieces.send(Err(error)).await;
            }
        });
        let process = Arc::new(Process { end, sizes, _relay: AbortOnDropHandle::new(relay) });
        let output = stream::unfold((output, process.clone()), async |(mut output, process)| {
            Some((output.recv().await?, (output, process)))
        });
        Ok(Exec::new(stdin.map(|stdin| Box::pin(stdin) as Writer), output.fuse().boxed(), process))
    }
}

fn cut_off() -> Error {
    Error::new(ErrorKind::Unreachable, "the connection to the command broke off")
        .with_outcome_unknown()
}

async fn send<S: Sink<Vec<u8>>>(
    sink: S,
    mut input: Option<DuplexStream>,
    mut sizes: mpsc::UnboundedReceiver<TerminalSize>,
) -> Result<(), S::Error> {
    let (mut sink, mut opened_by) = (std::pin::pin!(sink), Some(Instant::now() + PIPE_OPENS));
    loop {
        let mut message = Vec::with_capacity(INPUT_BYTES / 2);
        message.push(STDIN);
        let read = async { input.as_mut()?.read_buf(&mut message).await.ok() };
        tokio::select! {
            biased;
            Some(TerminalSize { columns, rows, .. }) = sizes.recv() => {
                let size = format!(r#"{{"Width":{columns},"Height":{rows}}}"#);
                message = [&[RESIZE], size.as_bytes()].concat();
            }
            Some(count) = read => {
                let opened_by = opened_by.take();
                if count == 0 {
                    OptionFuture::from(opened_by.map(tokio::time::sleep_until)).await;
                    (message, input) = (vec![CLOSE, STDIN], None);
                }
            }
            else => return Ok(()),
        }
        sink.send(message).await?;
    }
}

async fn receive(
    messages: impl Stream<Item = Bytes>,
    pieces: &mpsc::Sender<Result<Output>>,
) -> End {
    let mut messages = std::pin::pin!(messages);
    while let Some(message) = messages.next().await {
        let stream = match message[..] {
            [STDOUT, _, ..] => StreamKind::Stdout,
            [STDERR, _, ..] => StreamKind::Stderr,
            [STATUS, _, ..] => {
                return serde_json::from_slice(&message[1..]).map_or(Ok(None), end_of);
            }
            _ => continue,
        };
        // A caller may drop the output, and still wait for the end.
        let _ = pieces.send(Ok(Output::new(stream, message.slice(1..)))).await;
    }
    Ok(None)
}

fn end_of(status: Status) -> End {
    let causes = status.details.and_then(|details| details.causes).unwrap_or_default();
    let code = causes.into_iter().find(|cause| cause.reason.as_deref() == Some("ExitCode"));
    let said = quote(&status.message.unwrap_or_default());
    match (status.status.as_deref(), code) {
        (Some("Success"), _) => Ok(Some(0)),
        (_, Some(code)) => Ok(code.message.and_then(|code| code.parse().ok())),
        _ if ["failed to start exec", "exec failed"].iter().any(|words| said.contains(words)) => {
            Err(Error::new(ErrorKind::StartFailed, said))
        }
        _ => Err(Error::runtime(said).with_outcome_unknown()),
    }
}

#[async_trait]
impl ExecProcess for Process {
    async fn wait(&self) -> End {
        let mut end = self.end.clone();
        let end = end.wait_for(Option::is_some).await;
        end.ok().and_then(|end| end.clone()).unwrap_or(Ok(None))
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let _ = self.sizes.send(size);
        Ok(())
    }

    async fn kill(&self) -> Result<()> {
        match *self.end.borrow() {
            Some(Ok(Some(_))) => Ok(()),
            _ => Err(Error::unsupported(
                "killing a command that has neither the guest nor a timeout",
            )),
        }
    }
}
