//! The system calls that the standard library lacks, for 64-bit Linux with the generic constants.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_short, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::net::{IpAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use crate::protocol::{Size, errno};

pub(crate) const SIGKILL: c_int = 9;
pub(crate) const SIGCONT: c_int = 18;
pub(crate) const SIGSTOP: c_int = 19;
pub(crate) const O_NONBLOCK: c_int = 0o4000;
pub(crate) const O_NOCTTY: c_int = 0o400;
pub(crate) const EXECUTE: c_int = 1;
pub(crate) const WRITE: c_int = 2;
pub(crate) const POLLIN: c_short = 1;
pub(crate) const POLLOUT: c_short = 4;
const SIGCHLD: c_int = 17;
const CLOEXEC: c_int = 0o2_000_000;
const AT_FDCWD: c_int = -100;
const RLIMIT_NOFILE: c_int = 7;

/// `sigset_t`.
type Signals = [u64; 16];
/// `struct rlimit`.
pub(crate) type Limit = [u64; 2];

/// `struct pollfd`.
#[repr(C)]
struct PollFd(c_int, c_short, c_short);

unsafe extern "C" {
    fn poll(fds: *mut PollFd, count: c_ulong, timeout: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn ioctl(fd: c_int, request: c_ulong, ...) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn dup2(from: c_int, to: c_int) -> c_int;
    fn syscall(number: i64, ...) -> i64;
    fn fork() -> c_int;
    fn clone(
        run: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
    fn execve(path: *const c_char, args: *const *const c_char, env: *const *const c_char) -> c_int;
    fn access(path: *const c_char, mode: c_int) -> c_int;
    fn mkfifo(path: *const c_char, mode: u32) -> c_int;
    fn utimensat(at: c_int, path: *const c_char, times: &[i64; 4], flags: c_int) -> c_int;
    fn llistxattr(path: *const c_char, names: *mut u8, size: usize) -> isize;
    fn lgetxattr(path: *const c_char, name: *const c_char, value: *mut u8, size: usize) -> isize;
    fn fsetxattr(fd: c_int, name: *const c_char, value: *const u8, size: usize, _: c_int) -> c_int;
    fn connect(socket: c_int, address: *const u8, length: u32) -> c_int;
    fn getsockopt(_: c_int, level: c_int, name: c_int, _: &mut [u32; 3], size: &mut u32) -> c_int;
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn sigprocmask(how: c_int, set: &Signals, old: Option<&mut Signals>) -> c_int;
    safe fn signalfd(fd: c_int, set: &Signals, flags: c_int) -> c_int;
    safe fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
    safe fn getrlimit(resource: c_int, limit: &mut Limit) -> c_int;
    safe fn setrlimit(resource: c_int, limit: &Limit) -> c_int;
    safe fn setsid() -> c_int;
    #[link_name = "kill"]
    safe fn send_signal(pid: c_int, signal: c_int) -> c_int;
    fn setgroups(count: usize, groups: *const u32) -> c_int;
    safe fn setgid(gid: u32) -> c_int;
    safe fn setuid(uid: u32) -> c_int;
    pub(crate) safe fn geteuid() -> u32;
    pub(crate) safe fn getegid() -> u32;
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Takes over the descriptor that a call has just returned.
fn owned(result: c_int) -> io::Result<OwnedFd> {
    // SAFETY: it is new, so nothing else owns it.
    checked(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd) })
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

/// The descriptors of one wait, each with what it stands for.
pub(crate) struct Poll<T>(Vec<PollFd>, Vec<T>);

impl<T> Poll<T> {
    pub(crate) fn new() -> Self {
        Self(Vec::new(), Vec::new())
    }

    pub(crate) fn add(&mut self, fd: impl AsFd, events: c_short, token: T) {
        self.0.push(PollFd(fd.as_fd().as_raw_fd(), events, 0));
        self.1.push(token);
    }

    /// Those that are ready or broken, in the order in which they were added.
    pub(crate) fn wait(mut self, limit: Option<Duration>) -> impl Iterator<Item = T> {
        let limit = limit.map_or(-1, |left| left.as_micros().div_ceil(1000).min(1 << 30) as c_int);
        // SAFETY: the pointer and the count describe the vector. A failure leaves none ready.
        unsafe { poll(self.0.as_mut_ptr(), self.0.len() as c_ulong, limit) };
        self.0.into_iter().zip(self.1).filter(|(fd, _)| fd.2 != 0).map(|(_, token)| token)
    }
}

/// Whether a file is ready for these events now, or has been hung up.
pub(crate) fn is_ready(file: &File, events: c_short) -> bool {
    let mut poll = Poll::new();
    poll.add(file, events, ());
    poll.wait(Some(Duration::ZERO)).next().is_some()
}

/// Makes a descriptor a file that never blocks.
pub(crate) fn nonblocking(fd: impl Into<OwnedFd>) -> io::Result<File> {
    const F_SETFL: c_int = 4;
    let fd = fd.into();
    // SAFETY: the command takes a number.
    checked(unsafe { fcntl(fd.as_raw_fd(), F_SETFL, O_NONBLOCK) }).map(|_| fd.into())
}

/// Changes how much a pipe can hold. It fails if there is more in it.
pub(crate) fn resize_pipe(pipe: &File, bytes: usize) -> io::Result<()> {
    const F_SETPIPE_SZ: c_int = 1031;
    // SAFETY: the command takes a number.
    checked(unsafe { fcntl(pipe.as_raw_fd(), F_SETPIPE_SZ, bytes as c_int) }).map(drop)
}

/// How much is waiting in a pipe.
pub(crate) fn unread(pipe: &File) -> io::Result<usize> {
    const FIONREAD: c_ulong = 0x541b;
    let mut count: c_int = 0;
    // SAFETY: the request writes one int.
    checked(unsafe { ioctl(pipe.as_raw_fd(), FIONREAD, &raw mut count) }).map(|_| count as usize)
}

/// Puts a file in place of the three standard streams.
pub(crate) fn replace_stdio(with: &OwnedFd) -> io::Result<()> {
    // SAFETY: no value owns those three, and they stay open.
    (0..3).try_for_each(|fd| checked(unsafe { dup2(with.as_raw_fd(), fd) }).map(drop))
}

/// Gives every signal its default action for the commands' sake, and blocks it. So `kill -TERM -1`
/// or a closed pipe does not end the guest.
pub(crate) fn block_signals() {
    sigprocmask(0, &[u64::MAX; 16], None);
    // A daemon that was started with `posix_spawn` passes 32 and 33 on as ignored, and the C
    // library's own call refuses to touch those two.
    const RT_SIGACTION: i64 = if cfg!(target_arch = "x86_64") { 13 } else { 134 };
    let default = [0u64; 4];
    for number in 1..=64usize {
        // SAFETY: the kernel reads at most those four words, which name no handler, and writes nothing.
        unsafe { syscall(RT_SIGACTION, number, default.as_ptr(), 0usize, 8usize) };
    }
}

/// Makes this process the parent of its descendants' orphans. The file becomes readable when a
/// child ends or stops.
pub(crate) fn become_subreaper() -> io::Result<File> {
    const PR_SET_CHILD_SUBREAPER: c_int = 36;
    // SAFETY: the option takes a number.
    checked(unsafe { prctl(PR_SET_CHILD_SUBREAPER, 1usize, 0usize, 0usize, 0usize) })?;
    let mut set = [0; 16];
    set[0] = 1 << (SIGCHLD - 1);
    owned(signalfd(-1, &set, O_NONBLOCK | CLOEXEC)).map(File::from)
}

/// What a look at the children shows.
pub(crate) enum Reaped {
    Ended { pid: u32, status: i32 },
    Stopped { pid: u32 },
    Nothing,
    Childless,
}

pub(crate) fn reap() -> Reaped {
    /// `WNOHANG`, `WUNTRACED` and `__WALL`.
    const OPTIONS: c_int = 1 | 2 | 0x4000_0000;
    let mut status = 0;
    match waitpid(-1, &mut status, OPTIONS) {
        0 => Reaped::Nothing,
        ..0 => Reaped::Childless,
        pid if status & 0xff == 0x7f => Reaped::Stopped { pid: pid as u32 },
        pid => Reaped::Ended { pid: pid as u32, status },
    }
}

pub(crate) fn kill(pid: u32, signal: c_int) -> io::Result<()> {
    checked(send_signal(pid as c_int, signal)).map(drop)
}

pub(crate) fn kill_group(leader: u32, signal: c_int) -> io::Result<()> {
    checked(send_signal(-(leader as c_int), signal)).map(drop)
}

pub(crate) fn set_ids(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    // SAFETY: the count and the pointer describe the slice.
    checked(unsafe { setgroups(groups.len(), groups.as_ptr()) })?;
    checked(setgid(gid)).and_then(|_| checked(setuid(uid))).map(drop)
}

/// Gives the child's pid, and in the child `None`.
pub(crate) fn fork_self() -> io::Result<Option<u32>> {
    // SAFETY: the program has one thread, so the child's copy of every lock is free.
    checked(unsafe { fork() }).map(|pid| (pid > 0).then_some(pid as u32))
}

/// Raises the limit on open files as far as it goes, and gives what it was.
pub(crate) fn raise_file_limit() -> io::Result<Limit> {
    let mut limit = [0; 2];
    checked(getrlimit(RLIMIT_NOFILE, &mut limit))?;
    setrlimit(RLIMIT_NOFILE, &[limit[1]; 2]);
    Ok(limit)
}

/// A program to start in a session of its own.
pub(crate) struct Spawn<'a> {
    pub path: &'a CStr,
    pub args: &'a [CString],
    pub env: &'a [CString],
    pub stdio: &'a [OwnedFd; 3],
    /// Whether its input is to be its controlling terminal.
    pub has_terminal: bool,
    pub file_limit: Limit,
    /// Runs in the new process, in the parent's memory, and says whether to go on. It must not allocate.
    pub before_exec: &'a dyn Fn() -> bool,
}

impl Spawn<'_> {
    /// As `posix_spawn` does it, but without `clone3`, which some seccomp profiles forbid.
    pub(crate) fn start(&self) -> io::Result<u32> {
        /// `CLONE_VM` and `CLONE_VFORK`.
        const FLAGS: c_int = 0x100 | 0x4000 | SIGCHLD;
        const TIOCSCTTY: c_ulong = 0x540e;
        type Shared<'a> = (&'a Spawn<'a>, [&'a [*const c_char]; 2], Option<io::Error>);

        extern "C" fn child(shared: *mut c_void) -> c_int {
            // SAFETY: the parent, which owns it, is suspended until this process runs its program or ends.
            let (spawn, [args, env], error) = unsafe { &mut *shared.cast::<Shared<'_>>() };
            setsid();
            if !(spawn.before_exec)() {
                return 127;
            }
            setrlimit(RLIMIT_NOFILE, &spawn.file_limit);
            // SAFETY: the descriptors are this process's own, and both lists end with a null pointer.
            unsafe {
                for (to, from) in (0..).zip(spawn.stdio) {
                    dup2(from.as_raw_fd(), to);
                }
                if spawn.has_terminal {
                    ioctl(0, TIOCSCTTY, 0usize);
                }
                sigprocmask(2, &[0; 16], None);
                execve(spawn.path.as_ptr(), args.as_ptr(), env.as_ptr());
            }
            *error = Some(io::Error::last_os_error());
            127
        }

        let pointers = |words: &[CString]| -> Vec<_> {
            words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect()
        };
        let (args, env) = (pointers(self.args), pointers(self.env));
        let mut shared: Shared<'_> = (self, [&args, &env], None);
        let mut stack = Vec::<u128>::with_capacity(1024);
        let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
        // SAFETY: the child has that stack to itself, allocates nothing, and has no signal handler.
        let pid = checked(unsafe { clone(child, top.cast(), FLAGS, (&raw mut shared).cast()) })?;
        let Some(error) = shared.2 else { return Ok(pid as u32) };
        waitpid(pid, &mut 0, 0);
        Err(error)
    }
}

