//! What is done to containers behind a driver's back, the same on any daemon.

use anyhow::{Context, Result};
use rustix::process::Signal as HostSignal;
use sandbox_driver::{ContainerId, Signal};
use sandbox_driver_conformance::puppet::{self, Act};
use sandbox_driver_conformance::{Fault, FoundContainer, NotApplicable};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use crate::client::ExternalClient;
use crate::process::Processes;
use crate::sync::until;

pub(crate) struct FaultInjector<'a> {
    pub client: &'a dyn ExternalClient,
    pub processes: &'a Processes,
}

impl FaultInjector<'_> {
    /// Injects a fault that affects one container.
    pub(crate) async fn inject(&self, fault: &Fault) -> Result<()> {
        let (client, backend) = (self.client, self.client.backend());
        match fault {
            Fault::Tell(id, act) => tell(self.processes, id, *act).await?,
            Fault::Start(id) => backend.start(id).await?,
            Fault::Stop(id, grace) => client.stop(id, grace.as_secs().try_into()?).await?,
            Fault::Restart(id) => client.restart(id).await?,
            Fault::Kill(id) => _ = backend.signal(id, Signal::KILL).await?,
            Fault::Hangup(id) => _ = backend.signal(id, Signal::HUP).await?,
            Fault::Pause(id, paused) => backend.set_paused(id, *paused).await?,
            Fault::Remove(id) => backend.remove(id).await?,
            Fault::Impostor(id) => client.impersonate(id, "testbed").await?,
            Fault::DeleteTask(id) => {
                // Docker and Podman delete a dead task by themselves.
                kill_task(self.processes, id).await?;
                let noticed = || async {
                    backend.inspect(id).await.ok()?.filter(|found| !found.task.is_alive())
                };
                until("the runtime to notice a death", noticed).await?;
                backend.release(id).await?;
            }
            Fault::KillTask(id) => kill_task(self.processes, id).await?,
            Fault::KillUnderInit(id) => {
                let child = self.processes.child_of_task(id).context("the task has no child")?;
                child.end(HostSignal::KILL).await?
            }
            Fault::KillMonitor(id) => {
                let monitor = self.processes.monitor(id).context("the task has no monitor")?;
                monitor.end(HostSignal::KILL).await?
            }
            other => Err(NotApplicable(format!("the harness cannot inject {other:?}")))?,
        }
        Ok(())
    }

    /// Removes these containers, and the volumes whose owner `is_own`.
    pub(crate) async fn clear(
        &self,
        mut containers: Vec<FoundContainer>,
        is_own: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let backend = self.client.backend();
        // An anchor can go only after the containers that joined it.
        containers.sort_by_key(|found| {
            found.labels.get("sandbox-driver.member").is_some_and(|name| name == "anchor")
        });
        for container in containers {
            backend.remove(&container.id).await?;
        }
        for volume in self.client.volumes().await? {
            let labels = backend.inspect_volume(&volume).await?.unwrap_or_default();
            if labels.get(OWNER).is_some_and(|owner| is_own(owner)) {
                backend.remove_volume(&volume).await?;
            }
        }
        Ok(())
    }
}

/// The label that names the owner of a container or a volume.
pub(crate) const OWNER: &str = "sandbox-driver.owner";

/// Writes to the puppet's FIFO through its root in `/proc`, so that no daemon is needed.
pub(crate) async fn tell(processes: &Processes, container: &ContainerId, act: Act) -> Result<()> {
    let open = || async {
        let fifo = format!("/proc/{}/root{}", processes.task(container)?.pid, puppet::FIFO);
        pipe::OpenOptions::new().open_sender(fifo).ok()
    };
    let mut fifo = until("the puppet to listen", open).await?;
    Ok(fifo.write_all(format!("{act}\n").as_bytes()).await?)
}

/// Kills the task, unless its runtime has got there first.
pub(crate) async fn kill_task(processes: &Processes, container: &ContainerId) -> Result<()> {
    match processes.task(container) {
        Some(task) => task.end(HostSignal::KILL).await,
        None => Ok(()),
    }
}
