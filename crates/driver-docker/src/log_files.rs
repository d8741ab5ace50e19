//! The files of a log that Docker's `local` driver keeps.

use std::fs::File;
use std::io::{self, BufReader, Read, Take};
use std::path::{Path, PathBuf};
use std::sync::Once;

use jiff::Timestamp;
use prost::Message;
use sandbox_driver_api::StreamKind;
use sandbox_driver_core::backend::logs::{LogFiles, Record};

pub(crate) const FILES: u64 = 4;
/// Docker's own reader takes no larger record.
const RECORD_BYTES: usize = 1_000_000;
const LENGTH_BYTES: usize = 4;
/// Every message begins with the name of its stream.
const MESSAGE_START: &[u8] = b"\x0a\x06std";

/// Each record is a protobuf message with its length before and after it.
pub(crate) struct OnDisk {
    folder: PathBuf,
    warning: Once,
}

impl OnDisk {
    pub(crate) fn new(folder: PathBuf) -> Self {
        Self { folder, warning: Once::new() }
    }
}

#[derive(Message)]
struct Stored {
    #[prost(string, tag = "1")]
    source: String,
    #[prost(int64, tag = "2")]
    nanos: i64,
    #[prost(bytes = "vec", tag = "3")]
    line: Vec<u8>,
    #[prost(bool, tag = "4")]
    is_piece: bool,
    #[prost(message, optional, tag = "5")]
    piece: Option<Piece>,
}

#[derive(Message)]
struct Piece {
    #[prost(bool, tag = "1")]
    is_last: bool,
}

/// The message and the size of the record that these bytes begin with, if it is whole and sound.
fn first_record(bytes: &[u8]) -> Option<(Stored, usize)> {
    let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
    let (message, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
    let is_framed = message.starts_with(MESSAGE_START) && rest.starts_with(length);
    Some((is_framed.then(|| Stored::decode(message).ok())??, message.len() + 2 * LENGTH_BYTES))
}

impl LogFiles for OnDisk {
    fn folder(&self) -> &Path {
        &self.folder
    }

    fn newest_first(&self) -> Box<dyn Iterator<Item = PathBuf> + '_> {
        let older = (1..FILES).map(|age| self.folder.join(format!("container.log.{age}")));
        Box::new(std::iter::once(self.folder.join("container.log")).chain(older))
    }

    fn read(
        &self,
        file: &mut Take<&mut BufReader<File>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Record> {
        let mut length = [0; LENGTH_BYTES];
        file.read_exact(&mut length)?;
        // The start of the next record shows that this one ends where it claims to.
        let size = (u32::from_be_bytes(length) as usize).min(RECORD_BYTES);
        let size = size + 2 * LENGTH_BYTES + MESSAGE_START.len();
        bytes.extend(length);
        bytes.resize(LENGTH_BYTES + file.limit().min(size as u64) as usize, 0);
        file.read_exact(&mut bytes[LENGTH_BYTES..])?;
        let is_followed =
            |end| end == bytes.len() || bytes.get(end + LENGTH_BYTES..) == Some(MESSAGE_START);
        let (stored, end) = match first_record(bytes) {
            Some((stored, end)) if is_followed(end) => (Some(stored), end),
            _ => look_past_damage(&mut *file, bytes)?,
        };
        let unused = bytes.len() - end;
        file.set_limit(file.limit() + unused as u64);
        file.get_mut().seek_relative(-(unused as i64))?;
        let Some(stored) = stored else {
            self.warning.call_once(|| {
                tracing::warn!(folder = ?self.folder, "a damaged part of the log is left out");
            });
            bytes.clear();
            return Ok((StreamKind::Stdout, Timestamp::UNIX_EPOCH));
        };
        *bytes = stored.line;
        if !stored.is_piece || stored.piece.is_some_and(|piece| piece.is_last) {
            bytes.push(b'\n');
        }
        let stream =
            if stored.source == "stderr" { StreamKind::Stderr } else { StreamKind::Stdout };
        Ok((stream, Timestamp::from_nanosecond(stored.nanos.into()).map_err(io::Error::other)?))
    }
}

/// A full disk or a power loss leaves zeros or part of a record, and Docker writes on after that.
///
/// This reads on, and gives the first record if it is sound, and how many of the bytes are done with.
/// With no sound record yet, the last one may be unfinished.
fn look_past_damage(file: impl Read, seen: &mut Vec<u8>) -> io::Result<(Option<Stored>, usize)> {
    const LARGEST: usize = RECORD_BYTES + 2 * LENGTH_BYTES;
    file.take(2 * LARGEST as u64).read_to_end(seen)?;
    // A torn record looks sound if a later one's bytes happen to stand for its closing length. Then
    // that one's message comes next, or it reaches past this one's end, as no printed record does.
    let first = first_record(seen).filter(|(_, end)| !seen[*end..].starts_with(MESSAGE_START));
    let (first, end) = first.map_or((None, 0), |(first, end)| (Some(first), end));
    let reaches_past =
        |at: &usize| first_record(&seen[*at..]).is_some_and(|(_, size)| at + size > end);
    match (1..if first.is_some() { end } else { seen.len() }).find(reaches_past) {
        Some(next) => Ok((None, next)),
        None if first.is_some() => Ok((first, end)),
        None if seen.len() > 2 * LARGEST => Ok((None, seen.len() - LARGEST)),
        None => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;
    use sandbox_driver_api::LogOptions;
    use sandbox_driver_core::backend::logs::read_files;

    use super::*;

    fn record(line: &str) -> Vec<u8> {
        let stored = Stored { source: "stdout".into(), line: line.into(), ..Stored::default() };
        let length = (stored.encoded_len() as u32).to_be_bytes();
        [&length[..], &stored.encode_to_vec(), &length].concat()
    }

    async fn read(log: &[&[u8]], tail: u64) -> String {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("container.log"), log.concat()).unwrap();
        let (log, options) = (OnDisk::new(folder.path().into()), LogOptions::default().tail(tail));
        let read = read_files(log, options, std::future::pending()).unwrap();
        let read = read.map_ok(|piece| piece.bytes.to_vec()).try_concat().await.unwrap();
        String::from_utf8_lossy(&read).into_owned()
    }

    /// A torn record may claim to end where a later one has a length like its own.
    #[tokio::test]
    async fn damage_costs_no_other_line() {
        // The second makes a message of 256 bytes, whose length ends with a zero.
        for width in [60, 245] {
            let (long, short, lost) =
                ("x".repeat(width), "b".to_owned(), record(&"y".repeat(width)));
            let torn = (1..lost.len()).map(|length| lost[..length].to_vec());
            for damage in torn.chain((1..=17).map(|length| vec![0; length])).chain([vec![0xff; 9]])
            {
                for (b, c) in [(&short, &short), (&short, &long), (&long, &long)] {
                    let log = [&record("a")[..], &damage, &record(b), &record(c), &lost[..30]];
                    let said = format!("after {} bytes", damage.len());
                    assert_eq!(read(&log, 9).await, format!("a\n{b}\n{c}\n"), "{said}");
                    assert_eq!(read(&log, 2).await, format!("{b}\n{c}\n"), "{said}");
                }
            }
        }
        assert_eq!(
            read(&[&record("a"), &vec![0; 3 * RECORD_BYTES], &record("b")], 9).await,
            "a\nb\n"
        );
    }

    #[tokio::test]
    async fn a_line_that_holds_a_record_is_left_as_it_is() {
        let line = String::from_utf8(record("inner")).unwrap();
        assert_eq!(read(&[&record(&line), &[0; 9], &record("b")], 9).await, format!("{line}\nb\n"));
    }
}
