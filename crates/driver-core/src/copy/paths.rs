//! The paths that a caller gives a copy.

use std::path::{Path, PathBuf};

use sandbox_driver_api::{Error, Result};

/// A path inside a container, without `.` parts or a trailing `/`.
pub fn checked_path(path: &str) -> Result<String> {
    if !path.starts_with('/') || path.contains('\0') || path.split('/').any(|part| part == "..") {
        return Err(Error::invalid(format!("the path {path:?} must be absolute, without '..'")));
    }
    Ok(Path::new(path).components().collect::<PathBuf>().to_string_lossy().into_owned())
}

/// Whether a path ends so that, as for `cp`, it means the folder that a link leads to.
pub fn names_folder(path: &str) -> bool {
    path.ends_with('/') || path.ends_with("/.")
}
