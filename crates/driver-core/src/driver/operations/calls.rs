//! Each operation's way in: it checks the options, finds the sandbox, and runs the steps.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{
    Backoff, Capability, ContainerOptions, DeleteOptions, Deleted, Error, ErrorKind, GcOptions,
    ImageInfo, KillOptions, LabelOptions, Leftover, OnExpiry, Operation, PauseOptions,
    RecoverOptions, RenewOptions, ReplaceOptions, Result, SandboxId, SandboxSpec, Signal,
    StartOptions, Status, StopOptions, SupervisorOptions,
};

use super::admit::admit;
use super::lease::Op;
use super::lifecycle::Recovery;
use super::parts::Parts;
use super::remove::removes_image_volumes;
use super::run::{measured, operate};
use super::{adopt, create, gc, kill};
use crate::backend::Reference;
use crate::driver::records::{if_found, published};
use crate::model::Record;
use crate::model::deadlines::{DEFAULT_READY_TIMEOUT, NO_GRACE, longest_grace};
use crate::parts::{checked_request, checked_wait};
use crate::store::Durability;
use crate::timeout::in_time;

pub(crate) struct Operations {
    parts: Arc<Parts>,
}

impl Operations {
    pub(in crate::driver) fn new(parts: Parts) -> Self {
        Self { parts: Arc::new(parts) }
    }

    async fn find(&self, name: &str, if_id: Option<SandboxId>) -> Result<Arc<Record>> {
        self.parts.records.find(name, if_id.as_ref()).await
    }

