//! A sandbox's bytes on this process's standard streams, unchanged and in constant memory.

use std::io;
use std::os::fd::AsFd;

use futures::{FutureExt, StreamExt, TryStreamExt};
use sandbox_driver::{LogOptions, Output, OutputStream, SandboxDriver, StreamKind};
use tokio::fs::File;
use tokio::io::{AsyncWriteExt, BufReader, BufWriter};

use crate::args::Logs;
use crate::output::Result;

pub(crate) const BUFFER_BYTES: usize = 128 << 10;

/// Standard input, read in large pieces.
pub(crate) fn stdin() -> BufReader<tokio::io::Stdin> {
    BufReader::with_capacity(BUFFER_BYTES, tokio::io::stdin())
}

/// A standard stream without the standard library's line buffer, and so without its lock, which a
/// write to a full pipe would hold.
pub(crate) fn writer(stream: impl AsFd) -> io::Result<BufWriter<File>> {
    let file = File::from_std(stream.as_fd().try_clone_to_owned()?.into());
    Ok(BufWriter::with_capacity(BUFFER_BYTES, file))
}

/// Writes each piece to the stream that it came from, in order, and holds none back while it waits.
pub(crate) async fn relay(output: &mut OutputStream) -> Result<()> {
    let (mut stdout, mut stderr) = (writer(io::stdout())?, writer(io::stderr())?);
    let mut current = &mut stdout;
    let mut kind = StreamKind::Stdout;
    loop {
        // A log comes line by line, so what is there already goes out in one write.
        let next = match output.next().now_or_never() {
            Some(next) => next,
            None => {
                current.flush().await?;
                output.next().await
            }
        };
        let piece = match next {
            Some(Ok(piece)) => piece,
            end => {
                current.flush().await?;
                return Ok(end.transpose().map(drop)?);
            }
        };
        if piece.stream != kind {
            current.flush().await?;
            kind = piece.stream;
            current = if kind == StreamKind::Stderr { &mut stderr } else { &mut stdout };
        }
        current.write_all(&piece.bytes).await?;
    }
}

pub(crate) async fn logs(driver: &dyn SandboxDriver, logs: Logs) -> Result<()> {
    let mut options = LogOptions::default().follow(logs.follow).timestamps(logs.timestamps);
    (options.container, options.tail, options.since) = (logs.container, logs.tail.0, logs.since);
    let log = driver.logs(&logs.name, options).await?;
    relay(&mut if logs.timestamps { with_times(log) } else { log }).await
}

/// Begins each line with the time of its first piece, as wide as `docker logs -t` prints it.
fn with_times(log: OutputStream) -> OutputStream {
    let mut is_open = [false; 2];
    let stamp = move |piece: Output| {
        let (is_open, mut text) =
            (&mut is_open[usize::from(piece.stream == StreamKind::Stderr)], Vec::new());
        let time = piece.time.map(|time| format!("{time:.9} ")).unwrap_or_default();
        for part in piece.bytes.split_inclusive(|byte| *byte == b'\n') {
            if !std::mem::replace(is_open, !part.ends_with(b"\n")) {
                text.extend(time.as_bytes());
            }
            text.extend(part);
        }
        Output::new(piece.stream, text)
    };
    log.map_ok(stamp).boxed()
}
