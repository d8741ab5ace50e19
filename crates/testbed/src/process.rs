//! Containers' and daemons' processes, found through `/proc` with no help from a daemon.
//!
//! A [`Process`] is made only for a pid that is in a testbed's cgroups or in those of the container
//! that was asked for, or for that container's monitor. So no other is signalled.

use std::fs;

use anyhow::{Context, Result};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::process::{Pid, Signal};
use sandbox_driver::ContainerId;

use crate::sync::until;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Process {
    pub pid: u32,
    parent: u32,
    started: u64,
}

/// A process that has not exited.
fn stat(pid: u32) -> Option<Process> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    // The first thread of a process that is killed becomes a zombie before the others are gone.
    let ended = matches!(stat.state, 'Z' | 'X') && stat.num_threads == 1;
    let process = Process { pid, parent: stat.ppid.try_into().ok()?, started: stat.starttime };
    (!ended).then_some(process)
}

/// Finds processes whose cgroups have this text in their names.
pub(crate) struct Processes(pub String);

impl Processes {
    /// The process with this pid, if one of its cgroups is in scope and `fits`.
    fn own(&self, pid: u32, fits: impl Fn(&str) -> bool) -> Option<Process> {
        let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
        cgroups
            .lines()
            .any(|line| line.contains(&self.0) && fits(line))
            .then(|| stat(pid))
            .flatten()
    }

    pub(crate) fn daemon(&self, pid: u32) -> Option<Process> {
        self.own(pid, |_| true)
    }

    /// The container's processes, the oldest first.
    fn processes(&self, container: &ContainerId) -> Vec<Process> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let fits =
            |cgroup: &str| cgroup.contains(container.as_str()) && !cgroup.contains("conmon-");
        let mut found: Vec<_> = pids.filter_map(|pid| self.own(pid, fits)).collect();
        found.sort_by_key(|process| (process.started, process.pid));
        found
    }

    pub(crate) fn task(&self, container: &ContainerId) -> Option<Process> {
        // gVisor's file server is older than its kernel.
        let is_gofer = |process: &Process| {
            fs::read(format!("/proc/{}/cmdline", process.pid))
                .is_ok_and(|line| line.starts_with(b"runsc-gofer"))
        };
        self.processes(container).into_iter().find(|process| !is_gofer(process))
    }

    pub(crate) fn child_of_task(&self, container: &ContainerId) -> Option<Process> {
        let processes = self.processes(container);
        processes
            .iter()
            .find(|process| Some(process.parent) == processes.first().map(|task| task.pid))
            .cloned()
    }

    pub(crate) fn monitor(&self, container: &ContainerId) -> Option<Process> {
        let parent = self.own(self.task(container)?.parent, |_| true)?;
        let command = fs::read(format!("/proc/{}/cmdline", parent.pid)).ok()?;
        String::from_utf8_lossy(&command).contains(container.as_str()).then_some(parent)
    }
}

impl Process {
    fn is_alive(&self) -> bool {
        stat(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// Sends a signal, and waits for the process to end.
    pub(crate) async fn end(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.pid.cast_signed()).context("a pid is 0")?;
        if self.is_alive() {
            match rustix::process::kill_process(pid, signal) {
                Ok(()) | Err(rustix::io::Errno::SRCH) => {}
                Err(error) => return Err(error.into()),
            }
        }
        until(&format!("the process {} to end", self.pid), || async {
            (!self.is_alive()).then_some(())
        })
        .await
    }
}
