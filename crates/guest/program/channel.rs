//! One channel: the descriptors behind it, and its two windows.

use std::collections::VecDeque;
use std::ffi::c_short;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use crate::control::Control;
use crate::dial::Dial;
use crate::protocol::{Failure, Message, OUTPUT_WINDOW, PIECE_COST, Subject, encode_data, errno};
use crate::sys::{self, POLLIN, POLLOUT};

/// More than a terminal holds. It cannot be asked how much is on its way through it.
const TERMINAL_BYTES: usize = 256 << 10;

/// Where one channel's messages for the driver go.
pub(crate) struct Outbox<'a>(pub u32, pub &'a mut Vec<u8>);

impl Outbox<'_> {
    pub(crate) fn send(&mut self, message: &Message) {
        message.encode(self.0, self.1);
    }
}

/// What is behind a channel.
pub(crate) enum Peer {
    /// A command, with its keeper's pid.
    Command {
        keeper: u32,
        has_started: bool,
        terminal: Option<File>,
    },
    Worker(u32),
    /// The keeper of a detached command, whoever started it.
    Job(Ending),
    Socket(Dial),
}

/// A detached command's output also ends if its keeper is killed, so the keeper is asked whether it lives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Unasked,
    Asked,
    Confirmed,
}

#[derive(Clone, Copy)]
pub(crate) enum Part {
    Connection,
    Control,
    Input,
    Output(usize),
}

struct Output {
    file: File,
    /// How much more of it belongs to a command that has ended. What its children write after that
    /// is read and dropped, so that they neither block nor get SIGPIPE.
    left: Option<usize>,
}

pub(crate) struct Channel {
    peer: Peer,
    control: Option<Control>,
    input: Option<File>,
    inbox: VecDeque<u8>,
    input_has_ended: bool,
    outputs: [Option<Output>; 2],
    /// The output that is read first next time, so that a flood on one does not starve the other.
    next_output: usize,
    window: usize,
    /// How many signals and kills have not been answered.
    unanswered: usize,
    has_outcome: bool,
    is_lost: bool,
    output_has_ended: bool,
    /// Whether the driver still listens.
    is_wanted: bool,
}

impl Channel {
    pub(crate) fn new(
        peer: Peer,
        control: Option<Control>,
        input: Option<File>,
        outputs: [Option<File>; 2],
    ) -> Self {
        Self {
            peer,
            control,
            input,
            inbox: VecDeque::new(),
            input_has_ended: false,
            outputs: outputs.map(|file| Some(Output { file: file?, left: None })),
            next_output: 0,
            window: OUTPUT_WINDOW,
            unanswered: 0,
            has_outcome: false,
            is_lost: false,
            output_has_ended: false,
            is_wanted: true,
        }
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.is_wanted
    }

