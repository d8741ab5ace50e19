//! A log that is a row of files, of which the newest grows and the oldest go.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Take};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use sandbox_driver_api::{Error, LogOptions, Output, OutputStream, Result, StreamKind};
use tokio_util::task::AbortOnDropHandle;

use super::{DOUBTFUL_LINES, Lines, TaskEnd, overtaken};
use crate::archive::CHUNK_BYTES;

const POLL: Duration = Duration::from_millis(25);
const PIECES_AHEAD: usize = 16;
/// How far a follower may fall behind, in files that it holds open and in their bytes.
const BACKLOG: (usize, u64) = (256, 64 << 20);
/// A scan may meet a rotation half done, so it is taken this often before a file counts as gone.
const SCANS: usize = 3;

/// The stream and the time of a record.
pub type Record = (StreamKind, Timestamp);

/// How a runtime lays a log out on this host.
pub trait LogFiles: Send + Sync + 'static {
    /// The folder in which new files appear.
    fn folder(&self) -> &Path;

    /// The paths that its files may have, the newest first. A file may be renamed meanwhile.
    fn newest_first(&self) -> Box<dyn Iterator<Item = PathBuf> + '_>;

    /// Reads a record, and adds its bytes to `bytes`. Fails with `UnexpectedEof` unless it is whole.
    fn read(
        &self,
        file: &mut Take<&mut BufReader<File>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Record>;

    /// Whether its first files are gone, and it may begin in the middle of a line.
    fn has_rotated(&self) -> bool {
        false
    }

    /// Waits until what an ended task wrote last is in the files.
    fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    /// Removes what was kept only for a follower, which has finished.
    fn prune(&self) -> io::Result<()> {
        Ok(())
    }
}

/// An open file, which stays readable when it is rotated away.
struct Segment {
    file: BufReader<File>,
    inode: u64,
    position: u64,
    /// Its length when it was last looked at.
    end: u64,
    /// Whether it may begin with the rest of a line, which is left out.
    is_cut: bool,
}

impl Segment {
    fn open(path: &Path, follows: bool) -> io::Result<Self> {
        let file = File::open(path)?;
        // The helper keeps a file that is locked, and those after it.
        if follows {
            file.lock_shared()?;
        }
        let found = file.metadata()?;
        let file = BufReader::with_capacity(CHUNK_BYTES, file);
        Ok(Self { file, inode: found.ino(), position: 0, end: found.len(), is_cut: false })
    }

    fn measure(&mut self) -> io::Result<()> {
        self.file.get_ref().metadata().map(|found| self.end = found.len())
    }

    /// Hands on each whole record from its position to its end.
    fn read(
        &mut self,
        log: &dyn LogFiles,
        mut each: impl FnMut(Record, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        if self.position < self.end {
            self.file.seek(SeekFrom::Start(self.position))?;
        }
        while self.position < self.end {
            let mut rest = (&mut self.file).take(self.end - self.position);
            bytes.clear();
            match log.read(&mut rest, &mut bytes) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => break,
                record if self.is_cut && self.position == 0 => {
                    let rest = bytes.iter().position(|byte| *byte == b'\n').map_or(0, |at| at + 1);
                    each(record?, &bytes[rest..])?;
                }
                record => each(record?, &bytes)?,
            }
            self.position = self.end - rest.limit();
        }
        Ok(())
    }
}

/// Opens the files that are newer than the `known` one, oldest first.
fn open_newer(log: &dyn LogFiles, known: Option<u64>, follows: bool) -> io::Result<Vec<Segment>> {
    for _ in 0..SCANS {
        let (mut found, mut is_joined) = (Vec::<Segment>::new(), known.is_none());
        for path in log.newest_first() {
            let segment = match Segment::open(&path, follows) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                segment => segment?,
            };
            match found.iter().position(|earlier| earlier.inode == segment.inode) {
                _ if Some(segment.inode) == known => {
                    is_joined = true;
                    break;
                }
                // It has moved on. Those that came between are newer, and the next scan finds them.
                Some(earlier) => found.truncate(earlier + 1),
                None => found.push(segment),
            }
        }
        // With nothing at all, the container has been removed.
        if is_joined || found.is_empty() {
            found.reverse();
            return Ok(found);
        }
    }
    Err(io::Error::other(overtaken()))
}

