//! What the keeper of a detached command adds: the end of its output, and a socket at which any
//! later guest finds it.
//!
//! The socket is in the abstract namespace, since a container may have no folder to write in. That
//! belongs to the network, which may be shared. So each end checks that the other is of the same
//! user and pid namespace.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::c_short;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::SystemTime;

use crate::context::Context;
use crate::control::Control;
use crate::protocol::{CHUNK_BYTES, Exit, Job, KEPT_OUTPUT_BYTES, Run, clip, errno};
use crate::sys::{self, POLLIN, POLLOUT};

/// What a connection to a keeper is for. It says so in its first byte.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    Stdout,
    Stderr,
    Control,
}

#[derive(Clone, Copy)]
pub(crate) enum Part {
    Listener,
    Queue,
    Newcomer(usize),
    Pipe(usize),
    Follower(usize, usize),
}

fn address(context: &Context, id: &str) -> String {
    format!("sandbox-guest/{}/{id}", context.scope)
}

pub(crate) fn connect(context: &Context, id: &str, role: Role) -> io::Result<UnixStream> {
    let mut socket = sys::connect_abstract(&address(context, id))?;
    if !sys::is_own_peer(&socket) {
        return Err(io::Error::from_raw_os_error(errno::ECONNREFUSED));
    }
    socket.write_all(&[role as u8])?;
    Ok(socket)
}

fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true).map(|()| listener)
}

/// The rest of each abstract socket's name that begins with `prefix`.
fn names(prefix: &str) -> io::Result<BTreeSet<String>> {
    let (sockets, prefix) = (fs::read("/proc/net/unix")?, format!(" @{prefix}"));
    let sockets = String::from_utf8_lossy(&sockets);
    Ok(sockets.lines().filter_map(|line| Some(line.split_once(&prefix)?.1.to_owned())).collect())
}

/// The ids of the container's detached commands, of every user.
pub(crate) fn list(context: &Context) -> io::Result<BTreeSet<String>> {
    names(&address(context, ""))
}

/// The queue of the commands that have ended. Each holds a pid, so the oldest must make way.
///
/// A place in it is a socket that is named after the time. A connection to that, by any user, only
/// has its keeper count those behind it.
struct Ended {
    prefix: String,
    most: usize,
    own: Option<(String, UnixListener)>,
}

impl Ended {
    fn join(&mut self) {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let place = format!("{now:024}-{}", std::process::id());
        self.own = listen(&format!("{}{place}", self.prefix)).ok().map(|socket| (place, socket));
        for old in names(&self.prefix).unwrap_or_default().iter().rev().skip(self.most) {
            let _ = sys::connect_abstract(&format!("{}{old}", self.prefix));
        }
    }

    fn is_crowded_out(&self) -> bool {
        let Some((own, socket)) = &self.own else { return false };
        let _ = socket.accept();
        names(&self.prefix).unwrap_or_default().iter().filter(|other| *other > own).count()
            >= self.most
    }
}

/// One stream of output, and those who follow it.
struct Backlog {
    pipe: Option<File>,
    kept: VecDeque<u8>,
    /// How many bytes came before those.
    dropped: u64,
    /// Each with how many bytes of the stream lie behind it.
    followers: Vec<Option<(UnixStream, u64)>>,
    is_sealed: bool,
}

impl Backlog {
    fn end(&self) -> u64 {
        self.dropped + self.kept.len() as u64
    }

    /// How much can be added without dropping what a follower has yet to get.
    fn room(&self) -> usize {
        let slowest = self.followers.iter().flatten().map(|(_, at)| *at).min();
        KEPT_OUTPUT_BYTES.saturating_sub(slowest.map_or(0, |at| (self.end() - at) as usize))
    }

    /// Reads once, and gives how much that was.
    fn fill(&mut self, most: usize) -> usize {
        let Some(pipe) = &mut self.pipe else { return 0 };
        let mut chunk = vec![0; most.min(CHUNK_BYTES)];
        let count = match pipe.read(&mut chunk) {
            Ok(count @ 1..) => count,
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Ok(_) | Err(_) => self.pipe.take().map_or(0, |_| 0),
        };
        if !self.is_sealed {
            let slowest = self.followers.iter().flatten().map(|(_, at)| *at).min();
            let unneeded = (slowest.unwrap_or(self.end()) - self.dropped) as usize;
            let excess = (self.kept.len() + count).saturating_sub(KEPT_OUTPUT_BYTES).min(unneeded);
            self.kept.drain(..excess);
            self.dropped += excess as u64;
            self.kept.extend(&chunk[..count]);
        }
        count
    }

    fn feed(&mut self, number: usize) {
        let end = self.end();
        let Some((socket, at)) = &mut self.followers[number] else { return };
        let ((front, back), skip) = (self.kept.as_slices(), (*at - self.dropped) as usize);
        let bytes = if skip < front.len() { &front[skip..] } else { &back[skip - front.len()..] };
        // One that has all there is wakes the keeper only by hanging up.
        match (*at < end).then(|| socket.write(bytes)) {
            Some(Ok(count)) => *at += count as u64,
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.followers[number] = None,
        }
    }
}

