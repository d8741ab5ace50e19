//! Containers' and daemons' processes, found through `/proc` with no help from a daemon.
//!
//! A [`Process`] is made only for a pid that is in a testbed's cgroups or in those of the container
//! that was asked for, or for that container's monitor. So no other is signalled.

use std::collections::BTreeSet;
use std::fs;

use anyhow::{Context, Result};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::process::{Pid, Signal};
use sandbox_driver::ContainerId;

use crate::sync::until;

/// In the name of each cgroup that a kubelet makes.
const PODS: &str = "/kubepods/";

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

    /// The processes with a cgroup that `fits`, the oldest first.
    fn all(&self, fits: impl Fn(&str) -> bool) -> Vec<Process> {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let mut found: Vec<_> = pids.filter_map(|pid| self.own(pid, &fits)).collect();
        found.sort_by_key(|process| (process.started, process.pid));
        found
    }

    fn processes(&self, container: &ContainerId) -> Vec<Process> {
        self.all(|cgroup| cgroup.contains(container.as_str()) && !cgroup.contains("conmon-"))
    }

    /// The containers of Pods that have a process, other than the pause containers.
    pub(crate) fn workloads_in_pods(&self) -> BTreeSet<ContainerId> {
        let is_workload = |process: &Process| {
            let name = fs::read_to_string(format!("/proc/{}/comm", process.pid));
            name.is_ok_and(|name| name != "pause\n" && !name.starts_with("runc"))
        };
        let all = self.all(|cgroup| cgroup.contains(PODS)).into_iter().filter(is_workload);
        all.filter_map(|process| Some(ContainerId::new(process.place_in_pod()?.1))).collect()
    }

    /// The pause process of the Pod that a container is in, which is its oldest.
    pub(crate) fn pause_beside(&self, container: &ContainerId) -> Option<Process> {
        let (pod, _) = self.task(container)?.place_in_pod()?;
        self.all(|cgroup| cgroup.contains(&pod)).into_iter().next()
    }

    pub(crate) fn parent_of_task(&self, container: &ContainerId) -> Option<Process> {
        self.own(self.task(container)?.parent, |_| true)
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
        let parent = self.parent_of_task(container)?;
        let command = fs::read(format!("/proc/{}/cmdline", parent.pid)).ok()?;
        String::from_utf8_lossy(&command).contains(container.as_str()).then_some(parent)
    }
}

impl Process {
    fn is_alive(&self) -> bool {
        stat(self.pid).is_some_and(|now| now.started == self.started)
    }

    /// The last two parts of its cgroup: the Pod's, and the container's id.
    fn place_in_pod(&self) -> Option<(String, String)> {
        let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", self.pid)).ok()?;
        let mut parts =
            cgroups.lines().find(|line| line.contains(PODS))?.rsplit('/').map(String::from);
        parts.next().zip(parts.next()).map(|(container, pod)| (pod, container))
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        let pid = Pid::from_raw(self.pid.cast_signed()).context("a pid is 0")?;
        match self.is_alive().then(|| rustix::process::kill_process(pid, signal)) {
            None | Some(Ok(()) | Err(rustix::io::Errno::SRCH)) => Ok(()),
            Some(Err(error)) => Err(error.into()),
        }
    }

    /// Sends a signal, and waits for the process to end.
    pub(crate) async fn end(&self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        until(&format!("the process {} to end", self.pid), || async {
            (!self.is_alive()).then_some(())
        })
        .await
    }
}
