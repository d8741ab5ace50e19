//! The images that containerd has: finding one, reading its config, and unpacking its layers.

use std::collections::{BTreeMap, HashMap};
use std::io;

use containerd_client::services::v1::snapshots::{
    CommitSnapshotRequest, PrepareSnapshotRequest, StatSnapshotRequest,
};
use containerd_client::services::v1::{
    self as api, ApplyRequest, CreateImageRequest, GetImageRequest, Info, ListImagesRequest,
    UpdateImageRequest, UpdateRequest,
};
use containerd_client::tonic::Code;
use containerd_client::types::Descriptor as Stored;
use sandbox_driver_api::{Error, ImageInfo, ImageSummary, Result};
use sandbox_driver_core::backend::{
    Descriptor, INDEX_DEPTH, Manifest, Platform, Reference, image_info_with_volumes, parse_time,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::content::{self, digest};
use crate::client::Client;

pub(super) const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

pub(super) const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
pub(super) const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// An image for this host's platform.
pub(crate) struct Image {
    pub name: String,
    pub manifest_digest: String,
    config_digest: String,
    config: Value,
    created: Value,
    layers: Vec<Descriptor>,
    diff_ids: Vec<String>,
}

#[derive(Deserialize)]
struct Configuration {
    #[serde(default)]
    config: Value,
    #[serde(default)]
    created: Value,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<String>,
}

impl Image {
    /// Finds an image under the name given, or under its full form.
    pub(crate) async fn find(client: &Client, given: &str) -> Result<Option<Self>> {
        for name in [Reference::new(given).to_string(), given.to_owned()] {
            let request = client.request(GetImageRequest { name: name.clone() });
            let found = client.unless(Code::NotFound, client.api.images().get(request).await)?;
            if let Some(target) = found.and_then(|reply| reply.image?.target) {
                return Self::read(client, name, target.digest).await.map(Some);
            }
        }
        Ok(None)
    }

    /// The names of each manifest or index, by its digest. containerd sends no list over 16 MiB
    /// and has no pages, so a longer one is asked for in parts, by the digests' first digits.
    pub(crate) async fn targets(client: &Client) -> Result<BTreeMap<String, Vec<String>>> {
        let (mut found, mut prefixes) = (BTreeMap::<_, Vec<_>>::new(), vec![String::new()]);
        let mut images = client.api.images().max_decoding_message_size(usize::MAX);
        while let Some(prefix) = prefixes.pop() {
            let filters = vec![format!("target.digest~=\":{prefix}\"")];
            let listed = images.list(client.request(ListImagesRequest { filters })).await;
            match client.unless(Code::ResourceExhausted, listed)? {
                Some(part) => {
                    for image in part.images {
                        found
                            .entry(image.target.unwrap_or_default().digest)
                            .or_default()
                            .push(image.name);
                    }
                }
                None if prefix.len() == 64 => {
                    _ = found.insert(format!("sha256:{prefix}"), Vec::new())
                }
                None => prefixes.extend((0..16).map(|digit| format!("{prefix}{digit:x}"))),
            }
        }
        Ok(found)
    }

    pub(crate) async fn read(client: &Client, name: String, mut digest: String) -> Result<Self> {
        for _ in 0..INDEX_DEPTH {
            let manifest: Manifest = content::read_json(client, &digest).await?;
            if let Some(config) = manifest.config {
                let config_digest = config.digest;
                let Configuration { config, created, rootfs } =
                    content::read_json(client, &config_digest).await?;
                let layers = manifest.layers.unwrap_or_default();
                if rootfs.diff_ids.len() != layers.len() {
                    return Err(Error::runtime(format!(
                        "the config of {name} does not match its layers"
                    )));
                }
                let (manifest_digest, diff_ids) = (digest, rootfs.diff_ids);
                return Ok(Self {
                    name,
                    manifest_digest,
                    config_digest,
                    config,
                    created,
                    layers,
                    diff_ids,
                });
            }
            // Whoever fetched the image may have chosen another variant.
            let mut fetched = None;
            for entry in manifest.for_this_architecture() {
                if fetched.is_none() && content::has(client, &entry.digest).await? {
                    fetched = Some(entry.digest.clone());
                }
            }
            let Some(entry) = fetched else { break };
            digest = entry;
        }
        Err(nothing_for_this_host(&name))
    }

    pub(crate) fn info(&self) -> ImageInfo {
        image_info_with_volumes(&self.config_digest, &self.config)
    }

    /// It has no names yet. Its size is that of its layers as they were fetched.
    pub(super) fn summary(&self) -> ImageSummary {
        let size = self.layers.iter().fold(0, |all: u64, layer| all.saturating_add(layer.size));
        let mut summary = ImageSummary::new(self.info().id, Vec::new(), size);
        summary.created_at = self.created.as_str().and_then(|at| parse_time(at).ok()?);
        summary
    }

    pub(super) fn layer_descriptors(&self) -> Vec<Stored> {
        // An OCI manifest takes only the OCI's names for the same formats.
        let kind = |own: &str| {
            own.replace("vnd.docker.image.rootfs.diff.tar.", "vnd.oci.image.layer.v1.tar+")
        };
        self.layers
            .iter()
            .map(|own| descriptor(kind(&own.media_type), own.digest.clone(), own.size))
            .collect()
    }

    /// The whole of its configuration.
    pub(super) async fn config_file(&self, client: &Client) -> Result<Value> {
        content::read_json(client, &self.config_digest).await
    }

    pub(crate) fn stop_signal(&self) -> Option<String> {
        self.config["StopSignal"].as_str().filter(|name| !name.is_empty()).map(str::to_owned)
    }

    /// Makes a snapshot of each layer that has none, and returns the name of the top one.
    /// The client must hold a lease.
    pub(crate) async fn unpack(&self, client: &Client, snapshotter: &str) -> Result<String> {
        let mut parent = String::new();
        for (layer, diff_id) in self.layers.iter().zip(&self.diff_ids) {
            let chain_id = match parent.as_str() {
                "" => diff_id.clone(),
                _ => digest(format!("{parent} {diff_id}").as_bytes()),
            };
            let request =
                StatSnapshotRequest { snapshotter: snapshotter.to_owned(), key: chain_id.clone() };
            if client
                .unless(Code::NotFound, client.api.snapshots().stat(client.request(request)).await)?
                .is_none()
            {
                apply(client, snapshotter, layer, diff_id, &parent, &chain_id).await?;
            }
            parent = chain_id;
        }
        // From now on the image keeps its snapshots from the garbage collector.
        let label = format!("containerd.io/gc.ref.snapshot.{snapshotter}");
        let request = UpdateRequest {
            update_mask: Some(prost_types::FieldMask { paths: vec![format!("labels.{label}")] }),
            info: Some(Info {
                digest: self.config_digest.clone(),
                labels: [(label, parent.clone())].into(),
                ..Default::default()
            }),
        };
        client.answer(client.api.content().update(client.request(request)).await)?;
        Ok(parent)
    }
}

async fn apply(
    client: &Client,
    snapshotter: &str,
    layer: &Descriptor,
    diff_id: &str,
    parent: &str,
    name: &str,
) -> Result<()> {
    let (snapshotter, key) =
        (snapshotter.to_owned(), format!("extract-{}", uuid::Uuid::new_v4().simple()));
    let request = PrepareSnapshotRequest {
        snapshotter: snapshotter.clone(),
        key: key.clone(),
        parent: parent.to_owned(),
        ..Default::default()
    };
    let mounts =
        client.answer(client.api.snapshots().prepare(client.request(request)).await)?.mounts;
    let diff = descriptor(layer.media_type.clone(), layer.digest.clone(), layer.size);
    let request = ApplyRequest { diff: Some(diff), mounts, ..Default::default() };
    let applied = client.answer(client.api.diff().apply(client.request(request)).await)?.applied;
    // Other images share a snapshot by its name, so it must hold just what the name says.
    if applied.is_none_or(|applied| applied.digest != diff_id) {
        return Err(Error::invalid(format!(
            "the layer {} is not what the image's config says",
            layer.digest
        )));
    }
    let request =
        CommitSnapshotRequest { snapshotter, name: name.to_owned(), key, ..Default::default() };
    client
        .unless(Code::AlreadyExists, client.api.snapshots().commit(client.request(request)).await)
        .map(drop)
}

/// Writes the manifest of a config and layers that are stored, and names it once it is known to unpack.
pub(super) async fn publish(
    client: &Client,
    snapshotter: &str,
    (config, layers): (&Stored, &[Stored]),
    names: &[String],
) -> Result<()> {
    let describe = |blob: &Stored| json!({"mediaType": blob.media_type, "digest": blob.digest, "size": blob.size});
    let parts = layers.iter().enumerate().map(|(index, layer)| (format!("l.{index}"), layer));
    let parts = parts.chain([("config".to_owned(), config)]);
    let references: HashMap<_, _> = parts
        .map(|(part, blob)| (format!("containerd.io/gc.ref.content.{part}"), blob.digest.clone()))
        .collect();
    let layers: Vec<_> = layers.iter().map(describe).collect();
    let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": describe(config), "layers": layers});
    let manifest = manifest.to_string().into_bytes();
    let target = descriptor(MANIFEST.to_owned(), digest(&manifest), manifest.len() as u64);
    content::write(client, &target, references, io::Cursor::new(manifest)).await?;
    let first = names.first().cloned().unwrap_or_default();
    Image::read(client, first, target.digest.clone()).await?.unpack(client, snapshotter).await?;
    for name in names {
        name_image(client, name, &target).await?;
    }
    Ok(())
}

pub(super) async fn name_image(client: &Client, name: &str, target: &Stored) -> Result<()> {
    let image = Some(api::Image {
        name: name.to_owned(),
        target: Some(target.clone()),
        ..Default::default()
    });
    let request = client.request(CreateImageRequest { image: image.clone(), ..Default::default() });
    if client.unless(Code::AlreadyExists, client.api.images().create(request).await)?.is_none() {
        let request = client.request(UpdateImageRequest { image, ..Default::default() });
        client.answer(client.api.images().update(request).await)?;
    }
    Ok(())
}

pub(super) fn descriptor(media_type: String, digest: String, size: u64) -> Stored {
    Stored { media_type, digest, size: size.cast_signed(), ..Default::default() }
}

pub(super) fn nothing_for_this_host(name: &str) -> Error {
    Error::runtime(format!("the image {name} has nothing for {}", Platform::host()))
}
