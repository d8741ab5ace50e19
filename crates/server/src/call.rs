//! What each handler is given, and what keeps count of the calls that are under way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sandbox_driver_api::{Error, ErrorKind, PullPolicy, Result, SandboxDriver, SandboxSpec};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::caller::Caller;
use crate::config::{Config, Limits};
use crate::failure::{Failure, Reply};
use crate::policy::{Allow, Policy};

/// How many calls that end a sandbox may go past the limit. They are what ends the others.
const SPARE_CALLS: usize = 64;
/// A body or a file up to this size waits for no other.
pub(crate) const SMALL_BYTES: u64 = 64 << 10;

/// What one caller has under way.
struct Share {
    calls: usize,
    memory: Arc<Semaphore>,
}

/// The calls that are under way, and how far a shutdown has come.
#[derive(Default)]
pub(crate) struct Activity {
    shares: Mutex<HashMap<Caller, Share>>,
    /// What a shutdown waits for.
    pub work: TaskTracker,
    /// A shutdown has begun, so what would never end by itself must end.
    pub closing: CancellationToken,
    /// It waits no longer.
    pub closed: CancellationToken,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
    /// Nobody waits for the reply any more.
    pub hung_up: CancellationToken,
    memory: Arc<Semaphore>,
    reserved: Mutex<Option<OwnedSemaphorePermit>>,
}

impl Call {
    pub(crate) fn admit(
        caller: Caller,
        config: Arc<Config>,
        activity: Arc<Activity>,
        ends_a_sandbox: bool,
    ) -> Reply<Self> {
        if activity.closing.is_cancelled() {
            return Err(shutting_down().into());
        }
        let (mut shares, limits) = (lock(&activity.shares), &config.limits);
        let share = shares.entry(caller.clone()).or_insert_with(|| Share {
            calls: 0,
            memory: Arc::new(Semaphore::new(limits.buffered_bytes as usize)),
        });
        let spare = if ends_a_sandbox { SPARE_CALLS } else { 0 };
        if share.calls >= limits.calls.saturating_add(spare) {
            return Err(Failure::busy(limits.calls, "calls and streams for one caller"));
        }
        share.calls += 1;
        let (memory, hung_up, reserved) =
            (share.memory.clone(), CancellationToken::new(), Mutex::default());
        drop(shares);
        metrics::gauge!("sandbox_server_calls").increment(1);
        Ok(Self(Arc::new(Admitted { caller, config, activity, hung_up, memory, reserved })))
    }

    /// Waits until the caller has room for this much more in memory, and keeps that until the call's end.
    pub(crate) async fn reserve(&self, bytes: u64) {
        if bytes > SMALL_BYTES {
            let bytes = u32::try_from(bytes).unwrap_or(u32::MAX).min(self.limits().buffered_bytes);
            let reserved = self.memory.clone().acquire_many_owned(bytes).await.ok();
            *lock(&self.reserved) = reserved;
        }
    }

    /// Gives back all of that but this much.
    pub(crate) fn keep(&self, bytes: usize) {
        if let Some(reserved) = &mut *lock(&self.reserved) {
            reserved.split(reserved.num_permits().saturating_sub(bytes));
        }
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
        if self.caller.is_tenant() && spec.ports.iter().any(|port| port.host_port != 0) {
            self.policy().require(Allow::TenantPorts, "a tenant's choice of a host port")?;
        }
        if spec.pull == PullPolicy::Always {
            let anchor = spec.anchor.iter().flat_map(|anchor| &anchor.image);
            for image in Vec::from_iter(spec.containers.iter().map(|own| &own.image).chain(anchor))
            {
                self.may_pull(image).await?;
            }
        }
        let spec = self.caller.qualify_spec(spec)?;
        self.policy().check_volumes(self.driver(), &spec).await?;
        Ok(spec)
    }

    /// A pull moves a name that is there, perhaps from an image that the operator has loaded.
    pub(crate) async fn may_pull(&self, image: &str) -> Result<()> {
        let Err(refusal) = self.may_change_images() else { return Ok(()) };
        match self.driver().inspect_image(image).await {
            Err(error) if error.kind() == ErrorKind::ImageNotFound => Ok(()),
            found => {
                Err(found.err().unwrap_or(refusal.context(format!("{image} is there already"))))
            }
        }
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
        let mut shares = lock(&self.activity.shares);
        if let Some(Share { calls: calls @ 2.., memory }) = shares.remove(&self.caller) {
            shares.insert(self.caller.clone(), Share { calls: calls - 1, memory });
        }
    }
}
