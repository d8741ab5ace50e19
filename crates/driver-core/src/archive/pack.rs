//! Packing files that somebody else may be changing.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, openat, readlinkat, statat};
use tar::{Builder, EntryType, Header};

use super::folder::{self, Tree};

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
    let (mut tree, mut pending) = (Tree::new(path), vec![PathBuf::new()]);
    while let Some(below) = pending.pop() {
        let mut add = || {
            let (place, name) =
                (tree.place(&below)?, top.iter().chain(&below).collect::<PathBuf>());
            let found = statat(place.within(), place.name, AtFlags::SYMLINK_NOFOLLOW)?;
            let mut header = Header::new_gnu();
            let (uid, gid) =
                if owners == Owners::Root { (0, 0) } else { (found.st_uid, found.st_gid) };
            header.set_uid(uid.into());
            header.set_gid(gid.into());
            header.set_mode(Mode::from_raw_mode(found.st_mode).bits() as _);
            header.set_mtime(found.st_mtime.try_into().unwrap_or(0));
            header.set_size(0);
            match FileType::from_raw_mode(found.st_mode) {
                FileType::Directory => {
                    for entry in Dir::new(folder::open(place.within(), place.name)?)? {
                        match entry?.file_name().to_bytes() {
                            b"." | b".." => {}
                            child => pending.push(below.join(OsStr::from_bytes(child))),
                        }
                    }
                    header.set_entry_type(EntryType::Directory);
                    if !name.as_os_str().is_empty() {
                        archive.append_data(&mut header, &name, io::empty())?;
                    }
                }
                FileType::Symlink => {
                    let target = readlinkat(place.within(), place.name, Vec::new())?;
                    header.set_entry_type(EntryType::Symlink);
                    archive.append_link(
                        &mut header,
                        &name,
                        OsStr::from_bytes(target.as_bytes()),
                    )?;
                }
                FileType::RegularFile => {
                    let flags =
                        OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                    let file =
                        File::from(openat(place.within(), place.name, flags, Mode::empty())?);
                    let opened = file.metadata()?;
                    if !opened.is_file() {
                        return Err(io::Error::other("it was replaced while it was being copied"));
                    }
                    header.set_entry_type(EntryType::Regular);
                    header.set_size(opened.len());
                    // The size is in the header already, so a file that shrinks is filled with zeros.
                    let content = file.chain(io::repeat(0)).take(opened.len());
                    archive.append_data(&mut header, &name, content)?;
                }
                _ => {}
            }
            Ok(())
        };
        // Each entry is opened before its header is written, so one that is gone leaves no trace.
        let vanished =
            |error: &io::Error| error.kind() == io::ErrorKind::NotFound && below.parent().is_some();
        if let Some(error) = add().err().filter(|error| !vanished(error)) {
            let path: PathBuf = path.iter().chain(&below).collect();
            return Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())));
        }
    }
    archive.finish()
}