/// Opens a new terminal, and gives its master and its slave.
pub(crate) fn open_terminal(size: Size) -> io::Result<(File, File)> {
    const TIOCSPTLCK: c_ulong = 0x4004_5431;
    const TIOCGPTN: c_ulong = 0x8004_5430;
    let open =
        |path: &str| File::options().read(true).write(true).custom_flags(O_NOCTTY).open(path);
    let (master, mut number) = (open("/dev/ptmx")?, 0 as c_int);
    for request in [TIOCSPTLCK, TIOCGPTN] {
        // SAFETY: the first reads one int, which is 0 to unlock, and the second writes one.
        checked(unsafe { ioctl(master.as_raw_fd(), request, &raw mut number) })?;
    }
    resize(&master, size)?;
    Ok((master, open(&format!("/dev/pts/{number}"))?))
}

pub(crate) fn resize(terminal: &File, size: Size) -> io::Result<()> {
    const TIOCSWINSZ: c_ulong = 0x5414;
    let size = [size.rows, size.columns, 0, 0];
    // SAFETY: the request reads four shorts.
    checked(unsafe { ioctl(terminal.as_raw_fd(), TIOCSWINSZ, size.as_ptr()) }).map(drop)
}

/// Connects a socket that never blocks to a `sockaddr`: its family, and the rest.
fn begin_connection(family: u16, rest: &[u8]) -> io::Result<OwnedFd> {
    const SOCK_STREAM: c_int = 1;
    let socket = owned(socket(family.into(), SOCK_STREAM | O_NONBLOCK | CLOEXEC, 0))?;
    let address = [&family.to_ne_bytes(), rest].concat();
    // SAFETY: the pointer and the length describe the vector.
    match checked(unsafe { connect(socket.as_raw_fd(), address.as_ptr(), address.len() as u32) }) {
        Err(error) if error.raw_os_error() != Some(errno::EINPROGRESS) => Err(error),
        _ => Ok(socket),
    }
}

