//! The calls that copy, each on a thread of its own.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sandbox_driver_api::{ContainerSpec, Error, ErrorKind, Reader, Result};
use tokio::runtime::Handle;

use super::view::View;
use super::{inward, outward};
use crate::archive::{self, Entries, Kind};
use crate::backend::{Files, Node, Visibility};

/// One use of a container's files.
pub struct Copier {
    files: Arc<dyn Files>,
    in_memory: Option<Arc<dyn Files>>,
    spec: ContainerSpec,
    timeout: Duration,
    runtime: Handle,
    takes_devices: bool,
}

impl std::fmt::Debug for Copier {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Copier").finish_non_exhaustive()
    }
}

impl Copier {
    /// `spec` gives the container's mounts. The runtime gets `timeout` for each step, by default
    /// a minute. It must be made inside a Tokio runtime.
    pub fn new(files: Arc<dyn Files>, spec: ContainerSpec, timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(Duration::from_secs(60));
        Self {
            files,
            in_memory: None,
            spec,
            timeout,
            runtime: Handle::current(),
            takes_devices: false,
        }
    }

    /// Lets a copy in make devices, for data that a container of the sandbox had already.
    pub(crate) fn with_devices(self) -> Self {
        Self { takes_devices: true, ..self }
    }

    /// Gives it another way to each tmpfs, for where the runtime has none.
    pub(crate) fn with_tmpfs_through(self, files: Arc<dyn Files>) -> Self {
        let is_blind = self.files.visibility() != Visibility::Everything;
        Self { in_memory: is_blind.then_some(files), ..self }
    }

    fn view(self) -> Result<View> {
        let Self { files, in_memory, spec, timeout, runtime, takes_devices } = self;
        View::open((files, in_memory), &spec, timeout, runtime, takes_devices)
    }

    /// Whether a path is a folder, or a link to one.
    pub async fn is_folder(self, path: &str) -> Result<bool> {
        let path = PathBuf::from(path);
        archive::on_thread(move || Ok(self.view()?.resolve(&path, true)?.1 == Some(Node::Folder)))
            .await
    }

    /// Where each of these paths leads, but for a link at its end.
    pub(crate) async fn resolve(self, paths: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        archive::on_thread(move || {
            let mut view = self.view()?;
            paths.iter().map(|path| Ok(view.resolve(path, false)?.0)).collect()
        })
        .await
    }

    /// Unpacks an archive in an existing folder.
    pub async fn copy_in(self, folder: &str, archive: Reader, follow_link: bool) -> Result<()> {
        let folder = folder.to_owned();
        archive::consume(archive, move |archive| {
            inward::copy(&mut self.view()?, &folder, archive, follow_link)
        })
        .await
    }

    /// Packs a path under its last name.
    pub async fn copy_out(self, path: &str, follow_link: bool) -> Result<Reader> {
        let path = path.to_owned();
        archive::on_thread(move || outward::copy(self.view()?, &path, follow_link)).await
    }

    /// Reads a file of at most `limit` bytes. `None` if there is none, or something else.
    pub async fn read(self, path: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let archive = match self.copy_out(path, true).await {
            Err(error) if error.kind() == ErrorKind::PathNotFound => return Ok(None),
            archive => archive?,
        };
        let path = path.to_owned();
        archive::consume(archive, move |archive| {
            let (mut entries, mut content) = (Entries::new(&mut *archive), Vec::new());
            match entries.next_entry().map_err(broken)?.map(|entry| entry.kind) {
                Some(Kind::File(size)) if size > limit => {
                    Err(Error::invalid(format!("{path} is larger than {limit} bytes")))
                }
                Some(Kind::File(_)) => {
                    std::io::copy(&mut entries, &mut content).map_err(broken)?;
                    // The archive ends only when the container's files have been let go.
                    std::io::copy(archive, &mut std::io::sink()).map_err(broken)?;
                    Ok(Some(content))
                }
                _ => Ok(None),
            }
        })
        .await
    }

    /// Gives the folder beneath each tmpfs the mode that the tmpfs is to have. Before version
    /// 1.1.8, runc gives a tmpfs the mode of that folder, whatever its options say.
    pub(crate) async fn shape_mount_points(self) -> Result<()> {
        if !self.files.shapes_tmpfs() {
            return self.files.close().await;
        }
        archive::on_thread(move || inward::shape_mount_points(&self.view()?)).await
    }
}

/// An error of a stream from the runtime, or the driver's own error inside it.
fn broken(error: std::io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| Error::runtime(format!("the copy broke off: {error}")))
}
