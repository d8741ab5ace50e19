//! The data folder: what Docker and Podman keep for a container, and containerd does not.
//!
//! ```text
//! NAMESPACE/containers/ID/{log/, network/, shim, hostname, hosts, resolv.conf, shm/, root/, exec-*/}
//! NAMESPACE/volumes/NAME/{labels.json, data/}
//! .helpers/DIGEST/sandbox-helper    one for each build, since running tasks refer to theirs
//! .leases/                          the addresses in use on the default bridge
//! ```

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sandbox_driver_api::{ContainerId, Error, ErrorKind, Result};
use sandbox_driver_core::backend::{Label, Labels};
use sandbox_driver_helper::PROGRAM as HELPER;
use sha2::{Digest, Sha256};
use tokio::fs;

use crate::ContainerdOptions;
use crate::client::Client;

/// Begins the name of what is still being made.
const DRAFT: &str = ".new-";

/// The folder of one namespace.
#[derive(Debug)]
pub(crate) struct Data(pub PathBuf);

impl Data {
    /// By default it lies in containerd's own root, so that volumes outlive a lost state folder.
    pub(crate) async fn locate(client: &Client, options: &ContainerdOptions) -> Result<Self> {
        if let Some(folder) = &options.data_dir {
            let folder = std::path::absolute(folder).map_err(|error| file_error(folder, &error))?;
            return Ok(Self(folder.join(&options.namespace)));
        }
        let root = client.root().await?.ok_or_else(|| {
            Error::runtime("containerd does not say where its root is: set a data folder")
        })?;
        Ok(Self(root.join("sandbox-driver").join(&options.namespace)))
    }

    pub(crate) fn container(&self, id: &ContainerId) -> PathBuf {
        self.0.join("containers").join(id.as_str())
    }

    pub(crate) fn log(&self, id: &ContainerId) -> PathBuf {
        self.container(id).join("log")
    }

    pub(crate) fn leases(&self) -> PathBuf {
        self.0.with_file_name(".leases")
    }

    /// Installs the helper program unless it is there, and returns its path.
    pub(crate) async fn helper(&self) -> Result<PathBuf> {
        static DIGEST: LazyLock<String> =
            LazyLock::new(|| hex::encode(&Sha256::digest(HELPER)[..8]));
        let folder = self.0.with_file_name(".helpers").join(&*DIGEST);
        let path = folder.join("sandbox-helper");
        let installed = async {
            if !fs::try_exists(&path).await? {
                private_folder(&folder).await?;
                let _working = share(File::open(&folder)?).await?;
                let draft =
                    tempfile::NamedTempFile::with_prefix_in(DRAFT, &folder)?.into_temp_path();
                fs::write(&draft, HELPER).await?;
                fs::set_permissions(&draft, Permissions::from_mode(0o700)).await?;
                fs::File::open(&draft).await?.sync_all().await?;
                draft.persist(&path)?;
            }
            Ok(())
        };
        installed.await.map_err(|error| file_error(&folder, &error)).map(|()| path)
    }

    pub(crate) async fn remove_container(&self, id: &ContainerId) -> Result<()> {
        let folder = self.container(id);
        // A helper that was killed has left it mounted.
        #[cfg(target_os = "linux")]
        let _ = rustix::mount::unmount(folder.join("shm"), rustix::mount::UnmountFlags::DETACH);
        remove(&folder).await.map_err(|error| file_error(&folder, &error))
    }

    fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// The folder that a volume's containers mount.
    pub(crate) fn volume(&self, name: &str) -> PathBuf {
        self.volumes().join(name).join("data")
    }

