//! The output of commands and containers.

use bytes::Buf;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::{ContainerId, Error, Output, OutputStream, Reader, Result, StreamKind};
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::ReaderStream;

use super::{Api, CHUNK_BYTES};

/// Each frame starts with its stream's number, three zeros, and its length.
const HEADER_BYTES: usize = 8;

impl Api {
    /// Splits a reply into its two streams. A terminal's output comes without frames.
    pub(super) fn output(&self, reader: Reader, framed: bool) -> OutputStream {
        let api = self.clone();
        if !framed {
            let pieces = ReaderStream::with_capacity(reader, CHUNK_BYTES);
            let pieces = pieces.map_ok(|bytes| Output::new(StreamKind::Stdout, bytes));
            return pieces.map_err(move |error| api.broken(&error)).boxed();
        }
        let mut frames = LengthDelimitedCodec::builder();
        frames.length_field_offset(4).num_skip(0).length_adjustment(HEADER_BYTES as isize);
        let pieces = frames.new_read(reader).map(move |frame| {
            let mut frame = frame.map_err(|error| api.broken(&error))?;
            let stream = frame[0];
            frame.advance(HEADER_BYTES);
            match stream {
                0 | 1 => Ok(Output::new(StreamKind::Stdout, frame)),
                2 => Ok(Output::new(StreamKind::Stderr, frame)),
                _ => Err(api.says(&String::from_utf8_lossy(&frame))),
            }
        });
        pieces.boxed()
    }

    /// A container's log, with the time before each record. `framed` says whether the daemon keeps
    /// its records apart.
    pub async fn logs(
        &self,
        id: &ContainerId,
        query: &[(&str, &str)],
        framed: bool,
    ) -> Result<OutputStream> {
        let mut call = self.get(&format!("/containers/{id}/logs")).query("timestamps", true);
        for (key, value) in [("stdout", "true"), ("stderr", "true")].iter().chain(query) {
            call = call.query(key, value);
        }
        Ok(self.output(call.accepted().await?.reader(), framed))
    }
}

/// Moves the time from the start of each record's bytes to its field.
pub fn stamped(records: OutputStream) -> OutputStream {
    let stamp = |record: Result<Output>| {
        let mut record = record?;
        let space = record.bytes.iter().take(64).position(|byte| *byte == b' ');
        let stamp = record.bytes.split_to(space.map_or(0, |space| space + 1));
        let time = str::from_utf8(&stamp).ok().and_then(|stamp| stamp.trim_end().parse().ok());
        Ok(record.time(time.ok_or_else(|| Error::runtime("a record of the log has no time"))?))
    };
    records.map(stamp).boxed()
}
