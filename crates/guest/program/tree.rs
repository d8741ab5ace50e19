//! Whole trees of files, for a copy: each entry as a record, and a file's content after it.
//!
//! The driver has checked what is unpacked, and names no path that leads through a link. A
//! workload that swaps one in meanwhile gains nothing that the guest's user does not have.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{
    DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink,
};
use std::path::{Path, PathBuf};

use crate::protocol::{
    Blob, CHUNK_BYTES, Entry, Failure, Kind, Subject, errno, read_record, write_record,
};
use crate::sys;

/// Names the path that an error is about.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T, Failure>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T, Failure> {
        self.map_err(|error| Failure::of(Subject::Path, &error, path.as_os_str().as_bytes()))
    }
}

pub(crate) fn os_error(number: i32) -> io::Error {
    io::Error::from_raw_os_error(number)
}

/// Copies with plain reads and writes. `io::copy` would splice, and a page in a pipe still changes
/// with its file.
pub(crate) fn pump(from: &mut dyn Read, to: &mut dyn Write) -> io::Result<u64> {
    let (mut chunk, mut total) = (vec![0; CHUNK_BYTES], 0);
    while let count @ 1.. = from.read(&mut chunk)? {
        to.write_all(&chunk[..count])?;
        total += count as u64;
    }
    Ok(total)
}

/// Opens a file to read, and nothing that could block or never end.
pub(crate) fn open_regular(path: &Path) -> io::Result<(File, Metadata)> {
    let check = |found: Metadata| match found.is_file() {
        true => Ok(found),
        false => Err(os_error(if found.is_dir() { errno::EISDIR } else { errno::ENODEV })),
    };
    check(fs::metadata(path)?)?;
    let file =
        File::options().read(true).custom_flags(sys::O_NONBLOCK | sys::O_NOCTTY).open(path)?;
    let found = check(file.metadata()?)?;
    Ok((file, found))
}

pub(crate) fn describe(path: &Path, name: Blob, found: &Metadata) -> io::Result<Entry> {
    let (what, device) = (found.file_type(), found.rdev());
    let kind = match what {
        _ if what.is_file() => Kind::File,
        _ if what.is_dir() => Kind::Folder,
        _ if what.is_symlink() => Kind::Symlink { target: blob(fs::read_link(path)?) },
        _ if what.is_fifo() => Kind::Fifo,
        _ if what.is_socket() => Kind::Socket,
        _ => Kind::Device {
            is_block: what.is_block_device(),
            major: (device >> 8 & 0xfff | device >> 32 & 0xffff_f000) as u32,
            minor: (device & 0xff | device >> 12 & 0xffff_ff00) as u32,
        },
    };
    Ok(Entry {
        name,
        kind,
        size: found.len(),
        mode: found.mode() & 0o7777,
        owner: (found.uid(), found.gid()),
        modified: (found.mtime(), found.mtime_nsec() as u32),
        xattrs: Vec::new(),
    })
}

fn blob(path: PathBuf) -> Blob {
    Blob(path.into_os_string().into_vec())
}

pub(crate) fn pack(top: &Path, output: &mut impl Write) -> Result<(), Failure> {
    let mut first_names = BTreeMap::new();
    let mut left = vec![(top.to_owned(), PathBuf::from(top.file_name().unwrap_or_default()))];
    while let Some((path, name)) = left.pop() {
        let found = match fs::symlink_metadata(&path) {
            // It has been removed meanwhile.
            Err(error) if error.kind() == ErrorKind::NotFound && path != top => continue,
            found => found.at(&path)?,
        };
        let mut entry = describe(&path, blob(name.clone()), &found).at(&path)?;
        if !found.is_dir() && found.nlink() > 1 {
            let first = first_names.entry((found.dev(), found.ino())).or_insert(entry.name.clone());
            if *first != entry.name {
                entry.kind = Kind::HardLink { first: first.clone() };
            }
        }
        let xattrs = sys::xattrs(&path).at(&path)?;
        entry.xattrs = xattrs.into_iter().map(|(key, value)| (key, Blob(value))).collect();
        let content =
            (entry.kind == Kind::File).then(|| open_regular(&path)).transpose().at(&path)?;
        write_record(&entry, output).at(&path)?;
        if let Some((file, _)) = content
            && pump(&mut file.take(entry.size), output).at(&path)? < entry.size
        {
            return Err(ErrorKind::UnexpectedEof.into()).at(&path);
        }
        if found.is_dir() {
            let names = fs::read_dir(&path).at(&path)?.map(|entry| Ok(entry?.file_name()));
            let mut names = names.collect::<io::Result<Vec<_>>>().at(&path)?;
            names.sort();
            left.extend(names.iter().rev().map(|inner| (path.join(inner), name.join(inner))));
        }
    }
    Ok(())
}

