//! The three system calls that rustix does not offer: `bpf`, `perf_event_open`, and `setsockopt`
//! with a filter. They go through the C library's `syscall`, which the standard library links.
#![allow(unsafe_code)]

use std::ffi::c_long;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use linux_raw_sys::general::{__NR_bpf, __NR_perf_event_open, __NR_setsockopt};
use linux_raw_sys::net::{SO_ATTACH_FILTER, SOL_SOCKET};
use linux_raw_sys::ptrace::{sock_filter, sock_fprog};

const PERF_FLAG_FD_CLOEXEC: usize = 8;

unsafe extern "C" {
    fn syscall(number: c_long, ...) -> c_long;
}

/// # Safety
///
/// The arguments must be what this call takes, and each address valid for what it does there.
unsafe fn call(number: u32, [a, b, c, d, e]: [usize; 5]) -> io::Result<i32> {
    // SAFETY: each argument is as wide as a register, as `syscall` needs. The rest is the caller's.
    let result = unsafe { syscall(number as c_long, a, b, c, d, e) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}

/// # Safety
///
/// `argument` must be the start of this command's `bpf_attr`. Each address in it must be valid for
/// the bytes that the command reads or writes there.
pub(super) unsafe fn bpf(command: u32, argument: &[u64]) -> io::Result<i32> {
    let (address, size) = (argument.as_ptr().expose_provenance(), size_of_val(argument));
    // SAFETY: the kernel reads no more of the argument than the size given. The rest is the caller's.
    unsafe { call(__NR_bpf, [command as usize, address, size, 0, 0]) }
}

/// Opens an event for every process on the first CPU.
///
/// # Safety
///
/// `attributes` must be a `perf_event_attr` that gives its own size as 64 bytes and has no address.
pub(super) unsafe fn perf_event_open(attributes: &[u64; 8]) -> io::Result<OwnedFd> {
    let (process, cpu, group) = (usize::MAX, 0, usize::MAX);
    let address = attributes.as_ptr().expose_provenance();
    // SAFETY: the kernel reads only those 64 bytes. The result is a new descriptor.
    unsafe {
        let fd = call(__NR_perf_event_open, [address, process, cpu, group, PERF_FLAG_FD_CLOEXEC])?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Puts a classic BPF program in the place of a socket's filter.
pub(super) fn attach_filter(socket: impl AsFd, program: &[sock_filter]) -> io::Result<()> {
    let length = program.len().try_into().map_err(io::Error::other)?;
    let filter = sock_fprog { len: length, filter: program.as_ptr().cast_mut() };
    let arguments = [
        socket.as_fd().as_raw_fd() as usize,
        SOL_SOCKET as usize,
        SO_ATTACH_FILTER as usize,
        (&raw const filter).expose_provenance(),
        size_of_val(&filter),
    ];
    // SAFETY: `filter` has the size that is given, and points to `len` instructions. The kernel
    // copies both during the call and writes to neither.
    unsafe { call(__NR_setsockopt, arguments) }.map(drop)
}
