//! The conformance suite's view of a testbed.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_trait::async_trait;
use rustix::process::Signal as HostSignal;
use sandbox_driver::{ContainerId, DriverConfig, ImageInfo, SandboxDriver, Signal, Supervisor};
use sandbox_driver_conformance::puppet::{self, Act};
use sandbox_driver_conformance::{
    Access, Behaviour, Fault, FoundContainer, Harness, Host, LinkFault, PushedImage, Setup,
};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use crate::registry::Registry;
use crate::{IMAGE, NETWORK, Runtime, Testbed, daemon, lock, until};

/// The driver's settings for a scenario's setup.
pub(crate) fn configure(mut config: DriverConfig, setup: &Setup) -> DriverConfig {
    config.witness = setup.witness;
    config.owner.clone_from(&setup.owner);
    config.relist_interval = setup.relist_interval.unwrap_or(config.relist_interval);
    config.lease_ttl = setup.lease_ttl.unwrap_or(config.lease_ttl);
    config.credentials.clone_from(&setup.credentials);
    // The defaults would lead to the user's own logins, and to a public registry.
    let absent = || config.state_dir.join("no-docker-config");
    config.docker_config = Some(setup.docker_config.clone().unwrap_or_else(absent));
    config.anchor_image = IMAGE.to_owned();
    config
}

