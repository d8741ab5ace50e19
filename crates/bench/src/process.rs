//! Processes: killing the testbed's tasks, and what a process uses.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use procfs_core::FromRead;
use procfs_core::process::{self, Stat};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit, Signal};
use sandbox_driver::Status;

/// The task of a sandbox's first container.
pub(crate) struct Task(OwnedFd);

impl Task {
    pub(crate) fn of(status: &Status) -> Result<Self> {
        let main = &status.containers[0];
        let (pid, id) = main.pid.zip(main.id.as_ref()).context("it has no task")?;
        let raw = Pid::from_raw(pid.cast_signed()).context("a pid is 0")?;
        let fd = rustix::process::pidfd_open(raw, PidfdFlags::empty())?;
        let cgroups = std::fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        ensure!(cgroups.contains(id.as_str()), "the process {pid} is not in {id}");
        Ok(Self(fd))
    }

    pub(crate) fn kill(&self) -> Result<()> {
        Ok(rustix::process::pidfd_send_signal(&self.0, Signal::KILL)?)
    }

    /// The floor: when a thread that does nothing but wait on a pidfd learns of the death.
    pub(crate) fn await_death(&self) -> Result<std::thread::JoinHandle<Result<Instant>>> {
        let fd = self.0.try_clone()?;
        Ok(std::thread::spawn(move || {
            rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], None)?;
            Ok(Instant::now())
        }))
    }
}

/// The CPU time of these processes and of the children that they have waited for.
pub(crate) fn cpu_time(pids: &[u32]) -> Result<Duration> {
    let mut ticks = 0;
    for pid in pids {
        let stat = Stat::from_file(format!("/proc/{pid}/stat"))?;
        ticks += stat.utime + stat.stime + u64::try_from(stat.cutime + stat.cstime)?;
    }
    Ok(Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second()))
}

/// The most memory that a process has had resident, in KiB.
pub(crate) fn peak_kib(pid: u32) -> Result<f64> {
    let status = process::Status::from_file(format!("/proc/{pid}/status"))?;
    Ok(status.vmhwm.context("the status has no VmHWM")? as f64)
}

pub(crate) fn raise_descriptor_limit() -> Result<()> {
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
