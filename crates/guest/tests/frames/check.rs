//! What must hold for any bytes. `make fuzz` runs it too.

use crate::protocol::{Decoder, Entry, Frame, Malformed, REPLY_BYTES, read_record};

/// The frames of some bytes that come in pieces of this size, and what ended them.
pub(crate) fn decode(bytes: &[u8], piece: usize) -> (Vec<Frame>, Option<Malformed>) {
    let (mut decoder, mut frames) = (Decoder::new(REPLY_BYTES), Vec::new());
    for piece in bytes.chunks(piece) {
        decoder.push(piece);
        loop {
            match decoder.next_frame() {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break,
                Err(malformed) => return (frames, Some(malformed)),
            }
        }
        assert!(decoder.pending() < REPLY_BYTES + 10, "it holds more than one frame");
    }
    (frames, None)
}

pub(crate) fn encode(frames: &[Frame]) -> Vec<u8> {
    let mut bytes = Vec::new();
    frames.iter().for_each(|frame| frame.message.encode(frame.channel, &mut bytes));
    bytes
}

/// The answer does not depend on the pieces, and what was decoded survives being sent again.
pub(crate) fn any_bytes(bytes: &[u8], piece: usize) {
    let (frames, end) = decode(bytes, piece);
    assert_eq!(decode(bytes, usize::MAX), (frames.clone(), end));
    let again = encode(&frames);
    assert!(again.len() <= bytes.len(), "it made something up");
    assert_eq!(decode(&again, piece), (frames, None));
    let mut rest = bytes;
    while let Ok(Some(_)) = read_record::<Entry>(&mut rest) {}
}
