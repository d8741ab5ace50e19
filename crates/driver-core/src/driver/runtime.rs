//! Which runtime is answering, and what the driver can do and know there.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{
    Capability, DriverInfo, Error, ErrorKind, Result, SandboxSpec, WitnessSource,
};
use serde::{Deserialize, Serialize};

use super::engine::Engine;
use crate::backend::{Backend, RuntimeInfo, RuntimeTraits};
use crate::model::{Answer, Generation, Member, Ping, Record};
use crate::store::Store;
use crate::timeout::in_time;
use crate::witness::Kernel;
use crate::{DriverConfig, lock};

/// The runtime that a store is bound to, as it was last seen. It is stored, so that a driver can
/// open while the runtime is down, and need not ask a slow runtime to describe itself again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Runtime {
    backend: String,
    endpoint: String,
    pub instance: Option<String>,
    /// The process that gave `info`. With live-restore, a new one may keep the same `instance`.
    #[serde(default)]
    process: Option<String>,
    /// Whether the socket's other end is in a pid namespace that this process cannot see.
    #[serde(skip)]
    hidden: bool,
    pub info: RuntimeInfo,
}

impl Runtime {
    pub(super) async fn open(
        backend: &dyn Backend,
        store: &Store,
        config: &DriverConfig,
    ) -> Result<Self> {
        match Self::meet(backend, store, config).await {
            Err(error) if error.kind() == ErrorKind::Unreachable => {
                let known = Self::stored(store).await?.map(|(_, known)| known);
                known.filter(|known| known.endpoint == backend.endpoint()).ok_or(error)
            }
            met => met,
        }
    }

    async fn stored(store: &Store) -> Result<Option<(String, Self)>> {
        let Some(json) = store.runtime().await? else { return Ok(None) };
        let known = serde_json::from_str(&json).map_err(|error| {
            Error::new(ErrorKind::Store, format!("the store's runtime entry is corrupt: {error}"))
        })?;
        Ok(Some((json, known)))
    }

    /// Asks who is answering, and checks that it is the store's runtime.
    async fn meet(backend: &dyn Backend, store: &Store, config: &DriverConfig) -> Result<Self> {
        let pong = in_time(config.read_timeout, backend.ping()).await?;
        let process = tokio::time::timeout(config.read_timeout, backend.serving_process()).await;
        let process = process.ok().flatten();
        let (name, endpoint) = (backend.name().to_owned(), backend.endpoint());
        let hidden = pong.peer_pid == Some(0);
        loop {
            let (json, known) = Self::stored(store).await?.unzip();
            if let Some(known) = &known
                && (pong.instance.is_some() || process.is_some())
                && (&known.instance, &known.process) == (&pong.instance, &process)
                && known.endpoint == endpoint
            {
                return Ok(Self { hidden, ..known.clone() });
            }
            let info = in_time(config.read_timeout * 2, backend.info()).await?;
            if let Some(known) =
                known.filter(|k| (&k.backend, &k.info.identity) != (&name, &info.identity))
            {
                let message = format!(
                    "the state folder {} belongs to another runtime ({} at {}, {}), and {endpoint} is {}",
                    config.state_dir.display(),
                    known.backend,
                    known.endpoint,
                    known.info.identity,
                    info.identity,
                );
                return Err(Error::new(ErrorKind::Store, message));
            }
            let (backend, instance) = (name.clone(), pong.instance.clone());
            let (endpoint, process) = (endpoint.clone(), process.clone());
            let met = Self { backend, endpoint, instance, process, hidden, info };
            let after = serde_json::json!(met).to_string();
            if json.as_ref() == Some(&after) || store.set_runtime(json, after).await? {
                return Ok(met);
            }
        }
    }
}

impl Engine {
    pub(super) fn runtime(&self) -> Arc<Runtime> {
        lock(&self.runtime).clone()
    }

    pub(super) fn traits(&self) -> RuntimeTraits {
        self.runtime().info.traits
    }

    /// Checks that the runtime answers, and that it is still the one that the store belongs to.
    pub(super) async fn verify_runtime(&self) -> Result<Arc<Runtime>> {
        let runtime = Arc::new(Runtime::meet(&*self.backend, &self.store, &self.config).await?);
        *lock(&self.runtime) = runtime.clone();
        Ok(runtime)
    }

    pub(super) async fn ping(&self, limit: Duration) -> Ping {
        let sent = self.clock.now();
        let answer = match tokio::time::timeout(limit, self.backend.ping()).await {
            Ok(Ok(pong)) => Answer::Serving(pong.instance),
            Ok(Err(error)) if error.kind() == ErrorKind::Unreachable => Answer::Refused,
            Ok(Err(_)) | Err(_) => Answer::Silent,
        };
        Ping { sent, answer, took: self.clock.now().since(sent).unsigned_abs() }
    }