pub(crate) fn unpack(top: &Path, owners: bool, input: &mut impl Read) -> Result<(), Failure> {
    // A folder gets its owner, mode and time only once it is full.
    let mut folders = Vec::new();
    while let Some(entry) = read_record::<Entry>(input).at(top)? {
        let path = below(top, &entry.name);
        if entry.kind == Kind::Folder {
            folders.push((make_folder(&path).at(&path)?, path, entry));
        } else {
            make(top, &path, &entry, owners, input).at(&path)?;
        }
    }
    folders.iter().rev().try_for_each(|(is_new, path, entry)| match finish(path, entry, owners) {
        // Somebody else's folder may be filled, and not changed.
        Err(error) if !is_new && error.kind() == ErrorKind::PermissionDenied => Ok(()),
        finished => finished.at(path),
    })
}

fn below(top: &Path, name: &Blob) -> PathBuf {
    top.iter().chain(Path::new(OsStr::from_bytes(&name.0))).collect()
}

/// Returns whether it is new.
fn make_folder(path: &Path) -> io::Result<bool> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    match DirBuilder::new().mode(0o700).create(path) {
        Ok(()) => Ok(true),
        Err(error) => match fs::symlink_metadata(path).map(|found| found.is_dir()) {
            Ok(true) => Ok(false),
            Ok(false) => Err(os_error(errno::ENOTDIR)),
            Err(_) => Err(error),
        },
    }
}

fn make(
    top: &Path,
    path: &Path,
    entry: &Entry,
    owners: bool,
    input: &mut impl Read,
) -> io::Result<()> {
    if matches!(&entry.kind, Kind::HardLink { first } if below(top, first) == path) {
        return Ok(());
    }
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    // Nothing is written through what is there.
    match fs::symlink_metadata(path) {
        Ok(old) if old.is_dir() => return Err(os_error(errno::EISDIR)),
        Ok(old) => {
            // The removal would ask only the folder.
            if old.is_file() && old.uid() != sys::geteuid() {
                sys::check_access(path, sys::WRITE)?;
            }
            fs::remove_file(path)?;
        }
        Err(_) => {}
    }
    match &entry.kind {
        Kind::HardLink { first } => return fs::hard_link(below(top, first), path),
        Kind::Symlink { target } => symlink(OsStr::from_bytes(&target.0), path)?,
        Kind::Fifo => sys::make_fifo(path)?,
        Kind::File => {
            let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
            let whole = |count| (count == entry.size).then_some(()).ok_or(ErrorKind::UnexpectedEof);
            let filled = pump(&mut input.take(entry.size), &mut file).and_then(|n| Ok(whole(n)?));
            filled.inspect_err(|_| drop(fs::remove_file(path)))?;
        }
        _ => return Err(os_error(errno::ENODEV)),
    }
    finish(path, entry, owners)
}

/// The order matters: a new owner clears the setuid bit and the capabilities.
fn finish(path: &Path, entry: &Entry, owners: bool) -> io::Result<()> {
    if owners {
        lchown(path, Some(entry.owner.0), Some(entry.owner.1))?;
    }
    if matches!(entry.kind, Kind::File | Kind::Folder) {
        // A privilege comes only with the owners.
        for (key, value) in
            entry.xattrs.iter().filter(|(key, _)| owners || key.starts_with("user."))
        {
            match sys::set_xattr(&File::open(path)?, key, &value.0) {
                Err(error) if error.raw_os_error() == Some(errno::ENOTSUP) => {}
                set => set?,
            }
        }
    }
    if !matches!(entry.kind, Kind::Symlink { .. }) {
        let kept = if owners || entry.kind == Kind::Folder { 0o7777 } else { 0o777 };
        fs::set_permissions(path, Permissions::from_mode(entry.mode & kept))?;
    }
    sys::set_times(path, entry.modified)
}
