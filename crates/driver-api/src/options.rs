//! The options of the driver's calls. Start from `default()` and chain what differs.

use std::time::Duration;

use crate::Signal;

/// Defines a chainable setter for an optional field.
macro_rules! setter {
    ($field:ident: $type:ty) => {
        #[doc = concat!("Sets [`", stringify!($field), "`](field@Self::", stringify!($field), ").")]
        #[must_use]
        pub fn $field(mut self, $field: $type) -> Self {
            self.$field = Some($field.into());
            self
        }
    };
}

/// Options of `stop` and `restart`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StopOptions {
    /// How long the workloads get between their stop signal and SIGKILL. The default is 10 s.
    pub grace: Option<Duration>,
    /// Why. It is stored with the exit.
    pub reason: Option<String>,
}

impl StopOptions {
    setter!(grace: Duration);
    setter!(reason: impl Into<String>);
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
    setter!(signal: Signal);
    setter!(container: impl Into<String>);
    setter!(reason: impl Into<String>);
}

/// Options of `recover`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RecoverOptions {
    /// The grace period for what is still alive. The default is 10 s.
    pub grace: Option<Duration>,
    /// Why. It is stored with the exit.
    pub reason: Option<String>,
    /// Act only if the status still has this revision, and keep its backoff count.
    pub if_revision: Option<u64>,
}

impl RecoverOptions {
    setter!(grace: Duration);
    setter!(reason: impl Into<String>);
    setter!(if_revision: u64);
}

/// Options of `replace`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplaceOptions {
    /// The grace period for the old containers. The default is 10 s.
    pub grace: Option<Duration>,
    /// Why. It is stored with the old run's exit.
    pub reason: Option<String>,
    /// How long the new containers get to become ready. The default is 60 s.
    pub ready_timeout: Option<Duration>,
}

impl ReplaceOptions {
    setter!(grace: Duration);
    setter!(reason: impl Into<String>);
    setter!(ready_timeout: Duration);
}

/// Options of `delete`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeleteOptions {
    /// The grace period for what is still alive. The default is none.
    pub grace: Option<Duration>,
    /// Also remove the named volumes that this owner made and no other sandbox uses.
    pub volumes: bool,
}

impl DeleteOptions {
    setter!(grace: Duration);

    /// Sets [`volumes`](field@Self::volumes).
    #[must_use]
    pub fn volumes(mut self, volumes: bool) -> Self {
        self.volumes = volumes;
        self
    }
}

/// Options of `gc`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GcOptions {
    /// Report the leftovers and remove nothing.
    pub dry_run: bool,
}

impl GcOptions {
    /// Sets [`dry_run`](field@Self::dry_run).
    #[must_use]
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }
}
