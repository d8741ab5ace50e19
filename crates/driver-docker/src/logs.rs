//! Mending the logs of Docker 20.10.

use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::{Output, OutputStream, StreamKind};

/// Docker stores a longer line in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;

/// Puts back the newline that Docker drops from the last piece of a long line. A long line that
/// the workload never finished gets one too, since the two look alike.
pub(crate) fn end_long_lines(log: OutputStream) -> OutputStream {
    let mut in_a_line = [false; 2];
    let mend = move |piece: Output| {
        let open = !piece.bytes.ends_with(b"\n");
        let goes_on = open && piece.bytes.len() == PIECE_BYTES;
        let stream = usize::from(piece.stream == StreamKind::Stderr);
        match std::mem::replace(&mut in_a_line[stream], goes_on) && open && !goes_on {
            true => Output::new(piece.stream, [&piece.bytes[..], b"\n"].concat()),
            false => piece,
        }
    };
    log.map_ok(mend).boxed()
}
