//! Exact removal: by full id and labels, with each step confirmed by looking again.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use sandbox_driver_api::{
    AnchorSpec, ContainerId, Deleted, Desired, Error, ErrorKind, Operation, Request, Result,
    SandboxId,
};

use super::create::volumes_of;
use super::engine::{Engine, if_found, log_failure};
use super::lease::Op;
use crate::backend::{Labels, Listed};
use crate::labels;
use crate::model::{Pending, Record};
use crate::store::Durability;

const REMOVAL_POLL: Duration = Duration::from_millis(50);

/// Those of a sandbox that could never start hold nothing of its own making.
fn removes_image_volumes(record: &Record, asked: bool) -> bool {
    asked || record.run == 0 && record.start_failure.is_some()
}

impl Engine {
    pub(super) async fn delete(
        self: &Arc<Self>,
        name: &str,
        grace: Option<Duration>,
        volumes: bool,
    ) -> Result<Option<Deleted>> {
        let delete = move |op: Op| async move { op.delete(grace, volumes).await };
        let deleted = if_found(self.find(name).await)?;
        let id = if_found(
            self.operate_quietly(name, Operation::Delete, grace.unwrap_or_default(), delete).await,
        )?;
        let Some(id) = id else { return Ok(None) };
        let kept =
            deleted.filter(|record| record.id == id && !removes_image_volumes(record, volumes));
        let mut deleted = Deleted::new(name, id);
        deleted.kept_volumes.extend(kept.iter().flat_map(|record| record.image_volumes.clone()));
        Ok(Some(deleted))
    }

    pub(super) fn is_of(&self, labels: &Labels, sandbox: &SandboxId) -> bool {
        let is = |key, value: &str| labels.get(key).is_some_and(|has| has == value);
        is(labels::OWNER, self.store.owner().as_str()) && is(labels::SANDBOX, sandbox.as_str())
    }

    /// Removes a container if it is this sandbox's, and waits until the runtime says it is absent.
    pub(super) async fn remove_container(
        &self,
        sandbox: &SandboxId,
        container: &ContainerId,
    ) -> Result<()> {
        let (mut removed, mut tag) = (false, None);
        loop {
            match self.query(self.backend.inspect(container)).await? {
                Some(found) if !self.is_of(&found.labels, sandbox) => return Ok(()),
                None if removed => break,
                Some(_) if removed => tokio::time::sleep(REMOVAL_POLL).await,
                // Even for an absent one, the backend may have files of its own to clear.
                found => tag = found.and_then(|mut found| found.labels.remove(labels::TAG)),
            }
            self.backend.remove(container).await?;
            removed = true;
        }
        // A second create under one tag leaves a twin that shares its files with the member.
        let in_use =
            |tag: &String| self.store.get(sandbox).is_ok_and(|record| record.tagged(tag).is_some());
        match tag.filter(|tag| !in_use(tag)) {
            Some(tag) => self.remove_files(sandbox, Some(&tag)).await,
            None => Ok(()),
        }
    }

    /// This owner's containers, workloads before anchors: the order in which they can be removed.
    pub(super) async fn owned(&self, label: (&str, &str)) -> Result<Vec<Listed>> {
        let mut listed = self.query(self.backend.list(label)).await?;
        listed.retain(|c| {
            c.labels.get(labels::OWNER).is_some_and(|o| o == self.store.owner().as_str())
        });
        listed.sort_by_key(|c| {
            c.labels.get(labels::MEMBER).is_some_and(|name| name == AnchorSpec::NAME)
        });
        Ok(listed)
    }

    /// Removes those of a sandbox's containers that `unwanted` picks.
    pub(super) async fn remove_containers(
        &self,
        id: &SandboxId,
        unwanted: impl Fn(&ContainerId) -> bool,
    ) -> Result<()> {
        for container in self.owned((labels::SANDBOX, id.as_str())).await? {
            if unwanted(&container.id) {
                self.remove_container(id, &container.id).await?;
            }
        }
        Ok(())
    }

    /// Removes the volumes that this owner made and that nothing mounts but `sandbox`, or if that
    /// `stays`, nothing but the spec that it is not keeping.
    async fn remove_volumes(
        &self,
        volumes: &[String],
        sandbox: &SandboxId,
        stays: bool,
    ) -> Result<()> {
        for volume in volumes {
            let mounts = |record: &Arc<Record>| {
                let other = record.swap().map(|swap| &swap.other).filter(|_| record.id != *sandbox);
                let mut specs =
                    [Some(&record.current), other].into_iter().flatten().map(|g| &g.spec);
                (stays || record.id != *sandbox)
                    && specs.any(|spec| volumes_of(spec).contains(volume.as_str()))
            };
            let found = self.query(self.backend.inspect_volume(volume)).await?;
            let owner = found.as_ref().and_then(|labels| labels.get(labels::OWNER));
            self.store.sync().await?;
            // A volume that a runtime made for release 0.1 has no label.
            let is_images = self.store.get(sandbox).is_ok_and(|r| r.image_volumes.contains(volume));
            if (is_images || owner.is_some_and(|o| o == self.store.owner().as_str()))
                && !self.store.all().iter().any(mounts)
            {
                match self.backend.remove_volume(volume).await {
                    Err(error) if error.kind() == ErrorKind::Conflict => {
                        tracing::info!(
                            volume,
                            "the volume is kept, since another container uses it"
                        );
                    }
                    removed => removed?,
                }
            }
        }
        Ok(())
    }
}

