//! What is done to Pods, nodes and daemons behind a driver's back.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::{Node, Pod, ResourceQuota};
use kube::api::{DeleteParams, EvictParams, ListParams, PostParams};
use kube::{Api, ResourceExt};
use rustix::process::Signal;
use sandbox_driver::ContainerId;
use sandbox_driver_conformance::{ClusterFault, Fault, LinkFault, NotApplicable, puppet};
use serde_json::{Value, json};

use super::Cluster;
use super::hosts::{CONTROL_PLANE, NODES};
use crate::IMAGE;
use crate::faults::{kill_task, tell};
use crate::sync::{until, within};

const QUOTA: &str = "none";
/// The node controller takes 50 s to miss a node, and the Pod collector about as long again.
const NODE_LOSS: Duration = Duration::from_secs(180);

/// The ids of a Pod's containers, and whether the API says that each has ended.
pub(super) fn containers_of(pod: &Pod) -> impl Iterator<Item = (ContainerId, bool)> {
    let statuses = pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    statuses.filter_map(|status| {
        let id = status.container_id.as_ref()?.split("://").last()?;
        Some((ContainerId::new(id), status.state.as_ref()?.terminated.is_some()))
    })
}

fn node_of(pod: &Pod) -> Result<String> {
    pod.spec.as_ref().and_then(|spec| spec.node_name.clone()).context("the Pod has no node")
}

fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

impl Cluster {
    pub(super) async fn pods(&self) -> Result<Vec<Pod>> {
        Ok(self.api().list(&ListParams::default()).await?.items)
    }

    pub(super) async fn pod_of(&self, container: &ContainerId) -> Result<Pod> {
        let found = self
            .pods()
            .await?
            .into_iter()
            .find(|pod| containers_of(pod).any(|(id, _)| id == *container));
        found.with_context(|| format!("no Pod has the container {container}"))
    }

    /// Waits until this Pod is gone, or is as `holds` wants it.
    async fn until_pod(&self, pod: &Pod, what: &str, holds: impl Fn(&Pod) -> bool) -> Result<()> {
        within(NODE_LOSS, what, || async {
            let now = self.api::<Pod>().get_opt(&pod.name_any()).await.ok()?;
            now.filter(|now| now.uid() == pod.uid()).is_none_or(|now| holds(&now)).then_some(())
        })
        .await
    }

    async fn delete_pod(&self, pod: &Pod, grace: Option<u32>) -> Result<()> {
        let options = DeleteParams { grace_period_seconds: grace, ..DeleteParams::default() };
        Ok(self.api::<Pod>().delete(&pod.name_any(), &options).await.map(drop)?)
    }

