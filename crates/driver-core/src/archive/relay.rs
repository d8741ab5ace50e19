//! Checking an archive on its way into a container.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use super::entries::{self, confined, escapes};

/// A header with nothing in it that another reader of tar could take differently.
fn plain(given: &Header) -> io::Result<Header> {
    let mut header = Header::new_gnu();
    header.set_entry_type(entries::kind(given));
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
    for entry in entries::whole(from).entries()? {
        let entry = entry?;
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
                out.append_data(&mut header, &name, entry.take(size))?;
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
