//! Opening a container's root: its live task's, or else its snapshot's.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use containerd_client::services::v1::Container;
use containerd_client::types::Mount;
use containerd_client::types::v1::Status;
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::thread::UnshareFlags;
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::archive::on_thread;
use sandbox_driver_core::backend::{Files, LocalFiles};
use sandbox_driver_helper::segments;

use crate::ContainerdBackend;

const HELPER_TIMEOUT: Duration = Duration::from_secs(10);

fn unusable(error: io::Error) -> Error {
    Error::runtime(format!("cannot use the container's files: {error}"))
}

impl ContainerdBackend {
    /// A container's files as its task sees them, or as its next task will.
    pub(crate) async fn open_files(
        &self,
        container: &Container,
        writes: bool,
    ) -> Result<Arc<dyn Files>> {
        let id = ContainerId::new(&container.id);
        let alive = |status| matches!(status, Status::Running | Status::Pausing | Status::Paused);
        match self.task(&id).await?.filter(|task| alive(task.status())) {
            Some(task) if crate::programs::is_plain_runc(container) => {
                let log = self.data().await?.log(&id);
                let root = on_thread(move || {
                    let seen = LocalFiles::root_of(task.pid, &id);
                    seen.or_else(|error| ask_helper(&log, task.pid).map_err(|_| unusable(error)))
                });
                Ok(Arc::new(LocalFiles::of_task(root.await?)))
            }
            // The process of another runtime may be a sandbox's kernel, with a root of its own.
            _ => Ok(Arc::new(self.stored_files(container, writes).await?)),
        }
    }

    pub(super) async fn stored_files(
        &self,
        container: &Container,
        writes: bool,
    ) -> Result<LocalFiles> {
        let at = self.data().await?.container(&ContainerId::new(&container.id)).join("root");
        let layers = self.rootfs(container).await?;
        let root = on_thread(move || open_snapshot(&layers, &at, writes).map_err(unusable)).await?;
        let sources = super::mounts::mounts_of(container)?.volumes.into_iter().map(|mount| {
            let source = PathBuf::from(String::from(mount.source));
            (mount.target.into(), fs::canonicalize(&source).unwrap_or(source))
        });
        Ok(LocalFiles::at_rest(root, sources.collect()))
    }
}

/// From another pid namespace the task cannot be seen. Its log helper can see it.
fn ask_helper(log: &Path, pid: u32) -> io::Result<OwnedFd> {
    // The whole path may be too long for a socket.
    let folder = File::open(log)?;
    let mut helper =
        UnixStream::connect(format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), segments::ROOT))?;
    helper.set_read_timeout(Some(HELPER_TIMEOUT))?;
    helper.write_all(&pid.to_le_bytes())?;
    let (mut space, mut byte) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        &helper,
        &mut [IoSliceMut::new(&mut byte)],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    let root = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut sent) => sent.next(),
        _ => None,
    });
    root.ok_or(io::ErrorKind::NotFound.into())
}

/// Mounts a snapshot where only this thread sees it, and keeps it by its open root alone. So it goes
/// when that is closed, or the process dies. The thread is of no use afterwards.
#[allow(unsafe_code)]
fn open_snapshot(layers: &[Mount], at: &Path, writes: bool) -> io::Result<OwnedFd> {
    // SAFETY: only `FILES` is unsafe to unshare, since other threads' descriptors would be lost.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    rustix::mount::mount_change(
        "/",
        MountPropagationFlags::REC | MountPropagationFlags::DOWNSTREAM,
    )?;
    fs::create_dir_all(at)?;
    // Letting go of a writable overlay waits for the whole disk to be synced.
    let flags = if writes { MountFlags::empty() } else { MountFlags::RDONLY };
    layers.iter().try_for_each(|layer| mount(layer, at, flags))?;
    let root = File::open(at)?;
    rustix::mount::unmount(at, UnmountFlags::DETACH)?;
    Ok(root.into())
}

fn mount(layer: &Mount, at: &Path, mut flags: MountFlags) -> io::Result<()> {
    let mut data = Vec::new();
    for option in &layer.options {
        match (option.as_str(), option.strip_prefix("lowerdir=")) {
            ("bind" | "rbind", _) => flags |= MountFlags::BIND,
            (_, Some(folders)) => data.push(format!("lowerdir={}", shortened(folders)?)),
            _ => data.push(option.clone()),
        }
    }
    let data = CString::new(data.join(","))?;
    Ok(rustix::mount::mount(&layer.source, at, &layer.r#type, flags, data.as_c_str())?)
}

/// A mount's options must fit in a page, so the layers are named from the folder that holds them.
fn shortened(folders: &str) -> io::Result<String> {
    let folders: Vec<_> = folders.split(':').map(Path::new).collect();
    let holds_all = |parent: &&Path| folders.iter().all(|folder| folder.starts_with(parent));
    let common = folders[0].ancestors().skip(1).find(holds_all).unwrap_or(Path::new("/"));
    std::env::set_current_dir(common)?;
    let short = folders.iter().map(|folder| folder.strip_prefix(common).unwrap_or(folder));
    Ok(short.map(|folder| folder.display().to_string()).collect::<Vec<_>>().join(":"))
}
