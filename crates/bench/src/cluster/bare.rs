//! A private cluster, and its API with no driver above it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ContainerState, Pod};
use kube::api::{AttachParams, PostParams, WatchEvent, WatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config};
use sandbox_driver::kubernetes::KubernetesDriver;
use sandbox_driver::{DriverConfig, Endpoint, SandboxDriver};
use sandbox_driver_testbed::{Cluster, IMAGE};
use serde_json::json;

use crate::fixture::{COMMAND, Stamped};

pub(super) struct Bare {
    pub client: Client,
    pub pods: Api<Pod>,
    pub cluster: Cluster,
}

/// The state of a Pod's first container.
pub(super) fn state(pod: &Pod) -> Option<&ContainerState> {
    pod.status.as_ref()?.container_statuses.as_ref()?.first()?.state.as_ref()
}

impl Bare {
    pub(super) async fn start() -> Result<Self> {
        let cluster = Cluster::start(None).await?;
        let config = Kubeconfig::read_from(cluster.admin_kubeconfig())?;
        let config = Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await?;
        let client = Client::try_from(config)?;
        Ok(Self { pods: Api::namespaced(client.clone(), Cluster::NAMESPACE), client, cluster })
    }

    pub(super) async fn driver(&self) -> Result<Arc<dyn SandboxDriver>> {
        let endpoint: Endpoint = self.cluster.url().parse()?;
        let mut options = endpoint.kubernetes_options(&DriverConfig::new(""))?;
        options.kubeconfig = Some(self.cluster.kubeconfig());
        Ok(Arc::new(KubernetesDriver::open(options).await?))
    }

    /// Each Pod as it is, and then as it changes, for a few minutes.
    pub(super) async fn changes(&self) -> Result<Stamped<Pod>> {
        let events = self.pods.watch(&WatchParams::default(), "0").await?;
        Ok(Stamped::new(events.filter_map(async |event| match event.ok()? {
            WatchEvent::Added(pod) | WatchEvent::Modified(pod) => Some(pod),
            _ => None,
        })))
    }

    /// Makes a Pod with nothing but the workload.
    pub(super) async fn create(&self, name: &str) -> Result<()> {
        let main = json!({"name": "main", "image": IMAGE, "args": COMMAND});
        let spec = json!({"containers": [main], "restartPolicy": "Never"});
        let pod = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        Ok(self.pods.create(&PostParams::default(), &pod).await.map(drop)?)
    }

    pub(super) async fn exec(&self, pod: &str, command: &[&str]) -> Result<()> {
        let mut process = self.pods.exec(pod, command.to_vec(), &AttachParams::default()).await?;
        let status = process.take_status().context("it has no status")?.await;
        ensure!(status.and_then(|own| own.status).as_deref() == Some("Success"), "it failed");
        Ok(())
    }

    /// How many requests service accounts have made, other than the controllers'.
    pub(super) async fn requests(&self) -> Result<f64> {
        let request = http::Request::get("/metrics").body(Vec::new())?;
        let metrics = self.client.request_text(request).await?;
        let start =
            "apiserver_flowcontrol_dispatched_requests_total{flow_schema=\"service-accounts\"";
        let line = metrics.lines().find(|line| line.starts_with(start));
        Ok(line
            .and_then(|line| line.rsplit(' ').next())
            .context("there is no such metric")?
            .parse()?)
    }
}
