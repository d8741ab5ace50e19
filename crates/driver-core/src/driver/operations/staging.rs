//! Putting a spec's mounted files where its new container will find them.

use std::path::{Path, PathBuf};

use sandbox_driver_api::{
    ContainerId, ContainerSpec, Error, ErrorKind, File, Mount, Result, Role, Tmpfs,
};

use super::lease::Op;
use super::resources::{keep, pack};
use crate::archive::{Entry, Kind};
use crate::backend::{ContainerConfig, FILE_VOLUME};
use crate::driver::mounts::{is_mounted, mount_of};
use crate::model::{Generation, Member};
use crate::store::Durability;

/// The folder in a volume of files. Only root may enter it, so it is no second way to them.
const PRIVATE: &str = "files";

impl Op {
    /// Takes the files out of a container's spec. Those to be mounted become bind mounts. It
    /// returns the others, and the volume that holds the mounted ones if they are in one.
    pub(super) async fn stage_files(
        &self,
        plan: &Generation,
        member: &Member,
        spec: &mut ContainerSpec,
    ) -> Result<(Vec<File>, Option<String>)> {
        let files = std::mem::take(&mut spec.files);
        let (mounted, copied): (Vec<_>, _) =
            files.into_iter().partition(|file| is_mounted(spec, file));
        if mounted.is_empty() {
            return Ok((copied, None));
        }
        let volume = self.file_volume(&plan.spec, member);
        let in_volume =
            match self.parts.link.query(self.parts.link.backend().volume_folder(&volume)).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => None,
                Err(error) => return Err(error),
                Ok(_) => Some(self.fill_volume(&volume, member, spec, &mounted).await?),
            };
        for (number, file) in mounted.into_iter().enumerate() {
            let name = number.to_string();
            let path = match &in_volume {
                Some(folder) => folder.join(name),
                None => {
                    let folder = self.parts.files.folder(&self.id).join(&member.tag);
                    keep(folder.join(name), file.clone()).await?
                }
            };
            spec.volumes.push(mount_of(&file, path, plan.container_spec(member)));
        }
        let volume = in_volume.map(|_| volume);
        spec.volumes
            .extend(volume.iter().map(|name| Mount::volume(name, FILE_VOLUME).read_only(true)));
        Ok((copied, volume))
    }

    /// Puts files in a volume under their numbers, and gives their folder on the runtime's host.
    /// A runtime writes to a volume only through a container.
    async fn fill_volume(
        &self,
        volume: &str,
        member: &Member,
        spec: &ContainerSpec,
        files: &[File],
    ) -> Result<PathBuf> {
        const TARGET: &str = "/.sandbox-files";
        let parts = &self.parts;
        self.change(Durability::Intent, |record| record.file_volumes.insert(volume.to_owned()))
            .await?;
        parts.link.backend().create_volume(volume, parts.link.owner_label()).await?;
        let mut draft = ContainerSpec::new(&spec.image).command(["true"]);
        draft.volumes.push(Mount::volume(volume, TARGET));
        // Or the runtime would fill a volume for each.
        draft.tmpfs.extend(member.image_volumes.iter().flatten().map(|(at, _)| Tmpfs::new(at)));
        let name = Member::plan(&member.tag, "files", Role::Workload).tag;
        let mut config = ContainerConfig::new(name, draft.clone());
        config.image_id = member.origin.clone().filter(|_| member.preserved.is_none());

        let numbered = (0..).map(|number| Path::new(PRIVATE).join(format!("{number}")));
        let private = vec![Entry::new(PRIVATE, Kind::Folder, 0o700)];
        let archive = pack(private, numbered.zip(files.iter().cloned()).collect());
        let fill = async move |container: &ContainerId| {
            parts
                .copies
                .copier(container, draft, false, true)
                .await?
                .copy_in(TARGET, archive, false)
                .await
        };
        self.with_draft(config, fill).await?;
        let folder = parts.link.query(parts.link.backend().volume_folder(volume)).await?;
        let gone = || Error::runtime(format!("the volume {volume} was removed as it was made"));
        Ok(folder.ok_or_else(gone)?.join(PRIVATE))
    }
}
