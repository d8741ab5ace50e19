//! Copying a path out of a container, as one archive however many mounts it spans.

use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sandbox_driver_api::{Error, ErrorKind, Reader, Result};

use super::view::{Storage, View, not_found};
use crate::archive::{self, Entries, Entry, Kind};
use crate::backend::{Node, Visibility};

const MOUNT_POINT_MODE: u32 = 0o755;

pub(super) fn copy(mut view: View, given: &str, follow: bool) -> Result<Reader> {
    let given = Path::new(given);
    if view.files.visibility() == Visibility::Unknown && given.file_name().is_some() {
        view.require_reach(given)?;
        return view.call(view.files.pack(&view.place(given)));
    }
    let (path, node) = view.resolve(given, follow)?;
    view.require_reach(&path)?;
    let node = node.ok_or_else(|| not_found(given))?;
    let Some((name, _)) = given.file_name().zip(path.file_name()) else {
        return Err(Error::invalid("the root cannot be copied: name a path below it"));
    };
    let inner = (0..view.mounts.len()).filter(|n| view.mounts[*n].at.starts_with(&path));
    let inner: Vec<_> = inner.filter(|n| view.mounts[*n].at != path).collect();
    // The tmpfs of a container that does not run is empty, so nothing is lost with it.
    for mount in inner.iter().filter(|_| view.files.is_running()) {
        view.require_reach(&view.mounts[*mount].at)?;
    }
    let sees =
        |n: &usize| view.files.visibility() != Visibility::OneMount && view.runtime_reaches(*n);
    let apart = inner.iter().filter(|n| !sees(n) || hidden_above(&view, **n)).copied().collect();
    let mut joiner = Joiner { path, name: name.into(), apart, done: Vec::new(), view };
    let (path, is_folder) = (joiner.path.clone(), node == Node::Folder);
    let first = joiner.fetch(&path, is_folder)?;
    Ok(archive::produce(move |out| {
        joiner.pass(&path, first, out)?;
        drop(joiner);
        archive::write_end(out)
    }))
}

/// Whether a mount is inside one that the runtime does not reach.
fn hidden_above(view: &View, mount: usize) -> bool {
    (0..mount)
        .any(|n| view.mounts[mount].at.starts_with(&view.mounts[n].at) && !view.runtime_reaches(n))
}

struct Joiner {
    view: View,
    /// What is copied, and its name in the archive.
    path: PathBuf,
    name: PathBuf,
    /// The mounts that the runtime's archive of what is above them leaves out, or gets wrong.
    apart: Vec<usize>,
    /// Those of them that have been packed.
    done: Vec<usize>,
}

type Source = Option<Box<dyn Read + Send>>;

impl Joiner {
    /// The runtime's archive of a path. `None` for an empty folder that it does not have yet.
    fn fetch(&self, path: &Path, may_be_implied: bool) -> Result<Source> {
        let view = &self.view;
        if !view.reaches(view.mount_of(path)) {
            return Ok(None);
        }
        match view.call(view.files_at(path).pack(&view.place(path))) {
            Err(error) if error.kind() == ErrorKind::PathNotFound && may_be_implied => {
                let leads_to_mount =
                    self.apart.iter().any(|n| view.mounts[*n].at.starts_with(path));
                if leads_to_mount { Ok(None) } else { Err(error) }
            }
            packed => Ok(Some(Box::new(archive::blocking(packed?, &view.runtime)))),
        }
    }

    fn name_of(&self, path: &Path) -> PathBuf {
        self.name.iter().chain(path.strip_prefix(&self.path).unwrap_or(path)).collect()
    }

    /// Whether a mount below `top` hides this path from the archive of `top`.
    fn is_hidden(&self, top: &Path, path: &Path) -> bool {
        let mut mounts = self.apart.iter().map(|n| &self.view.mounts[*n].at);
        mounts.any(|at| at != top && at.starts_with(top) && path.starts_with(at))
    }

    /// Passes on the archive of `top`, and then what it lacks.
    fn pass(&mut self, top: &Path, source: Source, out: &mut dyn Write) -> io::Result<()> {
        // Files whose first name is hidden, so that the archive has them only as hard links.
        let mut unlinked = Vec::new();
        let Some(source) = source else {
            let mode = match self.view.mounts[self.view.mount_of(top)].storage {
                Storage::Memory(Some(mode)) => mode,
                _ => MOUNT_POINT_MODE,
            };
            Entry::new(self.name_of(top), Kind::Folder, mode).write(io::empty(), out)?;
            return self.add_mounts(top, |_| true, out);
        };
        let (mut entries, mut is_empty) = (Entries::new(source), true);
        let inside = |name: &Path| top.iter().chain(name.iter().skip(1)).collect::<PathBuf>();
        while let Some(mut entry) = entries.next_entry()? {
            let path = inside(&entry.name);
            is_empty = false;
            if self.is_hidden(top, &path) {
                continue;
            }
            if let Kind::HardLink(first) = &mut entry.kind {
                if self.is_hidden(top, &inside(first)) {
                    unlinked.push(path);
                    continue;
                }
                *first = self.name_of(&inside(first));
            }
            entry.name = self.name_of(&path);
            entry.keep_portable_xattrs();
            entry.write(&mut entries, out)?;
            // A mount belongs right after its folder. Docker serves only one archive at a time.
            if entry.kind == Kind::Folder && self.view.files.visibility() == Visibility::OneMount {
                self.add_mounts(top, |at| at.parent() == Some(&path), out)?;
            }
        }
        drop(entries);
        if is_empty {
            return Err(io::Error::other(format!("the runtime gave nothing for {top:?}")));
        }
        for path in unlinked {
            let source = self.fetch(&path, false).map_err(io::Error::other)?;
            self.pass(&path, source, out)?;
        }
        self.add_mounts(top, |_| true, out)
    }

    /// Packs those mounts below `top` that are `due`, and have not been packed.
    fn add_mounts(
        &mut self,
        top: &Path,
        due: impl Fn(&Path) -> bool,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        for mount in self.apart.clone() {
            let at = self.view.mounts[mount].at.clone();
            if at != top && at.starts_with(top) && due(&at) && !self.done.contains(&mount) {
                self.done.push(mount);
                let source = self.fetch(&at, false).map_err(io::Error::other)?;
                self.pass(&at, source, out)?;
            }
        }
        Ok(())
    }
}
