//! Reading the log that the helper keeps.

#[path = "../helper/segments.rs"]
mod segments;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use nix::errno::Errno;
use nix::sys::stat::Mode;
use sandbox_driver_api::{LogOptions, Output, OutputStream, Result, StreamKind};
use segments::HEADER_BYTES;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::data::file_error;

const FOLLOW_POLL: Duration = Duration::from_millis(25);
const RECORDS_AHEAD: usize = 16;

struct Record {
    stream: StreamKind,
    nanos: u64,
    bytes: Vec<u8>,
}

/// An open segment, which stays readable when it is rotated away.
struct Segment {
    number: u64,
    file: BufReader<File>,
    position: u64,
    /// Its length when it was last looked at.
    end: u64,
}

/// Makes what the helper needs in a log's folder.
pub(crate) fn prepare(folder: &Path) -> io::Result<()> {
    match nix::unistd::mkfifo(&folder.join(segments::FLUSH), Mode::S_IRWXU) {
        Err(Errno::EEXIST) => Ok(()),
        made => Ok(made?),
    }
}

/// Reads a log. Following ends after `task_end`, since the shim keeps the helper's pipes open.
pub(crate) fn read(
    folder: PathBuf,
    options: LogOptions,
    task_end: impl Future<Output = Result<()>> + Send + 'static,
) -> Result<OutputStream> {
    let (sender, mut records) = mpsc::channel(RECORDS_AHEAD);
    let (place, ended) = (folder.clone(), Arc::new(OnceLock::new()));
    let watcher = options.follow.then(|| {
        let ended = ended.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { drop(ended.set(task_end.await)) }))
    });
    let reader = std::thread::Builder::new().name("logs".into()).spawn(move || {
        let _watcher = watcher;
        let failure = match send(&folder, &options, &sender, || ended.get().is_some()) {
            // It has never been started, or has just been removed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => Some(file_error(&folder, &error)),
            Ok(()) => ended.get().cloned().and_then(Result::err),
        };
        failure.into_iter().for_each(|error| _ = sender.blocking_send(Err(error)));
    });
    reader.map_err(|error| file_error(&place, &error))?;
    Ok(futures::stream::poll_fn(move |cx| records.poll_recv(cx)).boxed())
}

/// Waits until the helper has stored all that is in its pipes.
fn flush(folder: &Path) -> io::Result<()> {
    let mut fifo = File::options().read(true).write(true).open(folder.join(segments::FLUSH))?;
    fifo.write_all(&[0])?;
    while rustix::io::ioctl_fionread(&fifo)? > 0 && is_written(folder)? {
        std::thread::sleep(FOLLOW_POLL / 10);
    }
    Ok(())
}

fn send(
    folder: &Path,
    options: &LogOptions,
    to: &mpsc::Sender<Result<Output>>,
    has_ended: impl Fn() -> bool,
) -> io::Result<()> {
    let mut open = VecDeque::new();
    let mut more = options.follow && is_written(folder)?;
    refresh(folder, &mut open)?;
    let mut skip = options.tail.map_or(Ok(0), |lines| lines_before_tail(&mut open, lines))?;
    let since = options.since.map_or(0, |since| since.as_nanosecond());
    loop {
        for segment in &mut open {
            while let Some(Record { stream, nanos, mut bytes }) = segment.next()? {
                let skipped = lines(&bytes).take(skip.try_into().unwrap_or(usize::MAX));
                let (ended, length) = skipped.fold((0, 0), |(ended, length), line| {
                    (ended + u64::from(line.ends_with(b"\n")), length + line.len())
                });
                skip -= ended;
                bytes.drain(..length);
                let wanted = !bytes.is_empty() && i128::from(nanos) >= since;
                if wanted && to.blocking_send(Ok(Output::new(stream, bytes))).is_err() {
                    return Ok(());
                }
            }
        }
        if !more || to.is_closed() {
            return Ok(());
        }
        skip = 0;
        open.drain(..open.len().saturating_sub(1));
        // The writer is looked for first, so that its last words are read.
        more = is_written(folder)?;
        if more && has_ended() {
            flush(folder)?;
            more = false;
        }
        if !refresh(folder, &mut open)? && more {
            std::thread::sleep(FOLLOW_POLL);
        }
    }
}

fn lines(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.split_inclusive(|byte| *byte == b'\n')
}

pub(crate) fn is_written(folder: &Path) -> io::Result<bool> {
    match File::open(folder.join(segments::LOCK))?.try_lock_shared() {
        Err(std::fs::TryLockError::WouldBlock) => Ok(true),
        locked => Ok(locked.map(|()| false)?),
    }
}

