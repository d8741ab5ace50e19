//! Room on disk for an archive that has to be rewritten.

use std::fs::File;
use std::io;
use std::path::PathBuf;

/// A file without a name, so that a killed process leaves nothing. `/tmp` is often in memory.
pub(super) fn file() -> io::Result<File> {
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
