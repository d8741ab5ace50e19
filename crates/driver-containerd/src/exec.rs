//! A command that runs inside a container, with its output through two FIFOs.

use std::path::Path;

use async_trait::async_trait;
use containerd_client::services::v1::{
    DeleteProcessRequest, ExecProcessRequest, StartRequest, WaitRequest,
};
use containerd_client::tonic::Code;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::{ContainerId, Error, Result, Signal};
use sandbox_driver_core::backend::{ExecSession, Output, start_failed};
use tokio::net::unix::pipe;
use tokio::task::JoinHandle;
use tokio_util::io::ReaderStream;

use crate::client::Client;
use crate::data::file_error;
use crate::{ContainerdBackend, oci};

pub(crate) struct Session {
    process: Process,
    output: BoxStream<'static, Result<Output>>,
    exit: JoinHandle<Result<Option<i32>>>,
}

#[derive(Clone)]
struct Process {
    client: Client,
    container: ContainerId,
    exec_id: String,
}

impl Session {
    pub(crate) async fn start(
        backend: &ContainerdBackend,
        id: &ContainerId,
        command: &[String],
    ) -> Result<Self> {
        let client = &backend.client;
        let spec = oci::exec_process(&oci::decode(&backend.existing(id).await?)?, command)?;
        let home = backend.data().await?.container(id);
        let folder = tempfile::Builder::new()
            .prefix("exec-")
            .tempdir_in(&home)
            .map_err(|e| file_error(&home, &e))?;
        let (stdout, stderr) = (folder.path().join("stdout"), folder.path().join("stderr"));
        let output = futures::stream::select(
            fifo(&stdout)?.map_ok(Output::Stdout),
            fifo(&stderr)?.map_ok(Output::Stderr),
        );

        let exec_id = uuid::Uuid::new_v4().simple().to_string();
        let request = ExecProcessRequest {
            container_id: id.to_string(),
            exec_id: exec_id.clone(),
            stdout: stdout.to_string_lossy().into_owned(),
            stderr: stderr.to_string_lossy().into_owned(),
            spec: Some(spec),
            ..Default::default()
        };
        client.answer(client.api.tasks().exec(client.request(request)).await)?;
        let process =
            Process { client: client.clone(), container: id.clone(), exec_id: exec_id.clone() };
        let request = client.request(StartRequest { container_id: id.to_string(), exec_id });
        if let Err(error) = client.answer(client.api.tasks().start(request).await) {
            process.delete().await?;
            return Err(start_failed(error));
        }
        let output = output.map_err(move |error| file_error(&home, &error)).boxed();
        let reaped = process.clone();
        // Deleting the process closes its output, which its children might otherwise keep open.
        let exit = tokio::spawn(async move {
            let code = reaped.wait().await?;
            reaped.delete().await?;
            drop(folder);
            Ok(code)
        });
        Ok(Self { process, output, exit })
    }
}

fn fifo(path: &Path) -> Result<ReaderStream<pipe::Receiver>> {
    let made =
        nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRUSR | nix::sys::stat::Mode::S_IWUSR);
    let receiver =
        made.map_err(Into::into).and_then(|()| pipe::OpenOptions::new().open_receiver(path));
    Ok(ReaderStream::with_capacity(receiver.map_err(|error| file_error(path, &error))?, 1 << 16))
}

impl Process {
    async fn wait(&self) -> Result<Option<i32>> {
        let request =
            WaitRequest { container_id: self.container.to_string(), exec_id: self.exec_id.clone() };
        let ended = self.client.api.tasks().wait(self.client.request(request)).await;
        Ok(self
            .client
            .unless(Code::NotFound, ended)?
            .and_then(|ended| ended.exit_status.try_into().ok()))
    }

    async fn delete(&self) -> Result<()> {
        let request = DeleteProcessRequest {
            container_id: self.container.to_string(),
            exec_id: self.exec_id.clone(),
        };
        let deleted = self.client.api.tasks().delete_process(self.client.request(request)).await;
        self.client.unless(Code::NotFound, deleted).map(drop)
    }
}

#[async_trait]
impl ExecSession for Session {
    async fn next(&mut self) -> Result<Option<Output>> {
        self.output.try_next().await
    }

    async fn wait(&mut self) -> Result<Option<i32>> {
        (&mut self.exit)
            .await
            .map_err(|error| Error::runtime(format!("the wait for a command broke off: {error}")))?
    }

    async fn abort(&mut self) -> Result<Option<u32>> {
        let Process { client, container, exec_id } = &self.process;
        client.kill(container, exec_id, Signal::KILL).await.map(|_| None)
    }
}
