//! The few system calls that the standard library lacks.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_long, c_short, c_ulong};
use std::fs::File;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::Path;
use std::time::Duration;

const SIGTERM: c_int = 15;
const SIG_IGN: usize = 1;
const POLLIN: c_short = 1;
const CLONE_NEWNET: c_int = 0x4000_0000;
const SIOCSIFFLAGS: c_ulong = 0x8914;
const IFF_UP: c_short = 1;
const SYS_PIDFD_OPEN: c_long = 434;
const SIGIO: c_int = 29;
const F_NOTIFY: c_int = 1026;
const DN_MODIFY: c_ulong = 2;
const O_NONBLOCK: c_int = 0o4000;
/// `MS_NOSUID`, `MS_NODEV` and `MS_NOEXEC`.
const PLAIN_DATA: c_ulong = 2 | 4 | 8;
const MNT_DETACH: c_int = 2;
const SOL_SOCKET: c_int = 1;
const SCM_RIGHTS: c_int = 1;

/// `struct msghdr`: an address, the parts and the control data, each with its length, and flags.
#[repr(C)]
struct Message<'a>(usize, u32, &'a IoSlice<'a>, usize, &'a Rights, usize, c_int);

/// `struct cmsghdr`, and one descriptor.
#[repr(C)]
struct Rights(usize, c_int, c_int, c_int);

/// `struct ifreq`: a name, and a union that begins with the flags.
#[repr(C, align(8))]
struct Interface([u8; 16], c_short, [u8; 22]);

#[repr(C)]
struct PollFd(c_int, c_short, c_short);

unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
    fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    safe fn unshare(flags: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    safe fn setsid() -> c_int;
    safe fn setns(fd: c_int, kind: c_int) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn mount(
        source: *const c_char,
        at: *const c_char,
        kind: *const c_char,
        flags: c_ulong,
        data: *const std::ffi::c_void,
    ) -> c_int;
    fn umount2(at: *const c_char, flags: c_int) -> c_int;
    fn sendmsg(socket: c_int, message: *const Message<'_>, flags: c_int) -> isize;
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

/// Enters a network namespace, and brings its loopback interface up.
pub(crate) fn raise_loopback(namespace: &File) -> io::Result<()> {
    if setns(namespace.as_raw_fd(), CLONE_NEWNET) != 0 {
        return Err(io::Error::last_os_error());
    }
    let (socket, mut request) = (UnixDatagram::unbound()?, Interface([0; 16], IFF_UP, [0; 22]));
    request.0[..2].copy_from_slice(b"lo");
    // SAFETY: the pointer is to a whole `struct ifreq` that outlives the call.
    let raised = unsafe { ioctl(socket.as_raw_fd(), SIOCSIFFLAGS, &raw const request) };
    if raised == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Keeps a terminal's signals away.
pub(crate) fn leave_session() {
    setsid();
}

/// Opens a FIFO for writing. It fails if nobody has it open for reading.
pub(crate) fn open_fifo(path: &Path) -> io::Result<File> {
    File::options().write(true).custom_flags(O_NONBLOCK).open(path)
}

/// Has the next write to a file in the folder cut a wait short, and says whether the kernel will.
/// Unlike inotify, this has no limit on how many processes use it.
pub(crate) fn interrupt_on_write(folder: &File) -> bool {
    extern "C" fn wake(_: c_int) {}
    // SAFETY: the handler does nothing, and the other call takes only integers.
    unsafe {
        signal(SIGIO, wake as *const () as usize);
        fcntl(folder.as_raw_fd(), F_NOTIFY, DN_MODIFY) == 0
    }
}

/// Waits at most this long, and says whether the FIFO's last reader has gone.
pub(crate) fn loses_reader(fifo: &File, most: Duration) -> bool {
    let mut fd = PollFd(fifo.as_raw_fd(), 0, 0);
    // SAFETY: the pointer and the count describe that one value.
    unsafe { poll(&raw mut fd, 1, most.as_millis().try_into().unwrap_or(c_int::MAX)) > 0 }
}

pub(crate) fn mount_tmpfs(at: &Path, options: &CStr) -> io::Result<()> {
    let at = CString::new(at.as_os_str().as_bytes())?;
    // SAFETY: each pointer is to a string that ends in NUL and outlives the call.
    let mounted = unsafe {
        mount(c"shm".as_ptr(), at.as_ptr(), c"tmpfs".as_ptr(), PLAIN_DATA, options.as_ptr().cast())
    };
    if mounted == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Does nothing where nothing is mounted.
pub(crate) fn unmount(at: &Path) {
    if let Ok(at) = CString::new(at.as_os_str().as_bytes()) {
        // SAFETY: the pointer is to a string that ends in NUL and outlives the call.
        unsafe { umount2(at.as_ptr(), MNT_DETACH) };
    }
}

pub(crate) fn send_descriptor(socket: &UnixStream, file: &File) -> io::Result<()> {
    let length = size_of::<usize>() + 3 * size_of::<c_int>();
    let (part, rights) =
        (IoSlice::new(&[0]), Rights(length, SOL_SOCKET, SCM_RIGHTS, file.as_raw_fd()));
    let message = Message(0, 0, &part, 1, &rights, size_of::<Rights>(), 0);
    // SAFETY: the message has the kernel's layout, an `IoSlice` is an `iovec`, and all outlive the call.
    match unsafe { sendmsg(socket.as_raw_fd(), &raw const message, 0) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
