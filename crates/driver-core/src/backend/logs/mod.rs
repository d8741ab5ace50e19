//! Reading a log the same way on every runtime.
//!
//! A runtime stores records, which need not be lines. Its own `tail` counts records, and its own
//! `follow` repeats or skips them when the log rotates. So a backend gives only the records: as
//! [files](LogFiles) where the driver can open them, and else through [requests](LogRequests).

mod changes;
mod files;
mod requests;
#[cfg(test)]
mod tests;

use std::future::Future;

pub use files::{LogFiles, Record, read_files};
pub use requests::{LogRequests, read_requests};
use sandbox_driver_api::{Error, Result, StreamKind};

/// Ends when the container has no live task, and all that it wrote has reached the runtime.
pub trait TaskEnd: Future<Output = Result<()>> + Send + 'static {}

impl<F: Future<Output = Result<()>> + Send + 'static> TaskEnd for F {}

/// The first record of each stream in a part of a log may be the rest of an earlier line. So a part
/// holds a tail only if it has this many lines more.
const DOUBTFUL_LINES: u64 = 2;

/// Counts the lines of both streams in the order in which they begin, and leaves out the first few.
#[derive(Default)]
struct Lines {
    skip: u64,
    begun: u64,
    /// For each stream in the middle of a line, whether that line is left out.
    open: [Option<bool>; 2],
}

impl Lines {
    fn skipping(skip: u64) -> Self {
        Self { skip, ..Self::default() }
    }

    /// Takes in a record, and says how many of its first bytes to leave out.
    fn pass(&mut self, stream: StreamKind, bytes: &[u8]) -> usize {
        let (open, mut left_out) = (&mut self.open[usize::from(stream == StreamKind::Stderr)], 0);
        if self.begun >= self.skip && *open != Some(true) {
            return 0;
        }
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            let is_left_out = open.unwrap_or_else(|| {
                self.begun += 1;
                self.begun <= self.skip
            });
            left_out += if is_left_out { part.len() } else { 0 };
            *open = (!part.ends_with(b"\n")).then_some(is_left_out);
        }
        left_out
    }

    /// As `pass`, and leaves out each line that begins in a record that is too early.
    fn admit(&mut self, stream: StreamKind, bytes: &[u8], is_early: bool) -> usize {
        let left_out = self.pass(stream, bytes);
        let Some(last) = bytes.last().filter(|_| is_early) else { return left_out };
        self.open[usize::from(stream == StreamKind::Stderr)] = (*last != b'\n').then_some(true);
        bytes.len()
    }
}

fn overtaken() -> Error {
    Error::runtime(
        "lines are missing here: the log was rotated before they were read; raise `log_size`",
    )
}
