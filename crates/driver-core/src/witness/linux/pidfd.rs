//! A pidfd on the async reactor.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};
use rustix::process::{Pid, PidfdFlags};
use sandbox_driver_api::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::decode;
use crate::model::WaitStatus;
use crate::reactor::register;

/// `PIDFD_GET_INFO` and `PIDFD_INFO_EXIT`, as `linux/pidfd.h` has them.
const GET_INFO: Opcode = opcode::read_write::<Info>(0xff, 11);
const INFO_EXIT: u64 = 1 << 3;

/// The first version of `struct pidfd_info`, which every later kernel still takes.
#[derive(Default)]
#[repr(C)]
struct Info {
    mask: u64,
    cgroup: u64,
    /// Three pids, and eight ids of users and groups.
    ids: [u32; 11],
    exit_code: i32,
}

pub(super) struct PidFd(AsyncFd<OwnedFd>);

impl PidFd {
    pub(super) fn open(pid: u32) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
        let fd =
            rustix::process::pidfd_open(pid.ok_or(rustix::io::Errno::SRCH)?, PidfdFlags::empty())?;
        register(fd, Interest::READABLE).map(Self)
    }

    /// Whether the process has exited, at this instant.
    pub(super) fn is_dead(&self) -> bool {
        let mut fds = [PollFd::new(&self.0, PollFlags::IN)];
        let ready =
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&Timespec::default())));
        ready == Ok(1)
    }

    /// Waits for the process to exit.
    pub(super) async fn death(&self) {
        while let Ok(mut ready) = self.0.readable().await {
            if self.is_dead() {
                return;
            }
            ready.clear_ready();
        }
        // The reactor is shutting down, and this task with it.
        std::future::pending().await
    }

    /// Returns whether the process was there to be signalled.
    pub(super) fn signal(&self, signal: Signal) -> bool {
        rustix::process::Signal::from_named_raw(signal.number())
            .is_some_and(|signal| rustix::process::pidfd_send_signal(&self.0, signal).is_ok())
    }

    /// How the process ended, once its parent has reaped it.
    pub(super) fn wait_status(&self) -> Option<WaitStatus> {
        let info = self.info().filter(|info| info.mask & INFO_EXIT != 0)?;
        decode::wait_status(info.exit_code)
    }

    /// The ioctl came in Linux 6.13, and its exit field in 6.15. A seccomp filter may forbid it.
    pub(super) fn gives_wait_status(&self, release: &str) -> bool {
        let mut numbers = release.split(['.', '-']).map(|part| part.parse::<u32>().unwrap_or(0));
        (numbers.next(), numbers.next()) >= (Some(6), Some(15)) && self.info().is_some()
    }

    #[allow(unsafe_code)]
    fn info(&self) -> Option<Info> {
        let mut info = Info { mask: INFO_EXIT, ..Info::default() };
        // SAFETY: the request's number encodes the size of `Info`, and the kernel touches no more than
        // that. `Info` holds only integers, so whatever it writes is a value.
        unsafe { ioctl(&self.0, Updater::<GET_INFO, Info>::new(&mut info)) }.ok()?;
        Some(info)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
