//! Opening what the host offers beyond pidfds, and saying what would give more.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, OnceLock};

use rustix::thread::CapabilitySet;
use sandbox_driver_api::WitnessSource::{self, KernelLog, PidfdInfo, ProcessEvents, SignalTrace};

use super::cgroup::Hierarchy;
use super::exits::Exits;
use super::heartbeat::Heartbeat;
use super::pidfd::PidFd;
use super::signals::Tracer;
use super::usage::Controllers;
use super::victims::Victims;
use crate::DriverConfig;
use crate::clock::Clock;
use crate::witness::Abilities;

/// The inode of the first pid namespace. The kernel's log, events and traces all use its pids.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;

/// What all of a driver's handles share.
pub(super) struct Sources {
    pub clock: Arc<dyn Clock>,
    pub heartbeat: Arc<Heartbeat>,
    pub pid_namespace: u64,
    pub hierarchy: Option<Hierarchy>,
    pub controllers: Option<Controllers>,
    pub pidfd_info: bool,
    pub exits: Option<Arc<Exits>>,
    pub victims: Option<Victims>,
    /// Empty until the driver watches.
    pub tracer: OnceLock<Result<Arc<Tracer>, String>>,
}

/// What a source lacks and what it needs, in words.
fn lacks(source: WitnessSource, why: impl std::fmt::Display) -> String {
    let (effect, needs) = match source {
        ProcessEvents => ("deaths have no stamp of the kernel's", "CAP_NET_ADMIN or Linux 6.6"),
        SignalTrace => ("signals have no sender", "CAP_SYS_ADMIN"),
        _ => ("OOM kills name no victim", "CAP_SYSLOG"),
    };
    format!("{effect}: {source} needs {needs}, in the host's pid namespace ({why})")
}

pub(super) fn untraced(error: io::Error) -> String {
    lacks(SignalTrace, error)
}

impl Sources {
    pub(super) fn open(clock: Arc<dyn Clock>, config: &DriverConfig) -> (Self, Abilities) {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let pid_namespace = std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino());
        let off = |source| !config.witness || config.witness_without.contains(&source);
        let allowed = |source| match source {
            _ if off(source) => Err(format!("{source} is switched off")),
            _ if pid_namespace == FIRST_PID_NAMESPACE => Ok(()),
            _ => Err(lacks(source, "this process is in another")),
        };
        let own = PidFd::open(std::process::id());
        let pidfd_info =
            !off(PidfdInfo) && own.as_ref().is_ok_and(|own| own.gives_wait_status(&release));
        let exits = allowed(ProcessEvents).and_then(|()| {
            Exits::open(clock.clone(), config.freezer.clone()).map_err(|e| lacks(ProcessEvents, e))
        });
        let victims =
            allowed(KernelLog).and_then(|()| Victims::open().map_err(|e| lacks(KernelLog, e)));
        let tracer = allowed(SignalTrace).err().map_or_else(OnceLock::new, |why| Err(why).into());
        let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
        let mounts = String::from_utf8_lossy(&mounts);
        let (hierarchy, controllers) = (Hierarchy::parse(&mounts), Controllers::parse(&mounts));
        let may_enter = rustix::thread::capabilities(None)
            .is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN));

        let open =
            [(PidfdInfo, pidfd_info), (ProcessEvents, exits.is_ok()), (KernelLog, victims.is_ok())];
        let unless = |able: bool, why: &str| (!able).then(|| why.to_owned());
        let abilities = Abilities {
            release: Some(release),
            sources: open.into_iter().filter_map(|(source, open)| open.then_some(source)).collect(),
            no_liveness: own.err().map(|error| format!("pidfds do not work here: {error}")),
            no_wait_status: unless(
                pidfd_info || exits.is_ok(),
                "a wait status needs process_events, or the pidfd_info of Linux 6.15",
            ),
            no_stamps: exits.as_ref().err().cloned(),
            no_victims: victims.as_ref().err().cloned(),
            no_oom: unless(
                hierarchy.as_ref().is_some_and(Hierarchy::can_notify),
                "the memory cgroup is not mounted here, or is closed to this user",
            ),
            reads_usage: controllers.is_some(),
            no_dial: unless(may_enter, "entering a sandbox's network needs CAP_SYS_ADMIN"),
        };
        let (heartbeat, exits, victims) =
            (Heartbeat::start(config.freezer.clone()), exits.ok(), victims.ok());
        let sources = Self {
            clock,
            heartbeat,
            pid_namespace,
            hierarchy,
            controllers,
            pidfd_info,
            exits,
            victims,
            tracer,
        };
        (sources, abilities)
    }
}
