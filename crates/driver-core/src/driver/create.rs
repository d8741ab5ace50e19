//! Creating a sandbox. Its record comes first, so that a crash leaves nothing unaccounted for.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandbox_driver_api::{
    Error, ErrorKind, Mount, Operation, Request, Result, SandboxId, SandboxSpec, Status,
};
use tokio::time::Instant;

use super::engine::{Engine, if_found, log_failure, published};
use super::lease::Op;
use crate::model::{Generation, Pending, Record};
use crate::store::Durability;

/// The names of the volumes that a spec mounts.
pub(super) fn volumes_of(spec: &SandboxSpec) -> BTreeSet<&str> {
    spec.containers.iter().flat_map(|c| &c.volumes).filter_map(Mount::volume_name).collect()
}

impl Engine {
    pub(super) async fn create(self: &Arc<Self>, spec: SandboxSpec) -> Result<Status> {
        let spec = self.admit(spec).await?;
        let (engine, name) = (self.clone(), spec.name.clone());
        self.measured(&name, Operation::Create, async move {
            engine.verify_runtime().await?;
            engine.free_name(&spec.name).await?;
            engine.pull_for(&spec).await?;
            let deadline = Instant::now() + engine.config.operation_timeout;
            let mut pending = Pending::new(Request::new(Operation::Create), super::AT_ONCE, 0);
            pending.volumes = engine.claim_volumes(&spec).await?;

            let id = SandboxId::new(uuid::Uuid::new_v4().simple().to_string());
            let mut record = Record::new(id.clone(), Generation::plan(1, spec), engine.clock.now());
            record.pending = Some(pending);
            let token = engine.grant(&mut record, &engine.store.holder().await?);
            engine.store.insert(record).await?;
            let (kind, effects) = (Operation::Create, Arc::default());
            let op = Op { engine: engine.clone(), id: id.clone(), kind, token, effects };
            op.run(deadline, |op| async move { op.create().await }).await?;
            published(&*engine.store.get(&id)?)
        })
        .await
    }

    /// Clears away a sandbox of this name whose create or delete was abandoned.
    async fn free_name(self: &Arc<Self>, name: &str) -> Result<()> {
        let Some(record) = if_found(self.find(name).await)? else { return Ok(()) };
        let Some(record) = if_found(self.look(&record.id).await)? else { return Ok(()) };
        if is_leftover(&record) {
            let cleared =
                self.operate_quietly(name, Operation::Delete, Duration::ZERO, Op::clear_leftover);
            let taken = format!("the name {name} is held by a sandbox that is not fully removed");
            if_found(cleared.await).map_err(|error| error.context(taken))?;
        }
        Ok(())
    }

    /// The spec's volumes that do not exist yet, and so must go again if it comes to nothing.
    ///
    /// One create makes a volume and is abandoned; another sandbox fills the volume, and is
    /// deleted without it; `gc` clears the first. So no other operation may count these as its own.
    pub(super) async fn claim_volumes(&self, spec: &SandboxSpec) -> Result<Vec<String>> {
        let volumes = volumes_of(spec);
        if volumes.is_empty() {
            return Ok(Vec::new());
        }
        let is_used = |volume: &String| volumes.contains(volume.as_str());
        self.store.sync().await?;
        for other in self.store.all() {
            if other.pending.iter().flat_map(|pending| &pending.volumes).any(is_used) {
                let claimed = self.change(&other.id, Durability::Intent, |record| {
                    record.pending.iter_mut().for_each(|p| p.volumes.retain(|v| !is_used(v)));
                    Ok(())
                });
                if_found(claimed.await)?;
            }
        }
        let mut new = Vec::new();
        for volume in volumes {
            if self.query(self.backend.inspect_volume(volume)).await?.is_none() {
                new.push(volume.to_owned());
            }
        }
        Ok(new)
    }
}

/// Whether the record is all that is left of a create or a delete that was abandoned.
pub(super) fn is_leftover(record: &Record) -> bool {
    record.pending.as_ref().is_some_and(|pending| {
        pending.abandoned
            && matches!(pending.request.operation, Operation::Create | Operation::Delete)
    })
}

impl Op {
    async fn create(&self) -> Result<()> {
        let built = self.build(|record| Some(&mut record.current)).await;
        if built.as_ref().is_err_and(|error| error.kind() != ErrorKind::Conflict) {
            if log_failure(&self.id, self.remove_sandbox().await).is_none() {
                return built.map_err(Error::with_outcome_unknown);
            }
            self.effects.changed.store(false, Ordering::Relaxed);
        }
        built
    }

    pub(super) async fn clear_leftover(self) -> Result<()> {
        if is_leftover(&*self.look().await?) {
            self.amend(Durability::Lease, |pending| pending.abandoned = false).await?;
            self.remove_sandbox().await?;
        }
        Ok(())
    }
}
