//! Reading archives that cannot be trusted.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Mode, OFlags, fchmod, linkat, mkdirat, openat, symlinkat, unlinkat};
use rustix::io::Errno;
use tar::{Archive, Builder, EntryType, Header};

use super::folder::{self, Place, Tree};

fn escapes(name: &Path) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidInput,
        format!("the entry {name:?} would leave its destination"),
    )
}

/// An entry's name, which must be relative and never go up.
fn confined(name: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| *part != Component::CurDir);
    parts
        .map(|part| {
            matches!(part, Component::Normal(_)).then_some(part).ok_or_else(|| escapes(name))
        })
        .collect()
}

/// A header with nothing in it that another reader of tar could take differently.
fn plain(given: &Header) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_entry_type(given.entry_type());
    header.set_mode(given.mode()?);
    // Archives that are built by hand often leave these blank.
    header.set_uid(given.uid().unwrap_or(0));
    header.set_gid(given.gid().unwrap_or(0));
    header.set_mtime(given.mtime().unwrap_or(0));
    header.set_size(0);
    Ok(header)
}

/// Passes an archive on, up to the first entry that goes up or through one of its own links.
/// Only files, folders and links get through, and only under names that `admit` accepts.
pub(crate) fn relay(
    from: impl Read,
    to: &mut dyn Write,
    admit: impl Fn(&Path) -> io::Result<()>,
) -> io::Result<()> {
    // A builder that is dropped ends its archive, which would make a broken one look whole.
    let (mut out, mut links) = (std::mem::ManuallyDrop::new(Builder::new(to)), HashSet::new());
    for entry in Archive::new(from).entries()? {
        let mut entry = entry?;
        let (name, mut header) = (confined(&entry.path()?)?, plain(entry.header())?);
        let through_link = |name: &Path| name.ancestors().any(|part| links.contains(part));
        if through_link(&name) {
            return Err(escapes(&name));
        }
        admit(&name)?;
        match (header.entry_type(), entry.link_name()?.map(PathBuf::from)) {
            (EntryType::Symlink, Some(target)) => {
                out.append_link(&mut header, &name, target)?;
                links.insert(name);
            }
            (EntryType::Link, Some(target)) if through_link(&confined(&target)?) => {
                return Err(escapes(&name));
            }
            (EntryType::Link, Some(target)) => out.append_link(&mut header, &name, target)?,
            (kind @ (EntryType::Regular | EntryType::Directory), _)
                if !name.as_os_str().is_empty() =>
            {
                let size = if kind.is_file() { entry.size() } else { 0 };
                header.set_size(size);
                let mut content = (&mut entry).take(size);
                out.append_data(&mut header, &name, &mut content)?;
                if content.limit() > 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            (EntryType::Directory | EntryType::XGlobalHeader, _) => {}
            (kind, _) => {
                let message = format!("the entry {name:?} is a {kind:?}, which cannot be copied");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        }
    }
    out.finish()
}

/// Unpacks an archive of one path, whose top entry becomes `top`.
pub(super) fn unpack(archive: impl Read, top: &Path) -> io::Result<()> {
    let (mut tree, mut folders) = (Tree::new(top), Vec::new());
    let below = |name: &Path| confined(name).map(|name| name.iter().skip(1).collect::<PathBuf>());
    for entry in Archive::new(archive).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        let blocked = |error: io::Error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP | Errno::NOTDIR) => escapes(&name),
            _ => error,
        };
        let path = below(&name)?;
        let place = tree.place(&path).map_err(blocked)?;
        let mode = Mode::from_raw_mode((entry.header().mode()? & 0o777) as _);
        match (entry.header().entry_type(), entry.link_name()?) {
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
                if io::copy(&mut entry, &mut file)? != entry.size() {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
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

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Entries of a kind, a name and a link's target, with names that the builder would refuse.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut archive = Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_size(0);
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_cksum();
            archive.append(&header, io::empty()).unwrap();
        }
        archive.into_inner().unwrap()
    }

    #[test]
    fn no_entry_leaves_its_destination() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let top = (Directory, "top", "");
        for entries in [
            &[top, (Regular, "top/../../outside/file", "")][..],
            &[top, (Regular, "/absolute", "")],
            &[top, (Symlink, "top/link", "../outside"), (Regular, "top/link/file", "")],
            &[top, (Symlink, "top/link", "../outside"), (Directory, "top/link", "")],
            &[top, (Symlink, "top/link", "../outside"), (Link, "top/hard", "top/link/kept")],
            &[top, (Link, "top/hard", "../outside/kept")],
            &[(Symlink, "top", "outside"), (Regular, "top/file", "")],
        ] {
            let (folder, bytes) = (tempfile::tempdir().unwrap(), archive(entries));
            let outside = folder.path().join("outside");
            fs::create_dir(&outside).unwrap();
            fs::write(outside.join("kept"), "").unwrap();
            for error in [
                unpack(&bytes[..], &folder.path().join("copy")),
                relay(&bytes[..], &mut io::sink(), |_| Ok(())),
            ] {
                assert!(error.unwrap_err().to_string().contains("would leave"), "{entries:?}");
            }
            assert_eq!(fs::read_dir(outside).unwrap().count(), 1, "{entries:?}");
        }
    }

    #[test]
    fn a_link_that_an_earlier_copy_left_is_followed_only_with_a_slash() {
        let (folder, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        std::os::unix::fs::symlink(outside.path(), folder.path().join("link")).unwrap();
        let bytes =
            archive(&[(EntryType::Directory, "top", ""), (EntryType::Regular, "top/file", "")]);
        assert!(unpack(&bytes[..], &folder.path().join("link")).is_err());
        assert!(!outside.path().join("file").exists());
        unpack(&bytes[..], &folder.path().join("link/")).unwrap();
        assert!(outside.path().join("file").exists());
    }

    #[test]
    fn a_copy_has_no_setuid_bit_and_no_device() {
        let folder = tempfile::tempdir().unwrap();
        let entries = [(EntryType::Regular, "top/su", ""), (EntryType::Block, "top/disk", "")];
        unpack(&archive(&entries)[..], folder.path()).unwrap();
        let mode = folder.path().join("su").metadata().unwrap().permissions().mode();
        assert_eq!((mode & 0o7777, folder.path().join("disk").exists()), (0o755, false));
    }
}
