//! A log on disk, as the helper writes it and the library reads it.
//!
//! A folder holds segments named by rising numbers, and a file `lock` that the writer holds. A
//! segment is a row of records: the stream (1 or 2) in one byte, the Unix time in nanoseconds in
//! eight, the length in four, all little-endian, and then the bytes.

use std::io;
use std::path::Path;

pub(crate) const LOCK: &str = "lock";
/// A FIFO that the writer empties only when it has nothing else to read.
pub(crate) const FLUSH: &str = "flush";
pub(crate) const HEADER_BYTES: usize = 13;
pub(crate) const MAX_RECORD_BYTES: usize = 1 << 16;

/// A record's stream, time and length. `None` for what a crash may leave at a segment's end.
pub(crate) fn header(bytes: &[u8; HEADER_BYTES]) -> Option<(u8, u64, usize)> {
    let (time, length) = bytes[1..].split_first_chunk()?;
    let length = u32::from_le_bytes(length.try_into().ok()?) as usize;
    let sound = matches!(bytes[0], 1 | 2) && length <= MAX_RECORD_BYTES;
    sound.then_some((bytes[0], u64::from_le_bytes(*time), length))
}

/// The numbers of the segments, oldest first.
pub(crate) fn list(folder: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in folder.read_dir()? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}
