//! Packing files that somebody else may be changing.

use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use tar::{Builder, Header};

/// Whom the files of an archive belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Owners {
    /// Their present owners.
    Kept,
    /// Root.
    Root,
}

/// Writes a tar archive of `path` under the name `top`, or of its content if `top` is empty.
///
/// It follows no link, and leaves out whatever is not a file, a folder or a link.
pub fn pack(path: &Path, top: &Path, owners: Owners, out: &mut dyn Write) -> io::Result<()> {
    // A builder that is dropped ends its archive, which would make a broken one look whole.
    let mut archive = std::mem::ManuallyDrop::new(Builder::new(out));
    let mut pending = vec![(path.to_owned(), top.to_owned())];
    while let Some((path, name)) = pending.pop() {
        let mut add = || {
            let found = fs::symlink_metadata(&path)?;
            let mut header = Header::new_gnu();
            header.set_metadata(&found);
            if owners == Owners::Root {
                header.set_uid(0);
                header.set_gid(0);
            }
            if found.is_dir() {
                for entry in fs::read_dir(&path)? {
                    let child = entry?.file_name();
                    pending.push((path.join(&child), name.join(child)));
                }
                if !name.as_os_str().is_empty() {
                    archive.append_data(&mut header, &name, io::empty())?;
                }
            } else if found.is_symlink() {
                archive.append_link(&mut header, &name, fs::read_link(&path)?)?;
            } else if found.is_file() {
                let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
                let file = OpenOptions::new().read(true).custom_flags(flags).open(&path)?;
                let opened = file.metadata()?;
                if !opened.is_file() || opened.ino() != found.ino() {
                    return Err(io::Error::other("it was replaced while it was being copied"));
                }
                // The size is in the header already, so a file that shrinks is filled with zeros.
                archive.append_data(
                    &mut header,
                    &name,
                    file.chain(io::repeat(0)).take(found.len()),
                )?;
            }
            Ok(())
        };
        add().map_err(|error| {
            io::Error::new(error.kind(), format!("{}: {error}", path.display()))
        })?;
    }
    archive.finish()
}
