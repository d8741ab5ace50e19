//! The files of a log that Docker's `local` driver keeps.

use std::fs::File;
use std::io::{self, BufReader, Read, Take};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use prost::Message;
use sandbox_driver_api::StreamKind;
use sandbox_driver_core::backend::logs::{LogFiles, Record};

pub(crate) const FILES: u64 = 4;
/// Docker's own reader takes no larger record.
const RECORD_BYTES: usize = 1_000_000;
const LENGTH_BYTES: usize = 4;

/// Each record is a protobuf message with its length before and after it.
pub(crate) struct OnDisk(pub PathBuf);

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

impl Stored {
    /// The record that these bytes begin with, if it is whole and sound.
    fn first_of(bytes: &[u8]) -> Option<Self> {
        let (length, rest) = bytes.split_first_chunk::<LENGTH_BYTES>()?;
        let (message, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        let stored = rest.starts_with(length).then(|| Self::decode(message).ok())?;
        stored.filter(|stored| stored.source.starts_with("std"))
    }
}

impl LogFiles for OnDisk {
    fn folder(&self) -> &Path {
        &self.0
    }

    fn newest_first(&self) -> Box<dyn Iterator<Item = PathBuf> + '_> {
        let older = (1..FILES).map(|age| self.0.join(format!("container.log.{age}")));
        Box::new(std::iter::once(self.0.join("container.log")).chain(older))
    }

    fn read(
        &self,
        file: &mut Take<&mut BufReader<File>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Record> {
        let mut length = [0; LENGTH_BYTES];
        file.read_exact(&mut length)?;
        let size = (u32::from_be_bytes(length) as usize).min(RECORD_BYTES) + LENGTH_BYTES;
        bytes.extend(length);
        bytes.resize(LENGTH_BYTES + file.limit().min(size as u64) as usize, 0);
        file.read_exact(&mut bytes[LENGTH_BYTES..])?;
        let Some(stored) = Stored::first_of(bytes) else {
            skip_damage(file, std::mem::take(bytes))?;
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
/// This moves towards the next sound record. If there is none yet, the last one may be unfinished.
fn skip_damage(file: &mut Take<&mut BufReader<File>>, mut seen: Vec<u8>) -> io::Result<()> {
    const LARGEST: usize = RECORD_BYTES + 2 * LENGTH_BYTES;
    file.take(2 * LARGEST as u64).read_to_end(&mut seen)?;
    let back = match (1..seen.len()).find(|at| Stored::first_of(&seen[*at..]).is_some()) {
        Some(next) => seen.len() - next,
        None if seen.len() > 2 * LARGEST => LARGEST,
        None => return Err(io::ErrorKind::UnexpectedEof.into()),
    };
    file.set_limit(file.limit() + back as u64);
    file.get_mut().seek_relative(-(back as i64))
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

    #[tokio::test]
    async fn damage_costs_no_other_line() {
        let (folder, lost) = (tempfile::tempdir().unwrap(), record(&"x".repeat(60)));
        let torn = (1..lost.len() - 1).map(|length| lost[..length].to_vec());
        let zeros = (1..=17).chain([3 * RECORD_BYTES]).map(|length| vec![0; length]);
        for damage in torn.chain(zeros).chain([vec![0xff; 9]]) {
            let log = [
                &record("a")[..],
                &damage,
                &record("b"),
                &record("c"),
                &record("unfinished")[..20],
            ]
            .concat();
            std::fs::write(folder.path().join("container.log"), log).unwrap();
            for (tail, expected) in [(9, "a\nb\nc\n"), (2, "b\nc\n")] {
                let (log, options) =
                    (OnDisk(folder.path().into()), LogOptions::default().tail(tail));
                let read = read_files(log, options, std::future::pending()).unwrap();
                let read = read.map_ok(|piece| piece.bytes.to_vec()).try_concat().await.unwrap();
                assert_eq!(read, expected.as_bytes(), "after {} bytes", damage.len());
            }
        }
    }
}
