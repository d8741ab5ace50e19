//! A container's files, through Docker's archive calls.

use async_trait::async_trait;
use bollard::models::ContainerInspectResponse;
use sandbox_driver_api::{ContainerId, Reader, Result};
use sandbox_driver_core::backend::{Backend, Files, Labels, Node, Place, Visibility};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::DockerBackend;
use crate::drafts::volume_mount;

pub(crate) struct DockerFiles {
    backend: DockerBackend,
    id: ContainerId,
    container: ContainerInspectResponse,
    /// A container with the same writable mounts, since Docker unpacks nothing in a read-only root.
    draft: OnceCell<ContainerId>,
}

impl DockerFiles {
    pub(crate) fn new(
        backend: DockerBackend,
        id: ContainerId,
        container: ContainerInspectResponse,
    ) -> Self {
        Self { backend, id, container, draft: OnceCell::new() }
    }

    fn is_read_only(&self) -> bool {
        self.container.host_config.as_ref().and_then(|host| host.readonly_rootfs) == Some(true)
    }

    async fn make_draft(&self) -> Result<ContainerId> {
        let mounts = self
            .container
            .mounts
            .iter()
            .flatten()
            .filter(|mount| mount.rw == Some(true))
            .filter_map(|mount| {
                let target = mount.destination.as_deref()?;
                Some(match mount.name.as_deref().filter(|name| !name.is_empty()) {
                    Some(name) => volume_mount(name, target, false),
                    None => {
                        json!({"Type": "bind", "Source": mount.source.as_ref()?, "Target": target})
                    }
                })
            });
        let labels = self.container.config.as_ref().and_then(|config| config.labels.clone());
        let labels: Labels = labels.into_iter().flatten().collect();
        let image = self.container.image.as_deref().unwrap_or_default();
        self.backend
            .create_draft(image, &labels, json!({"Mounts": mounts.collect::<Vec<_>>()}))
            .await
    }
}

#[async_trait]
impl Files for DockerFiles {
    fn visibility(&self) -> Visibility {
        Visibility::Volumes
    }

    fn is_running(&self) -> bool {
        self.container.state.as_ref().and_then(|state| state.running) == Some(true)
    }

    async fn stat(&self, at: &Place) -> Result<Option<Node>> {
        self.backend.api().stat(&self.id, &at.path).await
    }

    async fn unpack(&self, folder: &Place, archive: Reader) -> Result<()> {
        let container = match self.is_read_only() {
            true => self.draft.get_or_try_init(|| self.make_draft()).await?,
            false => &self.id,
        };
        self.backend.api().copy_in(container, &folder.path, archive).await
    }

    async fn pack(&self, at: &Place) -> Result<Reader> {
        self.backend.api().copy_out(&self.id, &at.path).await
    }

    /// In any other folder Docker refuses a relative link that leads out of it, takes the setuid bit
    /// from a file with two names, and may mistake a writable mount for a read-only one.
    fn unpacks_at_root(&self) -> bool {
        true
    }

    fn shapes_tmpfs(&self) -> bool {
        !self.is_read_only()
    }

    async fn close(&self) -> Result<()> {
        let Some(draft) = self.draft.get() else { return Ok(()) };
        self.backend.remove(draft).await
    }
}
