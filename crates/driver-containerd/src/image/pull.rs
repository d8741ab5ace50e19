//! Pulling from a registry. containerd 1.6 has no service that does it.

use std::collections::HashMap;
use std::io::Cursor;
use std::sync::Arc;

use containerd_client::types::Descriptor as Stored;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::limits::{LIST_ITEMS, MANIFEST_BYTES};
use sandbox_driver_api::{Error, PullOptions, PullProgress, Result};
use sandbox_driver_core::backend::{Descriptor, INDEX_DEPTH, Manifest, Reference};
use tokio_util::io::StreamReader;

use super::content::{self, digest};
use super::hosts;
use super::registry::Registry;
use super::stored::{Image, MANIFEST, descriptor, name_image, nothing_for_this_host};
use crate::ContainerdOptions;
use crate::client::Client;

const DOWNLOADS: usize = 3;
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

struct Pull<'a> {
    /// It holds a lease.
    client: &'a Client,
    registry: Arc<Registry>,
    options: &'a PullOptions,
}

pub(crate) async fn pull(
    client: &Client,
    settings: &ContainerdOptions,
    name: &Reference,
    options: &PullOptions,
) -> Result<()> {
    let hosts = hosts::of(name, &settings.hosts_dirs)?;
    let registry = Arc::new(Registry::new(hosts, name, options.credentials.clone()));
    let leased = client.leased().await?;
    let pulled = async {
        let target = Pull { client: &leased, registry, options }.fetch(name).await?;
        let image = Image::read(&leased, name.to_string(), target.digest.clone()).await?;
        image.unpack(&leased, &settings.snapshotter).await?;
        name_image(&leased, name.as_str(), &target).await
    };
    let pulled = pulled.await;
    leased.unlease().await;
    pulled
}

impl Pull<'_> {
    /// Stores the image's manifests and blobs, and returns its top manifest.
    async fn fetch(&self, name: &Reference) -> Result<Stored> {
        let (mut version, mut top) = (name.version().to_owned(), None);
        for _ in 0..INDEX_DEPTH {
            let bytes = self.registry.manifest(&version).await?;
            let manifest: Manifest = serde_json::from_slice(&bytes)
                .map_err(|error| Error::runtime(format!("its manifest makes no sense: {error}")))?;
            let layers = manifest.layers.as_deref().unwrap_or_default();
            if layers.len() > LIST_ITEMS
                || manifest.config.as_ref().is_some_and(|c| c.size > MANIFEST_BYTES)
            {
                let limit = MANIFEST_BYTES >> 20;
                return Err(Error::runtime(format!(
                    "it is past the limits of {LIST_ITEMS} layers and {limit} MiB of config"
                )));
            }
            let usual = if manifest.config.is_some() { MANIFEST } else { INDEX };
            let kind = manifest.media_type.clone().unwrap_or_else(|| usual.to_owned());
            let stored = descriptor(kind, digest(&bytes), bytes.len() as u64);
            // Stored first, it keeps a blob that is here already from the garbage collector.
            let children =
                manifest.for_this_host().into_iter().chain(&manifest.config).chain(layers);
            let references = children.enumerate().map(|(index, child)| {
                child.sha256().map(|_| {
                    (format!("containerd.io/gc.ref.content.{index}"), child.digest.clone())
                })
            });
            let references = references.collect::<Result<_>>()?;
            content::write(self.client, &stored, references, Cursor::new(bytes)).await?;
            let top = top.get_or_insert(stored);

            if let Some(config) = &manifest.config {
                self.download(config, &PullOptions::default()).await?;
                let layers: Vec<_> =
                    layers.iter().map(|layer| self.download(layer, self.options)).collect();
                futures::stream::iter(layers)
                    .buffer_unordered(DOWNLOADS)
                    .try_collect::<()>()
                    .await?;
                return Ok(top.clone());
            }
            let Some(entry) = manifest.for_this_host() else { break };
            version.clone_from(&entry.digest);
        }
        Err(nothing_for_this_host(name.as_str()))
    }

    async fn download(&self, blob: &Descriptor, listener: &PullOptions) -> Result<()> {
        let (name, size) = (blob.digest.clone(), blob.size);
        if content::has(self.client, &name).await? {
            return Ok(());
        }
        let (layer, listener, mut done) = (name.clone(), listener.clone(), 0);
        let chunks = self.registry.clone().blob(&name, size).inspect_ok(move |chunk| {
            done += chunk.len() as u64;
            listener.report(PullProgress::new(&layer, done, Some(size)));
        });
        let stored = descriptor(blob.media_type.clone(), name, size);
        content::write(self.client, &stored, HashMap::new(), StreamReader::new(chunks)).await
    }
}
