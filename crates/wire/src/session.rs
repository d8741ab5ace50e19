//! The messages of a WebSocket to a command or a port.

use sandbox_driver_api::{Bytes, DetachedCommand, Error, ExecResult, Output, Signal, StreamKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How much input the server takes that it has not acknowledged.
pub const INPUT_WINDOW: usize = 1 << 20;

/// The size of any message but the request for a command.
pub const MESSAGE_BYTES: usize = 1 << 20;

/// A text message from the client.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ClientMessage {
    /// There is no more input.
    Eof,
    /// More output has been passed on.
    Ack {
        /// How much more.
        bytes: u64,
    },
    /// Changes the size of the terminal.
    Resize {
        /// What the reply will have.
        id: u64,
        /// Its width.
        columns: u16,
        /// Its height.
        rows: u16,
    },
    /// Signals the command's process group.
    Signal {
        /// What the reply will have.
        id: u64,
        /// The signal.
        signal: Signal,
    },
    /// Kills the command and its children.
    Kill {
        /// What the reply will have.
        id: u64,
    },
}

/// A text message from the server.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ServerMessage {
    /// The command runs, or the connection is made.
    Started {
        /// The detached command that the session is attached to.
        #[serde(skip_serializing_if = "Option::is_none")]
        command: Option<DetachedCommand>,
    },
    /// The session has failed, or never started.
    Error {
        /// Why.
        error: Error,
    },
    /// There is no more output.
    Eof {
        /// Why it broke off, if it did.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<Error>,
    },
    /// The command has ended. Output may follow.
    Exit {
        /// How.
        #[serde(skip_serializing_if = "Option::is_none")]
        result: Option<ExecResult>,
        /// That it timed out, or why it could not be waited for.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<Error>,
    },
    /// Nothing reads the input any more.
    InputClosed,
    /// More input has been passed on.
    Ack {
        /// How much more.
        bytes: u64,
    },
    /// A `resize`, `signal` or `kill` is done.
    Reply {
        /// Its id.
        id: u64,
        /// Why it failed, if it did.
        #[serde(skip_serializing_if = "Option::is_none")]
        error: Option<Error>,
    },
    /// A message from a later release.
    #[serde(other)]
    Other,
}

const STDOUT: u8 = 1;
const STDERR: u8 = 2;

/// The binary message for a piece of output.
pub fn frame(stream: StreamKind, bytes: &[u8]) -> Bytes {
    [&[if stream == StreamKind::Stderr { STDERR } else { STDOUT }], bytes].concat().into()
}

/// The piece of output in a binary message. `None` for a stream of a later release.
pub fn unframe(message: &Bytes) -> Option<Output> {
    let stream = match *message.first()? {
        STDOUT => StreamKind::Stdout,
        STDERR => StreamKind::Stderr,
        _ => return None,
    };
    Some(Output::new(stream, message.slice(1..)))
}
