//! What a member's container runs and mounts, beyond what its spec names.

use std::path::{Path, PathBuf};

use sandbox_driver_api::{ContainerSpec, File, Mount};

use crate::DriverConfig;
use crate::backend::NAME_FILES;
use crate::model::{Generation, ImageVolumes, Member};

/// What a member runs, with its image's volumes. An anchor has only an image.
pub(super) fn member_spec(
    config: &DriverConfig,
    plan: &Generation,
    member: &Member,
) -> ContainerSpec {
    let spec = plan.container_spec(member).cloned().unwrap_or_else(|| {
        let image = plan.image_of(member).unwrap_or(&config.anchor_image);
        ContainerSpec::new(image).name(&member.name)
    });
    with_image_volumes(spec, member.image_volumes.as_ref())
}

pub(super) fn with_image_volumes(
    spec: ContainerSpec,
    volumes: Option<&ImageVolumes>,
) -> ContainerSpec {
    let mounts = volumes.into_iter().flatten().map(|(target, name)| Mount::volume(name, target));
    mounts.fold(spec, ContainerSpec::volume)
}

pub(super) fn is_mounted(spec: &ContainerSpec, file: &File) -> bool {
    let mounts = spec.volumes.iter().map(|mount| &*mount.target);
    let mut covers = mounts.chain(spec.tmpfs.iter().map(|tmpfs| &*tmpfs.target));
    let covered = |mount| Path::new(&file.target).starts_with(mount);
    spec.read_only || covers.any(covered) || covered("/dev") || NAME_FILES.into_iter().any(covered)
}

pub(super) fn mounted(spec: &ContainerSpec) -> impl Iterator<Item = &File> {
    spec.files.iter().filter(|file| is_mounted(spec, file))
}

/// It is read-only if the container's `own` spec, without the image's volumes, would mount it too.
pub(super) fn mount_of(file: &File, source: PathBuf, own: Option<&ContainerSpec>) -> Mount {
    Mount::bind(source, &file.target).read_only(own.is_none_or(|own| is_mounted(own, file)))
}

/// The spec with a mount for each mounted file, whose source is of no concern to a copy.
pub(super) fn with_mounted_files(
    mut spec: ContainerSpec,
    own: Option<&ContainerSpec>,
) -> ContainerSpec {
    let mounts = mounted(&spec).map(|file| mount_of(file, "/".into(), own));
    spec.volumes.extend(mounts.collect::<Vec<_>>());
    spec
}
