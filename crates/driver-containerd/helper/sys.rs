//! The few system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_long, c_short, c_ulong};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

const SIGTERM: c_int = 15;
const SIG_IGN: usize = 1;
const POLLIN: c_short = 1;
const CLONE_NEWNET: c_int = 0x4000_0000;
const SYS_PIDFD_OPEN: c_long = 434;

#[repr(C)]
struct PollFd(c_int, c_short, c_short);

unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    safe fn unshare(flags: c_int) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
}

/// The shim sends SIGTERM while there may still be output to read.
pub(crate) fn ignore_termination() {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { signal(SIGTERM, SIG_IGN) };
}

/// What the shim gives a logger: stdout, stderr, and a pipe to close when it is ready.
/// It may be called once, before any file is opened.
pub(crate) fn shim_pipes() -> [File; 3] {
    // SAFETY: the shim opens these three, and nothing else in this process owns them.
    [3, 4, 5].map(|fd| unsafe { File::from_raw_fd(fd) })
}

pub(crate) fn pidfd(pid: c_int) -> io::Result<OwnedFd> {
    // SAFETY: the call takes two integers, and touches no memory.
    match unsafe { syscall(SYS_PIDFD_OPEN, c_long::from(pid), 0 as c_long) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as c_int) }),
    }
}

/// Waits until one of them can be read or is closed, and says which.
pub(crate) fn wait(files: &[impl AsRawFd]) -> io::Result<Vec<bool>> {
    let mut fds: Vec<_> = files.iter().map(|file| PollFd(file.as_raw_fd(), POLLIN, 0)).collect();
    // SAFETY: the pointer and the count describe the vector.
    while unsafe { poll(fds.as_mut_ptr(), fds.len() as c_ulong, -1) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::Interrupted {
            return Err(error);
        }
    }
    Ok(fds.iter().map(|fd| fd.2 != 0).collect())
}

pub(crate) fn leave_network() -> io::Result<()> {
    if unshare(CLONE_NEWNET) == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
