//! Filling empty volumes from an image, as Docker and Podman do.

use containerd_client::services::v1::Container;
use sandbox_driver_api::{ErrorKind, Result};
use sandbox_driver_core::backend::{ContainerConfig, User};

use crate::ContainerdBackend;
use crate::data::file_error;
use crate::settings::Settings;

impl ContainerdBackend {
    /// The container has just been made, so its files are still the image's.
    pub(crate) async fn fill_volumes(
        &self,
        container: &Container,
        config: &ContainerConfig,
    ) -> Result<()> {
        for (name, target) in config.volumes_to_fill() {
            let volume = self.data().await?.volume(name);
            if !volume.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
                continue;
            }
            let image = self.stored_files(container, false).await?;
            match image.export(target.as_ref(), volume.clone()).await {
                Err(error) if error.kind() == ErrorKind::PathNotFound => {}
                filled => {
                    filled?;
                    continue;
                }
            }
            // A user that the image lacks is the start's to report.
            let User { uid, gid, .. } =
                match self.user(container, &Settings::of(container)?.user).await {
                    Err(error) if error.kind() == ErrorKind::StartFailed => continue,
                    found => found?,
                };
            if uid != 0 {
                let given = std::os::unix::fs::chown(&volume, Some(uid), Some(gid));
                given.map_err(|error| file_error(&volume, &error))?;
            }
        }
        Ok(())
    }
}
