//! Clearing what operations that were cut short have left behind.

use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{ContainerId, Leftover, Operation, Result, SandboxId};

use super::create::is_leftover;
use super::engine::{Engine, if_found};
use super::lease::Op;
use crate::backend::Label;
use crate::labels;
use crate::model::Record;
use crate::timeout::in_time;

impl Engine {
    pub(super) async fn gc(self: &Arc<Self>, dry_run: bool) -> Result<Vec<Leftover>> {
        self.verify_runtime().await?;
        let owner = (labels::OWNER, self.store.owner().as_str());
        // Listing comes first: whatever is listed was planned in a record before it was made.
        let containers = self.owned(owner).await?;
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
        for spare in self.cancel_spare_reservations(owner, dry_run).await? {
            if leftovers.iter().all(|leftover| leftover.id != spare.id) {
                leftovers.push(spare);
            }
        }
        if !dry_run {
            in_time(self.config.operation_timeout, self.backend.clear_drafts()).await?;
        }
        Ok(leftovers)
    }

    /// Cancels this owner's reservations with this label that no sandbox will use again.
    pub(super) async fn cancel_spare_reservations(
        &self,
        label: Label<'_>,
        dry_run: bool,
    ) -> Result<Vec<Leftover>> {
        let reservations = self.query(self.backend.reservations(label)).await?;
        if !reservations.is_empty() {
            self.store.sync().await?;
        }
        let mut spare = Vec::new();
        for reservation in reservations {
            let label = |key| reservation.labels.get(key).cloned().unwrap_or_default();
            let (sandbox, name) = (SandboxId::new(label(labels::SANDBOX)), label(labels::NAME));
            let is_spare = match self.store.get(&sandbox) {
                Ok(record) => {
                    let idle = record.lease == self.lapsed_lease(&record).await?;
                    idle && !may_use(&record, &reservation.id)
                }
                Err(_) => self.store.was_deleted(&sandbox).await?,
            };
            if is_spare && self.is_of(&reservation.labels, &sandbox) {
                if !dry_run {
                    let cancel = self.backend.cancel_reservation(&reservation.id);
                    in_time(self.config.operation_timeout, cancel).await?;
                }
                spare.push(Leftover::new(reservation.id, name, !dry_run));
            }
        }
        Ok(spare)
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
        let leftover = is_leftover(record);
        let mut unwanted: Vec<_> =
            own.iter().filter(|id| leftover || !is_member(record, id)).collect();
        if !dry_run && (leftover || record.swap().is_some() || !unwanted.is_empty()) {
            let tidy = |op: Op| async move {
                let record = op.look().await?;
                if is_leftover(&record) {
                    return op.clear_leftover().await;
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

/// Whether a sandbox that no operation holds may yet use a reservation that was listed before its
/// record was read.
///
/// An operation records a member or a replacement, reserves, makes the container, and only then
/// records its id. Until then, a reservation that the record does not name may be in flight, or hold
/// the image of the member's last container. The live test `gc_spares_a_create_in_flight` plays this.
fn may_use(record: &Record, container: &ContainerId) -> bool {
    let is_building = record.members().iter().any(|member| member.container.is_none());
    is_building || record.swap().is_some() || record.needs(container)
}
