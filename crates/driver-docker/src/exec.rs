//! A command that runs inside a container.

use std::time::Duration;

use async_trait::async_trait;
use bollard::container::LogOutput;
use bollard::exec::StartExecResults;
use bollard::models::{ExecConfig, ExecInspectResponse};
use futures::TryStreamExt;
use futures::stream::BoxStream;
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::{ExecSession, Output};

use crate::{DockerBackend, Failure};

/// Docker has no call that waits for a command, and closes its output just before it has the code.
const EXIT_POLL: Duration = Duration::from_millis(10);

pub(crate) struct Session {
    backend: DockerBackend,
    id: String,
    output: BoxStream<'static, Result<LogOutput, Failure>>,
}

impl Session {
    pub(crate) async fn start(
        backend: &DockerBackend,
        container: &ContainerId,
        command: &[String],
    ) -> Result<Self> {
        let client = backend.client().await?;
        let config = ExecConfig {
            cmd: Some(command.to_vec()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let id =
            client.create_exec(container.as_str(), config).await.map_err(|e| backend.error(e))?.id;
        match client.start_exec(&id, None).await.map_err(|e| backend.error(e))? {
            StartExecResults::Attached { output, .. } => {
                Ok(Self { backend: backend.clone(), id, output })
            }
            StartExecResults::Detached => {
                Err(Error::runtime("Docker did not attach to the command"))
            }
        }
    }

    async fn inspect(&mut self) -> Result<Option<ExecInspectResponse>> {
        self.backend.unless(&[404], self.backend.client().await?.inspect_exec(&self.id).await)
    }
}

#[async_trait]
impl ExecSession for Session {
    async fn next(&mut self) -> Result<Option<Output>> {
        let piece = self.output.try_next().await.map_err(|e| self.backend.error(e))?;
        Ok(piece.map(|piece| match piece {
            LogOutput::StdErr { message } => Output::Stderr(message),
            other => Output::Stdout(other.into_bytes()),
        }))
    }

    async fn wait(&mut self) -> Result<Option<i32>> {
        loop {
            match self.inspect().await? {
                Some(exec) if exec.running == Some(true) => tokio::time::sleep(EXIT_POLL).await,
                ended => return Ok(ended.and_then(|exec| exec.exit_code?.try_into().ok())),
            }
        }
    }

    async fn abort(&mut self) -> Result<Option<u32>> {
        let running = self.inspect().await?.filter(|exec| exec.running == Some(true));
        Ok(running.and_then(|exec| exec.pid?.try_into().ok()))
    }
}
