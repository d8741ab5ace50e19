//! Unpacking an archive that cannot be trusted.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;
use sandbox_driver_api::Error;

use super::entry::{Entry, Kind};
use super::folder::{self, Tree};
use super::pipe::CHUNK_BYTES;
use super::read::Entries;

/// How many folders may wait for their mode and time before the finished ones get them.
const WAITING_FOLDERS: usize = 20_000;

/// Where an archive is unpacked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    /// In a container's files, with all that it says. The tree's top is the folder to fill.
    Container,
    /// Among the caller's own files, which get no owner, device or privilege from it. The archive
    /// is of one path, which becomes the tree's top.
    Host,
}

pub(crate) fn unpack(archive: impl Read, tree: Tree, side: Side) -> io::Result<()> {
    let mut entries = Entries::new(archive);
    let mut unpacker = Unpacker { tree, side, folders: Vec::new(), chunk: Vec::new() };
    while let Some(entry) = entries.next_entry()? {
        let name = entry.name.clone();
        unpacker.add(entry, &mut entries).map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::LOOP | Errno::NOTDIR | Errno::ISDIR) => super::clash(&name),
            _ if error.get_ref().is_some_and(|inner| inner.is::<Error>()) => error,
            _ => io::Error::new(error.kind(), format!("{name:?}: {error}")),
        })?;
        if unpacker.folders.len() > WAITING_FOLDERS {
            unpacker.finish_folders(Some(&name))?;
        }
    }
    unpacker.finish_folders(None)
}

struct Unpacker {
    tree: Tree,
    side: Side,
    /// A folder gets its mode and time only once it is full.
    folders: Vec<(PathBuf, Mode, Timestamps)>,
    chunk: Vec<u8>,
}

impl Unpacker {
    fn below(&self, name: &Path) -> PathBuf {
        name.iter().skip(usize::from(self.side == Side::Host)).collect()
    }

