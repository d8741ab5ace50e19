//! Making an image of a container: its own image's layers, and one with its changes.

use std::io;

use containerd_client::services::v1::snapshots::{StatSnapshotRequest, ViewSnapshotRequest};
use containerd_client::services::v1::{Container, DiffRequest};
use containerd_client::types::Descriptor;
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::image_not_found;
use sandbox_driver_core::backend::snapshot::{SnapshotConfig, image_config};

use super::content::{self, digest};
use super::stored::{CONFIG, Image, LAYER, descriptor, publish};
use crate::ContainerdBackend;
use crate::client::Client;

impl ContainerdBackend {
    pub(crate) async fn snapshot_image(
        &self,
        id: &ContainerId,
        config: &SnapshotConfig,
    ) -> Result<()> {
        let container = self.existing(id).await?;
        let base = self.image_with_id(&config.base, &container.image).await?;
        let base = base.ok_or_else(|| image_not_found(&config.base))?;
        // The changes as they are have the spec's files, and go with the lease.
        let leased = self.client.leased().await?;
        let made = self.snapshot_under(&leased, &container, base, config).await;
        leased.unlease().await;
        made
    }

    async fn snapshot_under(
        &self,
        client: &Client,
        container: &Container,
        base: Image,
        config: &SnapshotConfig,
    ) -> Result<()> {
        let changes = self.changes(client, container).await?;
        let clean = config.clean(content::read(client, &changes.digest).await?).await?;
        let layer = descriptor(LAYER.to_owned(), clean.digest, clean.size);
        content::write(client, &layer, Default::default(), tokio::fs::File::from_std(clean.file))
            .await?;

        let mut layers = base.layer_descriptors();
        let file = image_config(
            &base.config_file(client).await?,
            layers.len(),
            std::slice::from_ref(&layer.digest),
        );
        let file = file.to_string().into_bytes();
        let described = descriptor(CONFIG.to_owned(), digest(&file), file.len() as u64);
        content::write(client, &described, Default::default(), io::Cursor::new(file)).await?;
        layers.push(layer);
        publish(client, &container.snapshotter, (&described, &layers), &[config.image.to_string()])
            .await
    }

    /// Has containerd store the difference between a container's files and its image's.
    async fn changes(&self, client: &Client, container: &Container) -> Result<Descriptor> {
        let (snapshotter, key) = (container.snapshotter.clone(), container.snapshot_key.clone());
        let request = client.request(StatSnapshotRequest { snapshotter: snapshotter.clone(), key });
        let parent = client
            .answer(client.api.snapshots().stat(request).await)?
            .info
            .unwrap_or_default()
            .parent;
        let key = format!("compare-{}", uuid::Uuid::new_v4().simple());
        let request =
            client.request(ViewSnapshotRequest { snapshotter, key, parent, ..Default::default() });
        let left = client.answer(client.api.snapshots().view(request).await)?.mounts;
        let right = self.rootfs(container).await?.into_iter().map(read_only).collect();

        let frozen = self.freeze(&ContainerId::new(&container.id)).await?;
        let request =
            DiffRequest { left, right, media_type: LAYER.to_owned(), ..Default::default() };
        let compared = client.answer(client.api.diff().diff(client.request(request)).await);
        frozen.thaw().await;
        compared?.diff.ok_or_else(|| Error::runtime("containerd's reply has no layer"))
    }
}

/// The same files with no upper folder. A second mount that has the live task's would clear its work folder.
fn read_only(mut mount: containerd_client::types::Mount) -> containerd_client::types::Mount {
    let upper =
        mount.options.iter().find_map(|option| option.strip_prefix("upperdir=")).map(String::from);
    if let Some(upper) = upper {
        mount.options.retain(|option| {
            !option.starts_with("upperdir=")
                && !option.starts_with("workdir=")
                && option != "volatile"
        });
        for option in &mut mount.options {
            *option = option.replacen("lowerdir=", &format!("lowerdir={upper}:"), 1);
        }
    }
    mount
}
