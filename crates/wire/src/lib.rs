//! What the server and its clients say to each other, beyond the types of `sandbox-driver-api`.
//!
//! `docs/api.md` describes the protocol. This crate does no I/O, and is no part of the public API:
//! depend on `sandbox-driver` with the feature `server` or `remote`.

mod bodies;
mod bytes;
mod events;
mod session;
pub mod trailer;

use std::time::Duration;

pub use bodies::{
    BackoffRequest, ErrorBody, ExecCall, ExecInput, ExecReply, Expiry, Health, PullRequest,
    SnapshotRequest,
};
pub use events::{LogEvent, PullEvent, Stream, WatchEvent};
pub use session::{ClientMessage, INPUT_WINDOW, MESSAGE_BYTES, ServerMessage, frame, unframe};

/// How often a stream with nothing to say gives a sign of life.
pub const KEEPALIVE: Duration = Duration::from_secs(5);

/// After how long a peer that gives none counts as lost.
pub const SILENCE: Duration = Duration::from_secs(30);
