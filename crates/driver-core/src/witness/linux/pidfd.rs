//! A pidfd on the async reactor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};
use sandbox_driver_api::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::model::WaitStatus;
use crate::reactor::register;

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
        let info = self.info().filter(|info| info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0)?;
        super::wait_status(info.exit_code)
    }

    /// The ioctl came in Linux 6.13, and its exit field in 6.15. A seccomp filter may forbid it.
    pub(super) fn gives_wait_status(&self, release: &str) -> bool {
        let mut numbers = release.split(['.', '-']).map(|part| part.parse::<u32>().unwrap_or(0));
        (numbers.next(), numbers.next()) >= (Some(6), Some(15)) && self.info().is_some()
    }

    #[allow(unsafe_code)]
    fn info(&self) -> Option<libc::pidfd_info> {
        // SAFETY: `pidfd_info` holds only integers, for which all zeroes is a value.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        // SAFETY: the descriptor is an open pidfd for as long as `self` lives. The request number
        // encodes the size of `pidfd_info`, and the kernel touches no more than that of `info`.
        let result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
        (result == 0).then_some(info)
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
