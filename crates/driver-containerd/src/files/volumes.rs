//! Filling empty volumes from an image, as Docker and Podman do.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use containerd_client::services::v1::Container;
use sandbox_driver_api::{ErrorKind, Result};
use sandbox_driver_core::archive::on_thread;
use sandbox_driver_core::backend::ContainerConfig;
use sandbox_driver_core::copy::User;

use crate::ContainerdBackend;
use crate::data::file_error;
use crate::settings::Settings;

/// A file beside a volume's folder while that is being filled.
const FILLING: &str = "filling";

/// Waits for whoever is filling a volume, and clears what a fill that was cut short has left. Gives
/// the lock if the volume is then empty.
fn claim(volume: &Path) -> io::Result<Option<File>> {
    let (lock, mark) = (File::open(volume)?, volume.with_file_name(FILLING));
    lock.lock()?;
    for entry in volume.read_dir()?.filter(|_| mark.exists()) {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())
        } else {
            fs::remove_file(entry.path())
        }?;
    }
    if volume.read_dir()?.next().is_some() {
        return Ok(None);
    }
    File::create(mark).map(|_| Some(lock))
}

impl ContainerdBackend {
    /// The container has just been made, so its files are still the image's.
    pub(crate) async fn fill_volumes(
        &self,
        container: &Container,
        config: &ContainerConfig,
    ) -> Result<()> {
        for (name, target) in config.volumes_to_fill() {
            let volume = self.data().await?.volume(name);
            let folder = volume.clone();
            let claimed =
                on_thread(move || claim(&folder).map_err(|error| file_error(&folder, &error)));
            let Some(_lock) = claimed.await? else { continue };
            let image = self.stored_files(container, false).await?;
            match image.export(target.as_ref(), volume.clone()).await {
                Err(error) if error.kind() == ErrorKind::PathNotFound => {
                    self.give_to_user(container, &volume).await?
                }
                filled => filled?,
            }
            fs::remove_file(volume.with_file_name(FILLING))
                .map_err(|error| file_error(&volume, &error))?;
        }
        Ok(())
    }

    async fn give_to_user(&self, container: &Container, volume: &Path) -> Result<()> {
        let named = Settings::of(container)?.user;
        if named.is_empty() {
            return Ok(());
        }
        let User { uid, gid, .. } = match self.user(container, &named).await {
            // A user that the image lacks is the start's to report.
            Err(error) if error.kind() == ErrorKind::StartFailed => return Ok(()),
            found => found?,
        };
        std::os::unix::fs::chown(volume, Some(uid), Some(gid))
            .map_err(|error| file_error(volume, &error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fill_that_was_cut_short_is_begun_again_and_a_finished_one_is_kept() {
        let home = tempfile::tempdir().unwrap();
        let volume = home.path().join("data");
        fs::create_dir(&volume).unwrap();
        for _ in 0..2 {
            assert!(claim(&volume).unwrap().is_some());
            fs::create_dir(volume.join("half")).unwrap();
        }
        fs::remove_file(home.path().join(FILLING)).unwrap();
        assert!(claim(&volume).unwrap().is_none() && volume.join("half").exists());
    }
}
