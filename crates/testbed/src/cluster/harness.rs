//! The conformance suite's view of a cluster.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::{Resource, ResourceExt};
use sandbox_driver::kubernetes::KubernetesDriver;
use sandbox_driver::{ContainerId, DriverConfig, Endpoint, SandboxDriver};
use sandbox_driver_conformance::{
    Behaviour, Fault, FoundContainer, Harness, Host, LinkFault, RealisticImage, Setup, scaled,
};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::Cluster;
use super::faults::containers_of;
use crate::drivers::{Supervising, configure, host, supervise};
use crate::sync::until;
use crate::{IMAGE, REALISTIC_IMAGE, realistic};

const OWN: &str = "app.kubernetes.io/managed-by=sandbox-driver";
const RECORDS: &str = "sandbox-driver.part=record";
/// The lease of a driver that a scenario kills again and again.
const SHORT_LEASE: Duration = Duration::from_secs(3);

trait Object:
    Resource<Scope = NamespaceResourceScope, DynamicType = ()>
    + Clone
    + DeserializeOwned
    + std::fmt::Debug
{
}

impl<
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + DeserializeOwned
        + std::fmt::Debug,
> Object for K
{
}

impl Cluster {
    async fn names<K: Object>(&self, labels: &str) -> Result<Vec<String>> {
        let listed = self.api::<K>().list_metadata(&ListParams::default().labels(labels)).await?;
        Ok(listed.iter().map(|object| format!("{} {}", K::kind(&()), object.name_any())).collect())
    }

    /// Every object of a driver's but the claims, which may outlast their sandboxes.
    pub async fn objects(&self) -> Result<Vec<String>> {
        let (pods, maps) = (self.names::<Pod>(OWN).await?, self.names::<ConfigMap>(OWN).await?);
        Ok([pods, maps, self.names::<Secret>(OWN).await?, self.names::<NetworkPolicy>(OWN).await?]
            .concat())
    }

    async fn remove_all<K: Object>(&self, labels: &str) -> Result<()> {
        let options = DeleteParams::default().grace_period(1);
        Ok(self
            .api::<K>()
            .delete_collection(&options, &ListParams::default().labels(labels))
            .await
            .map(drop)?)
    }

    /// Fails if every sandbox is gone, and some object of one is not.
    async fn check_nothing_left(&self) -> Result<()> {
        if !self.names::<ConfigMap>(RECORDS).await?.is_empty() {
            return Ok(());
        }
        let gone = until("a deleted sandbox's objects to go", || async {
            self.objects().await.ok()?.is_empty().then_some(())
        })
        .await;
        match gone {
            Ok(()) => Ok(()),
            failed => failed.context(format!("these are left: {:?}", self.objects().await?)),
        }
    }

    async fn clear(&self) -> Result<()> {
        self.remove_all::<ConfigMap>(OWN).await?;
        self.remove_all::<Pod>("").await?;
        for pod in self.pods().await? {
            let free = Patch::Merge(json!({"metadata": {"finalizers": null}}));
            // It may have gone meanwhile.
            let _ = self.api::<Pod>().patch(&pod.name_any(), &PatchParams::default(), &free).await;
        }
        self.remove_all::<Secret>(OWN).await?;
        self.remove_all::<NetworkPolicy>(OWN).await?;
        self.remove_all::<PersistentVolumeClaim>("").await?;
        until("the Pods to go", || async {
            (self.pods().await.ok()?.is_empty() && self.containers().await.ok()?.is_empty())
                .then_some(())
        })
        .await
    }
}

#[async_trait]
impl Harness for Cluster {
    fn name(&self) -> &str {
        Self::NAME
    }

    fn behaviour(&self) -> Behaviour {
        let mut behaviour = Behaviour::default();
        behaviour.kills_orphans = true;
        behaviour
    }

    fn image(&self) -> &str {
        IMAGE
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        let mut config = DriverConfig::new("");
        if setup.faulty_link {
            config.lease_ttl = scaled(SHORT_LEASE);
        }
        let mut options = self.url().parse::<Endpoint>()?.kubernetes_options(&configure(
            config,
            &self.drivers,
            setup,
        ))?;
        options.kubeconfig = Some(if setup.faulty_link {
            self.hosts.path("faulty.kubeconfig")
        } else {
            self.kubeconfig()
        });
        Ok(Arc::new(KubernetesDriver::open(options).await?))
    }

    fn supervise(&self, driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Supervising {
        supervise(driver, first_delay)
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        self.inject_fault(fault).await
    }

    fn has_load_faults(&self) -> bool {
        true
    }

    fn is_holding(&self) -> bool {
        self.proxy.is_holding()
    }

    async fn daemon_log(&self) -> Option<String> {
        let events = self.kubectl(&["get", "events", "--sort-by=.lastTimestamp"]).await.ok()?;
        let lines: Vec<_> = events.lines().collect();
        Some(lines[lines.len().saturating_sub(8)..].join("\n"))
    }

    /// Whether one is alive is the kernel's word, so a copy that the API has forgotten counts too.
    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let (pods, mut found) = (self.pods().await?, Vec::new());
        let mut alive = self.hosts.processes().workloads_in_pods();
        for pod in &pods {
            let each = containers_of(pod).map(|(id, _)| {
                FoundContainer::new(id.clone(), pod.labels().clone(), alive.remove(&id))
            });
            found.extend(each);
        }
        found.extend(alive.into_iter().map(|id| FoundContainer::new(id, Default::default(), true)));
        Ok(found)
    }

    async fn reset(&self) -> Result<()> {
        self.drivers.freezer.set_frozen(false);
        self.proxy.set(LinkFault::None);
        self.restore().await?;
        let left = self.check_nothing_left().await;
        self.clear().await?;
        std::fs::remove_dir_all(self.scratch("shared"))?;
        std::fs::create_dir(self.scratch("shared"))?;
        left
    }

    fn host(&self) -> Option<Host> {
        let mut host = host(self.scratch("shared"));
        host.oci_runtime = Some("marked".to_owned());
        host.device =
            Some("/dev/fuse".into()).filter(|device: &std::path::PathBuf| device.exists());
        Some(host)
    }

    async fn describe(&self, container: &ContainerId) -> Result<String> {
        let maps = self.api::<ConfigMap>().list(&ListParams::default().labels(RECORDS)).await?;
        Ok(serde_json::to_string(&(self.pod_of(container).await?, maps.items))?)
    }

    async fn realistic_image(&self) -> Result<RealisticImage> {
        let load = async || {
            let archive = self.scratch("realistic.tar");
            realistic::write(&archive)?;
            self.load_image(&archive).await
        };
        self.realistic.get_or_try_init(load).await?;
        Ok(RealisticImage::new(REALISTIC_IMAGE))
    }
}
