//! What can be wrong with an archive.

use std::io;
use std::path::Path;

use sandbox_driver_api::limits::{ARCHIVE_HEADER_BYTES, ARCHIVE_NAME_BYTES};

pub(crate) fn malformed(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, why.into())
}

/// The error for an entry that would replace a folder, or is a folder and would replace a file.
pub(crate) fn clash(name: &Path) -> io::Error {
    malformed(format!("{name:?}: a folder and a file or a link cannot take each other's place"))
}

pub(super) fn cut_short() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the archive is cut short")
}

pub(crate) fn escapes(name: &Path) -> io::Error {
    malformed(format!("the entry {name:?} would leave its destination"))
}

pub(super) fn long_name() -> io::Error {
    malformed(format!("an entry's name is longer than the limit of {ARCHIVE_NAME_BYTES} bytes"))
}

pub(super) fn long_header() -> io::Error {
    let limit = ARCHIVE_HEADER_BYTES >> 20;
    malformed(format!(
        "an entry's name, attributes or holes take more than the limit of {limit} MiB"
    ))
}

pub(super) fn damaged() -> io::Error {
    malformed("a header of the archive is damaged")
}
