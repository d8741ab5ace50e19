//! The mounts that a copy has to know of.

use containerd_client::services::v1::Container;
use sandbox_driver_api::{ContainerSpec, Mount, Result, Tmpfs};

use crate::oci;

/// A container's mounts, from its OCI spec.
pub(super) fn mounts_of(container: &Container) -> Result<ContainerSpec> {
    let (stored, mut spec) = (oci::decode(container)?, ContainerSpec::new(&container.image));
    spec.read_only = stored.root().as_ref().and_then(|root| root.readonly()) == Some(true);
    for mount in stored.mounts().iter().flatten() {
        let target = mount.destination().to_string_lossy();
        let read_only = mount.options().iter().flatten().any(|option| option == "ro");
        match (mount.typ().as_deref(), mount.source()) {
            (Some("bind"), Some(source)) if source.exists() => {
                spec.volumes.push(Mount::bind(source, target).read_only(read_only));
            }
            (Some("tmpfs"), _) if target != "/dev" => spec.tmpfs.push(Tmpfs::new(target)),
            _ => {}
        }
    }
    Ok(spec)
}
