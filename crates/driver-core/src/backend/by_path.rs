//! [`Files`] on top of a backend's calls that take a path.

use std::sync::Arc;

use async_trait::async_trait;
use sandbox_driver_api::{ContainerId, ErrorKind, Reader, Result};

use super::{Backend, Files, Node, Place, Visibility};

/// The files of a backend that has only the calls of release 0.1, which follow links themselves.
pub(crate) struct ByPath {
    pub backend: Arc<dyn Backend>,
    pub container: ContainerId,
    pub is_running: bool,
}

#[async_trait]
impl Files for ByPath {
    fn visibility(&self) -> Visibility {
        Visibility::Unknown
    }

    fn is_running(&self) -> bool {
        self.is_running
    }

    async fn stat(&self, at: &Place) -> Result<Option<Node>> {
        let path = at.path.to_string_lossy();
        let found = match self.backend.is_folder(&self.container, &path).await {
            Ok(true) => Ok(Node::Folder),
            Ok(false) => match self.pack(at).await {
                Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(None),
                packed => packed.map(|_| Node::Other),
            },
            Err(error) => Err(error),
        };
        match found {
            Err(error) if error.kind() == ErrorKind::PathNotFound => Ok(None),
            found => found.map(Some),
        }
    }

    async fn unpack(&self, folder: &Place, archive: Reader) -> Result<()> {
        self.backend.copy_in(&self.container, &folder.path.to_string_lossy(), archive).await
    }

    async fn pack(&self, at: &Place) -> Result<Reader> {
        self.backend.copy_out(&self.container, &at.path.to_string_lossy()).await
    }

    fn shapes_tmpfs(&self) -> bool {
        false
    }
}
