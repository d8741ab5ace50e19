//! Reading and changing records, so that each change publishes its status.

use std::sync::Arc;

use sandbox_driver_api::{Error, ErrorKind, Result, SandboxId, Status};

use crate::clock::{Clock, Moment, signed};
use crate::model::{Lease, Member, Record};
use crate::store::{Durability, Store};

#[derive(Clone)]
pub(crate) struct Records {
    store: Store,
    clock: Arc<dyn Clock>,
}

impl Records {
    pub(super) fn new(store: Store, clock: Arc<dyn Clock>) -> Self {
        Self { store, clock }
    }

    pub(super) fn store(&self) -> &Store {
        &self.store
    }

    pub(super) fn now(&self) -> Moment {
        self.clock.now()
    }

    /// The id that has this name, even if its record cannot be read.
    pub(super) fn id_of(&self, name: &str) -> Result<SandboxId> {
        self.store.id_of(name).ok_or_else(|| Error::no_such_sandbox(name))
    }

    /// The id with this name, as every process last left it. From here on a call goes by the id,
    /// so it cannot reach a later sandbox of the same name.
    pub(super) async fn find_id(&self, name: &str, if_id: Option<&SandboxId>) -> Result<SandboxId> {
        self.store.sync_named(name).await?;
        let id = self.id_of(name)?;
        Error::check_id(name, &id, if_id)?;
        Ok(id)
    }

    pub(super) async fn find(&self, name: &str, if_id: Option<&SandboxId>) -> Result<Arc<Record>> {
        self.store.get(&self.find_id(name, if_id).await?)
    }

    /// Changes a record and publishes the result.
    pub(super) async fn change<T>(
        &self,
        id: &SandboxId,
        durability: Durability,
        mut change: impl FnMut(&mut Record) -> Result<T>,
    ) -> Result<(T, Arc<Record>)> {
        self.store.update(id, durability, |record| self.apply(record, &mut change)).await
    }

    fn apply<T>(&self, record: &mut Record, change: impl FnOnce(&mut Record) -> T) -> T {
        record.check_clock(self.clock.now());
        let value = change(record);
        record.publish(self.clock.now());
        value
    }

    /// Records something that was seen, from a task that has nobody to report a failure to.
    pub(super) async fn note(&self, id: &SandboxId, mut note: impl FnMut(&mut Record)) {
        let noted = self.change(id, Durability::Observation, |record| {
            note(record);
            Ok(())
        });
        log_failure(id, noted.await);
    }

    /// Records something that was seen if that can be done at once, and otherwise not at all.
    pub(super) fn try_note(&self, id: &SandboxId, note: impl FnOnce(&mut Record)) {
        self.store.try_update(id, |record| self.apply(record, note));
    }

    /// The record's lease, if its holder is dead or has stopped renewing it.
    pub(super) async fn lapsed_lease(&self, record: &Record) -> Result<Option<Lease>> {
        let Some(lease) = &record.lease else { return Ok(None) };
        let expired = self.clock.now().since(lease.renewed) > signed(lease.ttl);
        Ok((expired || !self.store.is_present(&lease.holder).await?).then(|| lease.clone()))
    }

    /// The drivers that were waiting for a signal to be confirmed, and have died.
    pub(super) async fn dead_callers(&self, record: &Record) -> Result<Vec<String>> {
        let mut dead = Vec::new();
        for caller in record.callers().cloned().collect::<Vec<_>>() {
            dead.extend((!self.store.is_present(&caller).await?).then_some(caller));
        }
        Ok(dead)
    }
}

/// The member that a call names, or else the first workload.
pub(super) fn member_named<'a>(record: &'a Record, name: Option<&str>) -> Result<&'a Member> {
    let found = name.map_or(record.current.workloads().next(), |name| record.current.member(name));
    found.ok_or_else(|| {
        Error::invalid(format!(
            "{} has no container named {:?}",
            record.name(),
            name.unwrap_or_default()
        ))
    })
}

/// The record's status. One that is still being created has none, and does not exist yet.
pub(super) fn published(record: &Record) -> Result<Status> {
    record.status.as_deref().cloned().ok_or_else(|| Error::no_such_sandbox(record.name()))
}

/// Fails unless the last observation got an answer for every member.
pub(super) fn require_answer(record: &Record) -> Result<()> {
    record.outage().map_or(Ok(()), |outage| Err(Error::new(ErrorKind::Unreachable, &outage.why)))
}

/// Logs the failure of background work, unless the sandbox has merely been deleted.
pub(super) fn log_failure<T>(id: &SandboxId, result: Result<T>) -> Option<T> {
    let log = |error: &Error| {
        if error.kind() != ErrorKind::NotFound {
            tracing::warn!(sandbox = %id, %error, "background work failed");
        }
    };
    result.inspect_err(log).ok()
}

/// Treats a sandbox that does not exist, or no longer does, as `None`.
pub(super) fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// The member that a call names, whose container must exist.
pub(super) fn existing_member<'a>(
    record: &'a Record,
    container: Option<&'a str>,
) -> Result<&'a Member> {
    require_answer(record)?;
    let member = member_named(record, container)?;
    if member.container.is_none() || member.absent {
        let message = format!("{} of {} is gone", member.name, record.name());
        return Err(Error::new(ErrorKind::WrongPhase, message));
    }
    Ok(member)
}

/// The member that a call names, whose task must be alive and not paused. `doing` is for the error.
pub(super) fn running_member<'a>(
    record: &'a Record,
    container: Option<&str>,
    doing: &str,
) -> Result<&'a Member> {
    require_answer(record)?;
    let member = member_named(record, container)?;
    if member.alive().is_none_or(|task| task.paused) {
        let (name, phase) = (record.name(), published(record)?.phase);
        let message =
            format!("cannot {doing} in {name}: it is {phase}, and {} is not running", member.name);
        return Err(Error::new(ErrorKind::WrongPhase, message));
    }
    Ok(member)
}
