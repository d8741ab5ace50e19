//! One entry of a tar archive, and writing it in the one form that every runtime reads alike.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::{EntryType, Header};

use super::errors::{cut_short, escapes};

pub(super) const BLOCK: usize = 512;
pub(super) const XATTR: &str = "SCHILY.xattr.";
/// The attribute that holds a program's file capabilities.
const CAPABILITIES: &str = "security.capability";
/// The largest number that fits a header's short and long octal fields.
const SHORT_FIELD: u64 = 0o7_777_777;
const LONG_FIELD: u64 = 0o77_777_777_777;

/// A file of any kind, without its content.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// A relative path that never goes up. It is empty for the archive's own top.
    pub name: PathBuf,
    /// What it is.
    pub kind: Kind,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner and its group.
    pub owner: (u32, u32),
    /// When it was last changed, in seconds since 1970.
    pub modified: i64,
    /// Its extended attributes.
    pub xattrs: Vec<(String, Vec<u8>)>,
}

/// The kinds of [`Entry`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A file of this size.
    File(u64),
    /// A folder.
    Folder,
    /// A symbolic link with this text.
    Symlink(PathBuf),
    /// Another name for this earlier entry.
    HardLink(PathBuf),
    /// A named pipe.
    Fifo,
    /// A device: whether it is a block device, and its two numbers.
    Device(bool, u32, u32),
}

impl Entry {
    /// An entry of root's, changed just now.
    pub fn new(name: impl Into<PathBuf>, kind: Kind, mode: u32) -> Self {
        let modified = jiff::Timestamp::now().as_second();
        Self { name: name.into(), kind, mode, owner: (0, 0), modified, xattrs: Vec::new() }
    }

    /// Drops the attributes that mean something only on their own host, such as SELinux labels.
    pub(crate) fn keep_portable_xattrs(&mut self) {
        self.xattrs.retain(|(key, _)| key.starts_with("user.") || key == CAPABILITIES);
    }

    /// The attribute with its file capabilities, if it has a sound one.
    pub(crate) fn capabilities(&self) -> Option<&(String, Vec<u8>)> {
        const LONGEST: usize = 24;
        self.xattrs.iter().find(|(key, value)| key == CAPABILITIES && value.len() <= LONGEST)
    }

    /// Writes it, and for a file as many bytes of `content` as its size says.
    pub fn write(&self, content: impl Read, out: &mut dyn Write) -> io::Result<()> {
        let (mut header, mut records) = (Header::new_ustar(), Vec::new());
        let (kind, size, target) = match &self.kind {
            Kind::File(size) => (EntryType::Regular, *size, None),
            Kind::Folder => (EntryType::Directory, 0, None),
            Kind::Symlink(target) => (EntryType::Symlink, 0, Some(target)),
            Kind::HardLink(target) => (EntryType::Link, 0, Some(target)),
            Kind::Fifo => (EntryType::Fifo, 0, None),
            Kind::Device(block, major, minor) => {
                header.set_device_major(*major)?;
                header.set_device_minor(*minor)?;
                (if *block { EntryType::Block } else { EntryType::Char }, 0, None)
            }
        };
        header.set_entry_type(kind);
        header.set_mode(self.mode);

        let mut number = |key: &str, value: i128, most: u64| {
            let fitting = u64::try_from(value).ok().filter(|value| *value <= most);
            if fitting.is_none() {
                record(&mut records, key, value.to_string().as_bytes());
            }
            fitting.unwrap_or(0)
        };
        header.set_uid(number("uid", self.owner.0.into(), SHORT_FIELD));
        header.set_gid(number("gid", self.owner.1.into(), SHORT_FIELD));
        header.set_size(number("size", size.into(), LONG_FIELD));
        header.set_mtime(number("mtime", self.modified.into(), LONG_FIELD));

        let slash: &[u8] = if self.kind == Kind::Folder { b"/" } else { b"" };
        let name = [self.name.as_os_str().as_bytes(), slash].concat();
        let target = target.map_or(&[][..], |target| target.as_os_str().as_bytes());
        let fields = header.as_old_mut();
        for (key, text, field) in
            [("path", &name[..], &mut fields.name), ("linkpath", target, &mut fields.linkname)]
        {
            if text.len() > field.len() {
                record(&mut records, key, text);
            }
            field.iter_mut().zip(text).for_each(|(to, byte)| *to = *byte);
        }
        for (key, value) in &self.xattrs {
            record(&mut records, &format!("{XATTR}{key}"), value);
        }

        if !records.is_empty() {
            let mut extended = Header::new_ustar();
            extended.set_entry_type(EntryType::XHeader);
            extended.set_path("PaxHeader")?;
            extended.set_size(records.len() as u64);
            block(extended, &records[..], records.len() as u64, out)?;
        }
        block(header, content, size, out)
    }
}

/// Ends an archive. One that lacks this is refused as cut short.
pub fn write_end(out: &mut dyn Write) -> io::Result<()> {
    out.write_all(&[0; 2 * BLOCK])
}

fn block(mut header: Header, content: impl Read, size: u64, out: &mut dyn Write) -> io::Result<()> {
    header.set_cksum();
    out.write_all(header.as_bytes())?;
    if io::copy(&mut content.take(size), out)? != size {
        return Err(cut_short());
    }
    out.write_all(&[0; BLOCK][..padding(size) as usize])
}

/// A pax record starts with its own length, those digits included.
fn record(records: &mut Vec<u8>, key: &str, value: &[u8]) {
    let rest = key.len() + value.len() + " =\n".len();
    let digits = |length: usize| length.ilog10() as usize + 1;
    let length = rest + digits(rest + digits(rest));
    records.extend([format!("{length} {key}=").as_bytes(), value, b"\n"].concat());
}

pub(super) fn padding(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK as u64
}

/// A name without a leading `/`, as tar reads it. It must never go up.
pub(super) fn confined(name: &Path) -> io::Result<PathBuf> {
    let step = |part| match part {
        Component::Normal(part) => Some(Ok(part)),
        Component::ParentDir => Some(Err(escapes(name))),
        _ => None,
    };
    name.components().filter_map(step).collect()
}

/// A relative name without `.` and `..`, which never leads above the top.
pub fn clean(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => _ = clean.pop(),
            _ => {}
        }
    }
    clean
}
