//! What the driver tells its caller that it can do and know.

use sandbox_driver_api::{Capability, DriverInfo, OwnerId, WitnessSource};

use super::identity::Runtime;
use super::promises::PROMISES;
use crate::backend::RuntimeInfo;
use crate::witness::Kernel;

/// What the witness has found wanting so far.
pub(crate) struct Doubts {
    /// Why the runtime's pids cannot be trusted.
    pub distrust: Option<String>,
    /// Which sandboxes go unwitnessed, and why.
    pub unwitnessed: Option<String>,
}

pub(super) fn describe(
    runtime: &Runtime,
    owner: &OwnerId,
    witness: Result<&dyn Kernel, String>,
    can_dial: bool,
    has_guest: bool,
    Doubts { distrust, unwitnessed }: Doubts,
) -> DriverInfo {
    let RuntimeInfo { version, capabilities, traits, simulated, kernel, .. } = runtime.info.clone();

    let mut info = DriverInfo::new(&runtime.backend, version, &runtime.endpoint, owner.clone());
    (info.capabilities, info.simulated, info.kernel) = (capabilities, simulated, kernel);
    info.capabilities.extend(PROMISES.iter().copied());

    let witness = witness.and_then(|kernel| distrust.map_or(Ok(kernel), Err));
    let no_sender = witness.as_ref().ok().and_then(|kernel| kernel.no_sender());
    let witness = witness.map(Kernel::abilities);
    let traces = witness.is_ok() && no_sender.is_none();
    info.witness_sources.extend(witness.iter().flat_map(|w| &w.sources));
    info.witness_sources.extend(traces.then_some(WitnessSource::SignalTrace));
    let able = [
        (Capability::KernelSender, traces),
        (Capability::NetworkProbes, can_dial || has_guest),
        (Capability::Guest, has_guest),
        (Capability::KillRecords, traits.records_kills),
        (Capability::StopRecords, traits.records_stops),
        (Capability::RuntimeOom, traits.reports_oom),
        (Capability::KernelLiveness, witness.is_ok()),
        (Capability::ExitUsage, witness.as_ref().is_ok_and(|w| w.reads_usage)),
        (Capability::KernelWaitStatus, witness.as_ref().is_ok_and(|w| w.no_wait_status.is_none())),
        (Capability::KernelOom, witness.as_ref().is_ok_and(|w| w.no_oom.is_none())),
    ];
    info.capabilities.extend(able.into_iter().filter_map(|(what, able)| able.then_some(what)));
    let limits: Vec<String> = match witness {
        Ok(w) => {
            let gaps = [&w.no_wait_status, &w.no_stamps, &no_sender, &w.no_oom, &w.no_victims];
            gaps.into_iter().flatten().cloned().chain(unwitnessed).collect()
        }
        Err(why) => vec![why],
    };
    info.witness_limit = (!limits.is_empty()).then(|| limits.join("; "));
    info
}
