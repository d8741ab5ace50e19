//! What only a process in the shim's own namespaces can do for a containerd task.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::{segments, sys};

/// The `/dev/shm` that an anchor's workloads share, mounted while this lives.
pub(crate) struct SharedMemory(PathBuf);

impl SharedMemory {
    /// Mounts it, if the container's folder has a place for it. Without the place no workload
    /// starts, so it is removed if the mount fails: a folder on disk would have no bound.
    pub(crate) fn mount(container: &Path) -> Option<Self> {
        let at = Some(container.join("shm")).filter(|at| at.is_dir())?;
        sys::unmount(&at);
        match sys::mount_tmpfs(&at, c"mode=1777,size=65536k") {
            Ok(()) => Some(Self(at)),
            Err(_) => fs::remove_dir_all(at).ok().and(None),
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        sys::unmount(&self.0);
    }
}

/// A shim runs in its task's bundle, and containerd's API does not say where that is.
pub(crate) fn note_bundle(log: &Path) -> io::Result<()> {
    fs::write(log.join(segments::BUNDLE), std::env::current_dir()?.as_os_str().as_encoded_bytes())
}

/// Hands the task's root to a driver that cannot see its process, since it is in another pid
/// namespace. The driver sends the pid. Only root may enter the log's folder.
pub(crate) fn serve_root(log: &Path, container: String) -> io::Result<()> {
    let _ = fs::remove_file(log.join(segments::ROOT));
    // The whole path may be too long for a socket.
    let folder = File::open(log)?;
    let listener =
        UnixListener::bind(format!("/proc/self/fd/{}/{}", folder.as_raw_fd(), segments::ROOT))?;
    let answer = move |mut driver: UnixStream| {
        let mut pid = [0; 4];
        driver.read_exact(&mut pid)?;
        let process = format!("/proc/{}", u32::from_le_bytes(pid));
        let root = File::open(format!("{process}/root"))?;
        if fs::read_to_string(format!("{process}/cgroup"))?.contains(&container) {
            sys::send_descriptor(&driver, &root)?;
        }
        io::Result::Ok(())
    };
    let serve = move || listener.incoming().flatten().for_each(|driver| drop(answer(driver)));
    std::thread::Builder::new().spawn(serve).map(drop)
}