/// The socket becomes writable once the outcome is known.
pub(crate) fn begin_tcp(address: IpAddr, port: u16) -> io::Result<TcpStream> {
    let port = &port.to_be_bytes()[..];
    let socket = match address {
        IpAddr::V4(address) => begin_connection(2, &[port, &address.octets(), &[0; 8]].concat()),
        IpAddr::V6(address) => {
            begin_connection(10, &[port, &[0; 4], &address.octets(), &[0; 4]].concat())
        }
    };
    socket.map(TcpStream::from)
}

/// Connects to a name in the abstract namespace, or fails at once.
pub(crate) fn connect_abstract(name: &str) -> io::Result<UnixStream> {
    begin_connection(1, &[b"\0", name.as_bytes()].concat()).map(UnixStream::from)
}

/// Whether a socket's other end is this user's, and in this pid namespace.
pub(crate) fn is_own_peer(socket: &UnixStream) -> bool {
    const SOL_SOCKET: c_int = 1;
    const SO_PEERCRED: c_int = 17;
    let mut peer = [0; 3];
    // SAFETY: the size is that of the array, which is laid out as `struct ucred`.
    let asked =
        unsafe { getsockopt(socket.as_raw_fd(), SOL_SOCKET, SO_PEERCRED, &mut peer, &mut 12) };
    asked == 0 && peer[0] != 0 && peer[1] == geteuid()
}

