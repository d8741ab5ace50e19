//! Copying between the host's files and a sandbox, and the tar streams that carry them.

mod entries;
mod folder;
mod pack;
mod pipe;
mod relay;
#[cfg(test)]
mod tests;
mod unpack;

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use futures::StreamExt;
#[doc(hidden)]
pub use pack::{Owners, pack};
#[doc(hidden)]
pub use pipe::produce;
pub(crate) use relay::relay;
use sandbox_driver_api::{CopyOptions, Error, ErrorKind, Result, SandboxDriver};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

/// Copies a file or folder of the host into a sandbox, as `docker cp` does: into `to` if that is a
/// folder, and else under that name. A `from` that ends in `/.` means a folder's content. The
/// copies belong to root, and links stay links.
pub async fn upload(
    driver: &dyn SandboxDriver,
    name: &str,
    from: &Path,
    to: &str,
    options: CopyOptions,
) -> Result<()> {
    let unreadable = |error| host_error("read", from, &error);
    tokio::fs::symlink_metadata(from).await.map_err(unreadable)?;
    let send = |folder: PathBuf, top: Option<&OsStr>| {
        let (from, top, options) =
            (from.to_owned(), PathBuf::from(top.unwrap_or_default()), options.clone());
        let archive = produce(move |out| pack(&from, &top, Owners::Root, out));
        async move { driver.copy_in(name, &folder.to_string_lossy(), archive, options).await }
    };
    let place = Path::new(to);
    match (send(place.to_owned(), top_name(from)).await, place.parent()) {
        (Err(error), Some(parent))
            if error.kind() == ErrorKind::PathNotFound && (!to.ends_with('/') || from.is_dir()) =>
        {
            send(parent.to_owned(), place.file_name()).await
        }
        (sent, _) => sent,
    }
}

/// Copies a file or folder out of a sandbox, with the same rules for names as [`upload`].
///
/// Nothing is written outside `to`, whatever the workload has made: a link is copied as a link and
/// never followed, devices and FIFOs are left out, and setuid bits are dropped. An earlier copy may
/// have left a link at `to`, so one there is followed only if `to` ends in `/`.
pub async fn download(
    driver: &dyn SandboxDriver,
    name: &str,
    from: &str,
    to: &Path,
    options: CopyOptions,
) -> Result<()> {
    // The thread that unpacks finds the archive cut short once this call is dropped.
    let (_wanted, dropped) = tokio::sync::oneshot::channel::<()>();
    let chunks =
        ReaderStream::with_capacity(driver.copy_out(name, from, options).await?, pipe::CHUNK_BYTES);
    let archive = SyncIoBridge::new(StreamReader::new(chunks.take_until(dropped)));
    let top = match top_name(Path::new(from)) {
        Some(top) if to.symlink_metadata().is_ok_and(|found| found.is_dir()) => to.join(top),
        _ => to.to_owned(),
    };
    let unpacked = tokio::task::spawn_blocking(move || unpack::unpack(archive, &top)).await;
    unpacked.map_err(io::Error::other).flatten().map_err(|error| host_error("copy to", to, &error))
}

/// The name that a copy of `path` has. `None` if only its content is meant.
fn top_name(path: &Path) -> Option<&OsStr> {
    path.file_name().filter(|_| !path.as_os_str().as_encoded_bytes().ends_with(b"/."))
}

fn host_error(doing: &str, path: &Path, error: &io::Error) -> Error {
    let kind = if error.kind() == io::ErrorKind::NotFound {
        ErrorKind::PathNotFound
    } else {
        ErrorKind::Runtime
    };
    Error::new(kind, format!("cannot {doing} {}: {error}", path.display()))
}
