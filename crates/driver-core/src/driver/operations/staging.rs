//! Putting a spec's mounted files, and the guest, where a new container will find them.

use std::path::{Path, PathBuf};

use sandbox_driver_api::{
    Check, ContainerId, ContainerSpec, Error, ErrorKind, File, Mount, Probe, Reader, Result, Role,
    Tmpfs,
};

use super::lease::Op;
use super::resources::{HeldVolume, keep, pack};
use crate::archive::{Entry, Kind};
use crate::backend::{ContainerConfig, FILE_VOLUME, GUEST_VOLUME};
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
    async fn fill_volume(
        &self,
        volume: &str,
        member: &Member,
        spec: &ContainerSpec,
        files: &[File],
    ) -> Result<PathBuf> {
        let parts = &self.parts;
        self.change(Durability::Intent, |record| record.file_volumes.insert(volume.to_owned()))
            .await?;
        parts.link.backend().create_volume(volume, parts.link.owner_label()).await?;
        let numbered = (0..).map(|number| Path::new(PRIVATE).join(format!("{number}")));
        let private = vec![Entry::new(PRIVATE, Kind::Folder, 0o700)];
        let archive = pack(private, numbered.zip(files.iter().cloned()).collect());
        self.unpack_in_volume(volume, member, spec, archive).await?;
        let folder = parts.link.query(parts.link.backend().volume_folder(volume)).await?;
        let gone = || Error::runtime(format!("the volume {volume} was removed as it was made"));
        Ok(folder.ok_or_else(gone)?.join(PRIVATE))
    }

    /// Has a workload's container mount a volume with the guest, if it is to have one.
    pub(super) async fn stage_guest(
        &self,
        plan: &Generation,
        member: &Member,
        spec: &mut ContainerSpec,
    ) -> Result<Option<HeldVolume>> {
        if member.role != Role::Workload || !self.parts.link.gives_guest(&plan.spec, spec) {
            return Ok(None);
        }
        let fill = async |volume: String, archive| {
            self.unpack_in_volume(&volume, member, spec, archive).await
        };
        let is_dialled = |probe: &Probe| !matches!(probe.check, Check::Exec(_));
        let has_dials = spec.readiness.iter().chain(&spec.liveness).any(is_dialled);
        let link = &self.parts.link;
        let can_dial = link.cannot_dial().is_none() && link.runs_on_host_kernel(&plan.spec);
        let is_optional = plan.spec.guest.is_none() && (!has_dials || can_dial);
        let held = match self.parts.guest_volumes.hold(&plan.spec, fill).await {
            // A proxy on the socket may forbid volumes, which a sandbox does not otherwise need.
            Err(error)
                if is_optional
                    && matches!(error.kind(), ErrorKind::Runtime | ErrorKind::PermissionDenied) =>
            {
                tracing::warn!(sandbox = plan.spec.name, %error, "the container gets no guest");
                return Ok(None);
            }
            held => held?,
        };
        spec.volumes.push(Mount::volume(held.name(), GUEST_VOLUME).read_only(true));
        Ok(Some(held))
    }

    /// A runtime writes to a volume only through a container. This one has the member's image.
    async fn unpack_in_volume(
        &self,
        volume: &str,
        member: &Member,
        spec: &ContainerSpec,
        archive: Reader,
    ) -> Result<()> {
        const TARGET: &str = "/.sandbox-files";
        let mut draft = ContainerSpec::new(&spec.image).command(["true"]);
        draft.volumes.push(Mount::volume(volume, TARGET));
        // Or the runtime would fill a volume for each.
        draft.tmpfs.extend(member.image_volumes.iter().flatten().map(|(at, _)| Tmpfs::new(at)));
        let name = Member::plan(&member.tag, "files", Role::Workload).tag;
        let mut config = ContainerConfig::new(name, draft.clone());
        config.image_id = member.origin.clone().filter(|_| member.preserved.is_none());
        let copies = &self.parts.copies;
        let fill = async move |container: &ContainerId| {
            copies
                .copier(container, draft, false, true)
                .await?
                .copy_in(TARGET, archive, false)
                .await
        };
        self.with_draft(config, fill).await
    }
}
