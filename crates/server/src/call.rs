//! What each handler is given, and what keeps count of the calls that are under way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use sandbox_driver_api::{Error, ErrorKind, Result, SandboxDriver, SandboxSpec};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::caller::Caller;
use crate::config::{Config, Limits};
use crate::failure::{Failure, Reply};
use crate::policy::{Allow, Policy};

/// The calls that are under way, and how far a shutdown has come.
#[derive(Default)]
pub(crate) struct Activity {
    counts: Mutex<HashMap<Caller, usize>>,
    /// What a shutdown waits for.
    pub work: TaskTracker,
    /// A shutdown has begun, so what would never end by itself must end.
    pub closing: CancellationToken,
    /// It waits no longer.
    pub closed: CancellationToken,
}

impl Activity {
    fn counts(&self) -> std::sync::MutexGuard<'_, HashMap<Caller, usize>> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn shutting_down() -> Error {
    Error::new(ErrorKind::Unreachable, "the server is shutting down")
}

/// One request of a known caller. It counts as under way until its last clone is dropped, so a
/// stream keeps one.
#[derive(Clone)]
pub(crate) struct Call(Arc<Admitted>);

pub(crate) struct Admitted {
    pub caller: Caller,
    pub config: Arc<Config>,
    pub activity: Arc<Activity>,
}

impl Call {
    pub(crate) fn admit(
        caller: Caller,
        config: Arc<Config>,
        activity: Arc<Activity>,
    ) -> Reply<Self> {
        if activity.closing.is_cancelled() {
            return Err(shutting_down().into());
        }
        let mut counts = activity.counts();
        let count = counts.entry(caller.clone()).or_default();
        if *count >= config.limits.calls {
            return Err(Failure::busy(config.limits.calls, "calls and streams for one caller"));
        }
        *count += 1;
        drop(counts);
        metrics::gauge!("sandbox_server_calls").increment(1);
        Ok(Self(Arc::new(Admitted { caller, config, activity })))
    }

    pub(crate) fn driver(&self) -> &dyn SandboxDriver {
        &*self.config.driver
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.config.limits
    }

    pub(crate) fn policy(&self) -> Policy<'_> {
        Policy(&self.config.allowed)
    }

    /// The spec as the driver is to get it, if the caller may have it.
    pub(crate) async fn accept(&self, spec: SandboxSpec) -> Result<SandboxSpec> {
        spec.validate()?;
        self.policy().check_spec(&spec)?;
        let spec = self.caller.qualify_spec(spec)?;
        self.policy().check_volumes(self.driver(), &spec).await?;
        Ok(spec)
    }

    /// One tenant must not move a tag that another runs.
    pub(crate) fn may_change_images(&self) -> Result<()> {
        match self.caller.is_tenant() {
            true => self.policy().require(Allow::TenantImages, "a tenant's change to the images"),
            false => Ok(()),
        }
    }
}

impl std::ops::Deref for Call {
    type Target = Admitted;

    fn deref(&self) -> &Admitted {
        &self.0
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        metrics::gauge!("sandbox_server_calls").decrement(1);
        let mut counts = self.activity.counts();
        if let Some(count) = counts.remove(&self.caller).filter(|count| *count > 1) {
            counts.insert(self.caller.clone(), count - 1);
        }
    }
}
