//! Making an image of a container's root file system.

use std::path::PathBuf;

use sandbox_driver_api::{ErrorKind, Result, SandboxId};

use super::lease::Op;
use super::parts::Parts;
use crate::backend::snapshot::{DRAFT_IMAGES, SnapshotConfig};
use crate::backend::{NAME_FILES, Reference};
use crate::driver::mounts::{is_mounted, member_spec};
use crate::driver::records::{existing_member, log_failure};
use crate::model::{Member, Record};
use crate::store::Durability;

impl Op {
    pub(super) async fn snapshot(&self, container: Option<&str>, image: Reference) -> Result<()> {
        let record = self.prepare().await?;
        let member = existing_member(&record, container)?;
        record.current.require_known()?;
        let base = member
            .pinned_image()
            .or(member.image_id.as_ref().filter(|_| member.preserved.is_none()));
        let base = base
            .cloned()
            .unwrap_or_else(|| member_spec(&self.parts.config, &record.current, member).image);
        let omit = self.private_paths(&record, member).await?;
        let config = SnapshotConfig { image, base, omit, draft_tag: self.id.to_string() };

        self.remove_draft_image().await?;
        let begin =
            |record: &mut Record| record.snapshot = record.lease.as_ref().map(|lease| lease.token);
        self.change(Durability::Intent, begin).await?;
        let saved = self.parts.link.backend().save_snapshot(member.existing()?, &config).await;
        let removed = self.remove_draft_image().await;
        // The runtime's own pause has come and gone.
        log_failure(&self.id, self.observe().await);
        saved.and(removed)
    }

    /// Where the spec's files are, and the stubs beneath what every runtime mounts.
    async fn private_paths(&self, record: &Record, member: &Member) -> Result<Vec<PathBuf>> {
        let spec = member_spec(&self.parts.config, &record.current, member);
        let copied = spec.files.iter().filter(|file| !is_mounted(&spec, file));

        let lost = member.lost.iter().filter_map(|part| part.strip_prefix("the file "));
        let copied = copied.map(|file| &*file.target).chain(lost.clone());
        let copied: Vec<PathBuf> = copied.map(Into::into).collect();
        let named = spec.files.iter().map(|file| &*file.target).chain(lost).chain(NAME_FILES);
        let mut paths: Vec<PathBuf> = named.map(Into::into).collect();
        if !copied.is_empty() {
            let (copies, is_running) = (&self.parts.copies, member.alive().is_some());
            let copier = copies.copier(member.existing()?, spec, is_running, false).await?;
            paths.extend(copier.resolve(copied).await?);
        }
        Ok(paths)
    }

    /// Removes the runtime's own commit, which has the container's secrets, if one may be there.
    pub(super) async fn remove_draft_image(&self) -> Result<()> {
        if self.check().await?.snapshot.is_none() {
            return Ok(());
        }
        self.parts.link.backend().remove_image(&format!("{DRAFT_IMAGES}:{}", self.id)).await?;
        self.change(Durability::Observation, |record| record.snapshot = None).await
    }
}

/// Removes the drafts of this store's sandboxes that no snapshot is using. A daemon goes on with a
/// commit whose caller was killed, so one may come after the next operation has looked for it.
pub(super) async fn remove_abandoned_drafts(parts: &Parts) -> Result<()> {
    let images = match parts.link.backend().list_images().await {
        Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(()),
        listed => listed?,
    };
    let store = parts.records.store();
    store.sync().await?;
    for name in images.iter().flat_map(|image| &image.names) {
        let Some(id) = name.strip_prefix(DRAFT_IMAGES).and_then(|tag| tag.strip_prefix(':')) else {
            continue;
        };
        let is_abandoned = match store.get(&SandboxId::new(id)) {
            Ok(record) => {
                !record.is_saving_snapshot() || parts.records.lapsed_lease(&record).await?.is_some()
            }
            Err(_) => store.was_deleted(&SandboxId::new(id)).await?,
        };
        if is_abandoned {
            parts.link.backend().remove_image(name).await?;
        }
    }
    Ok(())
}
