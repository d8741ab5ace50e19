//! A log on disk, as the helper writes it and the library reads it.
//!
//! A folder holds segments named by rising numbers, and a file `lock` that the helper holds. On
//! containerd a segment is a row of records: the stream (1 or 2) in one byte, the Unix time in
//! nanoseconds in eight, the length in four, all little-endian, and then the bytes. On Podman it is
//! a file that conmon wrote.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

/// The file that a helper holds locked while it is at work.
pub const LOCK: &str = "lock";
/// A FIFO that the writer empties only when it has nothing else to read.
pub const FLUSH: &str = "flush";
/// A socket on which the helper hands out the task's root.
pub const ROOT: &str = "root";
/// The file in which the helper notes the path of the task's bundle, as containerd sees it.
pub const BUNDLE: &str = "bundle";
/// The file that conmon writes.
pub const CONMON_LOG: &str = "ctr.log";
/// The folder of segments beside that file.
pub const CONMON_SEGMENTS: &str = "sandbox-log";
/// How far above a log's size conmon's own limit is, so that the helper comes first.
pub const CONMON_MARGIN_BYTES: u64 = 32 << 20;
/// How much more than its size a log keeps for a follower that has fallen behind.
const FOLLOWER_BYTES: u64 = 64 << 20;
/// The size of a record before its bytes.
pub const HEADER_BYTES: usize = 13;
/// The most bytes that one record holds.
pub const MAX_RECORD_BYTES: usize = 1 << 16;

/// A record's stream, time and length. `None` for what a crash may leave at a segment's end.
pub fn header(bytes: &[u8; HEADER_BYTES]) -> Option<(u8, u64, usize)> {
    let (time, length) = bytes[1..].split_first_chunk()?;
    let length = u32::from_le_bytes(length.try_into().ok()?) as usize;
    let sound = matches!(bytes[0], 1 | 2) && length <= MAX_RECORD_BYTES;
    sound.then_some((bytes[0], u64::from_le_bytes(*time), length))
}

/// The numbers of the segments, oldest first.
pub fn list(folder: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in folder.read_dir()? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<u64>().ok()));
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// The paths of the segments, newest first. It names any that a listing has missed.
pub fn newest_first(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let (numbers, folder) = (list(folder).unwrap_or_default(), folder.to_owned());
    let all = numbers.first().zip(numbers.last()).map(|(first, last)| *first..=*last);
    all.into_iter().flatten().rev().map(move |number| folder.join(number.to_string()))
}

/// Whether the first segments have been removed.
pub fn has_rotated(folder: &Path) -> bool {
    list(folder).is_ok_and(|numbers| numbers.first().is_some_and(|first| *first > 0))
}

/// Whether a helper is at work.
pub fn is_written(folder: &Path) -> io::Result<bool> {
    match File::open(folder.join(LOCK))?.try_lock_shared() {
        Err(TryLockError::WouldBlock) => Ok(true),
        locked => Ok(locked.map(|()| false)?),
    }
}

/// Removes the oldest segments while more than `least` bytes stay, and gives the size and the path
/// of each that does. A follower keeps a segment, and so all later ones, with a shared lock.
///
/// A follower that has finished prunes too, so a segment may go at any moment.
pub fn prune(folder: &Path, least: u64) -> io::Result<Vec<(u64, PathBuf)>> {
    let paths = list(folder)?.into_iter().map(|number| folder.join(number.to_string()));
    let mut segments: Vec<_> =
        paths.filter_map(|path| Some((path.metadata().ok()?.len(), path))).collect();
    let mut rest: u64 = segments.iter().map(|(length, _)| length).sum();
    let goes = |(length, path): &&(u64, PathBuf)| {
        rest -= length;
        let is_followed = || File::open(path).is_ok_and(|file| file.try_lock().is_err());
        rest > least && (rest > least + FOLLOWER_BYTES || !is_followed())
    };
    let count = segments.iter().take_while(goes).count();
    segments.drain(..count).for_each(|(_, path)| drop(fs::remove_file(path)));
    Ok(segments)
}

/// Prunes conmon's files to about three quarters of a log's size. They may be of any
/// size, so the oldest may have to lose its first lines.
pub fn shrink(folder: &Path, size: u64) -> io::Result<()> {
    let wanted = size / 4 * 3;
    let segments = prune(folder, wanted)?;
    let Some(((length, oldest), others)) = segments.split_first() else { return Ok(()) };
    let (others, file) =
        (others.iter().map(|(length, _)| length).sum::<u64>(), File::open(oldest)?);
    let is_current = file.metadata()?.nlink() > 1;
    if others + length <= size || others > wanted || is_current || file.try_lock().is_err() {
        return Ok(());
    }
    let (mut rest, draft) = (BufReader::new(file), oldest.with_extension("trimmed"));
    rest.seek(SeekFrom::End(-(wanted - others).cast_signed()))?;
    rest.skip_until(b'\n')?;
    // The next record may be the end of a line that conmon cut in two.
    rest.skip_until(b'\n')?;
    let mut options = File::options();
    io::copy(
        &mut rest,
        &mut options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?,
    )?;
    fs::rename(draft, oldest)
}
