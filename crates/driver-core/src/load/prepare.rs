//! Turning what a caller loads into an archive that a backend can open.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use super::source::{INDEX, MANIFEST, Source};
use super::{layout, saved};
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
    let (images, is_saved) = match (source.has(MANIFEST), source.has(INDEX)) {
        (true, _) => (source.json::<Vec<_>>(MANIFEST, None)?, true),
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