pub(crate) async fn supervise(driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Result<()> {
    Ok(Supervisor::new(driver).backoff(first_delay, first_delay * 100).run().await?)
}

impl Testbed {
    /// Writes to the puppet's FIFO through its root in `/proc`, so that no daemon is needed.
    async fn tell(&self, container: &ContainerId, act: Act) -> Result<()> {
        let open = || async {
            let fifo = format!("/proc/{}/root{}", self.host.task(container)?.pid, puppet::FIFO);
            pipe::OpenOptions::new().open_sender(fifo).ok()
        };
        let mut fifo = until("the puppet to listen", open).await?;
        Ok(fifo.write_all(format!("{act}\n").as_bytes()).await?)
    }

    /// Kills the task, unless its runtime has got there first.
    async fn kill_task(&self, container: &ContainerId) -> Result<()> {
        match self.host.task(container) {
            Some(task) => task.end(HostSignal::KILL).await,
            None => Ok(()),
        }
    }

    async fn restore_daemons(&self) -> Result<()> {
        let was_down = self.operator.backend().ping().await.is_err();
        self.start_daemons().await?;
        if was_down && self.behaviour().restart_ends_tasks {
            self.revive_bystander().await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Harness for Testbed {
    fn name(&self) -> &str {
        self.runtime.as_str()
    }

    fn behaviour(&self) -> Behaviour {
        let mut behaviour = Behaviour::default();
        behaviour.restart_ends_tasks = self.runtime == Runtime::Docker;
        behaviour.kills_orphans = self.runtime != Runtime::Podman;
        behaviour
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let mut config =
            configure(DriverConfig::new(self.scratch(&format!("state-{}", setup.state))), setup);
        let boots = self.boots.load(Ordering::SeqCst);
        config.boot_id = (boots > 0).then(|| format!("boot {boots}"));
        let url = if setup.faulty_link { self.runtime.url(&self.proxy.socket) } else { self.url() };
        Ok(sandbox_driver::connect(&url, config).await?)
    }

    async fn supervise(&self, driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Result<()> {
        supervise(driver, first_delay).await
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        let (operator, backend, host) = (&self.operator, self.operator.backend(), &self.host);
        match &fault {
            Fault::Tell(id, act) => self.tell(id, *act).await?,
            Fault::Start(id) => backend.start(id).await?,
            Fault::Stop(id, grace) => operator.stop(id, *grace).await?,
            Fault::Restart(id) => operator.restart(id).await?,
            Fault::Kill(id) => _ = backend.signal(id, Signal::KILL).await?,
            Fault::Hangup(id) => _ = backend.signal(id, Signal::HUP).await?,
            Fault::Pause(id, paused) => backend.set_paused(id, *paused).await?,
            Fault::Remove(id) => backend.remove(id).await?,
            Fault::Impostor(id) => operator.impersonate(id).await?,
            Fault::DeleteTask(id) => {
                // Docker and Podman delete a dead task by themselves.
                self.kill_task(id).await?;
                let noticed = || async {
                    backend.inspect(id).await.ok()?.filter(|found| !found.task.is_alive())
                };
                until("the runtime to notice a death", noticed).await?;
                backend.release(id).await?;
            }
            Fault::KillTask(id) => self.kill_task(id).await?,
            Fault::KillUnderInit(id) => {
                host.child_of_task(id)
                    .context("the task has no child")?
                    .end(HostSignal::KILL)
                    .await?
            }
            Fault::KillMonitor(id) => {
                host.monitor(id).context("the task has no monitor")?.end(HostSignal::KILL).await?
            }
            Fault::StopDaemon => self.end_daemon(HostSignal::TERM).await?,
            Fault::CrashDaemon => self.end_daemon(HostSignal::KILL).await?,
            Fault::StartDaemon => self.restore_daemons().await?,
            Fault::PowerLoss(id) => {
                self.kill_all_daemons().await?;
                host.monitor(id).context("the task has no monitor")?.end(HostSignal::KILL).await?;
                self.kill_task(id).await?;
            }
            Fault::NewBoot => _ = self.boots.fetch_add(1, Ordering::SeqCst),
            Fault::Link(fault) => self.proxy.set(fault.clone()),
            other => bail!("the testbed cannot inject {other:?}"),
        }
        Ok(())
    }

    fn is_holding(&self) -> bool {
        self.proxy.is_holding()
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let mut found = self.operator.containers().await?;
        let bystander = lock(&self.bystander).clone();
        found.retain(|container| {
            bystander.as_ref().is_none_or(|bystander| bystander.id != container.id)
        });
        Ok(found)
    }

    async fn reset(&self) -> Result<()> {
        self.proxy.set(LinkFault::None);
        self.boots.store(0, Ordering::SeqCst);
        self.resets.fetch_add(1, Ordering::SeqCst);
        self.restore_daemons().await?;
        // An anchor can go only after the containers that joined it.
        let mut left = self.containers().await?;
        left.sort_by_key(|found| {
            found.labels.get("sandbox-driver.member").is_some_and(|name| name == "anchor")
        });
        for container in left {
            self.operator.backend().remove(&container.id).await?;
        }
        self.operator.remove_volumes().await?;
        // A store call of a dropped driver may still be running, so the folder is moved, not emptied.
        std::fs::rename(
            self.host.path("scratch"),
            self.host.path(&format!("scratch-{:016x}", fastrand::u64(..))),
        )?;
        std::fs::create_dir_all(self.host.path(daemon::SHARED))?;
        self.check_bystander().await
    }

    fn host(&self) -> Option<Host> {
        let mut host = Host::new(self.host.path(daemon::SHARED));
        host.network = Some(NETWORK.to_owned());
        host.oci_runtime = Some(daemon::other_runtime(&self.host, self.runtime));
        host.device = Some(PathBuf::from("/dev/fuse")).filter(|device| device.exists());
        let apparmor = std::fs::read("/sys/module/apparmor/parameters/enabled");
        host.apparmor = apparmor.is_ok_and(|enabled| enabled.starts_with(b"Y"));
        Some(host)
    }

    async fn describe(&self, container: &ContainerId) -> Result<String> {
        self.operator.describe(container).await
    }

    async fn network_holdings(&self) -> Result<Vec<String>> {
        self.holdings().await
    }

    async fn disk_usage(&self) -> Result<u64> {
        Ok(self.bytes_on_disk())
    }

    async fn push_image(
        &self,
        repository: &str,
        config: &ImageInfo,
        access: Access,
    ) -> Result<PushedImage> {
        let registry = &self.registries[usize::from(access != Access::Open)];
        let registry = registry.get_or_try_init(|| Registry::start(&self.host, access)).await?;
        // Images outlive a reset, so their names change with each.
        registry.push(&format!("round-{}/{repository}", self.resets.load(Ordering::SeqCst)), config)
    }
}
