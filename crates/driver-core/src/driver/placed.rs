//! The files that a spec places in its containers.
//!
//! A file is copied into its container, which works wherever the runtime is. Where a mount would
//! hide the copy, or the root is read-only, it is mounted from the state folder instead.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use futures::TryStreamExt;
use sandbox_driver_api::{
    ContainerId, ContainerSpec, Error, ErrorKind, ExecRequest, File, Mount, Result, SandboxId,
    StreamKind, limits,
};
use tokio::io::AsyncReadExt;

use super::engine::{Engine, in_time};
use crate::archive;
use crate::backend::Listed;
use crate::labels;
use crate::model::{FileSource, Generation, Member};

const DEFAULT_MODE: u32 = 0o644;

fn is_mounted(spec: &ContainerSpec, file: &File) -> bool {
    let mounts = spec.volumes.iter().map(|mount| &*mount.target);
    let mut covers = mounts.chain(spec.tmpfs.iter().map(|tmpfs| &*tmpfs.target));
    let by_runtime = ["/dev", "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];
    let covered = |mount| Path::new(&file.target).starts_with(mount);
    spec.read_only || covers.any(covered) || by_runtime.into_iter().any(covered)
}

fn content(file: &File) -> &[u8] {
    file.content.as_ref().map_or(&[], |content| content.bytes())
}

fn mounted(spec: &ContainerSpec) -> impl Iterator<Item = &File> {
    spec.files.iter().filter(|file| is_mounted(spec, file))
}

/// Whether the files that a member's container mounts are there, or can be written again.
pub(super) fn can_mount(member: &Member) -> bool {
    match &member.file_source {
        FileSource::Own => true,
        FileSource::Foreign(folder) => folder.join("0").is_file(),
        FileSource::Lost => false,
    }
}

impl Engine {
    fn files_folder(&self, sandbox: &SandboxId) -> PathBuf {
        self.config.state_dir.join("files").join(sandbox.as_str())
    }

    /// The folder that a container's mounted files are in, if it has any.
    pub(super) fn mounted_from(
        &self,
        sandbox: &SandboxId,
        tag: &str,
        spec: &ContainerSpec,
    ) -> Option<PathBuf> {
        mounted(spec).next()?;
        std::path::absolute(self.files_folder(sandbox).join(Path::new(tag).file_name()?)).ok()
    }

    /// Writes the mounted files that are missing from the state folder.
    pub(super) async fn restore_files(&self, sandbox: &SandboxId, plan: &Generation) -> Result<()> {
        let own = |member: &&Member| !member.absent && member.file_source == FileSource::Own;
        for member in plan.members.iter().filter(own) {
            let Some(spec) = plan.container_spec(member) else { continue };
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

    /// Takes the files out of a container's spec. Those to be mounted become bind mounts, and
    /// the others are returned.
    pub(super) async fn stage_files(
        &self,
        sandbox: &SandboxId,
        tag: &str,
        spec: &mut ContainerSpec,
    ) -> Result<Vec<File>> {
        let files = std::mem::take(&mut spec.files);
        let (mounted, copied): (Vec<_>, _) =
            files.into_iter().partition(|file| is_mounted(spec, file));
        for (number, file) in mounted.into_iter().enumerate() {
            let path = self.files_folder(sandbox).join(tag).join(number.to_string());
            let target = file.target.clone();
            let path = keep(path, file).await?;
            spec.volumes.push(Mount::bind(path, target).read_only(true));
        }
        Ok(copied)
    }

    /// Copies files into a container that has not been started.
    pub(super) async fn place_files(
        &self,
        container: &ContainerId,
        files: Vec<File>,
    ) -> Result<()> {
        if files.is_empty() {
            return Ok(());
        }
        let now = self.clock.now().wall.as_second().unsigned_abs();
        let archive = archive::produce(move |out| {
            let mut archive = tar::Builder::new(out);
            for file in &files {
                let mut header = tar::Header::new_gnu();
                header.set_mode(file.mode.unwrap_or(DEFAULT_MODE));
                header.set_uid(file.uid.into());
                header.set_gid(file.gid.into());
                header.set_mtime(now);
                header.set_size(content(file).len() as u64);
                archive.append_data(
                    &mut header,
                    file.target.trim_start_matches('/'),
                    content(file),
                )?;
            }
            archive.finish()
        });
        let placed = self.backend.copy_in(container, "/", archive).await;
        placed.map_err(|error| error.context("cannot place the spec's files"))
    }

    /// Removes the mounted files of one container, or with no tag those of the whole sandbox.
    pub(super) async fn remove_files(&self, sandbox: &SandboxId, tag: Option<&str>) -> Result<()> {
        let folder = self
            .files_folder(sandbox)
            .join(tag.and_then(|tag| Path::new(tag).file_name()).unwrap_or_default());
        if self.runtime().info.simulated || !folder.exists() {
            return Ok(());
        }
        let removed = tokio::fs::remove_dir_all(&folder).await;
        removed.map_err(|error| {
            Error::new(ErrorKind::Store, format!("cannot remove {}: {error}", folder.display()))
        })
    }

    /// Fills in the files of an adopted spec from its container, since labels hold no content.
    /// Returns where its mounted files are, and the targets of the files that are lost.
    pub(super) async fn read_back_files(
        &self,
        sandbox: &SandboxId,
        container: &Listed,
        binds: &BTreeMap<String, PathBuf>,
        spec: &mut ContainerSpec,
    ) -> Result<(FileSource, Vec<String>)> {
        let tag = container.labels.get(labels::TAG).map_or("", String::as_str);
        let first = mounted(spec).next().map(|file| Path::new(&file.target));
        let bind = binds.iter().find(|(target, _)| first == Some(Path::new(target)));
        let found = bind.and_then(|(_, source)| source.parent());
        let mut source = match (self.mounted_from(sandbox, tag, spec), found) {
            (None, _) => FileSource::Own,
            (Some(own), Some(found)) if own == found => FileSource::Own,
            (_, Some(found)) => FileSource::Foreign(found.to_owned()),
            (Some(own), None) if own.is_dir() => FileSource::Own,
            (Some(_), None) => FileSource::Lost,
        };
        let mut lost = Vec::new();
        for mut file in std::mem::take(&mut spec.files) {
            let read = async {
                match self.copy_file(&container.id, &file).await {
                    // Docker and Podman copy a mounted file from its source, which may be gone.
                    Err(error)
                        if !error.is_retryable()
                            && container.running
                            && is_mounted(spec, &file) =>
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
                    if is_mounted(spec, &file) {
                        source = FileSource::Lost;
                    }
                    lost.push(file.target);
                }
            }
        }
        Ok((source, lost))
    }

    async fn copy_file(&self, container: &ContainerId, file: &File) -> Result<Vec<u8>> {
        let (archive, mut bytes) =
            (self.backend.copy_out(container, &file.target).await?, Vec::new());
        let read = archive.take(2 * limits::SPEC_BYTES as u64).read_to_end(&mut bytes).await;
        read.and_then(|_| first_entry(&bytes)).map_err(|error| Error::runtime(error.to_string()))
    }

    /// Reads a file as the live task sees it. It needs `cat` in the image.
    async fn cat_file(&self, container: &ContainerId, file: &File) -> Result<Vec<u8>> {
        let request =
            ExecRequest::new(["cat", &file.target]).user(format!("{}:{}", file.uid, file.gid));
        let (mut cat, mut content) = (self.backend.spawn(container, &request).await?, Vec::new());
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
async fn keep(path: PathBuf, file: File) -> Result<PathBuf> {
    let target = file.target.clone();
    let written =
        tokio::task::spawn_blocking(move || write(&std::path::absolute(path)?, &file)).await;
    written.map_err(io::Error::other).flatten().map_err(|error| {
        let message = format!("cannot keep the file {target} in the state folder: {error}");
        Error::new(ErrorKind::Store, message)
    })
}

fn first_entry(archive: &[u8]) -> io::Result<Vec<u8>> {
    let (mut archive, mut content) = (tar::Archive::new(archive), Vec::new());
    let mut entry = archive.entries()?.next().ok_or(io::ErrorKind::UnexpectedEof)??;
    entry.read_to_end(&mut content)?;
    if !entry.header().entry_type().is_file() || entry.size() != content.len() as u64 {
        return Err(io::Error::other("it is no longer a file, or has grown too large"));
    }
    Ok(content)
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