/// Fails unless this user may `EXECUTE` or `WRITE` a path.
pub(crate) fn check_access(path: &Path, mode: c_int) -> io::Result<()> {
    let path = c_path(path)?;
    // SAFETY: it is a C string.
    checked(unsafe { access(path.as_ptr(), mode) }).map(drop)
}

pub(crate) fn make_fifo(path: &Path) -> io::Result<()> {
    let path = c_path(path)?;
    // SAFETY: it is a C string.
    checked(unsafe { mkfifo(path.as_ptr(), 0o600) }).map(drop)
}

/// Sets the times of a path, and of a link its own.
pub(crate) fn set_times(path: &Path, (seconds, nanoseconds): (i64, u32)) -> io::Result<()> {
    const AT_SYMLINK_NOFOLLOW: c_int = 0x100;
    let (path, times) = (c_path(path)?, [seconds, nanoseconds.into(), seconds, nanoseconds.into()]);
    // SAFETY: it is a C string, and the array is laid out as two of `struct timespec`.
    checked(unsafe { utimensat(AT_FDCWD, path.as_ptr(), &times, AT_SYMLINK_NOFOLLOW) }).map(drop)
}

/// The extended attributes of a path that this user can read.
pub(crate) fn xattrs(path: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
    let path = c_path(path)?;
    let read = |call: &dyn Fn(*mut u8, usize) -> isize| {
        let mut bytes = vec![0; usize::try_from(call(std::ptr::null_mut(), 0)).ok()?];
        let length = usize::try_from(call(bytes.as_mut_ptr(), bytes.len())).ok()?;
        bytes.truncate(length);
        Some(bytes)
    };
    // SAFETY: `read` gives a buffer and its size.
    let names =
        read(&|to, size| unsafe { llistxattr(path.as_ptr(), to, size) }).unwrap_or_default();
    let each = names.split_inclusive(|byte| *byte == 0).filter_map(|name| {
        let name = CStr::from_bytes_with_nul(name).ok()?;
        // SAFETY: the same.
        let value = read(&|to, size| unsafe { lgetxattr(path.as_ptr(), name.as_ptr(), to, size) })?;
        Some((name.to_str().ok()?.to_owned(), value))
    });
    Ok(each.collect())
}

pub(crate) fn set_xattr(file: &File, name: &str, value: &[u8]) -> io::Result<()> {
    let name = CString::new(name)?;
    // SAFETY: the name is a C string, and the pointer and the size describe the slice.
    checked(unsafe { fsetxattr(file.as_raw_fd(), name.as_ptr(), value.as_ptr(), value.len(), 0) })
        .map(drop)
}
