//! What the streams of server-sent events carry.

use sandbox_driver_api::{
    Error, Event, ImageInfo, Output, PullProgress, Result, StreamKind, Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bytes;

/// One event of a watch.
#[derive(Debug, Serialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum WatchEvent {
    /// Changes may go unseen, until the next `synced`.
    Error {
        /// Why.
        error: Error,
    },
    /// What the driver's watch gives.
    #[serde(untagged)]
    Event(Event),
}

impl From<Result<Event>> for WatchEvent {
    fn from(item: Result<Event>) -> Self {
        item.map_or_else(|error| Self::Error { error }, Self::Event)
    }
}

/// An untagged variant would take an error that cannot be read for an unfamiliar event.
impl<'de> Deserialize<'de> for WatchEvent {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = serde_json::Value::deserialize(from)?;
        let event = match value["event"] == "error" {
            true => Error::deserialize(&value["error"]).map(|error| Self::Error { error }),
            false => Event::deserialize(value).map(Self::Event),
        };
        event.map_err(serde::de::Error::custom)
    }
}

/// One of a process's two output streams.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// Standard output, or the terminal.
    Stdout,
    /// Standard error.
    Stderr,
}

/// One event of a log.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum LogEvent {
    /// A piece of output. It may end in the middle of a line or of a character.
    Output {
        /// Where it was written.
        stream: Stream,
        /// What was written, with U+FFFD for what is not UTF-8.
        text: String,
        /// The exact bytes, if they are not UTF-8.
        #[serde(skip_serializing_if = "Option::is_none")]
        base64: Option<String>,
        /// When the runtime got it, if that was asked for.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[schemars(with = "Option<String>")]
        time: Option<Timestamp>,
    },
    /// The log is whole.
    End,
    /// The log has broken off.
    Error {
        /// Why.
        error: Error,
    },
    /// An event from a later release.
    #[serde(other)]
    Other,
}

impl From<Output> for LogEvent {
    fn from(output: Output) -> Self {
        let (text, base64) = bytes::encode(&output.bytes);
        let stream = match output.stream {
            StreamKind::Stdout => Stream::Stdout,
            StreamKind::Stderr => Stream::Stderr,
        };
        Self::Output { stream, text, base64, time: output.time }
    }
}

impl LogEvent {
    /// The piece or the error that it carries, if any.
    pub fn into_output(self) -> Result<Option<Output>> {
        match self {
            Self::Output { stream, text, base64, time } => {
                let stream = match stream {
                    Stream::Stdout => StreamKind::Stdout,
                    Stream::Stderr => StreamKind::Stderr,
                };
                let bytes = bytes::decode(text, base64)
                    .map_err(|error| Error::runtime(format!("a piece of the log: {error}")))?;
                let mut output = Output::new(stream, bytes);
                output.time = time;
                Ok(Some(output))
            }
            Self::Error { error } => Err(error),
            Self::End | Self::Other => Ok(None),
        }
    }
}

/// One event of a pull.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum PullEvent {
    /// A layer has come further.
    Progress(PullProgress),
    /// The pull is done.
    Pulled {
        /// The image.
        image: ImageInfo,
    },
    /// The pull has failed.
    Error {
        /// Why.
        error: Error,
    },
    /// An event from a later release.
    #[serde(other)]
    Other,
}
