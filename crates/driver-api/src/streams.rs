//! Bytes on their way into and out of a sandbox.

use std::pin::Pin;

use bytes::Bytes;
use futures::stream::BoxStream;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{Result, Timestamp};

/// Bytes to read.
pub type Reader = Pin<Box<dyn AsyncRead + Send>>;

/// A place to write bytes.
pub type Writer = Pin<Box<dyn AsyncWrite + Send>>;

/// A byte stream to a port inside a sandbox. Shutting it down ends only what is written.
pub type Connection = Pin<Box<dyn Duplex>>;

/// What can be both read and written.
pub trait Duplex: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Duplex for T {}

/// The output of a command or a container, in the order in which the runtime got it.
pub type OutputStream = BoxStream<'static, Result<Output>>;

/// A piece of output. It may end in the middle of a line or of a character.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Output {
    /// Where it was written.
    pub stream: StreamKind,
    /// What was written.
    pub bytes: Bytes,
    /// When the runtime got it, in a log that was asked for
    /// [`timestamps`](field@crate::LogOptions::timestamps).
    pub time: Option<Timestamp>,
}

impl Output {
    /// A piece of one stream.
    pub fn new(stream: StreamKind, bytes: impl Into<Bytes>) -> Self {
        Self { stream, bytes: bytes.into(), time: None }
    }

    setter!(time: Option<Timestamp>);
}

/// One of a process's two output streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamKind {
    /// Standard output, or the terminal.
    Stdout,
    /// Standard error.
    Stderr,
}
