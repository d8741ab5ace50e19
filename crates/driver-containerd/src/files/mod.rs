//! A container's files, whether it runs or not.

#[cfg(target_os = "linux")]
mod root;
#[cfg(target_os = "linux")]
mod volumes;

use containerd_client::services::v1::Container;
use sandbox_driver_api::{ContainerId, ContainerSpec, Mount, Result, Tmpfs};
use sandbox_driver_core::backend::{Copier, User};

use crate::{ContainerdBackend, oci};

/// A container's mounts, from its OCI spec.
fn mounts_of(container: &Container) -> Result<ContainerSpec> {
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

impl ContainerdBackend {
    pub(crate) async fn copier(&self, id: &ContainerId, writes: bool) -> Result<Copier> {
        let container = self.existing(id).await?;
        let files = self.open_files(&container, writes).await?;
        Ok(Copier::new(files, mounts_of(&container)?, None))
    }

    /// Looks `USER[:GROUP]` up in a container's files.
    pub(crate) async fn user(&self, container: &Container, named: &str) -> Result<User> {
        let opened = tokio::sync::OnceCell::new();
        let copier = || async {
            let files = opened.get_or_try_init(|| self.open_files(container, false)).await?;
            Ok(Copier::new(files.clone(), mounts_of(container)?, None))
        };
        User::find(named, copier).await
    }
}

#[cfg(not(target_os = "linux"))]
impl ContainerdBackend {
    pub(crate) async fn open_files(
        &self,
        _: &Container,
        _: bool,
    ) -> Result<std::sync::Arc<dyn sandbox_driver_core::backend::Files>> {
        Err(sandbox_driver_api::Error::unsupported("a container's files, except on Linux"))
    }

    pub(crate) async fn fill_volumes(
        &self,
        container: &Container,
        _: &sandbox_driver_core::backend::ContainerConfig,
    ) -> Result<()> {
        self.open_files(container, false).await.map(drop)
    }
}
