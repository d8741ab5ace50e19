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
use std::time::Duration;

use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::socket;
use sha2::{Digest, Sha256};

use crate::ContainerdBackend;
use crate::data::{file_error, share};

/// A log helper ends by itself once it has stored what a dead task wrote last.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

impl ContainerdBackend {
    async fn shim_mark(&self, id: &ContainerId) -> Result<PathBuf> {
        Ok(self.data().await?.container(id).join("shim"))
    }

    /// Notes that a shim may exist. Until the file is dropped, no process takes it for an orphan.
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
    pub(crate) async fn end_orphans(&self, id: &ContainerId) -> Result<()> {
        let log = self.data().await?.log(id);
        // Release 0.1 made no mark, and its orphans show by the log's lock.
        if sandbox_driver_helper::segments::is_written(&log).unwrap_or(false) {
            self.expect_shim(id).await?;
        }
        let Ok(mark) = File::open(self.shim_mark(id).await?) else { return Ok(()) };
        if mark.try_lock().is_err() || self.task(id).await?.is_some() {
            return Ok(());
        }
        let owned = id.clone();
        let ended = tokio::task::spawn_blocking(move || {
            end_all(|arguments| is_shim(arguments, &owned), Duration::ZERO)?;
            end_all(|arguments| is_log_helper(arguments, &log), LAST_OUTPUT)
        })
        .await;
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

/// Ends each process that `is_orphan` picks by its arguments, after `grace` to end by itself. It
/// searches again after each round, since an orphan may have started another meanwhile.
fn end_all(is_orphan: impl Fn(&[String]) -> bool, grace: Duration) -> io::Result<()> {
    let mut found = true;
    while std::mem::take(&mut found) {
        for entry in fs::read_dir("/proc")?.flatten() {
            let Ok(pid) = entry.file_name().to_string_lossy().parse() else { continue };
            let is_orphan = || is_orphan(&arguments(&entry.path()));
            if is_orphan() {
                tracing::debug!(pid, "a process has outlived its task");
                end(pid, is_orphan, grace)?;
                found = true;
            }
        }
    }
    Ok(())
}

fn arguments(process: &Path) -> Vec<String> {
    let line = fs::read(process.join("cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&line).split_terminator('\0').map(String::from).collect()
}

fn option<'a>(arguments: &'a [String], name: &str) -> Option<&'a str> {
    Some(&arguments.windows(2).find(|pair| pair[0] == name)?[1])
}

fn program(arguments: &[String]) -> &str {
    arguments.first().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
}

fn is_shim(arguments: &[String], id: &ContainerId) -> bool {
    // containerd runs `delete` to clear up after a shim.
    let clears_up = arguments.last().is_some_and(|verb| verb == "delete");
    program(arguments).starts_with("containerd-shim")
        && option(arguments, "-id") == Some(id.as_str())
        && !clears_up
}

fn is_log_helper(arguments: &[String], log: &Path) -> bool {
    let size_and_folder = option(arguments, "log").and_then(|both| both.split_once(':'));
    program(arguments) == "sandbox-helper"
        && size_and_folder.is_some_and(|(_, folder)| Path::new(folder) == log)
}

/// Ends a process that is still an orphan once its pid is pinned, and waits for that.
#[cfg(target_os = "linux")]
fn end(pid: i32, is_orphan: impl Fn() -> bool, grace: Duration) -> io::Result<()> {
    use rustix::event::{PollFd, PollFlags, poll};
    use rustix::io::Errno;
    use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

    const DEATH_TIMEOUT: Duration = Duration::from_secs(30);
    let ended = || {
        let process = pidfd_open(Pid::from_raw(pid).ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
        let ends_within = |limit: Duration| {
            let limit = limit.try_into().map_err(|_| Errno::INVAL)?;
            poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit)).map(|ready| ready > 0)
        };
        if !is_orphan() || ends_within(grace)? {
            return Ok(());
        }
        pidfd_send_signal(&process, Signal::KILL)?;
        ends_within(DEATH_TIMEOUT)?.then_some(()).ok_or(Errno::TIMEDOUT)
    };
    match ended() {
        Err(Errno::SRCH | Errno::INTR) => Ok(()),
        ended => Ok(ended?),
    }
}

#[cfg(not(target_os = "linux"))]
fn end(_: i32, _: impl Fn() -> bool, _: Duration) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_containers_own_shim_and_log_helper_are_picked() {
        let picked = |line: &str| {
            let arguments: Vec<_> = line.split(' ').map(String::from).collect();
            is_shim(&arguments, &ContainerId::new("c1"))
                || is_log_helper(&arguments, Path::new("/data/c1/log"))
        };
        assert!(picked("/usr/bin/containerd-shim-runc-v2 -namespace default -id c1 -address /s"));
        assert!(picked("/data/sandbox-helper log 1024:/data/c1/log"));
        for other in [
            "/usr/bin/containerd-shim-runc-v2 -namespace default -id c12 -address /s",
            "/usr/bin/containerd-shim-runc-v2 -id c1 delete",
            "/data/sandbox-helper log 1024:/data/c12/log",
            "/data/sandbox-helper hold /data/c1/network",
            "grep containerd-shim -id c1",
        ] {
            assert!(!picked(other), "{other}");
        }
    }
}
