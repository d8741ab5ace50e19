//! The harness of the asynchronous driver. It knows only the container ids of the present run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures::future::BoxFuture;
use sandbox_driver::memory::Flavor;
use sandbox_driver::{Capability, ContainerId, SandboxDriver};
use sandbox_driver_conformance::{
    Behaviour, Fault, FoundContainer, Harness, Host, LinkFault, Setup,
};
use sandbox_driver_testbed::Simulated;

use crate::driver::{Asynchronous, Profile};
use crate::store::Store;

pub(crate) struct Cluster {
    runtime: Simulated,
    profile: Profile,
    host: Option<Host>,
    stores: Mutex<BTreeMap<u32, Arc<Store>>>,
}

impl Cluster {
    /// With a `host`, scenarios that need real containers get as far as their launch.
    pub(crate) fn harness(profile: Profile, host: Option<Host>) -> Arc<dyn Harness> {
        let runtime = Simulated::new(Flavor::Containerd);
        Arc::new(Self { runtime, profile, host, stores: Mutex::default() })
    }

    fn stores(&self) -> MutexGuard<'_, BTreeMap<u32, Arc<Store>>> {
        self.stores.lock().expect("no panic")
    }

    fn container_ids(&self) -> Vec<(ContainerId, ContainerId)> {
        self.stores().values().last().map(|store| store.container_ids()).unwrap_or_default()
    }
}

fn container_of(fault: &mut Fault) -> Option<&mut ContainerId> {
    use LinkFault::{HoldReplies, NullState, UnknownState};
    match fault {
        Fault::Tell(id, _)
        | Fault::Start(id)
        | Fault::Stop(id, _)
        | Fault::Restart(id)
        | Fault::Kill(id)
        | Fault::Hangup(id)
        | Fault::Pause(id, _)
        | Fault::Remove(id)
        | Fault::Impostor(id)
        | Fault::DeleteTask(id)
        | Fault::KillTask(id)
        | Fault::KillUnderInit(id)
        | Fault::KillMonitor(id)
        | Fault::PowerLoss(id)
        | Fault::Link(HoldReplies(id) | UnknownState(id) | NullState(id)) => Some(id),
        _ => None,
    }
}

#[async_trait]
impl Harness for Cluster {
    fn name(&self) -> &str {
        "asynchronous"
    }

    fn behaviour(&self) -> Behaviour {
        self.runtime.behaviour()
    }

    fn image(&self) -> &str {
        self.runtime.image()
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let mut setup = setup.clone();
        if !self.profile.keeps.contains(&Capability::SharedState) {
            setup.state = self.stores().len().try_into()?;
        }
        let store =
            self.stores().entry(setup.state).or_insert_with(|| Arc::new(Store::new())).clone();
        let inner = self.runtime.open(&setup).await?;
        Ok(Arc::new(Asynchronous::open(inner, store, self.profile).await?))
    }

    fn supervise(
        &self,
        driver: Arc<dyn SandboxDriver>,
        first_delay: Duration,
    ) -> Option<BoxFuture<'static, Result<()>>> {
        self.runtime.supervise(driver, first_delay)
    }

    async fn inject(&self, mut fault: Fault) -> Result<()> {
        if let Some(id) = container_of(&mut fault) {
            let found = self.container_ids().into_iter().find(|(_, shown)| shown == id);
            *id = found.with_context(|| format!("there is no container {id}"))?.0;
        }
        self.runtime.inject(fault).await
    }

    fn has_load_faults(&self) -> bool {
        self.runtime.has_load_faults()
    }

    fn is_holding(&self) -> bool {
        self.runtime.is_holding()
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let mut found = self.runtime.containers().await?;
        for (inner, shown) in self.container_ids() {
            // A stranger's container has no labels, and may have the id of the one that it replaced.
            let own = found.iter_mut().filter(|c| c.id == inner && !c.labels.is_empty());
            own.for_each(|c| c.id.clone_from(&shown));
        }
        Ok(found)
    }

    async fn reset(&self) -> Result<()> {
        self.stores().clear();
        self.runtime.reset().await
    }

    fn host(&self) -> Option<Host> {
        self.host.clone()
    }
}
