//! The server: one loop that moves bytes between the driver and the channels.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use crate::channel::{Channel, Outbox, Part};
use crate::context::{self, Context};
use crate::leaders::Leaders;
use crate::open::{self, Forked, Opened};
use crate::protocol::{CHUNK_BYTES, Decoder, Frame, Message, REQUEST_BYTES, VERSION};
use crate::sys::{self, POLLIN, POLLOUT, Poll, Reaped};

/// A driver closes a connection that it has not used for half as long. But when a daemon is killed,
/// the guest's input may never end.
const IDLE: Duration = Duration::from_secs(60);
/// A driver with a call in flight pings each second, unless it is frozen.
const DESERTED: Duration = Duration::from_secs(15 * 60);
/// More than a channel's window. A runtime reads 4 KiB at a time, and a pipe that is full would wake
/// the server for each. It is for a flood only, since all of a user's pipes share one allowance.
const WIDE_PIPE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
enum Ready {
    Request,
    Reply,
    Child,
    Note,
    Channel(u32, Part),
}

/// The streams to the driver. Neither blocks: conmon may itself be waiting to write to the guest.
struct Streams {
    input: File,
    output: File,
    /// Under a kubelet, containerd ends a command's input as soon as either of its outputs ends.
    _errors: OwnedFd,
    is_wide: bool,
}

pub(crate) struct Server {
    /// `None` once the driver has gone. The guest then stays for as long as it has a child, which
    /// the container's first process might never reap.
    driver: Option<Streams>,
    decoder: Decoder,
    outbox: Vec<u8>,
    channels: BTreeMap<u32, Channel>,
    /// The channel whose output was read last, so that each has its turn.
    last_read: u32,
    children: File,
    leaders: Leaders,
    has_children: bool,
    last_active: Instant,
    last_heard: Instant,
    chunk: Vec<u8>,
}

impl Server {
    pub(crate) fn new() -> io::Result<Self> {
        let children = sys::become_subreaper()?;
        let input = sys::nonblocking(io::stdin().as_fd().try_clone_to_owned()?)?;
        let output = sys::nonblocking(io::stdout().as_fd().try_clone_to_owned()?)?;
        let _errors = io::stderr().as_fd().try_clone_to_owned()?;
        // No child may hold the driver's streams, or they would outlast the server.
        sys::replace_stdio(&context::null()?)?;
        let mut outbox = Vec::new();
        Message::Hello { version: VERSION, uid: sys::geteuid() }.encode(0, &mut outbox);
        Ok(Self {
            driver: Some(Streams { input, output, _errors, is_wide: false }),
            decoder: Decoder::new(REQUEST_BYTES),
            outbox,
            channels: BTreeMap::new(),
            last_read: 0,
            children,
            leaders: Leaders::default(),
            has_children: false,
            last_active: Instant::now(),
            last_heard: Instant::now(),
            chunk: vec![0; CHUNK_BYTES],
        })
    }

    /// Serves until there is nothing left to do. In a forked child it returns that child's work.
    pub(crate) fn run(mut self, context: &Context) -> io::Result<Option<Forked>> {
        loop {
            self.flush();
            let is_wanted =
                self.channels.values().any(Channel::is_wanted) || !self.outbox.is_empty();
            let patience = match &self.driver {
                Some(_) => if is_wanted { DESERTED } else { IDLE }
                    .saturating_sub(self.last_heard.elapsed()),
                None => IDLE.saturating_sub(self.last_active.elapsed()),
            };
            // After a pause the time is up, and the driver's words are waiting.
            if patience.is_zero()
                && self.driver.as_ref().is_some_and(|d| !sys::is_ready(&d.input, POLLIN))
            {
                self.lose_driver();
                continue;
            }
            let owes_input = !patience.is_zero() && self.channels.values().any(Channel::has_input);
            if self.driver.is_none() && !self.has_children && !owes_input {
                return Ok(None);
            }
            let mut is_idle = true;
            for ready in self.poll(context).wait(Some(patience).filter(|left| !left.is_zero())) {
                is_idle = false;
                match ready {
                    Ready::Request => {
                        if let Some(forked) = self.receive(context) {
                            return Ok(Some(forked));
                        }
                    }
                    Ready::Reply => {}
                    Ready::Child => self.reap(context),
                    Ready::Note => self.leaders.read(&context.notes),
                    Ready::Channel(number, part) => self.serve(context, number, part),
                }
            }
            if !is_idle {
                self.last_active = Instant::now();
            }
            let outbox = &mut self.outbox;
            self.channels.retain(|number, channel| channel.advance(&mut Outbox(*number, outbox)));
        }
    }

