//! Each call that changes a sandbox: what it checks, and the intent that it stores.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{
    Backoff, DeleteOptions, Deleted, Desired, Error, ErrorKind, KillOptions, LabelOptions,
    Leftover, Operation, Phase, RecoverOptions, RenewOptions, ReplaceOptions, Request, Result,
    SandboxId, SandboxSpec, Signal, Status, StopOptions,
};
use sandbox_driver_core::parts::{checked_request, checked_wait};

use super::expiry::{self, is_overdue};
use super::gc;
use super::lease::Op;
use super::parts::Parts;
use crate::driver::records::{Handle, readable};
use crate::driver::transfer::silent_node;
use crate::model::{Pending, Record, Replacement, Step, time_until};
use crate::objects::{Stored, check_labels};

const READY_TIMEOUT: Duration = Duration::from_secs(60);
/// The longest that a supervisor waits before it tries a start again that something is blocking.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(in crate::driver) struct Operations(pub Arc<Parts>);

fn checked_grace(grace: Option<Duration>) -> Result<Option<Duration>> {
    grace.map(|grace| checked_wait("grace period", grace)).transpose()
}

/// Nothing is started or restarted while the old run may or may not go on.
fn require_answer(record: &Record) -> Result<()> {
    record
        .attempt
        .iter()
        .filter(|own| own.silence.is_some())
        .try_for_each(|own| Err(silent_node(&record.name, own)))
}

/// Whether its Pod runs or is with the cluster to be started, and nothing has asked it to end.
fn is_under_way(record: &Record) -> bool {
    record.active().is_some_and(|own| own.is_released && !own.is_lookup && !own.is_stopping())
}

fn changed_since(name: &str) -> Error {
    Error::new(ErrorKind::Conflict, format!("{name} has changed since"))
}

impl Operations {
    async fn find(&self, name: &str, if_id: Option<SandboxId>) -> Result<(Stored, Handle)> {
        let stored = self.0.observer.fresh(name, if_id.as_ref()).await?;
        readable(&stored.record)?;
        let sandbox = Handle::from(&stored);
        Ok((stored, sandbox))
    }

    async fn perform(
        &self,
        sandbox: &Handle,
        kind: Operation,
        decide: impl Fn(&mut Record) -> Result<Option<Pending>>,
    ) -> Result<()> {
        match Op::begin(&self.0, sandbox, kind, decide).await? {
            Some(op) => op.carry_out().await,
            None => Ok(()),
        }
    }

    /// The wait holds no lease, so that a stop can end a start that takes long.
    async fn started(&self, sandbox: &Handle) -> Result<Status> {
        self.0.await_start(sandbox, self.0.options.operation_timeout).await?;
        self.0.records.status(sandbox)
    }

