//! Filling empty volumes from an image.
//!
//! Docker does that as it makes a container, but loses the times of folders, and gives a volume to
//! root where the image has nothing. So one draft container shows the image's own files, another has
//! Docker fill the volumes, and the folders are then described again from the first.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sandbox_driver_api::{ContainerId, ContainerSpec, Error, ErrorKind, ImageInfo, Reader, Result};
use sandbox_driver_core::archive::{self, Entries, Entry, Kind};
use sandbox_driver_core::backend::{self, Backend, ContainerConfig, Copier, Labels, Node, User};
use serde_json::{Value, json};

use crate::DockerBackend;
use crate::files::DockerFiles;

/// Where the first draft has the volumes, to see which are empty.
const ASIDE: &str = "/.sandbox-volumes";

pub(crate) fn volume_mount(name: &str, target: &str, fills: bool) -> Value {
    json!({"Type": "volume", "Source": name, "Target": target, "VolumeOptions": {"NoCopy": !fills}})
}

impl DockerBackend {
    /// Makes a container that is never started, on behalf of the one with these labels.
    pub(crate) async fn create_draft(
        &self,
        image: &str,
        of: &Labels,
        mut host: Value,
    ) -> Result<ContainerId> {
        host["NetworkMode"] = "none".into();
        let request = json!({
            "Image": image,
            "Entrypoint": ["none"],
            "Labels": backend::draft_labels(of),
            "HostConfig": host,
        });
        let api = self.api();
        let created: Value =
            api.post("/containers/create").json(&request).accepted().await?.json().await?;
        Ok(ContainerId::new(created["Id"].as_str().unwrap_or_default()))
    }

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
            let mend = async |filled: &ContainerId| {
                for (_, target) in &empty {
                    self.mend(source, filled, target.as_ref(), user).await?;
                }
                Ok(())
            };
            self.with_draft((config, &image), mounts, mend).await
        };
        self.with_draft((config, &image), mounts, fill).await
    }

    async fn mend(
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
                let folder = Entry { owner: (uid, gid), ..Entry::new(name, Kind::Folder, 0o755) };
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