/// Reads a log, on threads of its own.
pub fn read_files(
    log: impl LogFiles,
    options: LogOptions,
    end: impl TaskEnd,
) -> Result<OutputStream> {
    let (sender, mut pieces) = tokio::sync::mpsc::channel(PIECES_AHEAD);
    let (log, ended) = (Arc::new(log), Arc::new(OnceLock::new()));
    let waiter = options.follow.then(|| {
        let ended = ended.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { drop(ended.set(end.await)) }))
    });
    let read = move || {
        let _waiter = waiter;
        let (lines, batch) = (Lines::default(), Vec::new());
        let mut sink = Sink { options, lines, batch, first: None, sender };
        let sent = send(log.clone(), &mut sink, ended.clone());
        if sink.options.follow {
            let _ = log.prune();
        }
        let failure = match sink.flush().and(sent) {
            Ok(()) => ended.get().cloned().and_then(Result::err),
            Err(error) => Some(error.downcast().unwrap_or_else(|error| {
                Error::runtime(format!("cannot read the log in {:?}: {error}", log.folder()))
            })),
        };
        failure.into_iter().for_each(|error| _ = sink.sender.blocking_send(Err(error)));
    };
    let spawned = std::thread::Builder::new().name("logs".into()).spawn(read);
    spawned.map_err(|error| Error::runtime(format!("cannot start a thread: {error}")))?;
    Ok(futures::stream::poll_fn(move |cx| pieces.poll_recv(cx)).boxed())
}

/// Filters records, and joins them into larger pieces where no times are wanted.
struct Sink {
    options: LogOptions,
    lines: Lines,
    batch: Vec<u8>,
    first: Option<Record>,
    sender: tokio::sync::mpsc::Sender<Result<Output>>,
}

impl Sink {
    fn take(&mut self, (stream, time): Record, bytes: &[u8]) -> io::Result<()> {
        let bytes = &bytes[self.lines.admit(stream, bytes, Some(time) < self.options.since)..];
        if bytes.is_empty() {
            return Ok(());
        }
        let differs = |(own, at): Record| own != stream || self.options.timestamps && at != time;
        if self.first.is_some_and(differs) || self.batch.len() >= CHUNK_BYTES {
            self.flush()?;
        }
        self.first.get_or_insert((stream, time));
        self.batch.extend(bytes);
        Ok(())
    }