    /// Whether the runtime is known to stamp its reports with this host's wall clock.
    pub(super) fn shares_clock(&self) -> bool {
        let runtime = self.runtime();
        let release = self.kernel.as_ref().and_then(|kernel| kernel.abilities().release.as_ref());
        match &runtime.info.kernel {
            Some(theirs) => release == Some(theirs),
            None => release.is_some() && runtime.instance.is_some(),
        }
    }

    /// The kernel that the runtime's tasks run on, or why this process cannot reach it.
    pub(super) fn local_kernel(&self) -> Result<&dyn Kernel, String> {
        let kernel = self.kernel.as_deref().ok_or("this system is not Linux")?;
        let (runtime, abilities) = (self.runtime(), kernel.abilities());
        match &runtime.info.kernel {
            Some(theirs) if abilities.release.as_ref() != Some(theirs) => {
                Err(format!("the runtime runs on another kernel, {theirs}"))
            }
            _ if runtime.hidden => Err("the runtime is in another pid namespace".to_owned()),
            _ => abilities.no_liveness.clone().map_or(Ok(kernel), Err),
        }
    }

    /// That kernel, if it is to be used as a witness.
    pub(super) fn witness(&self) -> Result<&dyn Kernel, String> {
        if !self.config.witness {
            return Err("it is switched off".to_owned());
        }
        self.local_kernel()
    }

    /// Whether a spec's tasks are processes of the host, under its own OCI runtime or the daemon's.
    pub(super) fn runs_on_host_kernel(&self, spec: &SandboxSpec) -> bool {
        let runtime = self.runtime();
        match runtime.info.default_runtime.as_deref().filter(|_| spec.runtime.is_none()) {
            None => Generation::is_host_runtime(spec),
            // The second is the usual default of a host with GPUs, and hands over to runc.
            Some("runc" | "nvidia") => true,
            Some(name) => Generation::is_host_runtime(&spec.clone().runtime(name)),
        }
    }

    /// The same for a container that exists. It keeps its OCI runtime when the default changes.
    pub(super) fn is_on_host(&self, record: &Record, member: &Member) -> bool {
        member.on_host.unwrap_or_else(|| self.runs_on_host_kernel(&record.current.spec))
    }

    /// Why TCP and HTTP probes cannot work, if they cannot.
    pub(super) fn cannot_dial(&self) -> Option<String> {
        self.local_kernel().map_or_else(Some, |kernel| kernel.abilities().no_dial.clone())
    }

    pub(super) fn require(&self, capability: Capability, what: &str) -> Result<()> {
        let able = self.runtime().info.capabilities.has(capability);
        if able { Ok(()) } else { Err(Error::unsupported(what)) }
    }

    pub(super) async fn info(&self) -> Result<DriverInfo> {
        let runtime = self.verify_runtime().await?;
        let RuntimeInfo { version, capabilities, traits, simulated, kernel, .. } =
            runtime.info.clone();
        let owner = self.store.owner().clone();
        let mut info = DriverInfo::new(&runtime.backend, version, &runtime.endpoint, owner);
        (info.capabilities, info.simulated, info.kernel) = (capabilities, simulated, kernel);

        let (distrust, lapse) = lock(&self.holds).doubts();
        let witness = self.witness().and_then(|kernel| distrust.map_or(Ok(kernel), Err));
        let no_sender = witness.as_ref().ok().and_then(|kernel| kernel.no_sender());
        let witness = witness.map(Kernel::abilities);
        let traces = witness.is_ok() && no_sender.is_none();
        info.witness_sources.extend(witness.iter().flat_map(|w| &w.sources));
        info.witness_sources.extend(traces.then_some(WitnessSource::SignalTrace));
        let able = [
            (Capability::KernelSender, traces),
            (Capability::NetworkProbes, self.cannot_dial().is_none()),
            (Capability::KillRecords, traits.records_kills),
            (Capability::StopRecords, traits.records_stops),
            (Capability::RuntimeOom, traits.reports_oom),
            (Capability::KernelLiveness, witness.is_ok()),
            (
                Capability::KernelWaitStatus,
                witness.as_ref().is_ok_and(|w| w.no_wait_status.is_none()),
            ),
            (Capability::KernelOom, witness.as_ref().is_ok_and(|w| w.no_oom.is_none())),
        ];
        info.capabilities.extend(able.into_iter().filter_map(|(what, able)| able.then_some(what)));
        let limits: Vec<String> = match witness {
            Ok(w) => {
                let gaps = [&w.no_wait_status, &w.no_stamps, &no_sender, &w.no_oom, &w.no_victims];
                gaps.into_iter().flatten().cloned().chain(lapse).collect()
            }
            Err(why) => vec![why],
        };
        info.witness_limit = (!limits.is_empty()).then(|| limits.join("; "));
        Ok(info)
    }
}