/// Opens the newer segments and takes each one's length. Says whether there is something new.
fn refresh(folder: &Path, open: &mut VecDeque<Segment>) -> io::Result<bool> {
    let last = open.back().map(|segment| segment.number);
    for number in segments::list(folder)?.into_iter().filter(|number| Some(*number) > last) {
        match File::open(folder.join(number.to_string())) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            file => {
                open.push_back(Segment { number, file: BufReader::new(file?), position: 0, end: 0 })
            }
        }
    }
    // A segment is complete once a newer one exists, so the lengths are taken after the listing.
    open.iter_mut().try_fold(false, |grown, segment| {
        let end = segment.file.get_ref().metadata()?.len();
        segment.file.seek(SeekFrom::Start(segment.position))?;
        Ok(std::mem::replace(&mut segment.end, end) != end || grown)
    })
}

/// Drops the segments that hold none of the last `wanted` lines, and says how many lines to skip.
fn lines_before_tail(open: &mut VecDeque<Segment>, wanted: u64) -> io::Result<u64> {
    let (mut found, mut is_last) = (0, true);
    for index in (0..open.len()).rev() {
        let (segment, mut unended) = (&mut open[index], None);
        while let Some(record) = segment.next()? {
            found += record.bytes.iter().filter(|byte| **byte == b'\n').count() as u64;
            unended = Some(!record.bytes.ends_with(b"\n"));
        }
        found += u64::from(is_last && unended == Some(true));
        is_last &= unended.is_none();
        segment.position = 0;
        segment.file.rewind()?;
        if found > wanted {
            open.drain(..index);
            break;
        }
    }
    Ok(found.saturating_sub(wanted))
}

impl Segment {
    /// The next whole record. After `None`, only a refresh gives more.
    fn next(&mut self) -> io::Result<Option<Record>> {
        let (room, mut header) = (self.end.saturating_sub(self.position), [0; HEADER_BYTES]);
        if room < HEADER_BYTES as u64 {
            return Ok(None);
        }
        self.file.read_exact(&mut header)?;
        let whole = |(.., length): &(u8, u64, usize)| (HEADER_BYTES + length) as u64 <= room;
        let Some((stream, nanos, length)) = segments::header(&header).filter(whole) else {
            return Ok(None);
        };
        let mut bytes = vec![0; length];
        self.file.read_exact(&mut bytes)?;
        self.position += (HEADER_BYTES + length) as u64;
        let stream = if stream == 1 { StreamKind::Stdout } else { StreamKind::Stderr };
        Ok(Some(Record { stream, nanos, bytes }))
    }
}

#[cfg(test)]
mod tests {
    use futures::TryStreamExt;
    use jiff::Timestamp;

    use super::*;

    fn record(stream: u8, second: u64, text: &str) -> Vec<u8> {
        let (nanos, length) = (second * 1_000_000_000, text.len() as u32);
        [&[stream][..], &nanos.to_le_bytes(), &length.to_le_bytes(), text.as_bytes()].concat()
    }

    #[tokio::test]
    async fn tails_count_lines_across_records_and_segments_and_a_torn_record_is_left_out() {
        let folder = tempfile::tempdir().unwrap();
        let torn = &record(1, 4, "lost")[..HEADER_BYTES + 2];
        for (name, bytes) in [
            ("9", [record(1, 1, "a\nb"), record(1, 2, "b\nc")].concat()),
            ("10", [&record(1, 3, "c\n")[..], &record(2, 4, "d"), torn].concat()),
            (segments::LOCK, Vec::new()),
        ] {
            std::fs::write(folder.path().join(name), bytes).unwrap();
        }
        let all = LogOptions::default();
        for (options, expected) in [
            (all.clone().follow(true), "a\nbb\ncc\nd"),
            (all.clone().tail(0), ""),
            (all.clone().tail(1), "d"),
            (all.clone().tail(2), "cc\nd"),
            (all.clone().tail(3), "bb\ncc\nd"),
            (all.clone().tail(9), "a\nbb\ncc\nd"),
            (all.clone().since(Timestamp::from_second(3).unwrap()), "c\nd"),
        ] {
            let pieces = read(folder.path().into(), options.clone(), async { Ok(()) }).unwrap();
            let text = pieces.map_ok(|piece| piece.bytes.to_vec()).try_concat().await.unwrap();
            assert_eq!(String::from_utf8(text).unwrap(), expected, "{options:?}");
        }
    }
}
