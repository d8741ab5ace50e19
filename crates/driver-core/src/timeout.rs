//! Timeouts for a runtime that falls silent.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use sandbox_driver_api::{Error, ErrorKind, Reader, Result};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::watch;

/// Turns silence into an `Unreachable` error.
pub(crate) async fn in_time<T>(
    limit: Duration,
    call: impl Future<Output = Result<T>>,
) -> Result<T> {
    tokio::time::timeout(limit, call).await.unwrap_or_else(|_| {
        let message = format!("the runtime did not answer within {limit:?}");
        Err(Error::new(ErrorKind::Unreachable, message).with_outcome_unknown())
    })
}

struct Watched {
    source: Reader,
    /// Sent at each read: whether the reader has to wait for the source.
    starved: watch::Sender<bool>,
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let polled = self.source.as_mut().poll_read(cx, buffer);
        self.starved.send_replace(polled.is_pending());
        polled
    }
}

/// A transfer may take long, but it may not stand still.
///
/// This gives `source` to `consume`, and fails once that has neither read nor ended for `limit`. Time
/// spent waiting for the source does not count.
pub(crate) async fn unless_stalled<T, F: Future<Output = Result<T>>>(
    limit: Duration,
    source: Reader,
    consume: impl FnOnce(Reader) -> F,
) -> Result<T> {
    // This sender outlives the reader, so that the time runs on after the last read.
    let (starved, mut reads) = watch::channel(false);
    let stalled = async {
        while tokio::time::timeout(limit, reads.changed()).await.is_ok() || *reads.borrow() {}
    };
    tokio::select! {
        consumed = consume(Box::pin(Watched { source, starved: starved.clone() })) => consumed,
        () = stalled => {
            let message = format!("the runtime made no progress for {limit:?}");
            Err(Error::new(ErrorKind::Timeout, message).with_outcome_unknown())
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::{Instant, sleep};

    use super::*;

    const LIMIT: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn a_slow_source_and_a_slow_reader_are_not_cut_off() {
        let (mut writer, source) = tokio::io::duplex(64);
        tokio::spawn(async move {
            sleep(LIMIT * 10).await;
            writer.write_all(&[0; 20]).await
        });
        let read = unless_stalled(LIMIT, Box::pin(source), async |mut reader| {
            let mut count = 0;
            while reader.read_u8().await.is_ok() {
                count += 1;
                sleep(LIMIT / 2).await;
            }
            Ok(count)
        });
        assert_eq!(read.await.unwrap(), 20);
    }

    #[tokio::test(start_paused = true)]
    async fn a_reader_that_stops_or_never_answers_is() {
        for bytes in [1, 100] {
            let began = Instant::now();
            let read = unless_stalled(LIMIT, Box::pin(&[0; 20][..]), async |reader| {
                reader.take(bytes).read_to_end(&mut Vec::new()).await.unwrap();
                std::future::pending::<Result<()>>().await
            });
            let error = read.await.unwrap_err();
            assert!(error.kind() == ErrorKind::Timeout && error.is_outcome_unknown());
            assert_eq!(began.elapsed().as_secs(), LIMIT.as_secs());
        }
    }
}
