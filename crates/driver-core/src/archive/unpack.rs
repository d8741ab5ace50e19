//! Unpacking an archive that cannot be trusted.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Mode, OFlags, fchmod, linkat, mkdirat, openat, symlinkat, unlinkat};
use rustix::io::Errno;
use tar::EntryType;

use super::entries::{self, confined};
use super::folder::{self, Place, Tree};

/// Unpacks an archive of one path, whose top entry becomes `top`.
pub(super) fn unpack(archive: impl Read, top: &Path) -> io::Result<()> {
    let (mut tree, mut folders) = (Tree::new(top), Vec::new());
    let below = |name: &Path| confined(name).map(|name| name.iter().skip(1).collect::<PathBuf>());
    for entry in entries::whole(archive).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let blocked = |error: io::Error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP | Errno::NOTDIR) => io::Error::other(format!(
                "the entry {name:?} needs a folder where there is a file or a link"
            )),
            _ => error,
        };
        let path = below(&name)?;
        let place = tree.place(&path).map_err(blocked)?;
        let mode = Mode::from_raw_mode((entry.header().mode()? & 0o777) as _);
        match (entries::kind(entry.header()), entry.link_name()?) {
            (EntryType::Directory, _) => match mkdirat(place.within(), place.name, Mode::RWXU) {
                Ok(()) => folders.push((path.clone(), mode)),
                Err(Errno::EXIST) => {
                    _ = folder::open(place.within(), place.name).map_err(blocked)?
                }
                Err(error) => return Err(error.into()),
            },
            (EntryType::Link, Some(target)) => {
                let target = below(&target)?;
                let target = tree.place(&target).map_err(blocked)?;
                vacate(&place)?;
                linkat(target.within(), target.name, place.within(), place.name, AtFlags::empty())?;
            }
            (EntryType::Symlink, Some(target)) => {
                vacate(&place)?;
                symlinkat(&*target, place.within(), place.name)?;
            }
            (EntryType::Regular, _) => {
                vacate(&place)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let mut file = File::from(openat(place.within(), place.name, flags, Mode::RUSR)?);
                io::copy(&mut entry, &mut file)?;
                fchmod(&file, mode)?;
                let age = Duration::from_secs(entry.header().mtime().unwrap_or(0));
                SystemTime::UNIX_EPOCH
                    .checked_add(age)
                    .map_or(Ok(()), |at| file.set_modified(at))?;
            }
            _ => {}
        }
    }
    // A folder that may not be written gets its mode only once it is full.
    folders.iter().rev().try_for_each(|(path, mode)| {
        let place = tree.place(path)?;
        Ok(fchmod(folder::open(place.within(), place.name)?, *mode)?)
    })
}

/// Removes the file or link that is in the way, so that nothing is written through it.
fn vacate(place: &Place<'_>) -> io::Result<()> {
    match unlinkat(place.within(), place.name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}
