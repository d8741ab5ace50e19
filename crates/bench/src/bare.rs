//! What a gateway would do with the runtime's client alone.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use bollard::exec::StartExecResults;
use bollard::models::{ContainerCreateBody, ExecConfig, HostConfig};
use bollard::query_parameters::StopContainerOptions;
use futures::TryStreamExt;
use podman_api::models::Namespace;
use podman_api::opts::ContainerCreateOpts;
use sandbox_driver::backend::{Backend, ContainerConfig};
use sandbox_driver::{ContainerId, ExecRequest, Signal};
use sandbox_driver_testbed::{IMAGE, Runtime};

use crate::fixture::{COMMAND, Fixture, spec};

#[async_trait]
pub(crate) trait Bare {
    /// Creates and starts a container.
    async fn run(&self, name: &str) -> Result<ContainerId>;

    /// Stops it with no grace period, and removes it.
    async fn end(&self, id: &ContainerId) -> Result<()>;

    /// Runs a command that must succeed, and returns how many bytes it wrote.
    async fn exec(&self, id: &ContainerId, command: &[&str]) -> Result<usize>;
}

pub(crate) fn client(fixture: &Fixture) -> Result<Box<dyn Bare>> {
    let socket = fixture.testbed.socket();
    let docker = || {
        bollard::Docker::connect_with_unix(
            &socket.to_string_lossy(),
            120,
            bollard::API_DEFAULT_VERSION,
        )
    };
    Ok(match fixture.testbed.runtime() {
        Runtime::Podman => Box::new(Podman(podman_api::Podman::unix(&socket), docker()?)),
        Runtime::Containerd => Box::new(Containerd(fixture.backend.clone())),
        _ => Box::new(docker()?),
    })
}

#[async_trait]
impl Bare for bollard::Docker {
    async fn run(&self, _: &str) -> Result<ContainerId> {
        let body = ContainerCreateBody {
            image: Some(IMAGE.to_owned()),
            cmd: Some(COMMAND.map(String::from).into()),
            host_config: Some(HostConfig {
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let id = self.create_container(None, body).await?.id;
        self.start_container(&id, None).await?;
        Ok(ContainerId::new(id))
    }

    async fn end(&self, id: &ContainerId) -> Result<()> {
        let at_once = StopContainerOptions { t: Some(0), signal: None };
        self.stop_container(id.as_str(), Some(at_once)).await?;
        Ok(self.remove_container(id.as_str(), None).await?)
    }

    async fn exec(&self, id: &ContainerId, command: &[&str]) -> Result<usize> {
        let config = ExecConfig {
            cmd: Some(command.iter().map(ToString::to_string).collect()),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.create_exec(id.as_str(), config).await?.id;
        let StartExecResults::Attached { output, .. } = self.start_exec(&exec, None).await? else {
            bail!("the command is detached");
        };
        let bytes = output.try_fold(0, async |sum, piece| Ok(sum + piece.as_ref().len())).await?;
        loop {
            let found = self.inspect_exec(&exec).await?;
            if found.running == Some(false) {
                ensure!(found.exit_code == Some(0), "{command:?} failed");
                return Ok(bytes);
            }
        }
    }
}

/// podman-api loses a stop's timeout, so stopping and exec go through Podman's Docker API.
struct Podman(podman_api::Podman, bollard::Docker);

#[async_trait]
impl Bare for Podman {
    async fn run(&self, _: &str) -> Result<ContainerId> {
        let network = Namespace { nsmode: Some("none".to_owned()), value: None };
        let options = ContainerCreateOpts::builder().image(IMAGE).command(COMMAND);
        let id = self.0.containers().create(&options.net_namespace(network).build()).await?.id;
        self.0.containers().get(&id).start(None).await?;
        Ok(ContainerId::new(id))
    }

    async fn end(&self, id: &ContainerId) -> Result<()> {
        self.1.end(id).await
    }

    async fn exec(&self, id: &ContainerId, command: &[&str]) -> Result<usize> {
        self.1.exec(id, command).await
    }
}

/// containerd's client has no call that runs a container, so the backend's own stand in.
struct Containerd(Arc<dyn Backend>);

#[async_trait]
impl Bare for Containerd {
    async fn run(&self, name: &str) -> Result<ContainerId> {
        let id =
            self.0.create(&ContainerConfig::new(name, spec(name).containers.remove(0))).await?;
        self.0.start(&id).await?;
        Ok(id)
    }

    /// The removal waits for the task's end.
    async fn end(&self, id: &ContainerId) -> Result<()> {
        self.0.signal(id, Signal::KILL).await?;
        Ok(self.0.remove(id).await?)
    }

    async fn exec(&self, id: &ContainerId, command: &[&str]) -> Result<usize> {
        let started = self.0.spawn(id, &ExecRequest::new(command.iter().copied())).await?;
        let bytes =
            started.output.try_fold(0, async |sum, piece| Ok(sum + piece.bytes.len())).await?;
        ensure!(started.process.wait().await? == Some(0), "{command:?} failed");
        Ok(bytes)
    }
}
