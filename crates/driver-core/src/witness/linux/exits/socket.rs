//! The process connector's socket and its messages, as `linux/cn_proc.h` lays them out.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::{CONNECTOR, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};
use rustix::thread::LinkNameSpaceType;

use super::filter::Ranges;
use crate::witness::linux::bytes_at;

/// Offsets in a message: a netlink header of 16 bytes, the connector's of 20, and the event.
const ACK: usize = 28;
pub(super) const KIND: usize = 36;
const STAMP: usize = 44;
const ERROR: usize = 52;
pub(super) const THREAD: usize = 52;
pub(super) const PROCESS: usize = 56;
pub(super) const STATUS: usize = 60;

pub(super) const KIND_ACK: u32 = 0;
pub(super) const KIND_EXIT: u32 = 0x8000_0000;
const LISTEN: u32 = 1;
const IGNORE: u32 = 2;
/// Room for about 10,000 records. It is taken up only while they are unread.
const QUEUE_BYTES: usize = 4 << 20;

#[derive(Clone, Copy)]
pub(super) struct ThreadExit {
    pub process: u32,
    pub thread: u32,
    pub status: i32,
    pub stamp: u64,
}

pub(super) enum Message {
    Exit(ThreadExit),
    /// The answer to some listener's request: that request's number, and its error or 0.
    Acknowledged((u32, i32)),
    /// Records were dropped.
    Overflow,
    Other,
}

/// A socket that has joined the kernel's events, and lets no exit through yet.
pub(super) fn listen() -> io::Result<OwnedFd> {
    match open().and_then(join) {
        // The connector answers only in the first network namespace, where kthreadd always is. A
        // thread of its own enters it and then ends, and the socket stays where it was made.
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
            let enter = || {
                let first = File::open("/proc/2/ns/net")?;
                let network = Some(LinkNameSpaceType::Network);
                rustix::thread::move_into_link_name_space(first.as_fd(), network)?;
                open()
            };
            let entered = std::thread::Builder::new().spawn(enter)?.join();
            let outside = || io::Error::other("this process is in another network namespace");
            join(entered.ok().and_then(Result::ok).ok_or_else(outside)?)
        }
        joined => joined,
    }
}

fn open() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(CONNECTOR))?)
}

fn join(socket: OwnedFd) -> io::Result<OwnedFd> {
    attach(&socket, &Ranges::default().program())?;
    sockopt::set_socket_recv_buffer_size_force(&socket, QUEUE_BYTES)
        .or_else(|_| sockopt::set_socket_recv_buffer_size(&socket, QUEUE_BYTES))?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, libc::CN_IDX_PROC))?;
    let number = fastrand::u32(..u32::MAX);
    request(&socket, LISTEN, number)?;
    // The kernel answers before the request returns, and not at all where it will send no events.
    let answer = std::iter::from_fn(|| receive(&socket)).find_map(|message| match message {
        Message::Acknowledged((answered, error)) if answered == number + 1 => Some(error),
        _ => None,
    });
    match answer {
        Some(0) => Ok(socket),
        Some(error) => Err(io::Error::from_raw_os_error(error)),
        None => Err(io::Error::other("the kernel sends no process events here")),
    }
}

/// Before Linux 6.6, the kernel goes on making events for a listener that only closes its socket.
pub(super) fn leave(socket: impl AsFd) {
    if let Err(error) = request(socket, IGNORE, 0) {
        tracing::debug!(%error, "the kernel's process events were not left");
    }
}

fn request(socket: impl AsFd, operation: u32, number: u32) -> io::Result<()> {
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect();
    let halves = |first: u16| [first.to_ne_bytes(), [0; 2]].concat();
    let message: [Vec<u8>; 5] = [
        words(&[40]),
        halves(libc::NLMSG_DONE as u16),
        words(&[0, 0, libc::CN_IDX_PROC, libc::CN_VAL_PROC, 0, number]),
        halves(4),
        words(&[operation]),
    ];
    rustix::net::send(socket, &message.concat(), SendFlags::empty())?;
    Ok(())
}

/// The next message, or `None` if the queue is empty.
pub(super) fn receive(socket: impl AsFd) -> Option<Message> {
    let mut buffer = [0; 128];
    let (length, _, from) = match rustix::net::recvfrom(socket, &mut buffer, RecvFlags::empty()) {
        Ok(received) => received,
        Err(Errno::NOBUFS) => return Some(Message::Overflow),
        Err(_) => return None,
    };
    let from = from.and_then(|address| SocketAddrNetlink::try_from(address).ok());
    let message = from.filter(|from| from.pid() == 0).and_then(|_| parse(&buffer[..length]));
    Some(message.unwrap_or(Message::Other))
}

fn parse(message: &[u8]) -> Option<Message> {
    let word = |offset| bytes_at(message, offset).map(u32::from_ne_bytes);
    match word(KIND)? {
        KIND_ACK => Some(Message::Acknowledged((word(ACK)?, word(ERROR)?.cast_signed()))),
        KIND_EXIT => Some(Message::Exit(ThreadExit {
            process: word(PROCESS)?,
            thread: word(THREAD)?,
            status: word(STATUS)?.cast_signed(),
            stamp: u64::from_ne_bytes(bytes_at(message, STAMP)?),
        })),
        _ => None,
    }
}

/// Puts a classic BPF program in the place of the socket's filter.
#[allow(unsafe_code)]
pub(super) fn attach(socket: impl AsFd, program: &[libc::sock_filter]) -> io::Result<()> {
    let length = program.len().try_into().map_err(io::Error::other)?;
    let filter = libc::sock_fprog { len: length, filter: program.as_ptr().cast_mut() };
    let (fd, size) = (socket.as_fd().as_raw_fd(), size_of_val(&filter) as libc::socklen_t);
    // SAFETY: `filter` has the size that is given, and points to `len` instructions. The kernel
    // copies both during the call and writes to neither.
    let result = unsafe {
        let filter = (&raw const filter).cast();
        libc::setsockopt(fd, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, filter, size)
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
