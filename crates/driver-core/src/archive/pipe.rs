//! Between blocking code and async streams.

use std::io::{self, BufReader, BufWriter, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use futures::StreamExt;
use sandbox_driver_api::{Error, Reader, Result};
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

pub(crate) const CHUNK_BYTES: usize = 1 << 16;
const CHUNKS_AHEAD: usize = 4;

struct Chunks(mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = Bytes::copy_from_slice(&bytes[..bytes.len().min(CHUNK_BYTES)]);
        let written = chunk.len();
        self.0
            .blocking_send(Ok(chunk))
            .map(|()| written)
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The blocking end of a [`pipe`].
pub(crate) struct PipeWriter(BufWriter<Chunks>);

impl PipeWriter {
    pub(crate) fn out(&mut self) -> &mut dyn Write {
        &mut self.0
    }

    /// Ends the stream. An error reaches the reader, so a stream that broke off never looks whole.
    pub(crate) fn close(mut self, written: io::Result<()>) {
        if let Err(error) = written.and_then(|()| self.0.flush()) {
            // Without a reader there is nobody to tell.
            let _ = self.0.into_parts().0.0.blocking_send(Err(error));
        }
    }
}

pub(crate) fn pipe() -> (PipeWriter, Reader) {
    let (sender, mut chunks) = mpsc::channel(CHUNKS_AHEAD);
    let reader = StreamReader::new(futures::stream::poll_fn(move |cx| chunks.poll_recv(cx)));
    (PipeWriter(BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender))), Box::pin(reader))
}

/// Runs `write` on a thread of its own, which ends with it, and reads what it writes. Its error
/// reaches the reader, so a stream that broke off never looks whole.
pub fn produce(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Reader {
    let (mut writer, reader) = pipe();
    let failed = writer.0.get_ref().0.clone();
    let spawned = std::thread::Builder::new().name("archive".into()).spawn(move || {
        let written = catch_unwind(AssertUnwindSafe(|| write(writer.out())));
        writer.close(written.unwrap_or_else(|_| Err(io::Error::other("the writer panicked"))));
    });
    if let Err(error) = spawned {
        let _ = failed.try_send(Err(error));
    }
    reader
}

/// Runs blocking work on a thread of its own. Tokio's pool would keep a runtime from shutting down
/// until it is done.
pub async fn on_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, done) = oneshot::channel();
    let thread = std::thread::Builder::new().name("archive".into());
    let spawned = thread.spawn(move || drop(sender.send(work())));
    spawned.map_err(|error| Error::runtime(format!("cannot start a thread: {error}")))?;
    done.await.unwrap_or_else(|_| Err(Error::runtime("a thread panicked")))
}

/// A stream for a thread to read.
pub fn blocking(reader: Reader, runtime: &Handle) -> impl Read + Send + use<> {
    BufReader::with_capacity(CHUNK_BYTES, SyncIoBridge::new_with_handle(reader, runtime.clone()))
}

/// Runs blocking work on a stream. If the call is dropped, the work finds the stream at its end.
pub async fn consume<T: Send + 'static>(
    reader: Reader,
    work: impl FnOnce(&mut dyn Read) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (_wanted, dropped) = oneshot::channel::<()>();
    let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES).take_until(dropped);
    let mut source = blocking(Box::pin(StreamReader::new(chunks)), &Handle::current());
    on_thread(move || work(&mut source)).await
}
