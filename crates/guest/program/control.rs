//! The socket between a server and a keeper or worker. It carries frames too.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use crate::protocol::{Decoder, Message, REPLY_BYTES};

pub(crate) struct Control {
    socket: UnixStream,
    decoder: Decoder,
}

impl Control {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self { socket, decoder: Decoder::new(REPLY_BYTES) }
    }

    /// A peer that is gone shows in `receive`.
    pub(crate) fn send(&mut self, message: &Message) {
        let mut frame = Vec::new();
        message.encode(0, &mut frame);
        let _ = self.socket.write_all(&frame);
    }

    /// Reads once. `None` if the peer is gone, or makes no sense.
    pub(crate) fn receive(&mut self) -> Option<Vec<Message>> {
        let mut bytes = [0; 1024];
        match self.socket.read(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Ok(0) | Err(_) => return None,
            Ok(count) => self.decoder.push(&bytes[..count]),
        }
        let frames = std::iter::from_fn(|| self.decoder.next_frame().transpose());
        frames.map(|frame| Some(frame.ok()?.message)).collect()
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
