//! Archives as people compress them.

use std::io::{self, Cursor, Read};

/// The most memory that an xz stream may ask for. `xz -9` needs 65 MiB.
const XZ_MEMORY_BYTES: u64 = 256 << 20;
/// The same for zstd, as a power of two. `zstd --long` needs 27.
const ZSTD_WINDOW_LOG: u32 = 28;

/// The ways in which an archive may be compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// As by `gzip`.
    Gzip,
    /// As by `zstd`.
    Zstd,
    /// As by `xz`.
    Xz,
    /// As by `bzip2`.
    Bzip2,
}

/// The plain bytes of a stream, and how it was compressed. Its checksum counts once it is read to
/// its end.
pub fn decompress<'a>(
    mut source: impl Read + 'a,
) -> io::Result<(Box<dyn Read + 'a>, Option<Compression>)> {
    let mut magic = Vec::new();
    (&mut source).take(10).read_to_end(&mut magic)?;
    let compression = match magic[..] {
        [0x1f, 0x8b, 8, ..] => Some(Compression::Gzip),
        // The second is a frame that carries no data, with which `pzstd` begins.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Some(Compression::Zstd)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Compression::Xz),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => Some(Compression::Bzip2),
        _ => None,
    };
    let source = Cursor::new(magic).chain(source);
    let plain: Box<dyn Read> = match compression {
        None => Box::new(source),
        Some(Compression::Gzip) => Box::new(flate2::read::MultiGzDecoder::new(source)),
        Some(Compression::Bzip2) => Box::new(bzip2::read::MultiBzDecoder::new(source)),
        Some(Compression::Xz) => {
            use liblzma::stream::{CONCATENATED, Stream};
            let stream = Stream::new_stream_decoder(XZ_MEMORY_BYTES, CONCATENATED)?;
            Box::new(liblzma::read::XzDecoder::new_stream(source, stream))
        }
        Some(Compression::Zstd) => {
            let mut decoder = zstd::Decoder::new(source)?;
            decoder.window_log_max(ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
    };
    Ok((plain, compression))
}