    fn add(&mut self, mut entry: Entry, content: impl Read) -> io::Result<()> {
        let (path, side) = (self.below(&entry.name), self.side);
        if side == Side::Host {
            entry.mode &= if entry.kind == Kind::Folder { 0o3777 } else { 0o777 };
            entry.xattrs.retain(|(key, _)| key.starts_with("user."));
        }
        let mode = Mode::from_raw_mode(entry.mode as _);
        let at = Timespec { tv_sec: entry.modified, tv_nsec: 0 };
        let times = Timestamps { last_access: at, last_modification: at };
        let owner = (side == Side::Container).then_some(entry.owner);

        if let Kind::HardLink(first) = &entry.kind {
            let first = self.below(first);
            let (holder, first_name) = self.tree.place(&first)?;
            let (holder, first_name) = (holder.try_clone_to_owned()?, first_name.to_owned());
            let (within, name) = self.tree.make_place(&path)?;
            if first != path {
                vacate(within, name)?;
                fs::linkat(holder, first_name, within, name, AtFlags::empty())?;
            }
            return Ok(());
        }
        let (within, name) = self.tree.make_place(&path)?;
        match &entry.kind {
            Kind::Folder => {
                let existed = match fs::mkdirat(within, name, Mode::RWXU) {
                    Err(Errno::EXIST) => true,
                    made => made.map(|()| false)?,
                };
                let folder = File::from(folder::open(within, name)?);
                // The folder that the caller copies into stays as the caller has it.
                if !(existed && side == Side::Host && path.as_os_str().is_empty()) {
                    // Somebody else's folder may be filled, and not changed.
                    match describe(&folder, owner, mode | Mode::RWXU, &entry.xattrs) {
                        Err(Errno::PERM) if existed && side == Side::Host => {}
                        described => described.map(|()| self.folders.push((path, mode, times)))?,
                    }
                }
                return Ok(());
            }
            Kind::File(size) => {
                vacate(within, name)?;
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(fs::openat(within, name, flags, Mode::RUSR | Mode::WUSR)?);
                if let Err(error) = fill(&file, content, *size, &mut self.chunk) {
                    return vacate(within, name).and(Err(error));
                }
                describe(&file, owner, mode, &entry.xattrs)?;
                return Ok(fs::futimens(&file, &times)?);
            }
            Kind::Symlink(target) => {
                vacate(within, name)?;
                fs::symlinkat(target, within, name)?;
            }
            Kind::Device(..) if side == Side::Host => return Ok(()),
            special => {
                vacate(within, name)?;
                make_node(within, name, special)?;
            }
        }
        if let Some((user, group)) = owner.map(ids) {
            fs::chownat(within, name, user, group, AtFlags::SYMLINK_NOFOLLOW)?;
        }
        if !matches!(entry.kind, Kind::Symlink(_)) {
            set_node_mode(within, name, mode)?;
        }
        Ok(fs::utimensat(within, name, &times, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    /// Finishes every folder but those that hold the entry of this name.
    fn finish_folders(&mut self, current: Option<&Path>) -> io::Result<()> {
        let current = current.map(|name| self.below(name));
        let is_done = |(path, ..): &mut (PathBuf, _, _)| {
            current.as_ref().is_none_or(|current| !current.starts_with(path))
        };
        let done: Vec<_> = self.folders.extract_if(.., is_done).collect();
        done.iter().rev().try_for_each(|(path, mode, times)| {
            let (within, name) = self.tree.place(path)?;
            let folder = folder::open(within, name)?;
            fs::fchmod(&folder, *mode)?;
            Ok(fs::futimens(&folder, times)?)
        })
    }
}

/// Writes a new file's content, and leaves a hole for each chunk of zeros.
fn fill(file: &File, mut content: impl Read, size: u64, chunk: &mut Vec<u8>) -> io::Result<()> {
    static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];
    for offset in (0..size).step_by(CHUNK_BYTES) {
        chunk.resize((size - offset).min(CHUNK_BYTES as u64) as usize, 0);
        content.read_exact(chunk)?;
        if chunk[..] != ZEROS || offset + CHUNK_BYTES as u64 == size {
            file.write_all_at(chunk, offset)?;
        }
    }
    Ok(())
}

/// The order matters: a new owner clears the setuid bit and the capabilities.
fn describe(
    file: &File,
    owner: Option<(u32, u32)>,
    mode: Mode,
    xattrs: &[(String, Vec<u8>)],
) -> rustix::io::Result<()> {
    if let Some((user, group)) = owner.map(ids) {
        fs::fchown(file, user, group)?;
    }
    for (key, value) in xattrs {
        match fs::fsetxattr(file, key, value, XattrFlags::empty()) {
            Err(Errno::NOTSUP) => {}
            set => set?,
        }
    }
    fs::fchmod(file, mode)
}

/// The largest number stands for no change.
fn ids((user, group): (u32, u32)) -> (Option<Uid>, Option<Gid>) {
    (
        (user < u32::MAX).then(|| Uid::from_raw(user)),
        (group < u32::MAX).then(|| Gid::from_raw(group)),
    )
}

#[cfg(target_os = "linux")]
fn make_node(within: BorrowedFd<'_>, name: &Path, kind: &Kind) -> io::Result<()> {
    let (file_type, number) = match *kind {
        Kind::Device(true, major, minor) => (FileType::BlockDevice, fs::makedev(major, minor)),
        Kind::Device(_, major, minor) => (FileType::CharacterDevice, fs::makedev(major, minor)),
        _ => (FileType::Fifo, 0),
    };
    Ok(fs::mknodat(within, name, file_type, Mode::empty(), number)?)
}

#[cfg(not(target_os = "linux"))]
fn make_node(_: BorrowedFd<'_>, _: &Path, _: &Kind) -> io::Result<()> {
    Err(io::Error::other("a FIFO can be copied only on Linux"))
}

/// A change by name would follow a link that was swapped in, and opening a device may act on it.
fn set_node_mode(within: BorrowedFd<'_>, name: &Path, mode: Mode) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    let flags = OFlags::PATH;
    #[cfg(not(target_os = "linux"))]
    let flags = OFlags::NONBLOCK;
    let node = fs::openat(within, name, flags | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    match FileType::from_raw_mode(fs::fstat(&node)?.st_mode) {
        FileType::Symlink => Err(Errno::LOOP.into()),
        _ => Ok(fs::chmod(format!("/dev/fd/{}", node.as_raw_fd()), mode)?),
    }
}

/// Removes the file or link that is in the way, so that nothing is written through it.
fn vacate(within: BorrowedFd<'_>, name: &Path) -> io::Result<()> {
    match fs::unlinkat(within, name, AtFlags::empty()) {
        Err(Errno::NOENT) => Ok(()),
        removed => Ok(removed?),
    }
}
