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

use futures::TryStreamExt;
use sandbox_driver_api::{
    ContainerId, ContainerSpec, Error, ErrorKind, ExecRequest, File, Mount, Reader, Result, Role,
    SandboxId, StreamKind, Tmpfs, limits,
};

use super::engine::Engine;
use super::lease::Op;
use super::volumes::with_image_volumes;
use crate::archive::{self, Entry, Kind};
use crate::backend::{ContainerConfig, FILE_VOLUME, Listed, NAME_FILES};
use crate::copy::Copier;
use crate::labels;
use crate::model::{FileSource, Generation, Member};
use crate::store::Durability;
use crate::timeout::in_time;

const DEFAULT_MODE: u32 = 0o644;
/// The folder in a volume of files. Only root may enter it, so it is no second way to them.
const PRIVATE: &str = "files";

fn is_mounted(spec: &ContainerSpec, file: &File) -> bool {
    let mounts = spec.volumes.iter().map(|mount| &*mount.target);
    let mut covers = mounts.chain(spec.tmpfs.iter().map(|tmpfs| &*tmpfs.target));
    let covered = |mount| Path::new(&file.target).starts_with(mount);
    spec.read_only || covers.any(covered) || covered("/dev") || NAME_FILES.into_iter().any(covered)
}

fn content(file: &File) -> &[u8] {
    file.content.as_ref().map_or(&[], |content| content.bytes())
}

fn mounted(spec: &ContainerSpec) -> impl Iterator<Item = &File> {
    spec.files.iter().filter(|file| is_mounted(spec, file))
}

/// It is read-only if the container's `own` spec, without the image's volumes, would mount it too.
fn mount_of(file: &File, source: PathBuf, own: Option<&ContainerSpec>) -> Mount {
    Mount::bind(source, &file.target).read_only(own.is_none_or(|own| is_mounted(own, file)))
}

/// The spec with a mount for each mounted file, whose source is of no concern to a copy.
pub(super) fn with_mounted_files(
    mut spec: ContainerSpec,
    own: Option<&ContainerSpec>,
) -> ContainerSpec {
    let mounts = mounted(&spec).map(|file| mount_of(file, "/".into(), own));
    spec.volumes.extend(mounts.collect::<Vec<_>>());
    spec
}

/// An archive of these folders, and then of these files under the names given.
fn pack(folders: Vec<Entry>, files: Vec<(PathBuf, File)>) -> Reader {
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
pub(super) fn can_mount(member: &Member) -> bool {
    match &member.file_source {
        FileSource::Own | FileSource::Volume => true,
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
            let spec = &self.member_spec(plan, member);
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
    pub(super) async fn place_files(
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
        let patience = self.config.operation_timeout;
        let placed = match in_time(patience, self.backend.files(container, true)).await? {
            Some(files) => {
                Copier::new(files, spec.clone(), Some(patience)).copy_in("/", archive, false).await
            }
            // A backend of release 0.1 need have no other call for this.
            None => in_time(patience, self.backend.copy_in(container, "/", archive)).await,
        };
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
        let copier = self.copier(&container.id, spec, container.running, false).await?;
        let content = copier.read(&file.target, limits::SPEC_BYTES as u64).await?;
        content.ok_or_else(|| Error::runtime("it is no longer a file"))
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

impl Op {
    /// Takes the files out of a container's spec. Those to be mounted become bind mounts. It
    /// returns the others, and the volume that holds the mounted ones if they are in one.
    pub(super) async fn stage_files(
        &self,
        plan: &Generation,
        member: &Member,
        spec: &mut ContainerSpec,
    ) -> Result<(Vec<File>, Option<String>)> {
        let files = std::mem::take(&mut spec.files);
        let (mounted, copied): (Vec<_>, _) =
            files.into_iter().partition(|file| is_mounted(spec, file));
        if mounted.is_empty() {
            return Ok((copied, None));
        }
        let volume = self.file_volume(&plan.spec, member);
        let in_volume = match self.engine.query(self.engine.backend.volume_folder(&volume)).await {
            Err(error) if error.kind() == ErrorKind::Unsupported => None,
            Err(error) => return Err(error),
            Ok(_) => Some(self.fill_volume(&volume, member, spec, &mounted).await?),
        };
        for (number, file) in mounted.into_iter().enumerate() {
            let name = number.to_string();
            let path = match &in_volume {
                Some(folder) => folder.join(name),
                None => {
                    let folder = self.engine.files_folder(&self.id).join(&member.tag);
                    keep(folder.join(name), file.clone()).await?
                }
            };
            spec.volumes.push(mount_of(&file, path, plan.container_spec(member)));
        }
        let volume = in_volume.map(|_| volume);
        spec.volumes
            .extend(volume.iter().map(|name| Mount::volume(name, FILE_VOLUME).read_only(true)));
        Ok((copied, volume))
    }

    /// Puts files in a volume under their numbers, and gives their folder on the runtime's host.
    /// A runtime writes to a volume only through a container.
    async fn fill_volume(
        &self,
        volume: &str,
        member: &Member,
        spec: &ContainerSpec,
        files: &[File],
    ) -> Result<PathBuf> {
        const TARGET: &str = "/.sandbox-files";
        let engine = &self.engine;
        self.change(Durability::Intent, |record| record.file_volumes.insert(volume.to_owned()))
            .await?;
        engine
            .backend
            .create_volume(volume, (labels::OWNER, engine.store.owner().as_str()))
            .await?;
        let mut draft = ContainerSpec::new(&spec.image).command(["true"]);
        draft.volumes.push(Mount::volume(volume, TARGET));
        // Or the runtime would fill a volume for each.
        draft.tmpfs.extend(member.image_volumes.iter().flatten().map(|(at, _)| Tmpfs::new(at)));
        let name = Member::plan(&member.tag, "files", Role::Workload).tag;
        let mut config = ContainerConfig::new(name, draft.clone());
        config.image_id = member.origin.clone().filter(|_| member.preserved.is_none());

        let numbered = (0..).map(|number| Path::new(PRIVATE).join(format!("{number}")));
        let private = vec![Entry::new(PRIVATE, Kind::Folder, 0o700)];
        let archive = pack(private, numbered.zip(files.iter().cloned()).collect());
        let fill = async move |container: &ContainerId| {
            engine
                .copier(container, draft, false, true)
                .await?
                .copy_in(TARGET, archive, false)
                .await
        };
        self.with_draft(config, fill).await?;
        let folder = engine.query(engine.backend.volume_folder(volume)).await?;
        let gone = || Error::runtime(format!("the volume {volume} was removed as it was made"));
        Ok(folder.ok_or_else(gone)?.join(PRIVATE))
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
