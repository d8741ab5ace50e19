//! Filling empty volumes from an image.
//!
//! Docker does that as it makes a container, but loses the times of folders, and gives a volume to
//! root where the image has nothing. So one draft container shows the image's own files, another has
//! Docker fill the volumes, and the folders are then described again from the first.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sandbox_driver_api::{ContainerId, ContainerSpec, Error, ErrorKind, ImageInfo, Reader, Result};
use sandbox_driver_core::archive::{self, Entries, Entry, Kind};
use sandbox_driver_core::backend::{self, Backend, ContainerConfig, Node};
use sandbox_driver_core::copy::{Copier, User};
use serde_json::{Value, json};

use crate::DockerBackend;
use crate::drafts::volume_mount;
use crate::files::DockerFiles;

/// Where the first draft has the volumes, to see which are empty.
const ASIDE: &str = "/.sandbox-volumes";

impl DockerBackend {
    /// Does `work` on a draft with these mounts. A tmpfs keeps Docker from making a volume for each
    /// other `VOLUME` of the image, and hides nothing from a copy.
    async fn with_draft(
        &self,
        (config, image): (&ContainerConfig, &ImageInfo),
        mounts: Vec<Value>,
        work: impl AsyncFnOnce(&ContainerId) -> Result<()>,
    ) -> Result<()> {
        let is_mounted = |at: &&String| {
            mounts.iter().any(|m| m["Target"].as_str().map(Path::new) == Some(at.as_ref()))
        };
        let others: Value =
            image.volumes.iter().filter(|at| !is_mounted(at)).map(|at| (at, "")).collect();
        let host = json!({"Mounts": mounts, "Tmpfs": others});
        let draft = self.create_draft(config.image(), &config.labels, host).await?;
        work(&draft).await.and(self.remove(&draft).await)
    }

    pub(crate) async fn fill_volumes(&self, config: &ContainerConfig) -> Result<()> {
        let volumes: Vec<_> = config.volumes_to_fill().collect();
        if volumes.is_empty() {
            return Ok(());
        }
        let image = self.describe_image(config.image()).await?;
        let image = image.ok_or_else(|| backend::image_not_found(config.image()))?;
        let aside = |number: usize| format!("{ASIDE}/{number}");
        let mounts =
            volumes.iter().enumerate().map(|(n, (name, _))| volume_mount(name, &aside(n), false));
        let mounts = mounts.collect();
        let fill = async |source: &ContainerId| {
            let mut empty = Vec::new();
            for (number, volume) in volumes.iter().enumerate() {
                if is_empty(self.api().copy_out(source, aside(number)).await?).await? {
                    empty.push(*volume);
                }
            }
            if empty.is_empty() {
                return Ok(());
            }
            let user = config.spec.user.as_deref().or(image.user.as_deref()).unwrap_or_default();
            let mounts =
                empty.iter().map(|(name, target)| volume_mount(name, target, true)).collect();
            let restore_folders = async |filled: &ContainerId| {
                for (_, target) in &empty {
                    self.restore_folders(source, filled, target.as_ref(), user).await?;
                }
                Ok(())
            };
            self.with_draft((config, &image), mounts, restore_folders).await
        };
        self.with_draft((config, &image), mounts, fill).await
    }

    async fn restore_folders(
        &self,
        source: &ContainerId,
        filled: &ContainerId,
        target: &Path,
        user: &str,
    ) -> Result<()> {
        let api = self.api();
        let target = match api.stat(source, target).await? {
            Some(Node::Link(real)) => real,
            _ => target.to_owned(),
        };
        let Some((parent, name)) = target.parent().zip(target.file_name().map(PathBuf::from))
        else {
            return Ok(());
        };
        let archive = match api.copy_out(source, &target).await {
            Ok(whole) => {
                let whole = archive::blocking(whole, &tokio::runtime::Handle::current());
                archive::produce(|out| only_folders(whole, out))
            }
            Err(error) if error.kind() != ErrorKind::PathNotFound => return Err(error),
            Err(_) if user.is_empty() => return Ok(()),
            Err(_) => {
                // A user that the image lacks is the start's to report.
                let User { uid, gid, .. } = match User::find(user, || self.copier(source)).await {
                    Err(error) if error.kind() == ErrorKind::StartFailed => return Ok(()),
                    found => found?,
                };
                let mut folder = Entry::new(name, Kind::Folder, 0o755);
                folder.owner = (uid, gid);
                archive::produce(move |out| {
                    folder.write(io::empty(), out).and(archive::write_end(out))
                })
            }
        };
        api.copy_in(filled, parent, archive).await
    }

    async fn copier(&self, draft: &ContainerId) -> Result<Copier> {
        let files = DockerFiles::new(self.clone(), draft.clone(), Default::default());
        Ok(Copier::new(std::sync::Arc::new(files), ContainerSpec::new(""), None))
    }
}

async fn is_empty(folder: Reader) -> Result<bool> {
    archive::consume(folder, |folder| {
        let mut entries = Entries::new(folder);
        let second = entries.next_entry().and_then(|_| entries.next_entry());
        second
            .map(|entry| entry.is_none())
            .map_err(|error| Error::runtime(format!("cannot list a volume: {error}")))
    })
    .await
}

fn only_folders(archive: impl Read, out: &mut dyn Write) -> io::Result<()> {
    let mut entries = Entries::new(archive);
    while let Some(entry) = entries.next_entry()? {
        if entry.kind == Kind::Folder {
            entry.write(io::empty(), out)?;
        }
    }
    archive::write_end(out)
}
