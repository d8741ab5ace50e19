//! Talking to a fault program: one line of JSON for each request, and one for its reply.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use sandbox_driver::excerpt;
use sandbox_driver_conformance::{NotApplicable, scaled};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};

const PATIENCE: Duration = Duration::from_secs(120);

type Request = (Value, oneshot::Sender<Result<Value>>);

/// The program's input ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Program {
    path: PathBuf,
    requests: mpsc::UnboundedSender<Request>,
}

impl Program {
    pub(super) fn start(path: &Path, url: &str) -> Result<Self> {
        let mut command = Command::new(path);
        // Ctrl-C must leave it alive for the last reset.
        command.env("SANDBOX_RUNTIME", url).process_group(0);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let child = child.with_context(|| format!("cannot run {}", path.display()))?;
        let (requests, queue) = mpsc::unbounded_channel();
        tokio::spawn(converse(child, queue));
        Ok(Self { path: path.to_owned(), requests })
    }

    /// Queues a request. They are sent one at a time and in order, whoever waits for them.
    pub(super) fn send(&self, request: Value) -> oneshot::Receiver<Result<Value>> {
        let (reply, replied) = oneshot::channel();
        self.requests.send((request, reply)).ok();
        replied
    }

    pub(super) async fn ask<T: DeserializeOwned>(&self, request: Value) -> Result<T> {
        let about = format!("{} for {}", self.path.display(), request["call"]);
        let reply =
            self.send(request).await.unwrap_or_else(|_| Err(anyhow!("it has failed before")));
        let reply = reply.with_context(|| format!("no reply from {about}"))?;
        if let Some(why) = reply["not_applicable"].as_str() {
            return Err(NotApplicable(why.to_owned()).into());
        }
        if let Some(why) = reply.get("error") {
            bail!("an error from {about}: {}", why.as_str().map_or(why.to_string(), String::from));
        }
        serde_json::from_value(reply).with_context(|| format!("a wrong reply from {about}"))
    }
}

/// After one missing reply, later ones could not be matched to their requests. So that ends it.
async fn converse(mut child: Child, mut queue: mpsc::UnboundedReceiver<Request>) {
    let Some((mut input, output)) = child.stdin.take().zip(child.stdout.take()) else { return };
    let mut lines = BufReader::new(output).lines();
    while let Some((request, reply)) = queue.recv().await {
        let exchange = async {
            input.write_all(format!("{request}\n").as_bytes()).await.context("it has ended")?;
            let line = lines.next_line().await?.context("it has ended")?;
            let object = serde_json::from_str(line.trim_start_matches('\u{feff}')).ok();
            let object = object.filter(Value::is_object);
            object.with_context(|| {
                format!("it printed {:?}, which is no JSON object", excerpt(&line))
            })
        };
        let exchanged = tokio::time::timeout(scaled(PATIENCE), exchange).await;
        let exchanged = exchanged.unwrap_or_else(|_| Err(anyhow!("it took too long")));
        let has_failed = exchanged.is_err();
        reply.send(exchanged).ok();
        if has_failed {
            child.kill().await.ok();
            return;
        }
    }
}