    /// Makes a Pod of one puppet that is no driver's.
    async fn make_pod(&self, name: &str, mut spec: Value) -> Result<Pod> {
        let mut main =
            json!({"name": "main", "image": IMAGE, "command": [puppet::PATH, "graceful"]});
        main["resources"] = spec["resources"].take();
        (spec["containers"], spec["restartPolicy"]) = (json!([main]), "Never".into());
        let pod = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec}))?;
        Ok(self.api().create(&PostParams::default(), &pod).await?)
    }

    pub(super) async fn inject_fault(&self, fault: Fault) -> Result<()> {
        let processes = self.hosts.processes();
        let task = |id| processes.task(id).context("the container has no task");
        match &fault {
            Fault::Tell(id, act) => tell(processes, id, *act).await?,
            // A node's runtime tells the cluster nothing of who asked it.
            Fault::KillTask(id) | Fault::Kill(id) | Fault::KillUnderInit(id) => {
                kill_task(processes, id).await?
            }
            Fault::Hangup(id) => task(id)?.signal(Signal::HUP)?,
            Fault::Stop(id, grace) => {
                let ended = tokio::time::timeout(*grace, task(id)?.end(Signal::TERM)).await;
                ended.unwrap_or(Ok(())).and(kill_task(processes, id).await)?;
            }
            Fault::DeleteTask(id) => {
                let pod = self.pod_of(id).await?;
                kill_task(processes, id).await?;
                self.until_pod(&pod, "the kubelet to notice a death", |pod| {
                    containers_of(pod).any(|own| own == (id.clone(), true))
                })
                .await?;
            }
            Fault::KillMonitor(id) => {
                processes
                    .parent_of_task(id)
                    .context("the task has no shim")?
                    .end(Signal::KILL)
                    .await?
            }
            Fault::Remove(id) => self.delete_pod(&self.pod_of(id).await?, Some(0)).await?,
            Fault::Impostor(id) => {
                let pod = self.pod_of(id).await?;
                self.delete_pod(&pod, Some(0)).await?;
                self.until_pod(&pod, "the Pod to go", |_| false).await?;
                let stranger = self.make_pod(&pod.name_any(), json!({})).await?;
                self.until_pod(&stranger, "a stranger's Pod to run", |pod| {
                    containers_of(pod).next().is_some()
                })
                .await?;
            }
            Fault::StopDaemon => self.hosts.end(CONTROL_PLANE, "apiserver", "TERM").await?,
            Fault::CrashDaemon => self.hosts.end(CONTROL_PLANE, "apiserver", "KILL").await?,
            Fault::StartDaemon => self.restore().await?,
            Fault::PowerLoss(id) => {
                let (node, shim) =
                    (node_of(&self.pod_of(id).await?)?, processes.parent_of_task(id));
                let tasks = [processes.task(id), processes.pause_beside(id)];
                for daemon in ["kubelet", "containerd"] {
                    self.hosts.end(&node, daemon, "KILL").await?;
                }
                for process in shim.into_iter().chain(tasks.into_iter().flatten()) {
                    process.end(Signal::KILL).await?;
                }
            }
            // No driver here can see a node's boot id.
            Fault::NewBoot => {}
            Fault::FreezeDrivers(frozen) => self.drivers.freezer.set_frozen(*frozen),
            Fault::Link(fault) => self.proxy.set(self.by_pod(fault.clone()).await?),
            Fault::Cluster(fault) => self.inject_cluster_fault(fault).await?,
            other => Err(NotApplicable(format!("a cluster has no such fault as {other:?}")))?,
        }
        Ok(())
    }

    /// A request names a Pod, and never a container's id.
    async fn by_pod(&self, mut fault: LinkFault) -> Result<LinkFault> {
        if let LinkFault::HoldReplies(id) | LinkFault::UnknownState(id) | LinkFault::NullState(id) =
            &mut fault
        {
            *id = ContainerId::new(self.pod_of(id).await?.name_any());
        }
        Ok(fault)
    }

    async fn inject_cluster_fault(&self, fault: &ClusterFault) -> Result<()> {
        let nodes = Api::<Node>::all(self.admin.clone());
        match fault {
            ClusterFault::KillPause(id) => {
                self.hosts
                    .processes()
                    .pause_beside(id)
                    .context("the Pod has no pause process")?
                    .end(Signal::KILL)
                    .await?;
            }
            ClusterFault::Delete(id) => self.delete_pod(&self.pod_of(id).await?, None).await?,
            ClusterFault::Evict(id) => {
                _ = self
                    .api::<Pod>()
                    .evict(&self.pod_of(id).await?.name_any(), &EvictParams::default())
                    .await?
            }
            ClusterFault::Preempt(id) => {
                let pod = self.pod_of(id).await?;
                let node = nodes.get(&node_of(&pod)?).await?;
                let all =
                    node.status.as_ref().and_then(|status| status.allocatable.as_ref()?.get("cpu"));
                let spec = json!({
                    "priorityClassName": "urgent",
                    "nodeSelector": {"kubernetes.io/hostname": node.name_any()},
                    "resources": {"requests": {"cpu": all}},
                });
                let rival = self.make_pod("preemptor", spec).await?;
                self.until_pod(&pod, "a preemption", |pod| {
                    pod.metadata.deletion_timestamp.is_some()
                })
                .await?;
                self.delete_pod(&rival, Some(1)).await?;
                self.until_pod(&rival, "the preemptor to go", |_| false).await?;
            }
            ClusterFault::CutOffNode(id) => {
                let node = node_of(&self.pod_of(id).await?)?;
                self.hosts.run(CONTROL_PLANE, &["ip", "link", "set", &node, "nomaster"]).await?;
                let is_missed =
                    || async { (!is_ready(&nodes.get(&node).await.ok()?)).then_some(()) };
                within(NODE_LOSS, "the cluster to miss a node", is_missed).await?;
            }
            ClusterFault::RemoveNode(id) => {
                let pod = self.pod_of(id).await?;
                self.hosts.end(&node_of(&pod)?, "kubelet", "KILL").await?;
                kill_task(self.hosts.processes(), id).await?;
                nodes.delete(&node_of(&pod)?, &DeleteParams::default()).await?;
                self.until_pod(&pod, "the cluster to give up on a Pod", |pod| {
                    pod.metadata.deletion_timestamp.is_some()
                })
                .await?;
            }
            ClusterFault::KillKubelets => {
                for node in NODES {
                    self.hosts.end(node, "kubelet", "KILL").await?;
                }
            }
            ClusterFault::ExhaustQuota => {
                let quota = json!({"metadata": {"name": QUOTA}, "spec": {"hard": {"pods": "0"}}});
                self.api::<ResourceQuota>()
                    .create(&PostParams::default(), &serde_json::from_value(quota)?)
                    .await?;
                let counts =
                    || async { self.api::<ResourceQuota>().get(QUOTA).await.ok()?.status?.used };
                until("a quota to take effect", counts).await?;
            }
            ClusterFault::Repair => self.restore().await?,
            other => Err(NotApplicable(format!("the harness cannot inject {other:?}")))?,
        }
        Ok(())
    }

    /// Starts every daemon, mends every link, lifts the quota, and waits until both nodes take Pods.
    pub(super) async fn restore(&self) -> Result<()> {
        let was_down = self.hosts.revive(CONTROL_PLANE, "apiserver").await?;
        let is_serving = || async {
            self.admin.request_text(http::Request::get("/readyz").body(Vec::new()).ok()?).await.ok()
        };
        until("the API server", is_serving).await?;
        if was_down {
            // After several outages, its own clients would back off for up to a minute.
            let own = [(CONTROL_PLANE, "scheduler"), (CONTROL_PLANE, "controllers")];
            for (host, daemon) in own.into_iter().chain(NODES.map(|node| (node, "kubelet"))) {
                self.hosts.end(host, daemon, "KILL").await?;
                self.hosts.revive(host, daemon).await?;
            }
        }
        for node in NODES {
            self.hosts.run(CONTROL_PLANE, &["ip", "link", "set", node, "master", "br0"]).await?;
            if self.hosts.revive(node, "containerd").await? {
                // A kubelet that finds no runtime exits.
                let answers = || async { self.hosts.run(node, &["ctr", "version"]).await.ok() };
                until("containerd", answers).await?;
            }
            self.hosts.revive(node, "kubelet").await?;
        }
        self.api::<ResourceQuota>()
            .delete_collection(&DeleteParams::default(), &ListParams::default())
            .await?;
        let is_open = |node: &&Node| {
            is_ready(node) && node.spec.as_ref().is_none_or(|spec| spec.taints.is_none())
        };
        until("the nodes", || async {
            let nodes =
                Api::<Node>::all(self.admin.clone()).list(&ListParams::default()).await.ok()?;
            (nodes.iter().filter(is_open).count() == NODES.len()).then_some(())
        })
        .await
    }
}
