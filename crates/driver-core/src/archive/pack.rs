//! Packing files that somebody else may be changing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::entry::{Entry, Kind, write_end};
use super::folder::{self, Tree};

/// Linux keeps no longer list of attributes, and no longer value.
const XATTR_BYTES: usize = 64 << 10;

/// Whom the files of an archive belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Owners {
    /// Their present owners.
    Kept,
    /// Root. Devices are then left out.
    Root,
}

/// Writes a tar archive of `path` under the name `top`, or of its content if `top` is empty.
///
/// It follows no link, and leaves out sockets.
pub fn pack(path: &Path, top: &Path, owners: Owners, out: &mut dyn Write) -> io::Result<()> {
    pack_tree(Tree::new(None, path), top, owners, out)
}

pub(crate) fn pack_tree(
    tree: Tree,
    top: &Path,
    owners: Owners,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (pending, scratch) = (vec![PathBuf::new()], vec![0; XATTR_BYTES]);
    let mut walk = Walk { tree, top, owners, pending, linked: HashMap::new(), scratch };
    while let Some(below) = walk.pending.pop() {
        // Each entry is opened before its header is written, so one that is gone leaves no trace.
        let vanished =
            |error: &io::Error| error.kind() == io::ErrorKind::NotFound && below.parent().is_some();
        if let Some(error) = walk.add(&below, out).err().filter(|error| !vanished(error)) {
            let path: PathBuf = walk.tree.top().iter().chain(&below).collect();
            return Err(io::Error::new(error.kind(), format!("{path:?}: {error}")));
        }
    }
    write_end(out)
}

struct Walk<'a> {
    tree: Tree,
    top: &'a Path,
    owners: Owners,
    pending: Vec<PathBuf>,
    /// The first name of each file that has several, by its device and inode.
    linked: HashMap<(u64, u64), PathBuf>,
    scratch: Vec<u8>,
}

impl Walk<'_> {
    #[allow(clippy::unnecessary_cast, reason = "the types of `stat` differ between systems")]
    fn add(&mut self, below: &Path, out: &mut dyn Write) -> io::Result<()> {
        let (within, name) = self.tree.place(below)?;
        let found = fs::statat(within, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let (file_type, inode) =
            (FileType::from_raw_mode(found.st_mode), (found.st_dev as u64, found.st_ino as u64));
        let has_names = file_type != FileType::Directory && found.st_nlink > 1;
        let (kind, opened) = match (file_type, self.linked.get(&inode).filter(|_| has_names)) {
            (_, Some(first)) => (Kind::HardLink(first.clone()), None),
            (FileType::Directory, _) => {
                let (folder, first) = (folder::open(within, name)?, self.pending.len());
                for child in Dir::read_from(&folder)? {
                    match child?.file_name().to_bytes() {
                        b"." | b".." => {}
                        child => self.pending.push(below.join(OsStr::from_bytes(child))),
                    }
                }
                self.pending[first..].sort_unstable_by(|a, b| b.as_os_str().cmp(a.as_os_str()));
                (Kind::Folder, Some(File::from(folder)))
            }
            (FileType::RegularFile, _) => {
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
                let file = File::from(fs::openat(within, name, flags, Mode::empty())?);
                let opened = file.metadata()?;
                if !opened.is_file() {
                    return Err(io::Error::other("it was replaced while it was being copied"));
                }
                (Kind::File(opened.len()), Some(file))
            }
            (FileType::Symlink, _) => {
                let target = fs::readlinkat(within, name, Vec::new())?;
                (Kind::Symlink(OsStr::from_bytes(target.as_bytes()).into()), None)
            }
            (FileType::Fifo, _) => (Kind::Fifo, None),
            (FileType::BlockDevice | FileType::CharacterDevice, _)
                if self.owners == Owners::Kept =>
            {
                let (block, number) =
                    (file_type == FileType::BlockDevice, found.st_rdev as fs::Dev);
                (Kind::Device(block, fs::major(number), fs::minor(number)), None)
            }
            _ if below.parent().is_none() => {
                return Err(io::Error::other("a device or a socket cannot be copied"));
            }
            _ => return Ok(()),
        };
        let entry = Entry {
            name: self.top.iter().chain(below).collect(),
            kind,
            mode: Mode::from_raw_mode(found.st_mode).bits() as u32,
            owner: if self.owners == Owners::Root { (0, 0) } else { (found.st_uid, found.st_gid) },
            modified: found.st_mtime as i64,
            xattrs: opened
                .as_ref()
                .map_or(Ok(Vec::new()), |file| xattrs(file, &mut self.scratch))?,
        };
        if has_names {
            self.linked.entry(inode).or_insert_with(|| entry.name.clone());
        }
        match opened {
            _ if entry.name.as_os_str().is_empty() => Ok(()),
            // The size is in the header already, so a file that shrinks is filled with zeros.
            Some(file) => entry.write(file.chain(io::repeat(0)), out),
            None => entry.write(io::empty(), out),
        }
    }
}

/// A file's attributes, but for those that its file system or its host's policy has put there.
fn xattrs(file: &File, scratch: &mut [u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    let listed = match fs::flistxattr(file, &mut *scratch) {
        Err(Errno::NOTSUP) => 0,
        listed => listed?,
    };
    let keys =
        scratch[..listed].split(|byte| *byte == 0).filter_map(|key| str::from_utf8(key).ok());
    let is_own =
        |key: &&str| !key.is_empty() && *key != "security.selinux" && !key.contains(".overlay.");
    let keys: Vec<_> = keys.filter(is_own).map(str::to_owned).collect();
    let read = |key: String| {
        let length = fs::fgetxattr(file, &key, &mut *scratch)?;
        Ok((key, scratch[..length].to_vec()))
    };
    keys.into_iter().map(read).collect()
}
