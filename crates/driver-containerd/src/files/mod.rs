//! A container's files, whether it runs or not.

mod mounts;
#[cfg(target_os = "linux")]
mod root;
#[cfg(target_os = "linux")]
mod volumes;

use containerd_client::services::v1::Container;
use sandbox_driver_api::{ContainerId, Result};
use sandbox_driver_core::copy::{Copier, User};

use self::mounts::mounts_of;
use crate::ContainerdBackend;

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