    /// Runs `body` under the sandbox's lease, and returns the status after.
    async fn apply<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        record: &Record,
        kind: Operation,
        extra_time: Duration,
        body: impl FnOnce(Op) -> F + Send + 'static,
    ) -> Result<Status> {
        operate(&self.parts, record, kind, extra_time, body).await?;
        published(&*self.parts.records.store().get(&record.id)?)
    }

    pub(crate) async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        let spec = admit(&self.parts, spec).await?;
        let name = spec.name.clone();
        measured(&self.parts, &name, Operation::Create, create::create(self.parts.clone(), spec))
            .await
    }

    pub(crate) async fn start(&self, name: &str, options: StartOptions) -> Result<Status> {
        let record = self.find(name, options.if_id).await?;
        let start = |op: Op| async move { op.start().await };
        self.apply(&record, Operation::Start, Duration::ZERO, start).await
    }

    pub(crate) async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Stop, options.reason)?, grace(options.grace)?);
        let record = self.find(name, options.if_id).await?;
        let stop = move |op: Op| async move { op.stop(request, grace).await };
        self.apply(&record, Operation::Stop, longest_grace(&record.current.spec, grace), stop).await
    }

    pub(crate) async fn restart(&self, name: &str, options: StopOptions) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Restart, options.reason)?, grace(options.grace)?);
        let record = self.find(name, options.if_id).await?;
        let restart = move |op: Op| async move { op.restart(request, grace).await };
        self.apply(&record, Operation::Restart, longest_grace(&record.current.spec, grace), restart)
            .await
    }

    pub(crate) async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Recover, options.reason)?, grace(options.grace)?);
        let by = options.if_revision.map_or(Recovery::Caller, Recovery::Supervisor);
        let record = self.find(name, options.if_id).await?;
        let recover = move |op: Op| async move { op.recover(request, grace, by).await };
        self.apply(&record, Operation::Recover, longest_grace(&record.current.spec, grace), recover)
            .await
    }

    pub(crate) async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        let request = checked_request(Operation::Kill, options.reason)?;
        let (parts, id) = (self.parts.clone(), self.find(name, options.if_id).await?.id.clone());
        let (signal, container) = (options.signal.unwrap_or(Signal::KILL), options.container);
        let kill =
            async move { kill::kill(&parts, &id, &request, signal, container.as_deref()).await };
        let kill = in_time(self.parts.config.operation_timeout, kill);
        measured(&self.parts, name, Operation::Kill, kill).await
    }

    pub(crate) async fn set_paused(
        &self,
        name: &str,
        paused: bool,
        options: PauseOptions,
    ) -> Result<Status> {
        let kind = if paused { Operation::Pause } else { Operation::Resume };
        let record = self.find(name, options.if_id).await?;
        let set = move |op: Op| async move { op.set_paused(paused).await };
        self.apply(&record, kind, Duration::ZERO, set).await
    }

    pub(crate) async fn replace(
        &self,
        spec: SandboxSpec,
        options: ReplaceOptions,
    ) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Replace, options.reason)?, grace(options.grace)?);
        let ready =
            checked_wait("ready timeout", options.ready_timeout.unwrap_or(DEFAULT_READY_TIMEOUT))?;
        let spec = admit(&self.parts, spec).await?;
        let id = self.find(&spec.name, options.if_id).await?.id.clone();
        self.parts.images.pull_for(&spec).await?;
        // A pull takes long, and the deadline must allow for what has been begun meanwhile.
        let record = self.find(&spec.name, Some(id)).await?;
        let time = longest_grace(&record.current.spec, grace) + longest_grace(&spec, grace) + ready;
        let replace = move |op: Op| async move { op.replace(spec, request, grace, ready).await };
        self.apply(&record, Operation::Replace, time, replace).await
    }

    pub(crate) async fn delete(
        &self,
        name: &str,
        options: DeleteOptions,
    ) -> Result<Option<Deleted>> {
        let (grace, volumes) = (grace(options.grace.or(NO_GRACE))?, options.volumes);
        let Some(record) = if_found(self.find_to_delete(name, options.if_id).await)? else {
            return Ok(None);
        };
        let delete = move |op: Op| async move { op.delete(grace, volumes).await };
        let done =
            operate(&self.parts, &record, Operation::Delete, grace.unwrap_or_default(), delete);
        Ok(if_found(done.await)?.map(|()| {
            let mut deleted = Deleted::new(name, record.id.clone());
            if !removes_image_volumes(&record, volumes) {
                deleted.kept_volumes.extend(record.image_volumes.iter().cloned());
            }
            deleted
        }))
    }

    /// A sandbox can be deleted even if its record cannot be read.
    async fn find_to_delete(&self, name: &str, if_id: Option<SandboxId>) -> Result<Arc<Record>> {
        let id = self.parts.records.find_id(name, if_id.as_ref()).await?;
        let store = self.parts.records.store();
        if let Some(row) = store.unreadable(&id) {
            adopt::adopt_for_deletion(&self.parts, &row.placeholder).await?;
        }
        store.get(&id)
    }

    pub(crate) async fn finish(&self, name: &str, options: SupervisorOptions) -> Result<()> {
        let record = self.find(name, options.if_id).await?;
        let Some(pending) = &record.pending else { return Ok(()) };
        let finish = |op: Op| async move {
            op.observe().await?;
            op.finish_abandoned().await
        };
        let done = operate(&self.parts, &record, pending.request.operation, Duration::ZERO, finish);
        if_found(done.await).map(drop)
    }

    pub(crate) async fn set_backoff(
        &self,
        name: &str,
        revision: u64,
        backoff: Backoff,
        options: SupervisorOptions,
    ) -> Result<Status> {
        let id = self.find(name, options.if_id).await?.id.clone();
        let changed = self.parts.records.change(&id, Durability::Observation, |record| {
            if published(record)?.revision != revision {
                return Err(Error::new(ErrorKind::Conflict, format!("{name} has changed since")));
            }
            record.backoff = Some(backoff);
            Ok(())
        });
        published(&changed.await?.1)
    }

    pub(crate) async fn expire(
        &self,
        name: &str,
        options: SupervisorOptions,
    ) -> Result<Option<Duration>> {
        let (record, records) = (self.find(name, options.if_id).await?, &self.parts.records);
        if record.is_overdue(records.now().wall) {
            let deletes = record.current.spec.on_expiry == OnExpiry::Delete;
            let kind = if deletes { Operation::Delete } else { Operation::Stop };
            let expire = |op: Op| async move { op.expire().await };
            let grace = longest_grace(&record.current.spec, None);
            if_found(operate(&self.parts, &record, kind, grace, expire).await)?;
        }
        let record = if_found(records.store().get(&record.id))?;
        Ok(record.and_then(|record| record.time_left(records.now().wall)))
    }

    /// It takes no lease, so it does not wait for an operation.
    pub(crate) async fn renew(&self, name: &str, options: RenewOptions) -> Result<Status> {
        options.validate()?;
        let (id, records) = (self.find(name, options.if_id).await?.id.clone(), &self.parts.records);
        let renewed = records.change(&id, Durability::Intent, |record| {
            published(record)?;
            let (spec, now) = (record.current.spec.clone(), records.now().wall);
            match options.ttl.or(spec.ttl) {
                _ if record.is_expiring() => {
                    return Err(Error::new(
                        ErrorKind::WrongPhase,
                        format!("cannot renew {name}: it has expired, and is ending"),
                    ));
                }
                None if spec.idle_timeout.is_none() => {
                    return Err(Error::invalid(format!("the spec of {name} has no ttl: give one")));
                }
                None => _ = record.touch(now),
                ttl => record.renew(ttl, now),
            }
            Ok(())
        });
        renewed.await?;
        self.parts.statuses.get_by_id(&id).await
    }

    /// It takes no lease either. During a replace it changes the labels of both generations.
    pub(crate) async fn label(&self, name: &str, options: LabelOptions) -> Result<Status> {
        let id = self.find(name, options.if_id.clone()).await?.id.clone();
        let changed = self.parts.records.change(&id, Durability::Intent, |record| {
            published(record)?;
            let other = record.pending.as_mut().and_then(|pending| pending.swap.as_mut());
            for plan in other.map(|swap| &mut swap.other).into_iter().chain([&mut record.current]) {
                plan.labels = Some(options.applied_to(plan.labels())?);
            }
            Ok(())
        });
        changed.await?;
        self.parts.statuses.get_by_id(&id).await
    }

    pub(crate) async fn snapshot(
        &self,
        name: &str,
        image: &str,
        options: ContainerOptions,
    ) -> Result<ImageInfo> {
        self.parts.link.require(Capability::Snapshots, "snapshots")?;
        let image = Reference::for_new_image(image)?;
        let (record, named) = (self.find(name, options.if_id).await?, image.clone());
        let snapshot =
            |op: Op| async move { op.snapshot(options.container.as_deref(), named).await };
        operate(
            &self.parts,
            &record,
            Operation::Snapshot,
            self.parts.config.pull_timeout,
            snapshot,
        )
        .await?;
        self.parts.images.inspect(image.as_str()).await
    }

    pub(crate) async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        gc::gc(&self.parts, options.dry_run).await
    }

    pub(crate) async fn adopt(&self) -> Result<Vec<Status>> {
        adopt::adopt(&self.parts).await
    }
}

fn grace(given: Option<Duration>) -> Result<Option<Duration>> {
    given.map(|grace| checked_wait("grace period", grace)).transpose()
}
