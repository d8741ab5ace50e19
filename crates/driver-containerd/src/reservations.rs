//! A lease for each container of a sandbox.
//!
//! It keeps the snapshot from the garbage collector until the container refers to it, and says
//! whose that snapshot is if the caller is killed before. It also keeps the image, which containerd
//! collects as soon as its tag moves, so that a lost container can be made again from the same one.

use containerd_client::services::v1::snapshots::RemoveSnapshotRequest;
use containerd_client::services::v1::{
    AddResourceRequest, DeleteRequest, Lease, ListRequest, Resource,
};
use containerd_client::tonic::Code;
use sandbox_driver_api::{ContainerId, Result};
use sandbox_driver_core::backend::{ContainerConfig, Label, Reservation, image_not_found};

use crate::ContainerdBackend;
use crate::client::Client;
use crate::image::Image;

/// Comes before the container's id in a lease's.
const PREFIX: &str = "sandbox-";
const IMAGE_ID: &str = "sandbox-driver.containerd.image";
const MANIFEST: &str = "sandbox-driver.containerd.manifest";

impl ContainerdBackend {
    /// The image that a config asks for. One with an id is sought under its name first.
    pub(crate) async fn image_for(&self, config: &ContainerConfig) -> Result<Image> {
        let (name, wanted) = (&config.spec.image, config.image());
        let named = Image::find(&self.client, name).await?;
        let found = match named.filter(|image| wanted == name || image.info().id == wanted) {
            None if wanted.starts_with("sha256:") => self.image_with_id(wanted, name).await?,
            named => named,
        };
        found.ok_or_else(|| image_not_found(wanted))
    }

    /// Seeks an image among those that are reserved, and then under every name.
    pub(crate) async fn image_with_id(&self, wanted: &str, name: &str) -> Result<Option<Image>> {
        let client = &self.client;
        let leases = self.leases((IMAGE_ID, wanted)).await?;
        let reserved = leases.into_iter().filter_map(|mut lease| lease.labels.remove(MANIFEST));
        for manifest in reserved.chain(Image::targets(client).await?.into_keys()) {
            // Another image may be for another platform, or half fetched.
            match Image::read(client, name.to_owned(), manifest).await {
                Ok(image) if image.info().id == wanted => return Ok(Some(image)),
                Err(error) if error.is_retryable() => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    /// Makes the container's lease, and returns a client that works under it.
    pub(crate) async fn reserve(
        &self,
        id: &ContainerId,
        config: &ContainerConfig,
        image: &Image,
    ) -> Result<Client> {
        let own = [(IMAGE_ID, image.info().id), (MANIFEST, image.manifest_digest.clone())];
        let own = own.map(|(key, value)| (key.to_owned(), value));
        let (id, labels) = (format!("{PREFIX}{id}"), config.owner_labels().into_iter().chain(own));
        let client = self.client.with_lease(id.clone(), labels.collect()).await?;
        let manifest = Resource { id: image.manifest_digest.clone(), r#type: "content".to_owned() };
        let request = client.request(AddResourceRequest { id, resource: Some(manifest) });
        client.answer(client.api.leases().add_resource(request).await)?;
        Ok(client)
    }

    pub(crate) async fn list_reservations(&self, label: Label<'_>) -> Result<Vec<Reservation>> {
        let reservation = |lease: Lease| {
            let id = ContainerId::new(lease.id.strip_prefix(PREFIX)?);
            Some(Reservation::new(id, lease.labels.into_iter().collect()))
        };
        Ok(self.leases(label).await?.into_iter().filter_map(reservation).collect())
    }

    /// The lease goes last, so that a call that is cut short is made again.
    pub(crate) async fn delete_reservation(&self, id: &ContainerId) -> Result<()> {
        let client = &self.client;
        if self.container(id).await?.is_none() {
            self.remove_container(id).await?;
            let (snapshotter, key) = (self.options.snapshotter.clone(), id.to_string());
            let request = client.request(RemoveSnapshotRequest { snapshotter, key });
            client.unless(Code::NotFound, client.api.snapshots().remove(request).await)?;
        }
        let request = client.request(DeleteRequest { id: format!("{PREFIX}{id}"), sync: false });
        client.unless(Code::NotFound, client.api.leases().delete(request).await).map(drop)
    }

    async fn leases(&self, (key, value): Label<'_>) -> Result<Vec<Lease>> {
        let filters = vec![format!("labels.{key:?}=={value:?}")];
        let mut leases = self.client.api.leases().max_decoding_message_size(usize::MAX);
        let reply = leases.list(self.client.request(ListRequest { filters })).await;
        Ok(self.client.answer(reply)?.leases)
    }
}
