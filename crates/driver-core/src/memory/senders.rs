//! Who a simulated signal comes from, as a trace would show it.

use sandbox_driver_api::{Cause, Signal};

use super::Flavor;
use crate::clock::Moment;
use crate::model::{Origin, Sent};

/// Pids that no task gets.
const SHELL: u32 = 4_000_001;
const OCI_RUNTIME: u32 = 4_000_002;

pub(super) fn from_the_host(signal: Signal, at: Moment) -> Sent {
    Sent { signal, at, origin: Origin::Process, pid: SHELL, uid: 0, name: Sent::pad(b"kill") }
}

/// A signal that the kernel raises as it works for the process `pid`.
pub(super) fn from_the_kernel(signal: Signal, at: Moment, pid: u32) -> Sent {
    Sent { origin: Origin::Kernel, pid, ..from_the_host(signal, at) }
}

/// A signal for the task `pid` that stands for a cause. `None` is a driver's request.
pub(super) fn of(by: Option<&Cause>, signal: Signal, at: Moment, pid: u32, flavor: Flavor) -> Sent {
    let by_runc =
        |origin| Sent { origin, pid: OCI_RUNTIME, name: Sent::pad(b"runc"), signal, at, uid: 0 };
    match by {
        Some(Cause::OomKilled) => from_the_kernel(signal, at, pid),
        Some(Cause::Signaled) if signal == Signal::SEGV => from_the_kernel(signal, at, pid),
        Some(Cause::Signaled) => from_the_host(signal, at),
        Some(Cause::MonitorDied) => by_runc(Origin::Process),
        // Podman runs the OCI runtime itself, and the others have their shim do so.
        _ if flavor == Flavor::Podman => by_runc(Origin::Process),
        _ => by_runc(Origin::Monitor),
    }
}
