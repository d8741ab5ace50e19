//! The processes and files of a task that containerd has forgotten.
//!
//! containerd gives up a request when its client dies. If that is between the start of a shim and
//! the end of the task's creation, the shim and its log helper may live on with no task on record.
//! The next create then finds that shim by its socket, and starts a second log helper, which waits
//! for ever for the first one's lock. The live test `a_killed_caller_leaves_nothing` plays this.
//!
//! `runc init` may live on too. It then makes its mount points in a bundle that containerd has
//! removed, and each later create fails on that folder. See `a_late_runc_init_leaves_nothing`.
//!
//! The file `shim` in a container's folder exists from before a task is created until it is known
//! to be deleted, so `/proc` is searched only after something has gone wrong.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::socket;
use sandbox_driver_helper::segments;
use sha2::{Digest, Sha256};

use crate::data::{file_error, share};
use crate::{ContainerdBackend, oci};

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
        if segments::is_written(&log).unwrap_or(false) {
            self.expect_shim(id).await?;
        }
        let Ok(mark) = File::open(self.shim_mark(id).await?) else { return Ok(()) };
        if mark.try_lock().is_err() || self.task(id).await?.is_some() {
            return Ok(());
        }
        let (owned, log_folder) = (id.clone(), log.clone());
        let cgroup = oci::cgroup(&self.options.namespace, id.as_str());
        let ended = tokio::task::spawn_blocking(move || {
            end_all(|process| is_shim(&arguments(process), &owned), Duration::ZERO)?;
            end_all(|process| lives_in(process, &cgroup), Duration::ZERO)?;
            end_all(|process| is_log_helper(&arguments(process), &log_folder), LAST_OUTPUT)
        })
        .await;
        ended.map_err(io::Error::other).flatten().map_err(|error| {
            Error::runtime(format!("cannot end what is left of the task of {id}: {error}"))
        })?;
        self.remove_orphaned_files(id, &log).await;
        Ok(())
    }

    /// The files are in the daemon's mount namespace, which only a driver that sees its pid can reach.
    async fn remove_orphaned_files(&self, id: &ContainerId, log: &Path) -> Option<()> {
        let daemon = socket::connect(&self.options.socket).await.ok()?;
        let (pid, address) = (daemon.peer_cred().ok()?.pid()?, daemon.peer_addr().ok()?);
        // A shim removes its socket only if it ends by itself.
        let task = address.as_pathname()?.join(&self.options.namespace).join(id.as_str());
        let name = hex::encode(Sha256::digest(task.as_os_str().as_encoded_bytes()));
        let _ = fs::remove_file(format!("/proc/{pid}/root/run/containerd/s/{name}"));

        let bundle = fs::read_to_string(log.join(segments::BUNDLE)).ok()?;
        let bundle = PathBuf::from(format!("/proc/{pid}/root{bundle}"));
        bundle.ends_with(id.as_str()).then(|| remove_if_stray(&bundle))?.ok()
    }
}

/// Removes a bundle that has no `config.json`. containerd writes that before the container's files
/// are mounted, so `rootfs` is read first: what it held by then cannot be those files.
fn remove_if_stray(bundle: &Path) -> io::Result<()> {
    let rootfs = bundle.join("rootfs");
    let has_mount_points = fs::read_dir(&rootfs).is_ok_and(|mut entries| entries.next().is_some());
    if bundle.join("config.json").try_exists()? {
        Ok(())
    } else if has_mount_points {
        fs::remove_dir_all(bundle)
    } else {
        let _ = fs::remove_dir(rootfs);
        fs::remove_dir(bundle)
    }
}

/// Ends each process that `is_orphan` picks by its folder in `/proc`, after `grace` to end by itself.
/// It searches again after each round, since an orphan may have started another meanwhile.
fn end_all(is_orphan: impl Fn(&Path) -> bool, grace: Duration) -> io::Result<()> {
    let mut found = true;
    while std::mem::take(&mut found) {
        for entry in fs::read_dir("/proc")?.flatten() {
            let Ok(pid) = entry.file_name().to_string_lossy().parse() else { continue };
            let is_orphan = || is_orphan(&entry.path());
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

fn lives_in(process: &Path, cgroup: &str) -> bool {
    let cgroups = fs::read_to_string(process.join("cgroup")).unwrap_or_default();
    // A zombie keeps its cgroup, and has no arguments.
    cgroups.lines().any(|line| line.ends_with(cgroup)) && !arguments(process).is_empty()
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

    #[test]
    fn only_a_live_process_in_the_containers_own_cgroup_is_picked() {
        let process = tempfile::tempdir().unwrap();
        let picked = |cgroups: &str, line: &str| {
            fs::write(process.path().join("cgroup"), cgroups).unwrap();
            fs::write(process.path().join("cmdline"), line).unwrap();
            lives_in(process.path(), &oci::cgroup("default", "c1"))
        };
        assert!(picked("0::/default/c1\n", "runc\0init\0"));
        assert!(picked("4:memory:/default/c1\n0::/\n", "runc\0init\0"));
        assert!(!picked("0::/default/c1\n", ""));
        assert!(!picked("0::/default/c12\n", "sh\0"));
        assert!(!picked("0::/not-default/c1\n", "sh\0"));
    }

    #[test]
    fn a_bundle_is_removed_only_if_containerd_did_not_make_it() {
        let root = tempfile::tempdir().unwrap();
        let bundle = root.path().join("c1");
        for made in ["", "rootfs", "rootfs/dev/pts"] {
            fs::create_dir_all(bundle.join(made)).unwrap();
            remove_if_stray(&bundle).unwrap();
            assert!(!bundle.exists(), "{made}");
        }
        fs::create_dir_all(bundle.join("rootfs/home")).unwrap();
        fs::write(bundle.join("config.json"), "{}").unwrap();
        remove_if_stray(&bundle).unwrap();
        assert!(bundle.join("rootfs/home").exists());
    }
}
