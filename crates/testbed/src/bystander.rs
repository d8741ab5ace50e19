//! A container that another tool started, and that must come through every scenario untouched.

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use sandbox_driver::ContainerId;
use sandbox_driver::backend::{Backend, Task};
use testcontainers::runners::AsyncRunner;
use testcontainers::{GenericImage, ImageExt};

use crate::IMAGE;
use crate::host::Host;
use crate::process::Process;
use crate::sync::lock;

/// Set to the testbed's socket in the helper process.
const HELPER: &str = "SANDBOX_TESTBED_BYSTANDER";

/// Its container and its task, once it is started.
#[derive(Default)]
pub(crate) struct Bystander(Mutex<Option<(ContainerId, Process)>>);

/// If this process was started as a testbed's helper, does that job and exits.
///
/// testcontainers has one client for each process, set by `DOCKER_HOST`, and without that it uses
/// the host's own daemon. So a testbed runs it in a copy of the program, with that variable set.
pub fn run_helper_if_asked() {
    let Ok(socket) = std::env::var(HELPER) else { return };
    let start = || {
        ensure!(
            std::env::var("DOCKER_HOST") == Ok(socket),
            "DOCKER_HOST is not the testbed's socket"
        );
        tokio::runtime::Runtime::new()?.block_on(async {
            let (name, tag) = IMAGE.rsplit_once(':').context("the image has no tag")?;
            let image = GenericImage::new(name, tag).with_host_config_modifier(|host| {
                (host.network_mode, host.publish_all_ports) = (Some("none".to_owned()), None);
            });
            let container = image.start().await?;
            println!("{}", container.id());
            // Dropping it would remove it.
            std::mem::forget(container);
            Ok(())
        })
    };
    let started = start().inspect_err(|error| eprintln!("{error:#}"));
    std::process::exit(i32::from(started.is_err()));
}

impl Bystander {
    /// Starts it through a socket that speaks Docker's API.
    pub(crate) async fn start(&self, host: &Host, socket: &Path) -> Result<()> {
        ensure!(
            std::env::var_os(HELPER).is_none(),
            "this program does not call run_helper_if_asked"
        );
        let socket = format!("unix://{}", socket.display());
        let mut helper = tokio::process::Command::new(std::env::current_exe()?);
        helper
            .env_clear()
            .env("HOME", host.path(""))
            .env(HELPER, &socket)
            .env("DOCKER_HOST", &socket);
        let output = helper.kill_on_drop(true).output().await?;
        ensure!(
            output.status.success(),
            "cannot start the bystander: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        self.note(host, ContainerId::new(String::from_utf8_lossy(&output.stdout).trim()))
    }

    fn note(&self, host: &Host, id: ContainerId) -> Result<()> {
        let task = host.processes.task(&id).context("the bystander is not running")?;
        *lock(&self.0) = Some((id, task));
        Ok(())
    }

    pub(crate) fn id(&self) -> Option<ContainerId> {
        lock(&self.0).as_ref().map(|(id, _)| id.clone())
    }

    /// Starts it again after a restart of the daemon has stopped it.
    pub(crate) async fn restart(&self, host: &Host, backend: &dyn Backend) -> Result<()> {
        let Some((id, _)) = lock(&self.0).clone() else { return Ok(()) };
        backend.start(&id).await?;
        self.note(host, id)
    }

    pub(crate) async fn check(&self, host: &Host, backend: &dyn Backend) -> Result<()> {
        let Some((id, task)) = lock(&self.0).clone() else { return Ok(()) };
        let state = backend.inspect(&id).await?.map(|found| found.task);
        let untouched = state == Some(Task::Running)
            && host.processes.task(&id).is_some_and(|now| now.pid == task.pid);
        ensure!(untouched, "the bystander was touched: it is {state:?}");
        Ok(())
    }
}