    pub(crate) async fn volume_labels(&self, name: &str) -> Result<Option<Labels>> {
        let file = self.volumes().join(name).join("labels.json");
        match fs::read(&file).await.and_then(|json| Ok(serde_json::from_slice(&json)?)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|error| file_error(&file, &error)),
        }
    }

    /// The volume is made under another name and then renamed, so it never exists half made.
    pub(crate) async fn create_volume(&self, name: &str, (key, value): Label<'_>) -> Result<()> {
        let created = async {
            private_folder(&self.volumes()).await?;
            let _working = share(File::open(self.volumes())?).await?;
            let draft = tempfile::Builder::new().prefix(DRAFT).tempdir_in(self.volumes())?;
            fs::write(
                draft.path().join("labels.json"),
                serde_json::json!({key: value}).to_string(),
            )
            .await?;
            fs::create_dir(draft.path().join("data")).await?;
            fs::set_permissions(draft.path().join("data"), Permissions::from_mode(0o755)).await?;
            match fs::rename(draft.path(), self.volumes().join(name)).await {
                Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
                renamed => renamed,
            }
        };
        created.await.map_err(|error| file_error(&self.volumes(), &error))
    }

    pub(crate) async fn clear_volume(&self, name: &str) -> Result<()> {
        let folder = self.volume(name);
        let cleared = async { remove(&folder).await.and(fs::create_dir(&folder).await) };
        cleared.await.map_err(|error| file_error(&folder, &error))
    }

    /// The labels go last, so that a removal that is cut short can be repeated.
    pub(crate) async fn remove_volume(&self, name: &str) -> Result<()> {
        let folder = self.volumes().join(name);
        let removed = async { remove(&self.volume(name)).await.and(remove(&folder).await) };
        removed.await.map_err(|error| file_error(&folder, &error))
    }

    /// Removes the volumes and helper programs that a killed process left half made.
    pub(crate) async fn clear_drafts(&self) -> Result<()> {
        let helpers = self.0.with_file_name(".helpers").read_dir().into_iter().flatten().flatten();
        for folder in helpers.map(|build| build.path()).chain([self.volumes()]) {
            let Ok(lock) = File::open(&folder) else { continue };
            if lock.try_lock().is_err() {
                continue;
            }
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                let removed = match entry.file_name().to_string_lossy().starts_with(DRAFT) {
                    true if path.is_dir() => remove(&path).await,
                    true => fs::remove_file(&path).await,
                    // Only a volume whose removal stopped before its last step is an empty folder.
                    false => fs::remove_dir(&path).await.or(Ok(())),
                };
                removed.map_err(|error| file_error(&path, &error))?;
            }
        }
        Ok(())
    }
}

/// Takes a shared lock, which says that a live process is at work until the file is closed.
pub(crate) async fn share(file: File) -> io::Result<File> {
    tokio::task::spawn_blocking(move || file.lock_shared().map(|()| file)).await?
}

pub(crate) async fn private_folder(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path).await
}

#[cfg(target_os = "linux")]
pub(crate) fn make_fifo(path: &Path) -> io::Result<()> {
    Ok(rustix::fs::mkfifoat(rustix::fs::CWD, path, rustix::fs::Mode::RWXU)?)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn make_fifo(_: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

async fn remove(folder: &Path) -> io::Result<()> {
    match fs::remove_dir_all(folder).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

pub(crate) fn file_error(path: &Path, error: &io::Error) -> Error {
    let denied = error.kind() == io::ErrorKind::PermissionDenied;
    let kind = if denied { ErrorKind::PermissionDenied } else { ErrorKind::Runtime };
    Error::new(kind, format!("cannot use {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_draft_is_cleared_only_when_nobody_is_at_work() {
        let root = tempfile::tempdir().unwrap();
        let data = Data(root.path().join("default"));
        data.create_volume("whole", ("owner", "me")).await.unwrap();
        let draft = data.volumes().join(format!("{DRAFT}1"));
        std::fs::create_dir_all(draft.join("data")).unwrap();

        let working = share(File::open(data.volumes()).unwrap()).await.unwrap();
        data.clear_drafts().await.unwrap();
        assert!(draft.exists());
        working.unlock().unwrap();
        data.clear_drafts().await.unwrap();
        assert!(!draft.exists() && data.volume("whole").exists());
    }
}
