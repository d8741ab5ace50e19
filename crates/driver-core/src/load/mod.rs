//! Images as people have them, checked and put in the one form that every runtime loads.
//!
//! That form is a plain `docker save` archive. All of it is checked before a runtime sees any, so a
//! bad archive leaves no image behind, not even the good ones that it holds.

mod blobs;
mod layout;
mod saved;
mod source;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

pub use blobs::Blobs;
use source::Source;

use crate::archive::malformed;

/// A `docker save` archive that a backend can open.
#[derive(Debug)]
pub(crate) struct Prepared {
    pub path: PathBuf,
    /// `None` for a pipe.
    pub bytes: Option<u64>,
    /// What the path leads to, if that is a file without a name.
    _scratch: Option<File>,
}

pub(crate) fn as_it_is(path: &Path) -> io::Result<Prepared> {
    let found = path.metadata()?;
    if found.is_dir() {
        return Err(malformed("it is a folder"));
    }
    Ok(Prepared {
        path: path.to_owned(),
        bytes: found.is_file().then_some(found.len()),
        _scratch: None,
    })
}

/// Reads a folder, a file or a pipe. It blocks.
pub(crate) fn prepare(path: &Path) -> io::Result<Prepared> {
    let source = Source::open(path)?;
    let (images, is_saved) = match (source.has(saved::MANIFEST), source.has(layout::INDEX)) {
        (true, _) => (source.json::<Vec<_>>(saved::MANIFEST, None)?, true),
        (_, true) => (layout::images(&source)?, false),
        _ => {
            return Err(malformed(
                "it is cut short or is no image: it has neither the manifest.json of `docker save` \
                 nor the index.json of an OCI layout",
            ));
        }
    };
    let layers = saved::check(&source, &images)?;
    let is_fit = is_saved && layers.values().all(saved::Layer::suits_every_runtime);
    let mut scratch = match source.as_archive().filter(|_| is_fit) {
        Some((_, false)) => return as_it_is(path),
        Some((file, true)) => file.try_clone()?,
        None => saved::write(&source, &images, &layers)?,
    };
    scratch.rewind()?;
    let descriptors = std::fs::canonicalize("/dev/fd")?;
    let (path, bytes) =
        (descriptors.join(scratch.as_raw_fd().to_string()), scratch.metadata()?.len());
    Ok(Prepared { path, bytes: Some(bytes), _scratch: Some(scratch) })
}

/// A file without a name, so that a killed process leaves nothing. `/tmp` is often in memory.
fn scratch() -> io::Result<File> {
    let chosen = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
    // Under a read-only root, `/tmp` may be the only place.
    if chosen.is_none()
        && let Ok(file) = tempfile::tempfile_in("/var/tmp")
    {
        return Ok(file);
    }
    let folder = chosen.map_or_else(|| "/tmp".into(), PathBuf::from);
    tempfile::tempfile_in(&folder).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot make a file in {folder:?} (set TMPDIR): {error}"),
        )
    })
}
