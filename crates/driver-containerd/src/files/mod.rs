//! A container's files, whether it runs or not.

#[cfg(target_os = "linux")]
mod root;
mod user;

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use containerd_client::services::v1::Container;
use containerd_client::types::Mount;
use containerd_client::types::v1::Status;
use sandbox_driver_api::{ContainerId, ContainerSpec, Error, Reader, Result};
use sandbox_driver_core::archive::{Owners, pack, produce};
use sandbox_driver_core::backend::path_not_found;
use tokio_util::io::SyncIoBridge;
pub(crate) use user::User;

use crate::{ContainerdBackend, oci};

/// Where a tree of files is.
#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) enum Root {
    Folder(PathBuf),
    Task { pid: u32, container: ContainerId },
    Snapshot { at: PathBuf, layers: Vec<Mount>, binds: Vec<Bind>, read_only: bool },
}

#[derive(Clone)]
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct Bind {
    source: PathBuf,
    target: PathBuf,
    read_only: bool,
}

impl Root {
    #[cfg(not(target_os = "linux"))]
    fn enter<T>(self, _: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        Err(io::ErrorKind::Unsupported.into())
    }

    async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, done) = tokio::sync::oneshot::channel();
        let thread = std::thread::Builder::new().name("files".into());
        let spawned = thread.spawn(move || _ = sender.send(self.enter(work)));
        let done = async { spawned.and(done.await.map_err(io::Error::other))? }.await;
        done.map_err(|error| {
            let chain =
                std::iter::successors(Some::<&dyn std::error::Error>(&error), |e| e.source());
            let words: Vec<_> = chain.map(ToString::to_string).collect();
            Error::runtime(format!("cannot use the container's files: {}", words.join(": ")))
        })
    }

    pub(crate) async fn has_folder(self, path: &str) -> Result<bool> {
        let path = PathBuf::from(path);
        self.run(move || Ok(path.is_dir())).await
    }

    pub(crate) async fn unpack(self, folder: &str, archive: Reader) -> Result<()> {
        let (folder, archive) = (PathBuf::from(folder), SyncIoBridge::new(archive));
        self.run(move || {
            let mut archive = tar::Archive::new(archive);
            archive.set_preserve_permissions(true);
            archive.set_preserve_ownerships(true);
            archive.unpack(folder)?;
            // An error after the last entry shows that the archive was not whole.
            io::copy(&mut archive.into_inner().by_ref(), &mut io::sink()).map(drop)
        })
        .await
    }

    pub(crate) async fn pack(self, path: &str) -> Result<Reader> {
        let (own, name) =
            (PathBuf::from(path), Path::new(path).file_name().unwrap_or(".".as_ref()));
        if !self.clone().run(move || Ok(own.symlink_metadata().is_ok())).await? {
            return Err(path_not_found(path));
        }
        Ok(self.pack_as(path.into(), name.into()))
    }

    fn pack_as(self, path: PathBuf, name: PathBuf) -> Reader {
        produce(move |out| self.enter(|| pack(&path, &name, Owners::Kept, out)))
    }
}

impl ContainerdBackend {
    /// A container's files as its task sees them, or as its next task will.
    pub(crate) async fn root(&self, id: &ContainerId) -> Result<Root> {
        let container = self.existing(id).await?;
        let alive = |status| matches!(status, Status::Running | Status::Pausing | Status::Paused);
        match self.task(id).await?.filter(|task| alive(task.status())) {
            Some(task) if crate::programs::is_plain_runc(&container) => {
                Ok(Root::Task { pid: task.pid, container: id.clone() })
            }
            // The process of another runtime may be a sandbox's kernel, with a root of its own.
            _ => self.stored_root(&container, true).await,
        }
    }

    pub(crate) async fn stored_root(
        &self,
        container: &Container,
        with_volumes: bool,
    ) -> Result<Root> {
        let spec = oci::decode(container)?;
        let mounts = spec.mounts().iter().flatten().filter(|_| with_volumes);
        let binds =
            mounts.filter(|mount| !mount.destination().starts_with("/dev")).filter_map(|mount| {
                Some(Bind {
                    source: mount
                        .source()
                        .clone()
                        .filter(|_| mount.typ().as_deref() == Some("bind"))?,
                    target: mount.destination().clone(),
                    read_only: mount.options().iter().flatten().any(|option| option == "ro"),
                })
            });
        Ok(Root::Snapshot {
            at: self.data().await?.container(&ContainerId::new(&container.id)).join("root"),
            layers: self.rootfs(container).await?,
            binds: binds.collect(),
            read_only: spec.root().as_ref().and_then(|root| root.readonly()) == Some(true),
        })
    }

    /// Gives each empty named volume what the image has at its target, as Docker and Podman do.
    pub(crate) async fn seed_volumes(
        &self,
        container: &Container,
        spec: &ContainerSpec,
    ) -> Result<()> {
        for mount in &spec.volumes {
            let Some(name) = mount.volume_name() else { continue };
            let volume = self.data().await?.volume(name);
            let (Some(home), Some(top)) = (volume.parent(), volume.file_name()) else { continue };
            if volume.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
                let image = self.stored_root(container, false).await?;
                if image.clone().has_folder(&mount.target).await? {
                    let files = image.pack_as(Path::new(&mount.target).join("."), top.into());
                    Root::Folder(home.into()).unpack("/", files).await?;
                }
            }
        }
        Ok(())
    }
}