    pub(crate) fn has_input(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// The child that was forked for it.
    pub(crate) fn child(&self) -> Option<u32> {
        match self.peer {
            Peer::Command { keeper: pid, .. } | Peer::Worker(pid) => Some(pid),
            Peer::Job(_) | Peer::Socket(_) => None,
        }
    }

    fn connecting(&self) -> Option<&Dial> {
        match &self.peer {
            Peer::Socket(dial) if dial.is_connecting() && self.is_wanted => Some(dial),
            _ => None,
        }
    }

    /// Names the descriptors to wait for. Output is left alone unless the outbox `has_room`.
    pub(crate) fn watch(&self, has_room: bool, mut add: impl FnMut(BorrowedFd<'_>, c_short, Part)) {
        if let Some(dial) = self.connecting() {
            add(dial.as_fd(), POLLOUT, Part::Connection);
        }
        if let Some(control) = &self.control {
            add(control.as_fd(), POLLIN, Part::Control);
        }
        if let Some(input) = self.input.as_ref().filter(|_| self.has_input()) {
            add(input.as_fd(), POLLOUT, Part::Input);
        }
        // A command's output must not overtake the word that it has started.
        let is_announced = !matches!(self.peer, Peer::Command { has_started: false, .. });
        for number in [self.next_output, 1 - self.next_output] {
            let Some(output) = &self.outputs[number] else { continue };
            if has_room && (output.left == Some(0) || is_announced && self.window > PIECE_COST) {
                add(output.file.as_fd(), POLLIN, Part::Output(number));
            }
        }
    }

    /// Takes a message from the driver.
    pub(crate) fn accept(&mut self, message: Message) {
        match (message, &self.peer) {
            (Message::Data { bytes, .. }, _) if self.input.is_some() => self.inbox.extend(bytes.0),
            (Message::End, _) => self.input_has_ended = true,
            (Message::Credit { bytes }, _) => self.window += bytes as usize,
            (Message::Close, _) => self.abandon(),
            (Message::Resize { size }, Peer::Command { terminal: Some(terminal), .. }) => {
                let _ = sys::resize(terminal, size);
            }
            (message @ (Message::Signal { .. } | Message::Kill { .. }), _) => {
                self.unanswered += 1;
                self.control.iter_mut().for_each(|control| control.send(&message));
            }
            _ => {}
        }
    }

    /// Goes on without the driver. The input that has come is still delivered, and a command runs on.
    pub(crate) fn abandon(&mut self) {
        (self.is_wanted, self.input_has_ended, self.control) = (false, true, None);
        match self.peer {
            Peer::Command { .. } => {
                self.outputs.iter_mut().flatten().for_each(|o| o.left = Some(0))
            }
            _ => self.outputs = [None, None],
        }
    }

    /// The child that was forked for it, if that has just gone without an outcome.
    pub(crate) fn take_lost_child(&mut self) -> Option<u32> {
        self.child().filter(|_| std::mem::take(&mut self.is_lost))
    }

    /// Acts on a descriptor that is ready.
    pub(crate) fn serve(&mut self, part: Part, chunk: &mut [u8], outbox: &mut Outbox<'_>) {
        match part {
            Part::Connection => self.connect(outbox),
            Part::Control => self.listen(outbox),
            Part::Input => self.write(outbox),
            Part::Output(number) => self.read(number, chunk, outbox),
        }
    }

    fn connect(&mut self, outbox: &mut Outbox<'_>) {
        let (Peer::Socket(dial), true) = (&mut self.peer, self.is_wanted) else { return };
        match dial.advance() {
            Ok(None) => {}
            Ok(Some([input, file])) => {
                (self.input, self.outputs[0]) = (Some(input), Some(Output { file, left: None }));
                outbox.send(&Message::Started { pid: 0 });
            }
            Err(failure) => self.fail(failure, outbox),
        }
    }

    fn fail(&mut self, failure: Failure, outbox: &mut Outbox<'_>) {
        if self.is_wanted {
            outbox.send(&Message::Failed { failure });
            outbox.send(&Message::Close);
        }
        self.abandon();
    }

    fn listen(&mut self, outbox: &mut Outbox<'_>) {
        let Some(control) = &mut self.control else { return };
        let Some(messages) = control.receive() else {
            self.control = None;
            if !self.has_outcome || matches!(self.peer, Peer::Job(Ending::Unasked | Ending::Asked))
            {
                self.is_lost = true;
                self.fail(Failure::new(Subject::Lost, errno::ESRCH, b""), outbox);
            }
            return;
        };
        for message in messages {
            match (message.clone(), &mut self.peer) {
                (Message::Failed { failure }, _) => return self.fail(failure, outbox),
                (Message::Started { .. }, Peer::Command { has_started, .. }) => *has_started = true,
                (Message::Exited { .. }, Peer::Command { terminal, .. }) => {
                    self.has_outcome = true;
                    for Output { file, left } in self.outputs.iter_mut().flatten() {
                        let in_pipe = || sys::unread(file).unwrap_or(0);
                        *left = Some(terminal.as_ref().map_or_else(in_pipe, |_| TERMINAL_BYTES));
                    }
                }
                (Message::Pong, Peer::Job(ending)) => {
                    *ending = Ending::Confirmed;
                    continue;
                }
                (Message::Exited { .. }, _) => self.has_outcome = true,
                (Message::Done { .. }, _) => self.unanswered = self.unanswered.saturating_sub(1),
                _ => {}
            }
            outbox.send(&message);
        }
    }

    fn write(&mut self, outbox: &mut Outbox<'_>) {
        let Some(input) = &mut self.input else { return };
        let message = match input.write(self.inbox.as_slices().0) {
            // A full terminal that nobody has open is always ready, and never takes a byte.
            Err(error) if error.kind() == ErrorKind::WouldBlock && !sys::is_ready(input, 0) => {
                return;
            }
            Ok(count) => {
                self.inbox.drain(..count);
                Message::Credit { bytes: count as u32 }
            }
            Err(error) => {
                // A socket tells of a reset only once, and its next read would look like a proper end.
                if let Peer::Socket(dial) = &mut self.peer {
                    dial.was_reset |= error.kind() == ErrorKind::ConnectionReset;
                }
                (self.input, self.inbox) = (None, VecDeque::new());
                Message::InputClosed
            }
        };
        if self.is_wanted {
            outbox.send(&message);
        }
    }

    fn read(&mut self, number: usize, chunk: &mut [u8], outbox: &mut Outbox<'_>) {
        let Some(Output { file, left }) = &mut self.outputs[number] else { return };
        let room = self.window.saturating_sub(PIECE_COST).min(left.unwrap_or(usize::MAX));
        let wanted = if *left == Some(0) { chunk.len() } else { room.min(chunk.len()) };
        if wanted == 0 {
            return;
        }
        match file.read(&mut chunk[..wanted]) {
            Ok(1..) if *left == Some(0) => {}
            Ok(count @ 1..) => {
                encode_data(outbox.0, number == 1, &chunk[..count], outbox.1);
                (self.window, self.next_output) = (self.window - count - PIECE_COST, 1 - number);
                *left = left.map(|left| left - count);
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if matches!(self.peer, Peer::Socket(_)) => {
                self.fail(Failure::of(Subject::Port, &error, b""), outbox);
            }
            Ok(_) if matches!(&self.peer, Peer::Socket(dial) if dial.was_reset) => {
                self.fail(Failure::new(Subject::Port, errno::ECONNRESET, b""), outbox);
            }
            // A terminal ends with an error.
            Ok(_) | Err(_) => self.outputs[number] = None,
        }
    }

    /// Does what has become due. Returns whether the channel is still needed.
    pub(crate) fn advance(&mut self, outbox: &mut Outbox<'_>) -> bool {
        if self.connecting().is_some() {
            return true;
        }
        // A keeper leaves only when nothing is left to signal.
        if self.is_wanted && self.control.is_none() {
            for _ in 0..std::mem::take(&mut self.unanswered) {
                outbox.send(&Message::Done { beyond_reach: false });
            }
        }
        if self.input_has_ended
            && !self.has_input()
            && self.input.take().is_some()
            && let Peer::Socket(dial) = &self.peer
        {
            dial.end_input();
        }
        if let (Peer::Command { terminal: Some(_), .. }, Some(output)) =
            (&self.peer, &mut self.outputs[0])
            && output.left.is_some_and(|left| left > 0)
            // A look at a terminal first brings in all that was written to it.
            && !sys::is_ready(&output.file, POLLIN)
        {
            output.left = Some(0);
        }
        let is_socket = matches!(self.peer, Peer::Socket(_));
        let is_drained = self.outputs.iter().flatten().all(|output| output.left == Some(0));
        if let (Peer::Job(ending @ Ending::Unasked), true) = (&mut self.peer, is_drained) {
            *ending = Ending::Asked;
            self.control.iter_mut().for_each(|control| control.send(&Message::Ping));
        }
        // Until there is an outcome, the end of the output may be that of a process that was killed.
        let is_sure = match self.peer {
            Peer::Job(ending) => self.has_outcome && ending == Ending::Confirmed,
            _ => self.has_outcome || is_socket,
        };
        if self.is_wanted && is_drained && is_sure {
            if !std::mem::replace(&mut self.output_has_ended, true) {
                outbox.send(&Message::End);
            }
            if self.control.is_none() && (!is_socket || self.input.is_none()) {
                outbox.send(&Message::Close);
                self.abandon();
                self.input = None;
            }
        }
        if self.input.is_none() {
            self.inbox = VecDeque::new();
        }
        self.is_wanted || self.has_input() || self.outputs.iter().any(Option::is_some)
    }
}
