//! Open folders. A path below one cannot be led astray by a link that is swapped in meanwhile.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags, fchmod, mkdirat, openat};

/// The mode of a folder that an archive needs and does not list.
const IMPLIED_MODE: Mode = Mode::from_raw_mode(0o755);

/// Opens a folder, unless the last part of its path is a link.
pub(super) fn open(within: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(within, path, flags, Mode::empty())?)
}

/// A place that the caller has named, and the way to what is below it.
#[derive(Debug)]
pub(crate) struct Tree {
    /// What `top` is relative to, if not the working directory.
    base: Option<OwnedFd>,
    top: PathBuf,
    opened: Option<OwnedFd>,
    /// The folder that was last needed, since the next entry is most often in it too.
    last: Option<(PathBuf, OwnedFd)>,
}

impl Tree {
    pub(crate) fn new(base: Option<OwnedFd>, top: impl Into<PathBuf>) -> Self {
        Self { base, top: top.into(), opened: None, last: None }
    }

    pub(super) fn top(&self) -> &Path {
        &self.top
    }

    /// The folder that holds a path below the top, and the path's name in it. It goes through no
    /// link. An empty path is the top itself.
    pub(crate) fn place<'a>(
        &'a mut self,
        below: &'a Path,
    ) -> io::Result<(BorrowedFd<'a>, &'a Path)> {
        self.find(below, false)
    }

    /// The same, and makes the folders that are missing on the way.
    pub(super) fn make_place<'a>(
        &'a mut self,
        below: &'a Path,
    ) -> io::Result<(BorrowedFd<'a>, &'a Path)> {
        self.find(below, true)
    }

    fn find<'a>(
        &'a mut self,
        below: &'a Path,
        make: bool,
    ) -> io::Result<(BorrowedFd<'a>, &'a Path)> {
        let base = self.base.as_ref().map_or(CWD, AsFd::as_fd);
        let Some((parent, name)) = below.parent().zip(below.file_name()) else {
            return Ok((base, &self.top));
        };
        let top = match &self.opened {
            Some(top) => top,
            None => self.opened.insert(open(base, &self.top)?),
        };
        let (known, from) = match self.last.take().filter(|(last, _)| parent.starts_with(last)) {
            Some((last, folder)) => (last.iter().count(), folder),
            None => (0, top.try_clone()?),
        };
        let descend = |folder: OwnedFd, part: &OsStr| match open(&folder, part.as_ref()) {
            Err(error) if make && error.kind() == io::ErrorKind::NotFound => {
                mkdirat(&folder, part, IMPLIED_MODE)?;
                let made = open(&folder, part.as_ref())?;
                fchmod(&made, IMPLIED_MODE)?;
                Ok(made)
            }
            opened => opened,
        };
        let within = parent.iter().skip(known).try_fold(from, descend)?;
        let (_, within) = &*self.last.insert((parent.to_owned(), within));
        Ok((within.as_fd(), name.as_ref()))
    }
}
