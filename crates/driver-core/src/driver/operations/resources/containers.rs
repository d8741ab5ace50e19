//! Making and removing single containers: by full id and labels, with each step confirmed.

use std::sync::Arc;

use sandbox_driver_api::{AnchorSpec, ContainerId, Error, ErrorKind, Leftover, Result, SandboxId};

use super::files::PlacedFiles;
use crate::backend::{ContainerConfig, Label, Labels, Listed};
use crate::driver::link::Link;
use crate::driver::records::Records;
use crate::model::Record;
use crate::model::deadlines::PROGRESS_POLL;
use crate::timeout::in_time;
use crate::{DriverConfig, labels};

/// This owner's containers.
#[derive(Clone)]
pub(crate) struct Containers {
    link: Arc<Link>,
    records: Records,
    files: PlacedFiles,
    config: Arc<DriverConfig>,
}

impl Containers {
    pub(crate) fn new(
        link: Arc<Link>,
        records: Records,
        files: PlacedFiles,
        config: Arc<DriverConfig>,
    ) -> Self {
        Self { link, records, files, config }
    }

    /// Makes a container, and gives its id and its image's. It has the image that the config pins,
    /// or it is removed again: a backend that is older than the field goes by the name.
    pub(crate) async fn create_pinned(
        &self,
        config: &ContainerConfig,
    ) -> Result<(ContainerId, Option<String>)> {
        let Some(pinned) = &config.image_id else {
            let container = self.link.backend().create(config).await?;
            // If the runtime does not say now, the next observation finds the image.
            let made =
                self.link.query(self.link.backend().inspect(&container)).await.ok().flatten();
            return Ok((container, made.and_then(|made| made.image_id)));
        };
        let name = &config.spec.image;
        let missing = |why: &str| {
            let message = format!(
                "it was made from the image {pinned}, {why}: load that image again, or replace the sandbox to use what {name} is now"
            );
            Error::new(ErrorKind::ImageNotFound, message)
        };
        let container =
            self.link.backend().create(config).await.map_err(|error| match error.kind() {
                ErrorKind::ImageNotFound => missing("which the runtime no longer has"),
                _ => error,
            })?;
        let made = self.link.query(self.link.backend().inspect(&container)).await?;
        if made.is_some_and(|made| made.image_id.as_ref() != Some(pinned)) {
            self.link.backend().remove(&container).await?;
            return Err(missing("and the runtime gives another"));
        }
        Ok((container, Some(pinned.clone())))
    }

    pub(crate) fn is_of(&self, labels: &Labels, sandbox: &SandboxId) -> bool {
        let is = |key, value: &str| labels.get(key).is_some_and(|has| has == value);
        is(labels::OWNER, self.link.owner().as_str()) && is(labels::SANDBOX, sandbox.as_str())
    }

    /// Removes a container if it is this sandbox's, and waits until the runtime says it is absent.
    pub(crate) async fn remove(&self, sandbox: &SandboxId, container: &ContainerId) -> Result<()> {
        let (mut removed, mut tag) = (false, None);
        loop {
            match self.link.query(self.link.backend().inspect(container)).await? {
                Some(found) if !self.is_of(&found.labels, sandbox) => return Ok(()),
                None if removed => break,
                Some(_) if removed => tokio::time::sleep(PROGRESS_POLL).await,
                // Even for an absent one, the backend may have files of its own to clear.
                found => tag = found.and_then(|mut found| found.labels.remove(labels::TAG)),
            }
            self.link.backend().remove(container).await?;
            removed = true;
        }
        // A second create under one tag leaves a twin that shares its files with the member.
        let in_use = |tag: &String| {
            self.records.store().get(sandbox).is_ok_and(|record| record.tagged(tag).is_some())
        };
        match tag.filter(|tag| !in_use(tag)) {
            Some(tag) => self.files.remove(sandbox, Some(&tag)).await,
            None => Ok(()),
        }
    }

    /// This owner's containers, workloads before anchors: the order in which they can be removed.
    pub(crate) async fn owned(&self, label: (&str, &str)) -> Result<Vec<Listed>> {
        let mut listed = self.link.query(self.link.backend().list(label)).await?;
        listed.retain(|c| {
            c.labels.get(labels::OWNER).is_some_and(|o| o == self.link.owner().as_str())
        });
        listed.sort_by_key(|c| {
            c.labels.get(labels::MEMBER).is_some_and(|name| name == AnchorSpec::NAME)
        });
        Ok(listed)
    }

    /// Removes those of a sandbox's containers that `unwanted` picks.
    pub(crate) async fn remove_all(
        &self,
        id: &SandboxId,
        unwanted: impl Fn(&ContainerId) -> bool,
    ) -> Result<()> {
        for container in self.owned((labels::SANDBOX, id.as_str())).await? {
            if unwanted(&container.id) {
                self.remove(id, &container.id).await?;
            }
        }
        Ok(())
    }

    /// Cancels this owner's reservations with this label that no sandbox will use again.
    pub(crate) async fn cancel_spare_reservations(
        &self,
        label: Label<'_>,
        dry_run: bool,
    ) -> Result<Vec<Leftover>> {
        let reservations = self.link.query(self.link.backend().reservations(label)).await?;
        if !reservations.is_empty() {
            self.records.store().sync().await?;
        }
        let mut spare = Vec::new();
        for reservation in reservations {
            let label = |key| reservation.labels.get(key).cloned().unwrap_or_default();
            let (sandbox, name) = (SandboxId::new(label(labels::SANDBOX)), label(labels::NAME));
            let is_spare = match self.records.store().get(&sandbox) {
                Ok(record) => {
                    let idle = record.lease == self.records.lapsed_lease(&record).await?;
                    idle && !may_use(&record, &reservation.id)
                }
                Err(_) => self.records.store().was_deleted(&sandbox).await?,
            };
            if is_spare && self.is_of(&reservation.labels, &sandbox) {
                if !dry_run {
                    let cancel = self.link.backend().cancel_reservation(&reservation.id);
                    in_time(self.config.operation_timeout, cancel).await?;
                }
                spare.push(Leftover::new(reservation.id, name, !dry_run));
            }
        }
        Ok(spare)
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
