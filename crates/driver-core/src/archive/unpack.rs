//! Reading archives that cannot be trusted.

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use tar::{Archive, Builder, EntryType};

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
        let (name, mut header) = (confined(&entry.path()?)?, entry.header().clone());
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
            (EntryType::Regular | EntryType::Directory, _) if !name.as_os_str().is_empty() => {
                let size = entry.size();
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
    let (mut folders, mut made_link) = (Vec::new(), false);
    for entry in Archive::new(archive).entries()? {
        let mut entry = entry?;
        let name = entry.path()?.into_owned();
        // The caller may name a link to a folder as `top`, but the archive may not make one there.
        let place = |name: &Path| {
            let below: PathBuf = confined(name)?.components().skip(1).collect();
            let mut parents = below.ancestors().skip(1).filter(|part| *part != Path::new(""));
            if made_link || parents.any(|parent| top.join(parent).is_symlink()) {
                return Err(escapes(name));
            }
            Ok(if below.as_os_str().is_empty() { top.to_owned() } else { top.join(below) })
        };
        let path = place(&name)?;
        match (entry.header().entry_type(), entry.link_name()?) {
            (EntryType::Directory, _) if path.is_symlink() => return Err(escapes(&name)),
            (EntryType::Directory, _) if path.is_dir() => {}
            (EntryType::Directory, _) => {
                fs::create_dir(&path)?;
                folders.push((path, entry.header().mode()? & 0o777));
            }
            (EntryType::Link, Some(target)) => {
                let target = place(&target)?;
                if path.symlink_metadata().is_ok() {
                    fs::remove_file(&path)?;
                }
                fs::hard_link(target, &path)?;
            }
            (kind @ (EntryType::Regular | EntryType::Symlink), _) => {
                // It removes what is in the way, so it never writes through a link.
                entry.unpack(&path)?;
                made_link = kind == EntryType::Symlink && path == top;
            }
            _ => {}
        }
    }
    // A folder that may not be written gets its mode only once it is full.
    folders
        .into_iter()
        .rev()
        .try_for_each(|(path, mode)| fs::set_permissions(path, Permissions::from_mode(mode)))
}

#[cfg(test)]
mod tests {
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
    fn a_copy_has_no_setuid_bit_and_no_device() {
        let folder = tempfile::tempdir().unwrap();
        let entries = [(EntryType::Regular, "top/su", ""), (EntryType::Block, "top/disk", "")];
        unpack(&archive(&entries)[..], folder.path()).unwrap();
        let mode = folder.path().join("su").metadata().unwrap().permissions().mode();
        assert_eq!((mode & 0o7777, folder.path().join("disk").exists()), (0o755, false));
    }
}
