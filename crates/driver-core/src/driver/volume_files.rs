//! The files that a spec places in its images' volumes.
//!
//! They are copied, so that a workload can treat them like any other. But such a volume outlasts a
//! container, and in a replace two containers have it. So a file gets its content only when its
//! container's turn has come, and loses it afterwards, since it may be a secret.

use std::path::Path;

use sandbox_driver_api::{ContainerId, ContainerSpec, File, Result, Role};

use super::lease::Op;
use super::placed::is_mounted;
use super::volumes::with_image_volumes;
use crate::backend::ContainerConfig;
use crate::model::{Generation, ImageVolumes, Member};

pub(super) fn is_in(volumes: Option<&ImageVolumes>, file: &File) -> bool {
    volumes.into_iter().flatten().any(|(target, _)| Path::new(&file.target).starts_with(target))
}

/// The volumes that a member's files may be in. The record has none for a container of release
/// 0.1, whose data is then in those of its counterpart.
fn volumes_of(member: &Member, other: &Generation) -> ImageVolumes {
    let counterparts = || other.member(&member.name)?.image_volumes.clone();
    member.image_volumes.clone().or_else(counterparts).unwrap_or_default()
}

/// Nothing that a workload has done to its files may keep a sandbox from going back, or away.
pub(super) fn unless_hopeless(written: Result<()>) -> Result<()> {
    match written {
        Err(error) if !error.is_retryable() => {
            tracing::warn!(%error, "the spec's files in an image's volume stay as they are");
            Ok(())
        }
        written => written,
    }
}

impl Op {
    /// Empties the files of one generation, and writes those of the other. Neither may be alive.
    pub(super) async fn hand_over_files(&self, from: &Generation, to: &Generation) -> Result<()> {
        for member in from.workloads() {
            self.empty_files(from, member, volumes_of(member, to)).await?;
        }
        for member in to.workloads() {
            self.write_files(to, member, volumes_of(member, from), File::clone).await?;
        }
        Ok(())
    }

    /// Empties the files in those volumes that are to outlast the sandbox.
    pub(super) async fn empty_kept_files(&self, plan: &Generation, going: &[String]) -> Result<()> {
        for member in plan.workloads() {
            let mut kept = member.image_volumes.clone().unwrap_or_default();
            kept.retain(|_, name| !going.contains(name));
            self.empty_files(plan, member, kept).await?;
        }
        Ok(())
    }

    /// No runtime has a call that removes a file.
    async fn empty_files(
        &self,
        plan: &Generation,
        member: &Member,
        volumes: ImageVolumes,
    ) -> Result<()> {
        let emptied = |file: &File| {
            let mut file = file.clone();
            file.content = None;
            file
        };
        unless_hopeless(self.write_files(plan, member, volumes, emptied).await)
    }

    /// Writes through a draft, since the member's own container may be gone.
    async fn write_files(
        &self,
        plan: &Generation,
        member: &Member,
        volumes: ImageVolumes,
        shape: impl Fn(&File) -> File,
    ) -> Result<()> {
        let (engine, Some(spec)) = (&self.engine, plan.container_spec(member)) else {
            return Ok(());
        };
        let is_held = |file: &&File| !is_mounted(spec, file) && is_in(Some(&volumes), file);
        let files: Vec<_> = spec.files.iter().filter(is_held).map(shape).collect();
        if files.is_empty() {
            return Ok(());
        }
        for name in volumes.values() {
            engine.create_volume(name).await?;
        }
        // A volume that is still empty goes to the draft's user.
        let mut draft = ContainerSpec::new(&spec.image).command(["true"]);
        draft.user.clone_from(&spec.user);
        let draft = with_image_volumes(draft, Some(&volumes));
        let name = Member::plan(&member.tag, "files", Role::Workload).tag;
        let mut config = ContainerConfig::new(name, draft.clone());
        config.image_id = member.pinned_image().cloned();
        let place = async move |id: &ContainerId| engine.place_files(id, &draft, files).await;
        self.with_draft(config, place).await
    }
}
