//! The conformance suite's view of a testbed.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use rustix::process::Signal as HostSignal;
use sandbox_driver::{ContainerId, DriverConfig, ImageInfo, SandboxDriver};
use sandbox_driver_conformance::{
    Access, Behaviour, Fault, FoundContainer, Harness, Host, LinkFault, Outside, PushedImage,
    RealisticImage, Setup,
};

use super::Testbed;
use crate::drivers::{Supervising, configure, host, supervise};
use crate::faults::FaultInjector;
use crate::registry::Registry;
use crate::runtime::{DUAL_STACK, DUAL_STACK_SUBNETS, NETWORK};
use crate::{IMAGE, REALISTIC_IMAGE, Runtime, daemon, outside, realistic};

impl Testbed {
    fn injector(&self) -> FaultInjector<'_> {
        FaultInjector { client: &*self.client, processes: &self.host.processes }
    }

    /// SQLite deletes its log by path as it closes. A dropped driver's may do so after a reset, and
    /// must not find the next driver's there.
    fn state_folder(&self, state: u32) -> PathBuf {
        match self.resets.load(Ordering::SeqCst) {
            0 => self.scratch(&format!("state-{state}")),
            resets => self.scratch(&format!("state-{state}.{resets}")),
        }
    }

    async fn restore_daemons(&self) -> Result<()> {
        let was_down = self.client.backend().ping().await.is_err();
        self.start_daemons().await?;
        if was_down && self.behaviour().restart_ends_tasks {
            self.bystander.restart(&self.host, self.client.backend()).await?;
        }
        Ok(())
    }
}

#[async_trait]
impl Harness for Testbed {
    fn name(&self) -> &str {
        &self.name
    }

    fn behaviour(&self) -> Behaviour {
        let mut behaviour = Behaviour::default();
        behaviour.restart_ends_tasks = self.runtime == Runtime::Docker;
        behaviour.kills_orphans = self.runtime != Runtime::Podman;
        behaviour.signals_through_monitor = self.runtime != Runtime::Podman;
        behaviour.crash_stalls_exec =
            matches!(self.runtime, Runtime::Docker | Runtime::DockerLiveRestore);
        behaviour
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let state = DriverConfig::new(self.state_folder(setup.state));
        let mut config = configure(state, &self.drivers, setup);
        let boots = self.boots.load(Ordering::SeqCst);
        config.boot_id = (boots > 0).then(|| format!("boot {boots}"));
        let url = if setup.faulty_link { self.runtime.url(&self.proxy.socket) } else { self.url() };
        Ok(sandbox_driver::connect(&url, config).await?)
    }

    fn supervise(&self, driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Supervising {
        supervise(driver, first_delay)
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::StopDaemon => self.end_daemon(HostSignal::TERM).await?,
            Fault::CrashDaemon => self.end_daemon(HostSignal::KILL).await?,
            Fault::StartDaemon => self.restore_daemons().await?,
            Fault::PowerLoss(id) => {
                daemon::kill_all(&self.host, self.runtime).await?;
                self.injector().inject(&Fault::KillMonitor(id.clone())).await?;
                self.injector().inject(&Fault::KillTask(id)).await?;
            }
            Fault::NewBoot => _ = self.boots.fetch_add(1, Ordering::SeqCst),
            Fault::FreezeDrivers(frozen) => self.drivers.freezer.set_frozen(frozen),
            Fault::Link(fault) => self.proxy.set(fault),
            fault => self.injector().inject(&fault).await?,
        }
        Ok(())
    }

    async fn daemon_log(&self) -> Option<String> {
        Some(self.host.log_of(daemon::front(self.runtime)))
    }

    fn has_load_faults(&self) -> bool {
        true
    }

    fn is_holding(&self) -> bool {
        self.proxy.is_holding()
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let mut found = self.client.containers().await?;
        let bystander = self.bystander.id();
        found.retain(|container| bystander.as_ref() != Some(&container.id));
        Ok(found)
    }

    async fn reset(&self) -> Result<()> {
        self.drivers.freezer.set_frozen(false);
        self.proxy.set(LinkFault::None);
        self.boots.store(0, Ordering::SeqCst);
        self.resets.fetch_add(1, Ordering::SeqCst);
        self.restore_daemons().await?;
        self.injector().clear(self.containers().await?, |_| true).await?;
        // A store call of a dropped driver may still be running, so the folder is moved, not emptied.
        std::fs::rename(
            self.host.path("scratch"),
            self.host.path(&format!("scratch-{:016x}", fastrand::u64(..))),
        )?;
        std::fs::create_dir_all(self.host.path(daemon::SHARED))?;
        self.bystander.check(&self.host, self.client.backend()).await
    }

    fn host(&self) -> Option<Host> {
        let mut host = host(self.host.path(daemon::SHARED));
        host.network = Some(NETWORK.to_owned());
        host.oci_runtime = Some(daemon::other_runtime(&self.host, self.runtime));
        host.gvisor = daemon::gvisor(&self.host, self.runtime);
        host.device = Some(PathBuf::from("/dev/fuse")).filter(|device| device.exists());
        Some(host)
    }

    async fn describe(&self, container: &ContainerId) -> Result<String> {
        self.client.describe(container).await
    }

    async fn network_holdings(&self) -> Result<Vec<String>> {
        self.network_allocations().await
    }

    async fn outside(&self) -> Result<Outside> {
        let start = async || {
            let mut hosts = outside::Hosts::start(&self.host).await?;
            match self.runtime {
                Runtime::Containerd => daemon::write_cni_network(
                    &self.host,
                    (DUAL_STACK, "cni-dual"),
                    &DUAL_STACK_SUBNETS,
                )?,
                _ => self.client.create_network(DUAL_STACK, &DUAL_STACK_SUBNETS).await?,
            }
            hosts.description.dual_stack_network = Some(DUAL_STACK.to_owned());
            anyhow::Ok(hosts)
        };
        Ok(self.outside.get_or_try_init(start).await?.description.clone())
    }

    async fn disk_usage(&self) -> Result<u64> {
        Ok(self.bytes_on_disk())
    }

    async fn realistic_image(&self) -> Result<RealisticImage> {
        let load = async || {
            let archive = self.host.path("realistic.tar");
            realistic::write(&archive)?;
            anyhow::Ok(self.client.backend().load_image(&archive).await.map(drop)?)
        };
        self.realistic.get_or_try_init(load).await?;
        Ok(RealisticImage::new(REALISTIC_IMAGE))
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
