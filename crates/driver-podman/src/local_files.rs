//! Opening a container's files on Podman's own host.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use sandbox_driver_api::{ContainerId, ErrorKind, Result};
use sandbox_driver_core::backend::{Backend, Files, LocalFiles};

use crate::{PodmanBackend, facts};

/// `None` unless this process is root there, and sees the ids that the container sees.
pub(crate) async fn open(
    backend: &PodmanBackend,
    id: &ContainerId,
    container: &facts::Container,
) -> Result<Option<Box<dyn Files>>> {
    if !rustix::process::geteuid().is_root() || backend.serving_process().await.is_none() {
        return Ok(None);
    }
    // Under a user namespace the ids on disk are not those that the container sees.
    let is_unmapped = |root: &File| root.metadata().is_ok_and(|root| root.uid() == 0);
    if container.is_alive() {
        let root = container.pid().and_then(|pid| LocalFiles::root_of(pid, id).ok());
        let root = root.map(File::from).filter(is_unmapped);
        return Ok(root.map(|root| Box::new(LocalFiles::of_task(root.into())) as _));
    }
    // An open folder keeps its file system, so Podman can let go of it at once.
    let reply = backend.api.post(&format!("/containers/{id}/mount")).accepted().await?;
    let host = PathBuf::from(format!("/proc/{}/root", reply.peer_pid.unwrap_or(0)));
    let there = |path: &Path| host.join(path.strip_prefix("/").unwrap_or(path));
    let mounted = reply.text().await.map(|path| there(path.trim().trim_matches('"').as_ref()));
    let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
    let root = mounted.as_ref().ok().filter(|at| device(at) != at.parent().and_then(device));
    let root = root.and_then(|at| File::open(at).ok()).filter(is_unmapped);
    match backend.api.post(&format!("/containers/{id}/unmount")).accepted().await {
        // It has been started meanwhile, and Podman unmounts it as it ends.
        Err(error) if error.kind() == ErrorKind::Runtime => {
            tracing::debug!(%error, "it stays mounted")
        }
        unmounted => drop(unmounted?),
    }
    let sources = container.mounts().map(|mount| {
        let source = std::fs::canonicalize(&mount.source).unwrap_or(mount.source.clone().into());
        (PathBuf::from(&mount.destination), there(&source))
    });
    Ok(root.map(|root| Box::new(LocalFiles::at_rest(root.into(), sources.collect())) as _))
}