    fn poll(&self, context: &Context) -> Poll<Ready> {
        let mut poll = Poll::new();
        if let Some(Streams { input, output, .. }) = &self.driver {
            poll.add(input, POLLIN, Ready::Request);
            if !self.outbox.is_empty() {
                poll.add(output, POLLOUT, Ready::Reply);
            }
        }
        poll.add(&self.children, POLLIN, Ready::Child);
        poll.add(&context.notes, POLLIN, Ready::Note);
        let has_room = self.has_room();
        let (earlier, later) = (..=self.last_read, self.last_read.saturating_add(1)..);
        for (number, channel) in self.channels.range(later).chain(self.channels.range(earlier)) {
            channel.watch(has_room, |fd, events, part| {
                poll.add(fd, events, Ready::Channel(*number, part));
            });
        }
        poll
    }

    fn has_room(&self) -> bool {
        self.outbox.len() < CHUNK_BYTES
    }

    fn serve(&mut self, context: &Context, number: u32, part: Part) {
        if matches!(part, Part::Output(_)) {
            if !self.has_room() {
                return;
            }
            self.last_read = number;
        }
        if let Some(channel) = self.channels.get_mut(&number) {
            channel.serve(part, &mut self.chunk, &mut Outbox(number, &mut self.outbox));
            // Once its input ends, the command might leave its children behind.
            if let Some(child) = channel.take_lost_child() {
                self.leaders.remove(child, &context.notes);
            }
        }
    }

    fn flush(&mut self) {
        let Some(Streams { output, is_wide, .. }) = &mut self.driver else {
            return self.outbox.clear();
        };
        let is_flooded = self.outbox.len() >= CHUNK_BYTES;
        if is_flooded && !*is_wide {
            let _ = sys::resize_pipe(output, WIDE_PIPE_BYTES);
            *is_wide = true;
        } else if *is_wide && !self.channels.values().any(Channel::is_wanted) {
            *is_wide = sys::resize_pipe(output, CHUNK_BYTES).is_err();
        }
        if !self.outbox.is_empty() {
            match output.write(&self.outbox) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(_) => self.lose_driver(),
            }
        }
    }

    fn lose_driver(&mut self) {
        self.driver = None;
        self.outbox = Vec::new();
        self.channels.values_mut().for_each(Channel::abandon);
    }

    fn receive(&mut self, context: &Context) -> Option<Forked> {
        match self.driver.as_mut()?.input.read(&mut self.chunk) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
            Ok(count @ 1..) => {
                self.decoder.push(&self.chunk[..count]);
                self.last_heard = Instant::now();
            }
            Ok(_) | Err(_) => {
                self.lose_driver();
                return None;
            }
        }
        loop {
            let Ok(frame) = self.decoder.next_frame() else {
                self.lose_driver();
                return None;
            };
            let Frame { channel: number, message } = frame?;
            let mut outbox = Outbox(number, &mut self.outbox);
            match message {
                Message::Ping => outbox.send(&Message::Pong),
                Message::Check => outbox.send(&Message::Checked { is_stale: context.is_stale() }),
                Message::Open { nonce: Some(nonce), .. } if context.is_stale() => {
                    outbox.send(&Message::Declined { nonce });
                }
                Message::Open { request, .. } => match open::open(context, request) {
                    Ok(Opened::Child(forked)) => return Some(forked),
                    Ok(Opened::Channel(channel)) => {
                        if let Some(child) = channel.child() {
                            self.has_children = true;
                            self.leaders.add(child);
                        }
                        self.channels.insert(number, channel);
                    }
                    Err(failure) => {
                        outbox.send(&Message::Failed { failure });
                        outbox.send(&Message::Close);
                    }
                },
                // A channel that is over may still get what was on its way.
                message => {
                    if let Some(channel) = self.channels.get_mut(&number) {
                        channel.accept(message);
                    }
                }
            }
        }
    }

    fn reap(&mut self, context: &Context) {
        let _ = self.children.read(&mut [0; 128]);
        self.has_children = loop {
            match sys::reap() {
                Reaped::Ended { pid, .. } => self.leaders.remove(pid, &context.notes),
                // A keeper that its command has stopped would never enforce the timeout.
                Reaped::Stopped { pid } => {
                    if self.leaders.has(pid) {
                        let _ = sys::kill(pid, sys::SIGCONT);
                    }
                }
                Reaped::Nothing => break true,
                Reaped::Childless => break false,
            }
        };
    }
}