impl Op {
    async fn delete(&self, grace: Option<Duration>, volumes: bool) -> Result<()> {
        self.look().await?;
        self.change(Durability::Intent, |record| {
            let earlier = record.pending.take();
            let mut pending = Pending::new(Request::new(Operation::Delete), grace, record.run);
            pending.volumes = earlier
                .map(|earlier| earlier.volumes)
                .filter(|_| volumes || record.run == 0)
                .unwrap_or_default();
            if removes_image_volumes(record, volumes) {
                pending.volumes.extend(record.image_volumes.clone());
            }
            if volumes {
                pending
                    .volumes
                    .extend(volumes_of(&record.current.spec).into_iter().map(String::from));
            }
            (record.desired, record.pending) = (Desired::Stopped, Some(pending));
        })
        .await?;
        self.remove_sandbox().await
    }

    /// Ends the sandbox, and removes its containers, the pending operation's volumes and its record.
    pub(super) async fn remove_sandbox(&self) -> Result<()> {
        let removed = self.remove_all().await;
        if let Some(error) = removed.as_ref().err().filter(|error| !error.is_retryable()) {
            let why = format!("it could not be removed, and keeps its name: {error}");
            let noted =
                self.amend(Durability::Observation, |p| p.removal_failure = Some(why.clone()));
            log_failure(&self.id, noted.await);
        }
        removed
    }

    async fn remove_all(&self) -> Result<()> {
        let record = self.check().await?;
        let grace = record.pending.as_ref().map_or(super::AT_ONCE, |pending| pending.grace);
        self.halt(&Request::new(Operation::Delete), grace).await?;
        // A removal that fails may have taken some of a container's files.
        self.effects.changed.store(true, Ordering::Relaxed);
        let (workloads, anchor) = (record.current.workloads(), record.current.anchor());
        let anchors: Vec<_> = anchor.iter().flat_map(|anchor| &anchor.container).collect();
        for container in workloads.flat_map(|member| &member.container) {
            self.engine.remove_container(&self.id, container).await?;
        }
        self.engine.remove_containers(&self.id, |container| !anchors.contains(&container)).await?;
        for container in anchors {
            self.engine.remove_container(&self.id, container).await?;
        }
        let volumes: Vec<_> =
            self.check().await?.pending.iter().flat_map(|p| p.volumes.clone()).collect();
        self.engine.remove_volumes(&volumes, &self.id, false).await?;
        self.remove_file_volumes(true).await?;
        self.engine.remove_files(&self.id, None).await?;
        if !self.engine.store.remove(&self.id, self.token).await? {
            return Err(self.lost(record.name()));
        }
        self.effects.removed.store(true, Ordering::Relaxed);
        self.engine.prune_holds(&self.id, None);
        Ok(())
    }

    /// Sweeps, and removes these volumes. What the runtime refuses to remove is left for `gc`,
    /// since it must not keep the sandbox from running or stopping.
    pub(super) async fn tidy(&self, volumes: &[String]) -> Result<()> {
        let tidied = async {
            self.sweep().await?;
            self.engine.remove_volumes(volumes, &self.id, true).await?;
            if !self.check().await?.image_volumes.is_empty() && !volumes.is_empty() {
                let forget =
                    |record: &mut Record| record.image_volumes.retain(|v| !volumes.contains(v));
                self.change(Durability::Lease, forget).await?;
            }
            Ok::<_, Error>(())
        };
        match tidied.await {
            Err(error) if error.kind() == ErrorKind::Runtime => {
                tracing::warn!(%error, "a leftover could not be removed");
                Ok(())
            }
            tidied => tidied,
        }
    }

    /// Removes the sandbox's containers that it no longer needs.
    pub(super) async fn sweep(&self) -> Result<()> {
        for container in self.engine.owned((labels::SANDBOX, self.id.as_str())).await? {
            // Only the lease's holder makes containers, so one that is not needed now never will be.
            if !self.check().await?.needs(&container.id) {
                self.engine.remove_container(&self.id, &container.id).await?;
            }
        }
        self.remove_file_volumes(false).await
    }
}
