//! A blocking writer's bytes as an async reader.

use std::io::{self, BufWriter, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytes::Bytes;
use sandbox_driver_api::Reader;
use tokio::sync::mpsc;
use tokio_util::io::StreamReader;

pub(super) const CHUNK_BYTES: usize = 1 << 16;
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

/// Runs `write` on a thread of its own, which ends with it, and reads what it writes. Its error
/// reaches the reader, so a stream that broke off never looks whole.
pub fn produce(write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static) -> Reader {
    let (sender, mut chunks) = mpsc::channel(CHUNKS_AHEAD);
    let failed = sender.clone();
    let spawned = std::thread::Builder::new().name("archive".into()).spawn(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, Chunks(sender));
        let written = catch_unwind(AssertUnwindSafe(|| write(&mut out)));
        let written = written.unwrap_or_else(|_| Err(io::Error::other("the writer panicked")));
        if let Err(error) = written.and_then(|()| out.flush()) {
            // Without a reader there is nobody to tell.
            let _ = out.into_parts().0.0.blocking_send(Err(error));
        }
    });
    if let Err(error) = spawned {
        let _ = failed.try_send(Err(error));
    }
    Box::pin(StreamReader::new(futures::stream::poll_fn(move |cx| chunks.poll_recv(cx))))
}
