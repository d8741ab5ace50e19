//! Frames: two magic bytes, a channel, a length, and a message.

use std::fmt;

use super::messages::{DATA_TAG, Message};
use super::wire::{Wire, put_bytes};

/// No text in UTF-8 has the first.
const MAGIC: [u8; 2] = [0xf5, b'g'];
const HEADER_BYTES: usize = 10;
/// A buffer that one long frame has stretched is given back.
const IDLE_BYTES: usize = 256 << 10;

/// A message and its channel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    /// The channel. 0 is the connection itself.
    pub channel: u32,
    /// The message.
    pub message: Message,
}

fn framed(channel: u32, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&MAGIC);
    channel.put(out);
    0u32.put(out);
    let start = out.len();
    body(out);
    let length = (out.len() - start) as u32;
    out[start - 4..start].copy_from_slice(&length.to_le_bytes());
}

impl Message {
    /// Appends it as a frame.
    pub fn encode(&self, channel: u32, out: &mut Vec<u8>) {
        framed(channel, out, |out| self.put(out));
    }
}

/// Appends a frame of [`Message::Data`], from bytes that are borrowed.
pub fn encode_data(channel: u32, is_stderr: bool, bytes: &[u8], out: &mut Vec<u8>) {
    framed(channel, out, |out| {
        out.push(DATA_TAG);
        is_stderr.put(out);
        put_bytes(bytes, out);
    });
}

/// Why bytes are not frames. Nothing after them can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// They do not begin as a frame does.
    NotAFrame,
    /// The frame claims this length, which is past the limit.
    TooLong(u32),
    /// What is in the frame is not a message.
    NotAMessage,
}

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAFrame => f.write_str("bytes that are not a frame"),
            Self::TooLong(length) => write!(f, "a frame of {length} bytes, which is too long"),
            Self::NotAMessage => f.write_str("a frame that is not a message"),
        }
    }
}

/// Turns bytes into frames, however they are cut up. Once its frames have been taken, it holds less
/// than one more.
#[derive(Debug)]
pub struct Decoder {
    buffer: Vec<u8>,
    /// Where the next frame begins.
    start: usize,
    limit: usize,
}

impl Decoder {
    /// It refuses a message of more than `limit` bytes as soon as it has the header.
    pub fn new(limit: usize) -> Self {
        Self { buffer: Vec::new(), start: 0, limit }
    }

    /// Adds bytes.
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        if self.buffer.is_empty() {
            self.buffer.shrink_to(IDLE_BYTES);
        }
        self.buffer.extend_from_slice(bytes);
    }

    /// How many bytes it holds that are in no frame yet.
    pub fn pending(&self) -> usize {
        self.buffer.len() - self.start
    }

    /// The next frame, if all of it has come.
    pub fn next_frame(&mut self) -> Result<Option<Frame>, Malformed> {
        let rest = &self.buffer[self.start..];
        if rest.iter().zip(MAGIC).any(|(byte, magic)| *byte != magic) {
            return Err(Malformed::NotAFrame);
        }
        let mut body = rest.get(MAGIC.len()..).unwrap_or_default();
        let Some((channel, length)) = <(u32, u32)>::take(&mut body) else { return Ok(None) };
        if length as usize > self.limit {
            return Err(Malformed::TooLong(length));
        }
        let Some(mut body) = body.get(..length as usize) else { return Ok(None) };
        let message = Message::take(&mut body).ok_or(Malformed::NotAMessage)?;
        self.start += HEADER_BYTES + length as usize;
        Ok(Some(Frame { channel, message }))
    }
}
