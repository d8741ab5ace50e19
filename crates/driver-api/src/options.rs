//! The options of the driver's calls. Start from `default()` and chain what differs.

use std::time::Duration;

use crate::{Signal, Timestamp};

/// Options of `stop` and `restart`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StopOptions {
    /// How long the workloads get between their stop signal and SIGKILL. The default is each one's `stop_grace`.
    pub grace: Option<Duration>,
    /// Why. It is stored with the exit.
    pub reason: Option<String>,
}

impl StopOptions {
    setter!(grace: Option<Duration>);
    setter!(reason: Option<impl Into<String>>);
}

/// Options of `kill`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KillOptions {
    /// The signal. The default is SIGKILL.
    pub signal: Option<Signal>,
    /// The one container to signal. The default is every workload.
    pub container: Option<String>,
    /// Why. It is stored with the exit.
    pub reason: Option<String>,
}

impl KillOptions {
    setter!(signal: Option<Signal>);
    setter!(container: Option<impl Into<String>>);
    setter!(reason: Option<impl Into<String>>);
}

/// Options of `recover`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoverOptions {
    /// The grace period for what is still alive. The default is each one's `stop_grace`.
    pub grace: Option<Duration>,
    /// Why. It is stored with the exit.
    pub reason: Option<String>,
    /// Act only if the status still has this revision, and keep its backoff count. Such a call
    /// never gives up the files of a container that no longer starts.
    pub if_revision: Option<u64>,
}

impl RecoverOptions {
    setter!(grace: Option<Duration>);
    setter!(reason: Option<impl Into<String>>);
    setter!(if_revision: Option<u64>);
}

/// Options of `replace`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplaceOptions {
    /// The grace period for the old containers. The default is each one's `stop_grace`.
    pub grace: Option<Duration>,
    /// Why. It is stored with the old run's exit.
    pub reason: Option<String>,
    /// How long the new containers get to become ready. The default is 60 s.
    pub ready_timeout: Option<Duration>,
}

impl ReplaceOptions {
    setter!(grace: Option<Duration>);
    setter!(reason: Option<impl Into<String>>);
    setter!(ready_timeout: Option<Duration>);
}

/// Options of `delete`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeleteOptions {
    /// The grace period for what is still alive. The default is none.
    pub grace: Option<Duration>,
    /// Also remove the volumes of its images, and the named volumes that this owner made, unless
    /// another sandbox uses them.
    pub volumes: bool,
}

impl DeleteOptions {
    setter!(grace: Option<Duration>);

    setter!(volumes: bool);
}

/// Options of `gc`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GcOptions {
    /// Report the leftovers and remove nothing.
    pub dry_run: bool,
}

impl GcOptions {
    setter!(dry_run: bool);
}

/// Options of `logs`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogOptions {
    /// The container. The default is the first workload.
    pub container: Option<String>,
    /// Only this many of the last lines.
    pub tail: Option<u64>,
    /// Only what was written from this time on.
    pub since: Option<Timestamp>,
    /// Go on with new output until the container's task ends.
    pub follow: bool,
    /// Give each piece its [`time`](field@crate::Output::time).
    pub timestamps: bool,
}

impl LogOptions {
    setter!(container: Option<impl Into<String>>);
    setter!(tail: Option<u64>);
    setter!(since: Option<Timestamp>);
    setter!(follow: bool);
    setter!(timestamps: bool);
}

/// Options of `copy_in` and `copy_out`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyOptions {
    /// The container. The default is the first workload.
    pub container: Option<String>,
    /// For `copy_out` of a link, pack what it leads to. For `copy_in`, put a top-level file that
    /// lands on a link where that leads.
    pub follow_link: bool,
}

impl CopyOptions {
    setter!(container: Option<impl Into<String>>);
    setter!(follow_link: bool);
}
