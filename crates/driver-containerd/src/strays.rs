//! The processes of a task that containerd has forgotten.
//!
//! containerd gives up a request when its client dies. If that is between the start of a shim and
//! the end of the task's creation, the shim and its log helper may live on with no task on record.
//! The next create then finds that shim by its socket, and starts a second log helper, which waits
//! for ever for the first one's lock. The live test `a_killed_caller_leaves_nothing` plays this.
//!
//! The file `shim` in a container's folder exists from before a task is created until it is known
//! to be deleted, so `/proc` is searched only after something has gone wrong.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::socket;
use sha2::{Digest, Sha256};

use crate::ContainerdBackend;
use crate::data::{file_error, share};

impl ContainerdBackend {
    async fn shim_mark(&self, id: &ContainerId) -> Result<PathBuf> {
        Ok(self.data().await?.container(id).join("shim"))
    }

    /// Notes that a shim may exist. Until the file is dropped, no process takes it for a stray.
    pub(crate) async fn expect_shim(&self, id: &ContainerId) -> Result<File> {
        let mark = self.shim_mark(id).await?;
        async { share(File::create(&mark)?).await }.await.map_err(|error| file_error(&mark, &error))
    }

    /// Notes that containerd has ended the shim.
    pub(crate) async fn shim_ended(&self, id: &ContainerId) -> Result<()> {
        let mark = self.shim_mark(id).await?;
        match fs::remove_file(&mark) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(file_error(&mark, &error)),
            _ => Ok(()),
        }
    }

    /// Ends the container's processes, if containerd has no task for it and nobody is making one.
    pub(crate) async fn end_strays(&self, id: &ContainerId) -> Result<()> {
        let log = self.data().await?.log(id);
        // Release 0.1 made no mark, and its strays show by the log's lock.
        if crate::logs::is_written(&log).unwrap_or(false) {
            self.expect_shim(id).await?;
        }
        let Ok(mark) = File::open(self.shim_mark(id).await?) else { return Ok(()) };
        if mark.try_lock().is_err() || self.task(id).await?.is_some() {
            return Ok(());
        }
        let owned = id.clone();
        let ended = tokio::task::spawn_blocking(move || end_all(&owned, &log)).await;
        ended.map_err(io::Error::other).flatten().map_err(|error| {
            Error::runtime(format!("cannot end what is left of the task of {id}: {error}"))
        })?;
        if let Some(socket) = self.shim_socket(id).await {
            let _ = fs::remove_file(socket);
        }
        Ok(())
    }

    /// The socket that a shim removes only if it ends by itself, as the daemon sees it.
    async fn shim_socket(&self, id: &ContainerId) -> Option<String> {
        let daemon = socket::connect(&self.options.socket).await.ok()?;
        let (pid, address) = (daemon.peer_cred().ok()?.pid()?, daemon.peer_addr().ok()?);
        let task = address.as_pathname()?.join(&self.options.namespace).join(id.as_str());
        let name = hex::encode(Sha256::digest(task.as_os_str().as_encoded_bytes()));
        Some(format!("/proc/{pid}/root/run/containerd/s/{name}"))
    }
}

/// Searches again after each round, since a stray may have started another meanwhile.
fn end_all(id: &ContainerId, log: &Path) -> io::Result<()> {
    loop {
        let mut found = false;
        for entry in fs::read_dir("/proc")?.flatten() {
            let Ok(pid) = entry.file_name().to_string_lossy().parse() else { continue };
            let is_stray = || belongs_to(&entry.path(), id, log);
            if is_stray() {
                tracing::debug!(%id, pid, "a process has outlived its task");
                kill(pid, is_stray)?;
                found = true;
            }
        }
        if !found {
            return Ok(());
        }
    }
}

fn arguments(process: &Path) -> Vec<String> {
    let line = fs::read(process.join("cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&line).split_terminator('\0').map(String::from).collect()
}

fn option<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    Some(&arguments.windows(2).find(|pair| pair[0] == name)?[1])
}

/// Whether a process is the container's shim or log helper.
fn belongs_to(process: &Path, id: &ContainerId, log: &Path) -> bool {
    let arguments = arguments(process);
    let program = arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
    if program.starts_with("containerd-shim") {
        // containerd runs `delete` to clear up after a shim.
        let clears_up = arguments.last().is_some_and(|verb| verb == "delete");
        return option(&arguments, "-id") == Some(id.as_str()) && !clears_up;
    }
    let folder =
        option(&arguments, "log").and_then(|size_and_folder| size_and_folder.split_once(':'));
    program == "sandbox-helper" && folder.is_some_and(|(_, folder)| Path::new(folder) == log)
}

/// Kills a process that is still a stray once its pid is pinned, and waits for its end.
#[cfg(target_os = "linux")]
fn kill(pid: i32, is_stray: impl Fn() -> bool) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, Timespec};
    use rustix::io::Errno;
    use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

    const DEADLINE: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
    let killed = || {
        let process = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        if !is_stray() {
            return Ok(());
        }
        pidfd_send_signal(&process, Signal::KILL)?;
        match rustix::event::poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&DEADLINE))? {
            0 => Err(Errno::TIMEDOUT),
            _ => Ok(()),
        }
    };
    match killed() {
        Err(Errno::SRCH | Errno::INTR) => Ok(()),
        killed => Ok(killed?),
    }
}

#[cfg(not(target_os = "linux"))]
fn kill(_: i32, _: impl Fn() -> bool) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
