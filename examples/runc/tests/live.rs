//! The Lifecycle scenarios on the runc backend. They need root, runc and a static busybox.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use async_trait::async_trait;
use example_runc::Runc;
use rustix::process::Pid;
use sandbox_driver_api::{ContainerId, SandboxDriver, Signal};
use sandbox_driver_conformance::{
    Fault, FoundContainer, Group, Harness, NotApplicable, Setup, Suite, puppet, scaled,
};
use sandbox_driver_core::backend::Backend;
use sandbox_driver_core::{Driver, DriverConfig};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

fn main() -> ExitCode {
    Suite::new(RuncHarness::start).groups([Group::Lifecycle]).ignored().main()
}

const IMAGE: &str = "puppet";

struct RuncHarness {
    runc: Runc,
    root: TempDir,
}

impl RuncHarness {
    async fn start() -> Result<Self> {
        let root = tempfile::tempdir()?;
        let image = root.path().join("images").join(IMAGE);
        let install = r#"mkdir -p "$0/bin" && cd "$0/bin" && cp "$(command -v busybox)" . && ./busybox --install ."#;
        let installed =
            Command::new("sh").args(["-c", install]).arg(image.join("rootfs")).status()?;
        ensure!(installed.success(), "cannot make an image from busybox");
        let script = image.join(format!("rootfs{}", puppet::PATH));
        fs::write(&script, puppet::SCRIPT)?;
        fs::set_permissions(script, fs::Permissions::from_mode(0o755))?;
        let config = serde_json::json!({"Env": ["PATH=/bin"], "Cmd": [puppet::PATH, "graceful"]});
        fs::write(image.join("config.json"), config.to_string())?;
        Ok(Self { runc: Runc::new(root.path()), root })
    }

    /// Waits until `found` makes something of the task's pid, which is `None` once it has ended.
    async fn until<T>(
        &self,
        id: &ContainerId,
        found: impl Fn(Option<u32>) -> Option<T>,
    ) -> Result<T> {
        let deadline = tokio::time::Instant::now() + scaled(Duration::from_secs(45));
        while tokio::time::Instant::now() < deadline {
            if let Some(found) = found(self.runc.inspect(id).await?.and_then(|found| found.pid)) {
                return Ok(found);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        bail!("gave up waiting for {id}")
    }

    async fn end(&self, id: &ContainerId, signal: Signal) -> Result<()> {
        self.runc.signal(id, signal).await?;
        self.until(id, |pid| pid.is_none().then_some(())).await
    }
}

#[async_trait]
impl Harness for RuncHarness {
    fn name(&self) -> &str {
        "runc"
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let mut config = DriverConfig::new(self.root.path().join(format!("state-{}", setup.state)));
        config.witness = setup.witness;
        config.relist_interval = setup.relist_interval.unwrap_or(config.relist_interval);
        Ok(Arc::new(Driver::open(self.runc.clone(), config).await?))
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Tell(id, act) => {
                let fifo = |pid| format!("/proc/{pid}/root{}", puppet::FIFO);
                let open = |pid: Option<u32>| pipe::OpenOptions::new().open_sender(fifo(pid?)).ok();
                Ok(self.until(&id, open).await?.write_all(format!("{act}\n").as_bytes()).await?)
            }
            Fault::Start(id) => Ok(self.runc.start(&id).await?),
            Fault::Restart(id) => {
                self.end(&id, Signal::TERM).await?;
                Ok(self.runc.start(&id).await?)
            }
            Fault::Kill(id) => self.end(&id, Signal::KILL).await,
            Fault::KillTask(id) | Fault::DeleteTask(id) => {
                let task = self.until(&id, |pid| Pid::from_raw(pid?.cast_signed())).await?;
                rustix::process::kill_process(task, rustix::process::Signal::KILL)?;
                self.until(&id, |pid| pid.is_none().then_some(())).await
            }
            Fault::StopDaemon | Fault::Link(_) => {
                Err(NotApplicable("runc has no daemon and no socket".to_owned()).into())
            }
            other => bail!("the harness cannot inject {other:?}"),
        }
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let found = self.runc.containers().await?.into_iter();
        Ok(found
            .map(|(id, found)| FoundContainer::new(id, found.labels, found.task.is_alive()))
            .collect())
    }

    async fn reset(&self) -> Result<()> {
        for (id, _) in self.runc.containers().await? {
            self.runc.remove(&id).await?;
        }
        Ok(())
    }
}