    /// Fails if nobody reads any more.
    fn flush(&mut self) -> io::Result<()> {
        let piece = self.first.take().map(|(stream, time)| {
            let mut piece = Output::new(stream, std::mem::take(&mut self.batch));
            piece.time = self.options.timestamps.then_some(time);
            Ok(piece)
        });
        let is_heard = piece.is_none_or(|piece| self.sender.blocking_send(piece).is_ok());
        if is_heard && !self.sender.is_closed() {
            Ok(())
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    }
}

fn send(
    log: Arc<dyn LogFiles>,
    sink: &mut Sink,
    ended: Arc<OnceLock<Result<()>>>,
) -> io::Result<()> {
    let follows = sink.options.follow;
    let mut open = VecDeque::from(open_newer(&*log, None, follows)?);
    open.front_mut().into_iter().for_each(|oldest| oldest.is_cut = log.has_rotated());
    let (newer, arrivals) = mpsc::sync_channel(BACKLOG.0);
    let backlog = Arc::new(AtomicU64::new(0));
    if follows {
        let newest = open
            .back()
            .map(|last| Ok::<_, io::Error>((last.inode, last.file.get_ref().try_clone()?)));
        let opener = Opener {
            log: log.clone(),
            newest: newest.transpose()?,
            backlog: backlog.clone(),
            ended,
        };
        std::thread::Builder::new().name("logs".into()).spawn(move || opener.run(&newer))?;
    } else {
        drop(newer);
    }
    if let Some(wanted) = sink.options.tail {
        sink.lines = Lines::skipping(lines_before_tail(&*log, &mut open, wanted)?);
    }
    let mut current = None::<Segment>;
    loop {
        // A file is complete once a newer one exists, so it is measured after that is known.
        let next =
            open.pop_front().map_or_else(|| arrivals.recv_timeout(POLL), |next| Ok(Ok(next)));
        if let Some(segment) = &mut current {
            if follows {
                segment.measure()?;
            }
            segment.read(&*log, |record, bytes| sink.take(record, bytes))?;
        }
        sink.flush()?;
        match next {
            Ok(next) => {
                let finished = current.as_ref().map_or(0, |finished| finished.end);
                let less = |bytes: u64| Some(bytes.saturating_sub(finished));
                let _ = backlog.fetch_update(Ordering::Relaxed, Ordering::Relaxed, less);
                let segment = current.insert(next?);
                segment.read(&*log, |record, bytes| sink.take(record, bytes))?;
                sink.flush()?;
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return Ok(()),
        }
    }
}

/// Drops the files that hold none of the last `wanted` lines, and says how many lines to skip.
fn lines_before_tail(
    log: &dyn LogFiles,
    open: &mut VecDeque<Segment>,
    wanted: u64,
) -> io::Result<u64> {
    let mut files = 1;
    loop {
        let (mut lines, first) = (Lines::skipping(u64::MAX), open.len().saturating_sub(files));
        for segment in open.range_mut(first..) {
            segment.read(log, |(stream, _), bytes| Ok(_ = lines.pass(stream, bytes)))?;
            segment.position = 0;
        }
        if first == 0 || lines.begun > wanted.saturating_add(DOUBTFUL_LINES) {
            open.drain(..first);
            return Ok(lines.begun.saturating_sub(wanted));
        }
        files *= 4;
    }
}

/// Opens each new file as it appears, however slow the reader is.
struct Opener {
    log: Arc<dyn LogFiles>,
    /// The newest file so far. While it is open, no other can get its inode.
    newest: Option<(u64, File)>,
    backlog: Arc<AtomicU64>,
    ended: Arc<OnceLock<Result<()>>>,
}

impl Opener {
    fn run(mut self, reader: &SyncSender<io::Result<Segment>>) {
        let changes = super::changes::Changes::of(self.log.folder());
        let mut follow = || {
            // The reader holds the other reference.
            while Arc::strong_count(&self.backlog) > 1 {
                let is_last = self.ended.get().is_some();
                if is_last {
                    self.log.flush()?;
                }
                if is_last || self.backlog.load(Ordering::Relaxed) < BACKLOG.1 {
                    self.hand_over(reader)?;
                }
                if is_last {
                    break;
                }
                changes.wait(POLL);
            }
            Ok(())
        };
        if let Err(error) = follow() {
            let _ = reader.send(Err(error));
        }
    }

    fn hand_over(&mut self, reader: &SyncSender<io::Result<Segment>>) -> io::Result<()> {
        let known = self.newest.as_ref().map(|(inode, _)| *inode);
        for segment in open_newer(&*self.log, known, true)? {
            let finished =
                self.newest.replace((segment.inode, segment.file.get_ref().try_clone()?));
            let bytes =
                finished.map_or(Ok(0), |(_, file)| file.metadata().map(|found| found.len()))?;
            self.backlog.fetch_add(bytes, Ordering::Relaxed);
            reader.send(Ok(segment)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        Ok(())
    }
}
