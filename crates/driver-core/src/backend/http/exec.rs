//! A command that runs inside a container.

use std::future::ready;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::StreamExt;
use hyper_util::rt::TokioIo;
use sandbox_driver_api::{ContainerId, Error, ExecRequest, Result, TerminalSize, Writer};
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader};

use super::Api;
use crate::backend::{Spawned, SpawnedProcess};

/// No call waits for a command, and its output closes just before the daemon has its code.
const FIRST_POLL: Duration = Duration::from_millis(2);
const LAST_POLL: Duration = Duration::from_millis(200);

/// Docker cuts a terminal off at its detach keys, Ctrl-P Ctrl-Q by default, and must have some.
const NEVER_TYPED: &str = "ctrl-^,ctrl-@,ctrl-_,ctrl-],ctrl-^,ctrl-_,ctrl-@,ctrl-]";

struct Process {
    api: Api,
    id: String,
}

impl Api {
    /// Starts a command, attached to its streams.
    pub async fn exec(&self, container: &ContainerId, request: &ExecRequest) -> Result<Spawned> {
        let size = request.tty.map(|size| [size.rows, size.columns]);
        let config = json!({
            "Cmd": request.command,
            "Env": request.env.entries(),
            "User": request.user,
            "WorkingDir": request.workdir,
            "Tty": size.is_some(),
            "ConsoleSize": size,
            "DetachKeys": NEVER_TYPED,
            "AttachStdin": request.stdin,
            "AttachStdout": true,
            "AttachStderr": true,
        });
        let reply =
            self.post(&format!("/containers/{container}/exec")).json(&config).send().await?;
        // Docker from 28.2 looks the user up here, and before that only at the start.
        let is_refused = reply.status() == 400;
        let created = reply.accepted().await;
        let created =
            if is_refused { created.map_err(crate::backend::start_failed) } else { created }?;
        let created: Value = created.json().await?;
        let id = created["Id"].as_str().ok_or_else(|| Error::runtime("the command got no id"))?;

        let [rows, columns] = size.unwrap_or_default();
        let start = json!({"Tty": size.is_some(), "ConsoleSize": size, "h": rows, "w": columns});
        let mut call = self.post(&format!("/exec/{id}/start")).json(&start);
        call.head = call.head.header("Connection", "Upgrade").header("Upgrade", "tcp");
        let started = call.accepted().await.map_err(crate::backend::start_failed)?;
        let connection =
            hyper::upgrade::on(started.response).await.map_err(|error| self.broken(&error))?;
        let (reader, writer) = tokio::io::split(TokioIo::new(connection));

        let process = Process { api: self.clone(), id: id.to_owned() };
        // Docker before 23 takes a size only once the command runs, and by then it may have ended.
        if let Some(size) = request.tty
            && let Err(error) = process.resize(size).await
        {
            tracing::debug!(%error, "a terminal did not take its first size");
        }
        let stdin = request.stdin.then(|| Box::pin(writer) as Writer);
        // Podman resets the connection after the last output, if the command left input unread.
        let is_open = |piece: &io::Result<Bytes>| {
            ready(!piece.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::ConnectionReset))
        };
        let pieces = ReaderStream::with_capacity(reader, super::CHUNK_BYTES).take_while(is_open);
        let output = self.output(Box::pin(StreamReader::new(pieces)), size.is_none());
        Ok(Spawned::new(stdin, output, process))
    }
}

impl Process {
    /// Asks until `answer` makes something of the reply. A daemon that has forgotten gives `None`.
    async fn poll<T>(&self, answer: impl Fn(&Value) -> Option<Option<T>>) -> Result<Option<T>> {
        let mut pause = FIRST_POLL;
        loop {
            let reply = self.api.get(&format!("/exec/{}/json", self.id)).send().await?;
            if reply.status() == 404 {
                return Ok(None);
            }
            if let Some(answer) = answer(&reply.accepted().await?.json().await?) {
                return Ok(answer);
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(LAST_POLL);
        }
    }
}

/// The code of a command that has ended. Before its start, Docker gives null, and Podman gives 0
/// with `CanRemove` false, as it also does for good if the start failed.
fn ended(exec: &Value) -> Option<Option<i32>> {
    let code = exec["ExitCode"].as_i64().filter(|_| exec["Running"] != true)?;
    let never_ran = code == 0 && exec["Pid"] == 0 && exec["CanRemove"] != true;
    Some(code.try_into().ok().filter(|code| *code >= 0 && !never_ran))
}

#[async_trait]
impl SpawnedProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        self.poll(ended).await
    }

    async fn pid(&self) -> Result<Option<u32>> {
        self.poll(|exec| match exec["Pid"].as_u64().filter(|pid| *pid > 0) {
            Some(pid) => Some(pid.try_into().ok()),
            None => ended(exec).map(|_| None),
        })
        .await
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        let call = self.api.post(&format!("/exec/{}/resize", self.id));
        call.query("h", size.rows).query("w", size.columns).accepted().await.map(drop)
    }
}
