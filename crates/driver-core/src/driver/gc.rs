//! Clearing what operations that were cut short have left behind.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{ContainerId, Leftover, Operation, Result, SandboxId};

use super::create::is_debris;
use super::engine::{Engine, if_found, in_time};
use super::lease::Op;
use crate::backend::Reservation;
use crate::labels;
use crate::model::Record;

impl Engine {
    pub(super) async fn gc(self: &Arc<Self>, dry_run: bool) -> Result<Vec<Leftover>> {
        self.verify_runtime().await?;
        let owner = (labels::OWNER, self.store.owner().as_str());
        // Listing comes first: whatever is listed was planned in a record before it was made.
        let containers = self.owned(owner).await?;
        let reservations = self.ask(self.backend.reservations(owner)).await?;
        self.store.sync().await?;
        let mut leftovers = Vec::new();
        for record in self.store.all() {
            let mut record = Record::clone(&record);
            let lapsed = self.lapsed_lease(&record).await?;
            record.revoke(lapsed.as_ref());
            let own = containers.iter().filter(|c| self.is_of(&c.labels, &record.id));
            let own: Vec<&ContainerId> = own.map(|container| &container.id).collect();
            if record.lease.is_none() {
                leftovers.extend(self.collect(&record, &own, dry_run).await?);
            }
        }
        for container in containers {
            let label = |key| container.labels.get(key).cloned().unwrap_or_default();
            let (id, name) = (SandboxId::new(label(labels::SANDBOX)), label(labels::NAME));
            // A sandbox that this store never knew is one to adopt, and no leftover.
            let known = leftovers.iter().any(|leftover| leftover.id == container.id);
            if !known && self.store.get(&id).is_err() && self.store.was_deleted(&id).await? {
                if !dry_run {
                    in_time(
                        self.config.operation_timeout,
                        self.remove_container(&id, &container.id),
                    )
                    .await?;
                }
                leftovers.push(Leftover::new(container.id, name, !dry_run));
            }
        }
        for reservation in reservations {
            let label = |key| reservation.labels.get(key).cloned().unwrap_or_default();
            let (id, name) = (SandboxId::new(label(labels::SANDBOX)), label(labels::NAME));
            if !self.is_spare(&id, &reservation).await? {
                continue;
            }
            if !dry_run {
                let cancel = self.backend.cancel_reservation(&reservation.id);
                in_time(self.config.operation_timeout, cancel).await?;
            }
            if leftovers.iter().all(|leftover| leftover.id != reservation.id) {
                leftovers.push(Leftover::new(reservation.id, name, !dry_run));
            }
        }
        if !dry_run {
            in_time(self.config.operation_timeout, self.backend.clear_drafts()).await?;
        }
        Ok(leftovers)
    }

    /// Whether a reservation that was listed before the store was read will never be used again.
    ///
    /// A create reserves, makes the container, and only then records its id. So while an operation
    /// holds the sandbox, a reservation that the record does not name may be in flight.
    async fn is_spare(&self, sandbox: &SandboxId, reservation: &Reservation) -> Result<bool> {
        if !self.is_of(&reservation.labels, sandbox) {
            return Ok(false);
        }
        let Ok(record) = self.store.get(sandbox) else {
            return self.store.was_deleted(sandbox).await;
        };
        let idle = record.lease.is_none() || self.lapsed_lease(&record).await?.is_some();
        Ok(idle && !may_use(&record, &reservation.id))
    }

    /// Clears the leftovers of one sandbox that no operation holds.
    async fn collect(
        self: &Arc<Self>,
        record: &Record,
        own: &[&ContainerId],
        dry_run: bool,
    ) -> Result<Vec<Leftover>> {
        let is_member = |record: &Record, id: &ContainerId| {
            record.members().iter().any(|m| m.container.as_ref() == Some(id))
        };
        let debris = is_debris(record);
        let mut unwanted: Vec<_> =
            own.iter().filter(|id| debris || !is_member(record, id)).collect();
        if !dry_run && (debris || record.swap().is_some() || !unwanted.is_empty()) {
            let tidy = |op: Op| async move {
                let record = op.look().await?;
                if is_debris(&record) {
                    return op.clear_debris().await;
                }
                if record.swap().is_some() {
                    op.prepare().await?;
                }
                op.sweep().await
            };
            if_found(
                self.operate_quietly(record.name(), Operation::Delete, Duration::ZERO, tidy).await,
            )?;
            let after = self.store.get(&record.id).ok();
            unwanted = own
                .iter()
                .filter(|id| after.as_ref().is_none_or(|after| !after.needs(id)))
                .collect();
        }
        Ok(unwanted
            .into_iter()
            .map(|id| Leftover::new((*id).clone(), record.name(), !dry_run))
            .collect())
    }
}

/// Whether a sandbox may yet use what is reserved for this container. A member that waits to be
/// made again needs the image of its last container, which the record no longer names.
fn may_use(record: &Record, container: &ContainerId) -> bool {
    record.needs(container) || record.members().iter().any(|member| member.container.is_none())
}