pub(crate) struct Detached {
    listener: Option<UnixListener>,
    /// The connections that have not said what they are for.
    newcomers: Vec<Option<UnixStream>>,
    backlogs: [Backlog; 2],
    ended: Ended,
    /// Closing it would hang the command up.
    _terminal: Option<File>,
    job: Job,
}

impl Detached {
    pub(crate) fn new(
        context: &Context,
        run: &Run,
        outputs: [Option<File>; 2],
        terminal: Option<File>,
    ) -> io::Result<Self> {
        let (id, most_ended) = run.detach.clone().unwrap_or_default();
        let listener = listen(&address(context, &id))?;
        let ended = Ended {
            prefix: format!("sandbox-guest-ended/{}/", context.scope),
            most: most_ended as usize,
            own: None,
        };
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let job = Job {
            pid: 0,
            command: clip(&run.command),
            started_ms: since_1970.as_millis() as i64,
            timeout_ms: run.timeout_ms,
            dropped: 0,
            exit: None,
        };
        let backlogs = outputs.map(|pipe| {
            let (kept, followers) = Default::default();
            Backlog { pipe, kept, dropped: 0, followers, is_sealed: false }
        });
        let (listener, newcomers) = (Some(listener), Vec::new());
        Ok(Self { listener, newcomers, backlogs, ended, _terminal: terminal, job })
    }

    pub(crate) fn describe(&self, pid: u32, exit: Option<Exit>) -> Job {
        let dropped = self.backlogs.iter().map(|backlog| backlog.dropped).sum();
        Job { pid, exit, dropped, ..self.job.clone() }
    }

    /// Takes in what the command wrote before its end. What its children write later is dropped.
    pub(crate) fn seal(&mut self) {
        for backlog in &mut self.backlogs {
            let mut left = KEPT_OUTPUT_BYTES;
            while let count @ 1.. = if left > 0 { backlog.fill(left) } else { 0 } {
                left -= count;
            }
            backlog.is_sealed = true;
        }
    }

    /// Notes that the keeper has nothing left to do but to remember it.
    pub(crate) fn rest(&mut self) {
        if self.ended.own.is_none() && self.is_listed() {
            self.ended.join();
        }
    }

    pub(crate) fn is_listed(&self) -> bool {
        self.listener.is_some()
    }

    /// Takes it off the list. Those who are attached may finish.
    pub(crate) fn withdraw(&mut self) {
        (self.listener, self.ended.own) = (None, None);
    }

    /// Lets go of the connections that are over, and names the descriptors to wait for.
    pub(crate) fn watch(&mut self, mut add: impl FnMut(BorrowedFd<'_>, c_short, Part)) {
        self.newcomers.retain(Option::is_some);
        for (stream, backlog) in self.backlogs.iter_mut().enumerate() {
            let (end, is_sealed) = (backlog.end(), backlog.is_sealed);
            backlog.followers.retain(|f| f.as_ref().is_some_and(|(_, at)| *at < end || !is_sealed));
            for (number, (socket, at)) in backlog.followers.iter().flatten().enumerate() {
                let events = if *at < end { POLLOUT } else { 0 };
                add(socket.as_fd(), events, Part::Follower(stream, number));
            }
            if let Some(pipe) = backlog.pipe.as_ref().filter(|_| is_sealed || backlog.room() > 0) {
                add(pipe.as_fd(), POLLIN, Part::Pipe(stream));
            }
        }
        for (number, socket) in self.newcomers.iter().flatten().enumerate() {
            add(socket.as_fd(), POLLIN, Part::Newcomer(number));
        }
        self.ended.own.iter().for_each(|(_, socket)| add(socket.as_fd(), POLLIN, Part::Queue));
        self.listener.iter().for_each(|listener| add(listener.as_fd(), POLLIN, Part::Listener));
    }

    /// Acts on a descriptor that is ready. Gives a new connection that is the keeper's to serve.
    pub(crate) fn serve(&mut self, part: Part) -> Option<Control> {
        match part {
            Part::Listener => {
                let (socket, _) = self.listener.as_ref()?.accept().ok()?;
                if sys::is_own_peer(&socket) && socket.set_nonblocking(true).is_ok() {
                    self.newcomers.push(Some(socket));
                }
            }
            Part::Queue if self.ended.is_crowded_out() => self.withdraw(),
            Part::Queue => {}
            Part::Newcomer(number) => {
                let (mut socket, mut role) = (self.newcomers[number].take()?, [0]);
                socket.read_exact(&mut role).ok()?;
                let Some(backlog) = self.backlogs.get_mut(usize::from(role[0])) else {
                    return Some(Control::new(socket));
                };
                backlog.followers.push(Some((socket, backlog.dropped)));
            }
            Part::Pipe(stream) => {
                let backlog = &mut self.backlogs[stream];
                backlog.fill(if backlog.is_sealed { CHUNK_BYTES } else { backlog.room() });
            }
            Part::Follower(stream, number) => self.backlogs[stream].feed(number),
        }
        None
    }
}
