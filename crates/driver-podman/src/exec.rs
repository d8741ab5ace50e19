//! A command that runs inside a container.

use std::time::Duration;

use async_trait::async_trait;
use futures::TryStreamExt;
use podman_api::api::Exec;
use podman_api::conn::{Multiplexer, TtyChunk};
use podman_api::opts::{ExecCreateOpts, ExecStartOpts};
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::{ExecSession, Output};
use serde_json::Value;

use crate::PodmanBackend;

/// Podman has no call that waits for a command, and closes its output just before it has the code.
const EXIT_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Session {
    backend: PodmanBackend,
    exec: Exec,
    output: Multiplexer,
}

impl Session {
    pub(crate) async fn start(
        backend: &PodmanBackend,
        container: &ContainerId,
        command: &[String],
    ) -> Result<Self> {
        let options = ExecCreateOpts::builder()
            .command(command)
            .attach_stdout(true)
            .attach_stderr(true)
            .build();
        let exec = backend
            .container(container)
            .create_exec(&options)
            .await
            .map_err(|e| backend.error(e))?;
        let output =
            exec.start(&ExecStartOpts::builder().build()).await.map_err(|e| backend.error(e))?;
        let output =
            output.ok_or_else(|| Error::runtime("Podman did not attach to the command"))?;
        Ok(Self { backend: backend.clone(), exec, output })
    }

    async fn inspect(&mut self) -> Result<Value> {
        Ok(self.backend.unless(&[404], self.exec.inspect().await)?.unwrap_or_default())
    }
}

#[async_trait]
impl ExecSession for Session {
    async fn next(&mut self) -> Result<Option<Output>> {
        let piece = self.output.try_next().await.map_err(|e| self.backend.error(e.into()))?;
        Ok(piece.map(|piece| match piece {
            TtyChunk::StdErr(bytes) => Output::Stderr(bytes.into()),
            TtyChunk::StdOut(bytes) | TtyChunk::StdIn(bytes) => Output::Stdout(bytes.into()),
        }))
    }

    async fn wait(&mut self) -> Result<Option<i32>> {
        loop {
            let exec = self.inspect().await?;
            if exec["Running"] != true {
                // A command that never ran shows code 0, and cannot be removed yet.
                let code = exec["ExitCode"]
                    .as_i64()
                    .filter(|code| *code >= 0 && exec["CanRemove"] == true);
                return Ok(code.and_then(|code| code.try_into().ok()));
            }
            tokio::time::sleep(EXIT_POLL).await;
        }
    }

    async fn abort(&mut self) -> Result<Option<u32>> {
        let exec = self.inspect().await?;
        Ok(exec["Pid"]
            .as_u64()
            .filter(|_| exec["Running"] == true)
            .and_then(|pid| pid.try_into().ok()))
    }
}
