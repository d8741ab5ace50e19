//! The files that a spec places in its containers.
//!
//! A file is copied into its container. Where a mount would hide the copy, or the root is read-only,
//! it is mounted instead: from a volume of its own, or if the backend cannot say where a volume is,
//! from the state folder.
//!
//! So is a file in an image's volume. A copy there would outlast its container though it may be a
//! secret, and would overwrite data that a rollback needs. Release 0.1 did copy it, so it is writable.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::TryStreamExt;
use sandbox_driver_api::{
    ContainerId, ContainerSpec, Error, ErrorKind, ExecRequest, File, Reader, Result, SandboxId,
    StreamKind, limits,
};

use crate::archive::{self, Entry, Kind};
use crate::backend::Listed;
use crate::copy::Copier;
use crate::driver::link::Link;
use crate::driver::mounts::{
    is_mounted, member_spec, mounted, with_image_volumes, with_mounted_files,
};
use crate::driver::transfer::Copies;
use crate::model::{FileSource, Generation, Member};
use crate::timeout::in_time;
use crate::{DriverConfig, labels};

const DEFAULT_MODE: u32 = 0o644;

fn content(file: &File) -> &[u8] {
    file.content.as_ref().map_or(&[], |content| content.bytes())
}

/// An archive of these folders, and then of these files under the names given.
pub(crate) fn pack(folders: Vec<Entry>, files: Vec<(PathBuf, File)>) -> Reader {
    archive::produce(move |out| {
        folders.iter().try_for_each(|folder| folder.write(io::empty(), out))?;
        for (name, file) in files {
            let (size, mode) = (content(&file).len() as u64, file.mode.unwrap_or(DEFAULT_MODE));
            let entry = Entry::new(name, Kind::File(size), mode);
            Entry { owner: (file.uid, file.gid), ..entry }.write(content(&file), out)?;
        }
        archive::write_end(out)
    })
}

/// Whether the files that a member's container mounts are there, or can be written again.
pub(crate) fn can_mount(member: &Member) -> bool {
    match &member.file_source {
        FileSource::Own | FileSource::Volume => true,
        FileSource::Foreign(folder) => folder.join("0").is_file(),
        FileSource::Lost => false,
    }
}

/// Places, restores and reads back those files.
#[derive(Clone)]
pub(crate) struct PlacedFiles {
    link: Arc<Link>,
    copies: Copies,
    config: Arc<DriverConfig>,
}

impl PlacedFiles {
    pub(crate) fn new(link: Arc<Link>, copies: Copies, config: Arc<DriverConfig>) -> Self {
        Self { link, copies, config }
    }

    pub(crate) fn folder(&self, sandbox: &SandboxId) -> PathBuf {
        self.config.state_dir.join("files").join(sandbox.as_str())
    }

    /// The folder that a container's mounted files are in, if it has any.
    fn mounted_from(
        &self,
        sandbox: &SandboxId,
        tag: &str,
        spec: &ContainerSpec,
    ) -> Option<PathBuf> {
        mounted(spec).next()?;
        std::path::absolute(self.folder(sandbox).join(Path::new(tag).file_name()?)).ok()
    }

    /// Writes the mounted files that are missing from the state folder.
    pub(crate) async fn restore(&self, sandbox: &SandboxId, plan: &Generation) -> Result<()> {
        let own = |member: &&Member| !member.absent && member.file_source == FileSource::Own;
        for member in plan.members.iter().filter(own) {
            let spec = &member_spec(&self.config, plan, member);
            let Some(folder) = self.mounted_from(sandbox, &member.tag, spec) else { continue };
            for (number, file) in mounted(spec).enumerate() {
                let path = folder.join(number.to_string());
                if !path.is_file() {
                    keep(path, file.clone()).await?;
                }
            }
        }
        Ok(())
    }

