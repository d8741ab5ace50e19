//! What an archive that cannot be trusted must keep to.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use tar::{Archive, EntryType, Header};

struct CutShort;

impl Read for CutShort {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the archive is cut short"))
    }
}

/// An archive that fails unless it reaches its end block. One that stops between two entries
/// would else look whole.
pub(super) fn whole(bytes: impl Read) -> Archive<impl Read> {
    Archive::new(bytes.chain(CutShort))
}

/// An entry's kind. The reader fills the holes of a sparse file.
pub(super) fn kind(header: &Header) -> EntryType {
    match header.entry_type() {
        EntryType::GNUSparse | EntryType::Continuous => EntryType::Regular,
        other => other,
    }
}

pub(super) fn escapes(name: &Path) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        format!("the entry {name:?} would leave its destination"),
    )
}

/// An entry's name, which must be relative and never go up.
pub(super) fn confined(name: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| {
            matches!(part, Component::Normal(_)).then_some(part).ok_or_else(|| escapes(name))
        })
        .collect()
}
