//! Copying between the host's files and a sandbox.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use sandbox_driver_api::{Capability, CopyOptions, Error, ErrorKind, Result, SandboxDriver};

use super::{Owners, Side, Tree, consume, pack, produce, unpack};

/// Copies a file or folder of the host into a sandbox, as `docker cp` does: into `to` if that is a
/// folder, and else under that name. A `from` that ends in `/.` means a folder's content. The
/// copies belong to root or to the options' user, and links stay links. A link at `to` is followed, and one at `from`
/// with [`follow_link`](field@CopyOptions::follow_link).
pub async fn upload(
    driver: &dyn SandboxDriver,
    name: &str,
    from: &Path,
    to: &str,
    options: CopyOptions,
) -> Result<()> {
    require_guest_for_user(driver, &options).await?;
    let unreadable = |error| host_error("read", from, &error);
    tokio::fs::symlink_metadata(from).await.map_err(unreadable)?;
    let source = match options.follow_link {
        true => tokio::fs::canonicalize(from).await.map_err(unreadable)?,
        false => from.to_owned(),
    };
    let send = |folder: PathBuf, top: Option<&OsStr>, options| {
        let (from, top) = (source.clone(), PathBuf::from(top.unwrap_or_default()));
        let archive = produce(move |out| pack(&from, &top, Owners::Root, out));
        async move { driver.copy_in(name, &folder.to_string_lossy(), archive, options).await }
    };
    let place = Path::new(to);
    match (
        send(place.to_owned(), top_name(from), options.clone().follow_link(false)).await,
        place.parent(),
    ) {
        (Err(error), Some(parent))
            if error.kind() == ErrorKind::PathNotFound && (!to.ends_with('/') || from.is_dir()) =>
        {
            send(parent.to_owned(), place.file_name(), options.follow_link(true)).await
        }
        (sent, _) => sent,
    }
}

/// Copies a file or folder out of a sandbox, with the same rules for names as [`upload`].
///
/// Nothing is written outside `to`, whatever the workload has made: a link is copied as a link and
/// never followed, devices are left out, and setuid bits and capabilities are dropped. An earlier
/// copy may have left a link at `to`, so one there is followed only if `to` ends in `/`.
pub async fn download(
    driver: &dyn SandboxDriver,
    name: &str,
    from: &str,
    to: &Path,
    options: CopyOptions,
) -> Result<()> {
    require_guest_for_user(driver, &options).await?;
    let archive = driver.copy_out(name, from, options).await?;
    let top = match top_name(Path::new(from)) {
        Some(top) if to.symlink_metadata().is_ok_and(|found| found.is_dir()) => to.join(top),
        _ => to.to_owned(),
    };
    let (tree, to) = (Tree::new(None, top), to.to_owned());
    let failed = move |error: io::Error| {
        let own = error.get_ref().and_then(|inner| inner.downcast_ref::<Error>());
        let is_theirs =
            |own: &&Error| own.subject().is_some() || own.kind() == ErrorKind::Unreachable;
        own.filter(is_theirs).cloned().unwrap_or_else(|| host_error("copy to", &to, &error))
    };
    consume(archive, |archive| unpack(archive, tree, Side::Host).map_err(failed)).await
}

/// A driver that is older than the option would copy as root.
async fn require_guest_for_user(driver: &dyn SandboxDriver, options: &CopyOptions) -> Result<()> {
    if options.user.is_some() && !driver.info().await?.capabilities.has(Capability::Guest) {
        return Err(Error::unsupported("copying as a user"));
    }
    Ok(())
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