    /// Copies files into a container that has not been started.
    pub(crate) async fn place(
        &self,
        container: &ContainerId,
        spec: &ContainerSpec,
        files: Vec<File>,
    ) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let named = |file: File| (file.target.trim_start_matches('/').into(), file);
        let archive = pack(Vec::new(), files.into_iter().map(named).collect());
        let timeout = self.config.operation_timeout;
        let placed = match in_time(timeout, self.link.backend().files(container, true)).await? {
            Some(files) => {
                Copier::new(files, spec.clone(), Some(timeout)).copy_in("/", archive, false).await
            }
            // A backend of release 0.1 need have no other call for this.
            None => in_time(timeout, self.link.backend().copy_in(container, "/", archive)).await,
        };
        placed.map_err(|error| error.context("cannot place the spec's files"))
    }

    /// Removes the mounted files of one container, or with no tag those of the whole sandbox.
    pub(crate) async fn remove(&self, sandbox: &SandboxId, tag: Option<&str>) -> Result<()> {
        let folder = self
            .folder(sandbox)
            .join(tag.and_then(|tag| Path::new(tag).file_name()).unwrap_or_default());
        if self.link.is_simulated() || !folder.exists() {
            return Ok(());
        }
        let removed = tokio::fs::remove_dir_all(&folder).await;
        removed.map_err(|error| {
            Error::new(ErrorKind::Store, format!("cannot remove {}: {error}", folder.display()))
        })
    }

    /// Fills in the files of an adopted spec from its container, since labels hold no content.
    /// Returns where its mounted files are, and the targets of the files that are lost.
    pub(crate) async fn read_back(
        &self,
        sandbox: &SandboxId,
        container: &Listed,
        binds: &BTreeMap<String, PathBuf>,
        spec: &mut ContainerSpec,
    ) -> Result<(FileSource, Vec<String>)> {
        let tag = container.labels.get(labels::TAG).map_or("", String::as_str);
        let own = labels::volumes(&container.labels);
        let whole = &with_image_volumes(spec.clone(), own.image.as_ref());
        let first = mounted(whole).next().map(|file| Path::new(&file.target));
        let bind = binds.iter().find(|(target, _)| first == Some(Path::new(target)));
        let found = bind.and_then(|(_, source)| source.parent());
        let mut source = match (self.mounted_from(sandbox, tag, whole), found) {
            _ if own.files.is_some() => FileSource::Volume,
            (None, _) => FileSource::Own,
            (Some(own), Some(found)) if own == found => FileSource::Own,
            (_, Some(found)) => FileSource::Foreign(found.to_owned()),
            (Some(own), None) if own.is_dir() => FileSource::Own,
            (Some(_), None) => FileSource::Lost,
        };
        let mut lost = Vec::new();
        for mut file in std::mem::take(&mut spec.files) {
            let read = async {
                match self.copy_file(container, whole, &file).await {
                    // Docker and Podman copy a mounted file from its source, which may be gone.
                    Err(error)
                        if !error.is_retryable()
                            && container.running
                            && is_mounted(whole, &file) =>
                    {
                        self.cat_file(&container.id, &file).await
                    }
                    copied => copied,
                }
            };
            match in_time(self.config.operation_timeout, read).await {
                Ok(content) => {
                    file.content = Some(content.into());
                    spec.files.push(file);
                }
                Err(error) if error.is_retryable() => return Err(error),
                Err(error) => {
                    tracing::warn!(file = file.target, %error, "a file of the spec is lost");
                    if is_mounted(whole, &file) && source != FileSource::Volume {
                        source = FileSource::Lost;
                    }
                    lost.push(file.target);
                }
            }
        }
        Ok((source, lost))
    }

    async fn copy_file(
        &self,
        container: &Listed,
        spec: &ContainerSpec,
        file: &File,
    ) -> Result<Vec<u8>> {
        let spec = with_mounted_files(spec.clone(), None);
        let copier = self.copies.copier(&container.id, spec, container.running, false).await?;
        let content = copier.read(&file.target, limits::SPEC_BYTES as u64).await?;
        content.ok_or_else(|| Error::runtime("it is no longer a file"))
    }

    /// Reads a file as the live task sees it. It needs `cat` in the image.
    async fn cat_file(&self, container: &ContainerId, file: &File) -> Result<Vec<u8>> {
        let request =
            ExecRequest::new(["cat", &file.target]).user(format!("{}:{}", file.uid, file.gid));
        let (mut cat, mut content) =
            (self.link.backend().spawn(container, &request).await?, Vec::new());
        while let Some(piece) = cat.output.try_next().await? {
            if piece.stream == StreamKind::Stdout {
                content.extend(piece.bytes);
            }
            if content.len() > limits::SPEC_BYTES {
                return Err(Error::runtime("it has grown too large"));
            }
        }
        match cat.process.wait().await? {
            Some(0) => Ok(content),
            _ => Err(Error::runtime("its source is gone, and `cat` cannot read it")),
        }
    }
}

/// Writes a file that is to be mounted, and gives its absolute path.
pub(crate) async fn keep(path: PathBuf, file: File) -> Result<PathBuf> {
    let target = file.target.clone();
    let written =
        tokio::task::spawn_blocking(move || write(&std::path::absolute(path)?, &file)).await;
    written.map_err(io::Error::other).flatten().map_err(|error| {
        let message = format!("cannot keep the file {target} in the state folder: {error}");
        Error::new(ErrorKind::Store, message)
    })
}

fn write(path: &Path, file: &File) -> io::Result<PathBuf> {
    path.parent()
        .into_iter()
        .try_for_each(|folder| DirBuilder::new().recursive(true).mode(0o700).create(folder))?;
    // A file that is there counts as whole, so it gets its name last.
    let (done, path) = (path, &path.with_extension("new"));
    if path.exists() {
        std::fs::remove_file(path)?;
    }
    std::fs::write(path, content(file))?;
    // Root of a rootless runtime is this user, who could not give the file away.
    if (file.uid, file.gid) != (0, 0) || path.metadata()?.uid() == 0 {
        std::os::unix::fs::chown(path, Some(file.uid), Some(file.gid))?;
    }
    std::fs::set_permissions(path, Permissions::from_mode(file.mode.unwrap_or(DEFAULT_MODE)))?;
    // A runtime may have made a folder in place of a source that was missing.
    if done.is_dir() {
        std::fs::remove_dir(done)?;
    }
    std::fs::rename(path, done)?;
    Ok(done.to_owned())
}
