//! Reading a log as the API gives it, with a time and a space before each line.

use bytes::{Buf, Bytes, BytesMut};
use jiff::Timestamp;
use sandbox_driver_api::{Error, Result};
use tokio_util::codec::Decoder;

use crate::quote;

/// More than any time in RFC 3339.
const STAMP_BYTES: usize = 40;

/// A line, or a part of one. A line is not gathered, since the workload decides how long it is.
#[derive(Debug, PartialEq)]
pub(super) struct Piece {
    pub time: Timestamp,
    pub begins_line: bool,
    pub bytes: Bytes,
}

#[derive(Default)]
pub(super) struct LogLines {
    /// The time of the line that is still open.
    open: Option<Timestamp>,
}

fn excuse(text: &[u8]) -> std::io::Error {
    std::io::Error::other(Error::runtime(format!(
        "the kubelet gives no log: {}",
        quote(&String::from_utf8_lossy(text))
    )))
}

impl Decoder for LogLines {
    type Item = Piece;
    type Error = std::io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> Result<Option<Piece>, Self::Error> {
        let begins_line = self.open.is_none();
        let time = match (self.open, input.iter().take(STAMP_BYTES).position(|byte| *byte == b' '))
        {
            (Some(_), _) if input.is_empty() => return Ok(None),
            (Some(time), _) => time,
            (None, None) if input.len() < STAMP_BYTES => return Ok(None),
            (None, space) => {
                let stamp = std::str::from_utf8(&input[..space.unwrap_or(0)]).ok();
                let time =
                    stamp.and_then(|stamp| stamp.parse().ok()).ok_or_else(|| excuse(input))?;
                input.advance(space.unwrap_or(0) + 1);
                time
            }
        };
        let end = input.iter().position(|byte| *byte == b'\n');
        self.open = end.is_none().then_some(time);
        let bytes = input.split_to(end.map_or(input.len(), |end| end + 1)).freeze();
        Ok(Some(Piece { time, begins_line, bytes }))
    }

    fn decode_eof(&mut self, input: &mut BytesMut) -> Result<Option<Piece>, Self::Error> {
        match self.decode(input)? {
            None if !input.is_empty() => Err(excuse(input)),
            piece => Ok(piece),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(log: &[u8], chunk: usize) -> std::io::Result<Vec<Piece>> {
        let (mut decoder, mut input, mut pieces) =
            (LogLines::default(), BytesMut::new(), Vec::new());
        for bytes in log.chunks(chunk) {
            input.extend_from_slice(bytes);
            pieces.extend(
                std::iter::from_fn(|| decoder.decode(&mut input).transpose())
                    .collect::<Result<Vec<_>, _>>()?,
            );
        }
        pieces.extend(decoder.decode_eof(&mut input)?);
        Ok(pieces)
    }

    #[test]
    fn a_log_is_the_same_however_it_is_cut() {
        let log = b"2026-01-02T03:04:05.000000006Z a \xff\n2026-01-02T03:04:06+01:00 \n2026-01-02T03:04:07Z open";
        for chunk in 1..=log.len() {
            let pieces = read(log, chunk).unwrap();
            assert_eq!(
                pieces.iter().flat_map(|piece| piece.bytes.to_vec()).collect::<Vec<_>>(),
                b"a \xff\n\nopen"
            );
            assert_eq!(pieces.iter().filter(|piece| piece.begins_line).count(), 3);
        }
    }

    #[test]
    fn the_kubelets_excuse_is_an_error_and_no_line() {
        let error = read(b"unable to retrieve container logs for containerd://1", 64).unwrap_err();
        assert!(error.to_string().contains("unable to retrieve"));
    }
}
