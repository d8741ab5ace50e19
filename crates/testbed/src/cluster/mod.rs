//! A private Kubernetes cluster of two nodes, and a harness for it.

mod faults;
mod harness;
mod hosts;
mod network;
mod volumes;

use std::future::ready;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::api::ListParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use serde_json::json;
use tokio::task::JoinSet;

use crate::drivers::Drivers;
use crate::proxy::ApiProxy;
use crate::sync::lock;
use hosts::Hosts;
use network::Network;

/// Where the API server listens, among the cluster's own addresses.
const API_SERVER: &str = "10.77.0.1:443";

/// A real cluster with a control plane and two nodes, each in namespaces of its own. It needs root,
/// and is removed when it is dropped.
///
/// Its drivers have the Role of `deploy/`, in the namespace `sandboxes`. It accepts a NetworkPolicy
/// and enforces none, and it has no DNS, no Services and no route out.
pub struct Cluster {
    admin: Client,
    proxy: ApiProxy,
    drivers: Drivers,
    network: Network,
    realistic: tokio::sync::OnceCell<()>,
    tasks: Mutex<JoinSet<()>>,
    hosts: Hosts,
}

impl Cluster {
    /// Its name in reports and on the command line.
    pub const NAME: &str = "kubernetes";
    /// The namespace of its sandboxes.
    pub const NAMESPACE: &str = "sandboxes";

    /// Starts one. Its programs are in that folder, or else where `make kubernetes` puts them, or on `PATH`.
    pub async fn start(programs: Option<&Path>) -> Result<Self> {
        let hosts = Hosts::start(programs).await?;
        let (network, mut tasks) = (Network::of(&hosts)?, JoinSet::new());
        let api_server: SocketAddr = API_SERVER.parse()?;
        let direct = network.forward(move || ready(Ok(vec![api_server])), &mut tasks).await?;
        let direct = format!("https://{direct}");
        let connect = network.clone();
        let proxy =
            ApiProxy::start(&hosts.path("ca.crt"), move || connect.clone().connect(api_server))
                .await?;
        for (file, server, token) in [
            ("admin", &direct, "admin"),
            ("driver", &direct, "driver"),
            ("faulty", &proxy.url, "driver"),
        ] {
            let token = std::fs::read_to_string(hosts.path(&format!("{token}.token")))?;
            let config = json!({
                "apiVersion": "v1",
                "kind": "Config",
                "current-context": "testbed",
                "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": file, "namespace": Self::NAMESPACE}}],
                "clusters": [{"name": "testbed", "cluster": {"server": server, "certificate-authority": hosts.path("ca.crt")}}],
                "users": [{"name": file, "user": {"token": token.trim()}}],
            });
            std::fs::write(hosts.path(&format!("{file}.kubeconfig")), config.to_string())?;
        }
        let config = Kubeconfig::read_from(hosts.path("admin.kubeconfig"))?;
        let admin = Client::try_from(
            Config::from_custom_kubeconfig(config, &KubeConfigOptions::default()).await?,
        )?;
        tasks.spawn(volumes::provision(admin.clone(), hosts.path("volumes")));
        let (drivers, realistic) = Default::default();
        let cluster =
            Self { admin, proxy, drivers, network, realistic, tasks: Mutex::new(tasks), hosts };
        cluster.restore().await?;
        Ok(cluster)
    }

    /// The URL of a driver on it, which needs [`kubeconfig`](Self::kubeconfig) in `KUBECONFIG`. It says
    /// that policies are enforced, since the default network would else be refused.
    pub fn url(&self) -> String {
        format!("kubernetes://?namespace={}&policies=enforced", Self::NAMESPACE)
    }

    /// The login of its drivers.
    pub fn kubeconfig(&self) -> PathBuf {
        self.hosts.path("driver.kubeconfig")
    }

    /// A login that may do anything.
    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.hosts.path("admin.kubeconfig")
    }

    /// A path in its folder that nothing else uses.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.hosts.path("scratch").join(name)
    }

    /// Runs kubectl as its administrator, and gives the output.
    pub async fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        let mut command = self.hosts.command("kubectl");
        command
            .arg("--kubeconfig")
            .arg(self.admin_kubeconfig())
            .arg("--cache-dir")
            .arg(self.hosts.path("cache"));
        let output = command.args(arguments).output().await.context("cannot run kubectl")?;
        ensure!(
            output.status.success(),
            "kubectl {arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Gives each node the images of a `docker save` archive.
    pub async fn load_image(&self, archive: &Path) -> Result<()> {
        let archive = archive.canonicalize()?.display().to_string();
        for node in hosts::NODES {
            self.hosts.run(node, &["ctr", "-n", "k8s.io", "images", "import", &archive]).await?;
        }
        Ok(())
    }

    /// A port on this machine's loopback that stands in for a load balancer: each connection goes to
    /// one of the Service's Pods that are ready, at random.
    pub async fn expose(&self, namespace: &str, service: &str) -> Result<SocketAddr> {
        let slices = Api::<EndpointSlice>::namespaced(self.admin.clone(), namespace);
        let own = ListParams::default().labels(&format!("kubernetes.io/service-name={service}"));
        let addresses = move || {
            let (slices, own) = (slices.clone(), own.clone());
            async move {
                let mut all = Vec::from_iter(slices.list(&own).await?.iter().flat_map(ready_in));
                fastrand::shuffle(&mut all);
                Ok(all)
            }
        };
        let mut tasks = JoinSet::new();
        let local = self.network.forward(addresses, &mut tasks).await?;
        lock(&self.tasks).spawn(async move { drop(tasks.join_all().await) });
        Ok(local)
    }

    /// Ends the scheduler and the controllers, for a benchmark that plays their part and the kubelets'.
    pub async fn stop_controllers(&self) -> Result<()> {
        self.hosts.end(hosts::CONTROL_PLANE, "scheduler", "KILL").await?;
        self.hosts.end(hosts::CONTROL_PLANE, "controllers", "KILL").await
    }

    fn api<K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>>(&self) -> Api<K> {
        Api::namespaced(self.admin.clone(), Self::NAMESPACE)
    }
}

fn ready_in(slice: &EndpointSlice) -> Vec<SocketAddr> {
    let port = slice.ports.iter().flatten().find_map(|own| u16::try_from(own.port?).ok());
    let is_ready =
        |own: &&Endpoint| own.conditions.as_ref().is_some_and(|is| is.ready == Some(true));
    let addresses = slice.endpoints.iter().filter(is_ready).flat_map(|own| &own.addresses);
    addresses.filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, port?))).collect()
}

impl std::fmt::Debug for Cluster {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}
