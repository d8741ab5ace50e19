//! A container's files through an open folder of this host.
//!
//! The kernel resolves each path with that folder as its root, and refuses every link. So a
//! workload that swaps a link in meanwhile gets the copy an error, and never leads it outside.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use sandbox_driver_api::{ContainerId, Error, Reader, Result};

use super::{Files, Node, Place, Visibility, path_not_found};
use crate::archive::{self, Owners, Side, Tree};

/// [`Files`] that this process reads and writes itself. It must be root.
#[derive(Clone, Debug)]
pub struct LocalFiles {
    root: Arc<OwnedFd>,
    /// The source of each mount by its target, unless the root has them all beneath it.
    sources: Option<Arc<BTreeMap<PathBuf, PathBuf>>>,
}

impl LocalFiles {
    /// The files as a live task sees them, from its open root.
    pub fn of_task(root: OwnedFd) -> Self {
        Self { root: root.into(), sources: None }
    }

    /// A root file system with nothing mounted in it, and the sources of its mounts by target.
    pub fn at_rest(root: OwnedFd, sources: BTreeMap<PathBuf, PathBuf>) -> Self {
        Self { root: root.into(), sources: Some(sources.into()) }
    }

    /// The root of a process, once that is shown to be this container's.
    pub fn root_of(pid: u32, container: &ContainerId) -> io::Result<OwnedFd> {
        let process = File::open(format!("/proc/{pid}"))?;
        let open =
            |name| fs::openat(&process, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        if !io::read_to_string(File::from(open("cgroup")?))?.contains(container.as_str()) {
            return Err(io::Error::other("its task is not among this host's processes"));
        }
        Ok(open("root")?)
    }

    /// Fills an empty folder of the host with all that is in a folder of the container.
    pub async fn export(&self, folder: &Path, to: PathBuf) -> Result<()> {
        let from = open_folder(&self.root, folder, ResolveFlags::NO_MAGICLINKS);
        let tree = Tree::new(Some(from.map_err(|error| failed(folder, error.into()))?), ".");
        let (Some(home), Some(name)) = (to.parent(), to.file_name().map(PathBuf::from)) else {
            return Err(Error::invalid(format!("{to:?} names no folder")));
        };
        let archive =
            archive::produce(move |out| archive::pack_tree(tree, &name, Owners::Kept, out));
        unpack(Tree::new(None, home), to.clone(), archive).await
    }

    fn tree(&self, at: &Place) -> io::Result<Tree> {
        let (top, below) = match (&self.sources, &at.mount) {
            (Some(sources), Some((target, below))) => {
                let source = sources.get(Path::new(target));
                let source = source.ok_or_else(|| io::Error::other("its mount is not known"))?;
                if below.as_os_str().is_empty() {
                    return Ok(Tree::new(None, source));
                }
                let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
                (fs::open(source, flags, Mode::empty())?, below)
            }
            _ => (self.root.try_clone()?, &at.path),
        };
        let Some((parent, name)) = below.parent().zip(below.file_name()) else {
            return Ok(Tree::new(Some(top), "."));
        };
        let parent = open_folder(&top, &Path::new(".").join(parent), ResolveFlags::NO_SYMLINKS)?;
        Ok(Tree::new(Some(parent), name))
    }

    fn node(&self, at: &Place) -> io::Result<Node> {
        let mut tree = self.tree(at)?;
        let (within, name) = tree.place(Path::new(""))?;
        let found = fs::statat(within, name, AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory => Node::Folder,
            FileType::Symlink => {
                let target = fs::readlinkat(within, name, Vec::new())?;
                Node::Link(OsStr::from_bytes(target.as_bytes()).into())
            }
            _ => Node::Other,
        })
    }
}

fn failed(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
            path_not_found(&path.to_string_lossy())
        }
        _ => Error::runtime(format!("cannot use the container's {path:?}: {error}")),
    }
}

async fn unpack(tree: Tree, folder: PathBuf, archive: Reader) -> Result<()> {
    let refused = move |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData => Error::invalid(format!("cannot copy: {error}")),
        _ => Error::runtime(format!("cannot copy to {folder:?}: {error}")),
    };
    archive::consume(archive, |archive| {
        archive::unpack(archive, tree, Side::Container).map_err(refused)
    })
    .await
}

#[async_trait]
impl Files for LocalFiles {
    fn visibility(&self) -> Visibility {
        if self.is_running() { Visibility::Everything } else { Visibility::OneMount }
    }

    fn is_running(&self) -> bool {
        self.sources.is_none()
    }

    async fn stat(&self, at: &Place) -> Result<Option<Node>> {
        match self.node(at).map_err(|error| failed(&at.path, error)) {
            Err(error) if error.kind() == sandbox_driver_api::ErrorKind::PathNotFound => Ok(None),
            found => found.map(Some),
        }
    }

    async fn unpack(&self, folder: &Place, archive: Reader) -> Result<()> {
        let tree = self.tree(folder).map_err(|error| failed(&folder.path, error))?;
        unpack(tree, folder.path.clone(), archive).await
    }

    async fn pack(&self, at: &Place) -> Result<Reader> {
        let tree = self.node(at).and_then(|_| self.tree(at));
        let tree = tree.map_err(|error| failed(&at.path, error))?;
        Ok(archive::produce(|out| archive::pack_tree(tree, "top".as_ref(), Owners::Kept, out)))
    }
}

/// Opens a folder as if `root` were `/`. The kernel gives up on a `..`, as in a link to `../run`, if
/// anything on the host is mounted or renamed meanwhile, and leaves it to the caller to ask again.
fn open_folder(root: &OwnedFd, path: &Path, links: ResolveFlags) -> rustix::io::Result<OwnedFd> {
    const WALKS: usize = 1024;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let walk = |_| fs::openat2(root, path, flags, Mode::empty(), links | ResolveFlags::IN_ROOT);
    let mut walks = (0..WALKS).map(walk);
    walks.find(|opened| !matches!(opened, Err(Errno::AGAIN))).unwrap_or(Err(Errno::AGAIN))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_that_goes_up_is_followed_while_the_host_renames() {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        ["var", "run", "a"].into_iter().for_each(|name| std::fs::create_dir(at(name)).unwrap());
        std::os::unix::fs::symlink("../run", at("var/run")).unwrap();
        let root = OwnedFd::from(std::fs::File::open(top.path()).unwrap());
        std::thread::scope(|scope| {
            let renames = scope.spawn(|| {
                for [from, to] in [["a", "b"], ["b", "a"]].repeat(2000) {
                    std::fs::rename(at(from), at(to)).unwrap();
                }
            });
            while !renames.is_finished() {
                open_folder(&root, Path::new("/var/run"), ResolveFlags::NO_MAGICLINKS).unwrap();
            }
        });
    }
}
