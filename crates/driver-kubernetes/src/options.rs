//! A driver's settings.

use std::path::PathBuf;
use std::time::Duration;

use sandbox_driver_api::{ByteSize, Error, PodSettings, Result, excerpt};
use sandbox_driver_core::{DriverConfig, Freezer, Mode};

/// Stands for any longer time, which could not be added to a clock.
const FOREVER: Duration = Duration::from_secs(180 * 24 * 3600);

/// The settings of a [`KubernetesDriver`](crate::KubernetesDriver). Start from `default` and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KubernetesOptions {
    /// The kubeconfig. The default is kubectl's: the files in `KUBECONFIG`, else `~/.kube/config`,
    /// else the service account of the Pod that the driver runs in.
    pub kubeconfig: Option<PathBuf>,
    /// Its context. The default is the current one.
    pub context: Option<String>,
    /// Where the sandboxes are. The default is the context's namespace, or the Pod's own.
    pub namespace: Option<String>,
    /// The operator's word for two guards that a cluster may lack without saying so: it enforces
    /// NetworkPolicy, and its kubelets have a `podPidsLimit`. What rests on them is else refused.
    pub policies_enforced: bool,
    /// The StorageClass of new volumes. The default is the cluster's.
    pub storage_class: Option<String>,
    /// The size of new volumes. The default is 1 GiB.
    pub volume_size: ByteSize,
    /// What every Pod gets, beneath its spec's own `pod`.
    pub pod: PodSettings,
    /// Whether the driver watches from the start. The default is [`Mode::Watching`].
    pub mode: Mode,
    /// How long one watch request lasts. A stream that has fallen silent is noticed when it fails to
    /// end. The default is 30 s.
    pub watch_period: Duration,
    /// How long the API server gets to answer a question. The default is 5 s.
    pub read_timeout: Duration,
    /// How long an operation may take on top of its grace period. The default is 60 s.
    pub operation_timeout: Duration,
    /// How long a dead or frozen process keeps its hold on a sandbox. The default is 10 s.
    pub lease_ttl: Duration,
    /// Suspends the driver's tasks on demand, to rehearse a frozen or starved process.
    pub freezer: Option<Freezer>,
}

impl Default for KubernetesOptions {
    fn default() -> Self {
        Self::from(&DriverConfig::new(""))
    }
}

/// Takes the mode, the times and the freezer. A watch lasts three times the `relist_interval`.
impl From<&DriverConfig> for KubernetesOptions {
    fn from(config: &DriverConfig) -> Self {
        Self {
            kubeconfig: None,
            context: None,
            namespace: None,
            policies_enforced: false,
            storage_class: None,
            volume_size: ByteSize::mib(1024),
            pod: PodSettings::default(),
            mode: config.mode,
            watch_period: config.relist_interval.saturating_mul(3),
            read_timeout: config.read_timeout,
            operation_timeout: config.operation_timeout,
            lease_ttl: config.lease_ttl,
            freezer: config.freezer.clone(),
        }
    }
}

impl KubernetesOptions {
    /// The options that a URL may have.
    pub const URL_OPTIONS: &[&str] = &[
        "namespace",
        "policies",
        "storage-class",
        "volume-size",
        "node-selector",
        "tolerations",
        "priority-class",
        "service-account",
        "pull-secrets",
    ];

    /// Sets one of the [`URL_OPTIONS`](Self::URL_OPTIONS). A list has commas between its items.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let invalid = |why: &str| Error::invalid(format!("{key}={:?} {why}", excerpt(value)));
        let items = || value.split(',').map(str::trim).filter(|item| !item.is_empty());
        match key {
            "namespace" => self.namespace = Some(value.to_owned()),
            "policies" if value == "enforced" => self.policies_enforced = true,
            "policies" => return Err(invalid("is not known: write policies=enforced, or nothing")),
            "storage-class" => self.storage_class = Some(value.to_owned()),
            "volume-size" => self.volume_size = value.parse()?,
            "node-selector" => {
                for item in items() {
                    let label =
                        item.split_once('=').ok_or_else(|| invalid("is not KEY=VALUE,…"))?;
                    self.pod.node_selector.insert(label.0.to_owned(), label.1.to_owned());
                }
            }
            "tolerations" => {
                self.pod.tolerations = items().map(str::parse).collect::<Result<_>>()?
            }
            "priority-class" => self.pod.priority_class = Some(value.to_owned()),
            "service-account" => self.pod.service_account = Some(value.to_owned()),
            "pull-secrets" => self.pod.pull_secrets = items().map(String::from).collect(),
            _ => return Err(invalid("is no option of a kubernetes URL")),
        }
        Ok(())
    }

    pub(crate) fn checked(mut self) -> Result<Self> {
        self.pod.validate()?;
        for time in [
            &mut self.watch_period,
            &mut self.read_timeout,
            &mut self.operation_timeout,
            &mut self.lease_ttl,
        ] {
            *time = FOREVER.min(*time);
        }
        Ok(self)
    }
}
