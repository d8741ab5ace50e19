//! Open folders. A path below one cannot be led astray by a link that is swapped in meanwhile.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Mode, OFlags, openat};

/// Opens a folder, unless the last part of its path is a link.
pub(super) fn open(within: impl AsFd, path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(openat(within, path, flags, Mode::empty())?)
}

/// A place that the caller has named, and the way to what is below it.
pub(super) struct Tree<'a> {
    top: &'a Path,
    opened: Option<OwnedFd>,
}

/// A name, and the folder that it is relative to.
pub(super) struct Place<'a> {
    within: Option<OwnedFd>,
    pub name: &'a Path,
}

impl<'a> Tree<'a> {
    pub(super) fn new(top: &'a Path) -> Self {
        Self { top, opened: None }
    }

    /// Finds a path below the top, or the top itself if it is empty, through no link.
    pub(super) fn place<'b>(&mut self, below: &'b Path) -> io::Result<Place<'b>>
    where
        'a: 'b,
    {
        let Some((parent, name)) = below.parent().zip(below.file_name()) else {
            return Ok(Place { within: None, name: self.top });
        };
        let top = match &self.opened {
            Some(top) => top,
            None => self.opened.insert(open(rustix::fs::CWD, self.top)?),
        };
        let descend = |folder, part: &OsStr| open(folder, part.as_ref());
        let within = parent.iter().try_fold(top.try_clone()?, descend)?;
        Ok(Place { within: Some(within), name: name.as_ref() })
    }
}

impl Place<'_> {
    pub(super) fn within(&self) -> std::os::fd::BorrowedFd<'_> {
        self.within.as_ref().map_or(rustix::fs::CWD, AsFd::as_fd)
    }
}
