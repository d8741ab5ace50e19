//! A log that only the daemon can read.
//!
//! Following asks again and again for the end of the log, and finds in each answer the very record
//! that it gave last. So no record comes twice, and a gap is an error.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{FutureExt, StreamExt, TryStreamExt};
use jiff::Timestamp;
use sandbox_driver_api::{LogOptions, Output, OutputStream, Result, StreamKind};
use tokio::sync::{Notify, mpsc};
use tokio_util::task::AbortOnDropHandle;

use super::{DOUBTFUL_LINES, Lines, TaskEnd, overtaken};

const PIECES_AHEAD: usize = 256;
/// How many records are asked for at first, and at most before the whole log is.
const FIRST_WINDOW: u64 = 64;
const LONGEST_WINDOW: u64 = 1 << 20;
/// A log is asked for again after this long even without news, from just after its last line on.
const POLL: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(5));

/// A daemon's calls for one container's log.
#[async_trait]
pub trait LogRequests: Send + Sync + 'static {
    /// About the last `count` records or more, or else all of them, each with its time.
    async fn last(&self, count: Option<u64>) -> Result<OutputStream>;

    /// The largest `count` that is worth asking for in place of the whole log.
    fn longest_tail(&self) -> u64 {
        LONGEST_WINDOW
    }

    /// Gives something when there is new output. It may miss some.
    async fn news(&self) -> Result<OutputStream>;
}

/// Names a record by the run of records with one time that ends with it, and the time before that.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Position {
    /// `None` in an answer's first run, which may lack its beginning unless the log is whole.
    before: Option<Timestamp>,
    time: Option<Timestamp>,
    hash: u64,
}

impl Position {
    fn advance(&mut self, record: &Output) {
        if record.time != self.time {
            *self = Self { before: self.time, time: record.time, hash: 0 };
        }
        let mut hasher = DefaultHasher::new();
        (self.hash, record.stream == StreamKind::Stderr, &record.bytes).hash(&mut hasher);
        self.hash = hasher.finish();
    }
}

/// Ever larger requests, and at last one for everything.
fn windows(first: u64, longest: u64) -> impl Iterator<Item = Option<u64>> {
    let counts =
        std::iter::successors(Some(first.max(FIRST_WINDOW)), |count| count.checked_mul(16));
    counts.take_while(move |count| *count <= longest).map(Some).chain([None])
}

struct Reader {
    log: Arc<dyn LogRequests>,
    options: LogOptions,
    lines: Lines,
    /// The last record that was handled.
    position: Position,
    /// The log's first record, if a tail was counted from there.
    counted_from: Option<Position>,
    sender: mpsc::Sender<Result<Output>>,
}

/// Reads a log, on a task of its own.
pub fn read_requests(
    log: impl LogRequests,
    options: LogOptions,
    end: impl TaskEnd,
) -> OutputStream {
    let (sender, mut pieces) = mpsc::channel(PIECES_AHEAD);
    let (lines, position, counted_from) = Default::default();
    let mut reader = Reader { log: Arc::new(log), options, lines, position, counted_from, sender };
    let task = AbortOnDropHandle::new(tokio::spawn(async move {
        if let Err(error) = reader.run(end).await {
            let _ = reader.sender.send(Err(error)).await;
        }
    }));
    futures::stream::poll_fn(move |cx| {
        let _lives_with_the_stream = &task;
        pieces.poll_recv(cx)
    })
    .boxed()
}

impl Reader {
    async fn run(&mut self, end: impl TaskEnd) -> Result<()> {
        let (last, count) = match self.options.tail {
            Some(wanted) => self.find_tail(wanted).await?,
            None => (None, 0),
        };
        if !self.options.follow {
            let is_empty = last == Some(Position::default());
            return if is_empty { Ok(()) } else { self.send_new(count, last).await.map(drop) };
        }
        let (log, wakeup) = (self.log.clone(), Arc::new(Notify::new()));
        let notifier = wakeup.clone();
        let _listener = AbortOnDropHandle::new(tokio::spawn(async move {
            let Ok(news) = log.news().await else { return };
            news.map(|_| notifier.notify_one()).collect::<()>().await;
        }));
        // It is polled from now on, or it could come to wait for a later task.
        let mut end =
            AbortOnDropHandle::new(tokio::spawn(end)).map(|ended| ended.unwrap_or(Ok(())));
        let (mut count, mut pause) = (count, POLL.0);
        loop {
            count = self.send_new(count, None).await?;
            pause = if count > 0 { POLL.0 } else { POLL.1.min(pause * 2) };
            tokio::select! {
                biased;
                ended = &mut end => return self.send_new(count, None).await.and(ended),
                _ = tokio::time::timeout(pause, wakeup.notified()) => {}
            }
        }
    }

    /// Moves to just before the last `wanted` lines. Gives the log's end, and the records up to it.
    async fn find_tail(&mut self, wanted: u64) -> Result<(Option<Position>, u64)> {
        let (mut at, mut count) = (Position::default(), 0);
        for window in windows(wanted.saturating_add(FIRST_WINDOW), self.log.longest_tail()) {
            let (mut records, mut lines) =
                (self.log.last(window).await?, Lines::skipping(u64::MAX));
            (at, count, self.position) = Default::default();
            while let Some(record) = records.try_next().await? {
                at.advance(&record);
                count += 1;
                if window.is_none() {
                    self.counted_from.get_or_insert(at);
                }
                if window.is_some() && self.position.before.is_none() {
                    self.position = at;
                } else {
                    lines.pass(record.stream, &record.bytes);
                }
            }
            self.lines = Lines::skipping(lines.begun.saturating_sub(wanted));
            if lines.begun > wanted.saturating_add(DOUBTFUL_LINES) {
                break;
            }
        }
        Ok((Some(at), count))
    }

    /// Sends what comes after the position, up to `last`, and says how many records that was.
    async fn send_new(&mut self, expected: u64, last: Option<Position>) -> Result<u64> {
        let first =
            if self.position.before.is_some() { expected.saturating_mul(2) } else { u64::MAX };
        for window in windows(first, self.log.longest_tail()) {
            let (mut records, mut at, mut sent) =
                (self.log.last(window).await?, Position::default(), 0);
            while let Some(mut record) = records.try_next().await? {
                let is_new = at == self.position;
                at.advance(&record);
                if !is_new {
                    continue;
                }
                if self.counted_from.take().is_some_and(|first| first != at) && self.lines.skip > 0
                {
                    return Err(overtaken());
                }
                (self.position, sent) = (at, sent + 1);
                let is_early = record.time < self.options.since;
                record.bytes =
                    record.bytes.slice(self.lines.admit(record.stream, &record.bytes, is_early)..);
                if !record.bytes.is_empty() {
                    // The task is ended along with the stream.
                    let _ = self.sender.send(Ok(record)).await;
                }
                if Some(at) == last {
                    break;
                }
            }
            if at == self.position {
                return Ok(sent);
            }
        }
        Err(overtaken())
    }
}
