//! The way to a container's files. What a copy means is the driver's concern: it follows the links,
//! knows the mounts, and checks the archives.

use std::path::PathBuf;

use async_trait::async_trait;
use sandbox_driver_api::{Reader, Result};

/// The files that every runtime mounts in a container.
pub(crate) const NAME_FILES: [&str; 3] = ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"];

/// The files of one container, open for one copy.
#[async_trait]
pub trait Files: Send + Sync + 'static {
    /// Which mounts the other calls see.
    fn visibility(&self) -> Visibility;

    /// Another name for [`visibility`](Self::visibility).
    #[deprecated(note = "use `visibility`")]
    fn sight(&self) -> Visibility {
        self.visibility()
    }

    /// Whether the container has a live task.
    fn is_running(&self) -> bool;

    /// What is at a place, without following a link there. `None` if nothing is.
    async fn stat(&self, at: &Place) -> Result<Option<Node>>;

    /// Unpacks a tar archive in a folder, with its owners, modes, times and attributes. Its
    /// entries stay within that folder's mount. It must fail where a folder meets a file or a link.
    async fn unpack(&self, folder: &Place, archive: Reader) -> Result<()>;

    /// Packs what is at a place under one top name, a link as a link. Fails with `PathNotFound`.
    async fn pack(&self, at: &Place) -> Result<Reader>;

    /// Whether every archive is to be unpacked in `/`, whichever mounts its entries go to.
    fn unpacks_at_root(&self) -> bool {
        false
    }

    /// Whether a folder that is unpacked beneath a tmpfs would give the tmpfs its mode.
    fn shapes_tmpfs(&self) -> bool {
        true
    }

    /// Removes whatever was made for the copy.
    async fn close(&self) -> Result<()> {
        Ok(())
    }
}

/// Which of a container's mounts its [`Files`] see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Visibility {
    /// Only the one that a [`Place`] is in, and never a tmpfs.
    OneMount,
    /// Every volume and bind mount. In place of a tmpfs they see the folder beneath it.
    Volumes,
    /// All that the task sees.
    Everything,
    /// The backend does not say. A copy out is left to it, and only a spec's tmpfs is refused.
    Unknown,
}

/// Another name for [`Visibility`].
#[deprecated(note = "use `Visibility`")]
pub type Sight = Visibility;

/// A path in a container that leads through no link.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Place {
    /// The absolute path.
    pub path: PathBuf,
    /// If it is in a volume or bind mount: that mount's target as the spec has it, and the rest.
    pub mount: Option<(String, PathBuf)>,
}

/// What is at a [`Place`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Node {
    /// A folder.
    Folder,
    /// A link, with its text or the absolute path that it leads to.
    Link(PathBuf),
    /// Anything else.
    Other,
}
