//! A container that another tool started, and that must come through every scenario untouched.

use anyhow::{Context, Result, ensure};
use sandbox_driver::ContainerId;
use sandbox_driver::backend::Task;
use testcontainers::runners::AsyncRunner;
use testcontainers::{GenericImage, ImageExt};

use crate::process::Process;
use crate::{IMAGE, Runtime, Testbed, daemon, lock};

/// Set to the testbed's socket in the helper process.
const HELPER: &str = "SANDBOX_TESTBED_BYSTANDER";

#[derive(Clone)]
pub(crate) struct Bystander {
    pub id: ContainerId,
    task: Process,
}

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

impl Testbed {
    pub(crate) async fn start_bystander(&self) -> Result<()> {
        if self.runtime == Runtime::Containerd {
            return Ok(());
        }
        ensure!(
            std::env::var_os(HELPER).is_none(),
            "this program does not call run_helper_if_asked"
        );
        let socket = format!("unix://{}", daemon::socket(&self.host, self.runtime).display());
        let mut helper = tokio::process::Command::new(std::env::current_exe()?);
        helper
            .env_clear()
            .env("HOME", self.host.path(""))
            .env(HELPER, &socket)
            .env("DOCKER_HOST", &socket);
        let output = helper.kill_on_drop(true).output().await?;
        ensure!(
            output.status.success(),
            "cannot start the bystander: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        self.note_bystander(ContainerId::new(String::from_utf8_lossy(&output.stdout).trim()))
    }

    fn note_bystander(&self, id: ContainerId) -> Result<()> {
        let task = self.host.processes.task(&id).context("the bystander is not running")?;
        *lock(&self.bystander) = Some(Bystander { id, task });
        Ok(())
    }

    /// Starts the bystander again after a restart of the daemon has stopped it.
    pub(crate) async fn revive_bystander(&self) -> Result<()> {
        let Some(Bystander { id, .. }) = lock(&self.bystander).clone() else { return Ok(()) };
        self.operator.backend().start(&id).await?;
        self.note_bystander(id)
    }

    pub(crate) async fn check_bystander(&self) -> Result<()> {
        let Some(Bystander { id, task }) = lock(&self.bystander).clone() else { return Ok(()) };
        let state = self.operator.backend().inspect(&id).await?.map(|found| found.task);
        let untouched = state == Some(Task::Running)
            && self.host.processes.task(&id).is_some_and(|now| now.pid == task.pid);
        ensure!(untouched, "the bystander was touched: it is {state:?}");
        Ok(())
    }
}