    pub(in crate::driver) async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        let (parts, id) = (&self.0, SandboxId::new(uuid::Uuid::new_v4().simple().to_string()));
        let (spec, generation) = parts.admit(spec).await?;
        let mut record = Record::new(&spec.name, id, generation.clone(), Timestamp::now());
        let op = Op::new(parts, (&Stored::new(record.clone())).into());
        record.labels.clone_from(&spec.labels);
        op.claim(record.pending.insert(Pending::new(Request::new(Operation::Create))));
        let stored = match parts.records.create(record.clone()).await? {
            Some(stored) => stored,
            None => {
                self.clear_name(&op.sandbox.key).await?;
                record.pending.iter_mut().for_each(|pending| op.claim(pending));
                let taken = || {
                    Error::new(
                        ErrorKind::AlreadyExists,
                        format!("a sandbox named {} exists", spec.name),
                    )
                };
                parts.records.create(record).await?.ok_or_else(taken)?
            }
        };
        match op.holding(parts.provide(&stored, &generation, &spec)).await {
            Ok(()) => op.end().await?,
            // Carrying out a create is undoing it.
            Err(error) if op.carry_out().await.is_ok() => {
                return Err(Error::new(error.kind(), error.message()));
            }
            Err(error) => return Err(error.with_outcome_unknown()),
        }
        parts.records.status(&op.sandbox)
    }

    /// Frees a name that only an abandoned create or delete holds.
    async fn clear_name(&self, key: &str) -> Result<()> {
        let is_going =
            |own: &Pending| matches!(own.request.operation, Operation::Create | Operation::Delete);
        match self
            .0
            .records
            .read(key)
            .await?
            .filter(|stored| stored.record.pending.as_ref().is_some_and(is_going))
        {
            Some(stored) => Op::finish_abandoned(&self.0, &(&stored).into()).await,
            None => Ok(()),
        }
    }

    pub(in crate::driver) async fn start(
        &self,
        name: &str,
        if_id: Option<SandboxId>,
    ) -> Result<Status> {
        let (_, sandbox) = self.find(name, if_id).await?;
        let decide = |record: &mut Record| {
            require_answer(record)?;
            record.want_running(Timestamp::now());
            Ok((!is_under_way(record) || record.pending.is_some())
                .then(|| Pending::new(Request::new(Operation::Start))))
        };
        self.perform(&sandbox, Operation::Start, decide).await?;
        self.started(&sandbox).await
    }

    pub(in crate::driver) async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Stop, options.reason)?, checked_grace(options.grace)?);
        let (_, sandbox) = self.find(name, options.if_id).await?;
        let decide = |record: &mut Record| {
            record.want_stopped();
            record.ask_to_end(&request, grace, Timestamp::now());
            Ok((record.active().is_some() || record.pending.is_some())
                .then(|| Pending::new(request.clone())))
        };
        self.perform(&sandbox, Operation::Stop, decide).await?;
        self.0.records.status(&sandbox)
    }

    pub(in crate::driver) async fn restart(
        &self,
        name: &str,
        options: StopOptions,
    ) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Restart, options.reason)?, checked_grace(options.grace)?);
        let (stored, sandbox) = self.find(name, options.if_id).await?;
        self.0.preflight(&stored, &stored.record.current).await?;
        let decide = |record: &mut Record| {
            require_answer(record)?;
            record.want_running(Timestamp::now());
            record.ask_to_end(&request, grace, Timestamp::now());
            Ok(Some(Pending::new(request.clone())))
        };
        self.perform(&sandbox, Operation::Restart, decide).await?;
        self.started(&sandbox).await
    }

    pub(in crate::driver) async fn recover(
        &self,
        name: &str,
        options: RecoverOptions,
    ) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Recover, options.reason)?, checked_grace(options.grace)?);
        let (stored, sandbox) = self.find(name, options.if_id).await?;
        if stored.record.status().phase == Phase::Degraded {
            self.0.preflight(&stored, &stored.record.current).await?;
        }
        let decide = |record: &mut Record| {
            let (status, now) = (record.status(), Timestamp::now());
            match options.if_revision {
                Some(revision) if revision != status.revision => return Err(changed_since(name)),
                Some(_) if is_overdue(record) => {
                    return Err(Error::new(ErrorKind::Conflict, format!("{name} has expired")));
                }
                Some(_) => record.desired = Desired::Running,
                None => record.want_running(now),
            }
            require_answer(record)?;
            record.backoff.iter_mut().for_each(|backoff| backoff.next_at = None);
            let mut request = request.clone();
            if status.phase == Phase::Degraded {
                request.condition =
                    status.conditions.iter().map(|own| own.kind).find(|kind| kind.degrades());
                record.ask_to_end(&request, grace, now);
            }
            Ok((!is_under_way(record) || record.pending.is_some()).then(|| Pending::new(request)))
        };
        self.perform(&sandbox, Operation::Recover, decide).await?;
        self.started(&sandbox).await
    }

    pub(in crate::driver) async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        let request = checked_request(Operation::Kill, options.reason)?;
        let (stored, sandbox) = self.find(name, options.if_id).await?;
        self.0
            .kill(
                &stored,
                request,
                options.signal.unwrap_or(Signal::KILL),
                options.container.as_deref(),
            )
            .await?;
        self.0.records.status(&sandbox)
    }

    pub(in crate::driver) async fn replace(
        &self,
        spec: SandboxSpec,
        options: ReplaceOptions,
    ) -> Result<Status> {
        let (request, grace) =
            (checked_request(Operation::Replace, options.reason)?, checked_grace(options.grace)?);
        let ready_timeout =
            checked_wait("ready timeout", options.ready_timeout.unwrap_or(READY_TIMEOUT))?;
        let (spec, next) = self.0.admit(spec).await?;
        let (_, sandbox) = self.find(&spec.name, options.if_id).await?;
        let decide = |record: &mut Record| {
            require_answer(record)?;
            let (was_desired, was_alive) = (record.desired, record.active().is_some());
            let mut pending = Pending::new(request.clone());
            let (next, step) = (next.clone(), Step::Preparing);
            pending.replacement =
                Some(Replacement { next, step, grace, ready_timeout, was_desired, was_alive });
            Ok(Some(pending))
        };
        if let Some(op) = Op::begin(&self.0, &sandbox, Operation::Replace, decide).await? {
            match op.holding(op.prepare(&spec)).await {
                Ok(()) => op.carry_out().await?,
                Err(error) => op.fail(error).await?,
            }
        }
        self.0.records.status(&sandbox)
    }

    pub(in crate::driver) async fn delete(
        &self,
        name: &str,
        options: DeleteOptions,
    ) -> Result<Option<Deleted>> {
        let (request, grace) =
            (Request::new(Operation::Delete), checked_grace(options.grace)?.unwrap_or_default());
        let stored = match self.0.observer.fresh(name, options.if_id.as_ref()).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        let decide = |record: &mut Record| {
            record.want_stopped();
            record.ask_to_end(&request, Some(grace), Timestamp::now());
            let mut pending = Pending::new(request.clone());
            pending.removes_volumes = options.volumes;
            Ok(Some(pending))
        };
        let removed = match stored.record.unreadable {
            Some(_) => self.0.remove_objects(&stored, false).await,
            None => self.perform(&(&stored).into(), Operation::Delete, decide).await,
        };
        match removed {
            // Another call was deleting it too.
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(Some(Deleted::new(name, stored.record.id.clone()))),
        }
    }

    /// A start that is still blocked is tried again ever less often, and with no write.
    pub(in crate::driver) async fn finish(
        &self,
        name: &str,
        if_id: Option<SandboxId>,
    ) -> Result<()> {
        let (stored, sandbox) = self.find(name, if_id).await?;
        if let Some(attempt) =
            stored.record.active().filter(|own| own.obstacle().is_some() && !own.is_stopping())
            && stored.record.pending.as_ref().is_some_and(|own| own.replacement.is_none())
            && (attempt.is_lookup && attempt.is_released
                || attempt.uid.is_none()
                    && self.0.rehearse(&stored, &attempt.generation).await?.is_some())
        {
            let pause = LONGEST_RETRY.min(time_until(Timestamp::now(), attempt.created_at) / 4);
            let has_changed =
                |record: &Record| (record.revision != stored.record.revision).then_some(());
            let mut changes = self.0.records.cache.changes(&sandbox.key);
            let changed = changes.wait_for(|()| {
                self.0.records.get(&sandbox).map_or(true, |now| has_changed(&now.record).is_some())
            });
            let _ = tokio::time::timeout(pause, async { changed.await.is_ok() }).await;
            return Err(Error::new(ErrorKind::Conflict, format!("{name} still cannot start")));
        }
        Op::finish_abandoned(&self.0, &sandbox).await
    }

    async fn edit(
        &self,
        name: &str,
        if_id: Option<SandboxId>,
        edit: impl Fn(&mut Record) -> Result<()>,
    ) -> Result<Status> {
        let (_, sandbox) = self.find(name, if_id).await?;
        self.0.records.change(&sandbox, edit).await?;
        self.0.records.status(&sandbox)
    }

    pub(in crate::driver) async fn set_backoff(
        &self,
        name: &str,
        revision: u64,
        backoff: Backoff,
        if_id: Option<SandboxId>,
    ) -> Result<Status> {
        let set = |record: &mut Record| {
            record.backoff = Some(backoff);
            if record.revision == revision { Ok(()) } else { Err(changed_since(name)) }
        };
        self.edit(name, if_id, set).await
    }

    pub(in crate::driver) async fn label(
        &self,
        name: &str,
        options: LabelOptions,
    ) -> Result<Status> {
        let relabel = |record: &mut Record| {
            record.labels = options.applied_to(&record.labels)?;
            check_labels(record.labels.iter())
        };
        self.edit(name, options.if_id.clone(), relabel).await
    }

    pub(in crate::driver) async fn renew(
        &self,
        name: &str,
        options: RenewOptions,
    ) -> Result<Status> {
        options.validate()?;
        let renew = |record: &mut Record| {
            let is_expiry = |own: &Pending| own.request.reason.as_deref() == Some(Request::EXPIRED);
            match options.ttl.or(record.current.ttl) {
                _ if record.lifetime.spent && record.pending.as_ref().is_some_and(is_expiry) => {
                    return Err(Error::new(
                        ErrorKind::WrongPhase,
                        format!("cannot renew {name}: it has expired, and is ending"),
                    ));
                }
                None if record.current.idle_timeout.is_none() => {
                    return Err(Error::invalid(format!("the spec of {name} has no ttl: give one")));
                }
                None => {}
                ttl => record.lifetime.renew(ttl, Timestamp::now()),
            }
            record.touch(Timestamp::now());
            Ok(())
        };
        self.edit(name, options.if_id.clone(), renew).await
    }

    pub(in crate::driver) async fn expire(
        &self,
        name: &str,
        if_id: Option<SandboxId>,
    ) -> Result<Option<Duration>> {
        expiry::expire(&self.0, name, if_id.as_ref()).await
    }

    pub(in crate::driver) async fn gc(&self, dry_run: bool) -> Result<Vec<Leftover>> {
        gc::gc(&self.0, dry_run).await
    }
}
