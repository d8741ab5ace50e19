//! Pulling from a registry. containerd 1.6 has no service that does it.

use std::collections::HashMap;
use std::io::Cursor;

use containerd_client::types::Descriptor as Stored;
use futures::{StreamExt, TryStreamExt};
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;
use oci_spec::image::Descriptor;
use sandbox_driver_api::{Error, PullOptions, PullProgress, Result};
use sandbox_driver_core::backend::Reference;
use tokio_util::io::StreamReader;

use super::{
    INDEX_DEPTH, Image, Manifest, content, descriptor, digest, name_image, nothing_for_this_host,
};
use crate::client::Client;

const DOWNLOADS: usize = 3;
const MANIFEST_TYPES: [&str; 4] = [
    OCI_IMAGE_INDEX_MEDIA_TYPE,
    IMAGE_MANIFEST_LIST_MEDIA_TYPE,
    OCI_IMAGE_MEDIA_TYPE,
    IMAGE_MANIFEST_MEDIA_TYPE,
];

struct Pull<'a> {
    /// It holds a lease.
    client: &'a Client,
    registry: oci_client::Client,
    source: oci_client::Reference,
    options: &'a PullOptions,
}

pub(crate) async fn pull(
    client: &Client,
    snapshotter: &str,
    name: &Reference,
    options: &PullOptions,
) -> Result<()> {
    let source =
        name.as_str().parse().map_err(|error| Error::invalid(format!("{name}: {error}")))?;
    let registry = registry(name)?;
    let leased = client.leased().await?;
    let pulled = async {
        let target = Pull { client: &leased, registry, source, options }.fetch().await?;
        let image = Image::read(&leased, name.to_string(), target.digest.clone()).await?;
        image.unpack(&leased, snapshotter).await?;
        name_image(&leased, name.as_str(), &target).await
    };
    let pulled = pulled.await;
    leased.unlease().await;
    pulled
}

fn registry(name: &Reference) -> Result<oci_client::Client> {
    // It fails if the program has chosen its own provider, which then serves.
    #[allow(deprecated, reason = "the other provider needs CMake and a long C build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut config = ClientConfig::default();
    if name.is_local() {
        config.protocol = ClientProtocol::HttpsExcept(vec![name.registry().to_owned()]);
        // Naming a proxy is the only way to keep the environment's from getting the login.
        config.http_proxy = Some(format!("http://{}", name.registry()));
        config.no_proxy = Some("localhost,127.0.0.0/8".to_owned());
    }
    config.try_into().map_err(|error| refused(&error))
}

fn refused(error: &(dyn std::error::Error + 'static)) -> Error {
    let chain = std::iter::successors(Some(error), |error| error.source());
    Error::runtime(chain.map(ToString::to_string).collect::<Vec<_>>().join(": "))
}

impl Pull<'_> {
    /// Stores the image's manifests and blobs, and returns its top manifest.
    async fn fetch(&self) -> Result<Stored> {
        let login = self.options.credentials.clone().map_or(RegistryAuth::Anonymous, |login| {
            RegistryAuth::Basic(login.username, login.password)
        });
        let (mut source, mut top) = (self.source.clone(), None);
        for _ in 0..INDEX_DEPTH {
            let fetched = self.registry.pull_manifest_raw(&source, &login, &MANIFEST_TYPES).await;
            let (bytes, _) = fetched.map_err(|error| refused(&error))?;
            let manifest: Manifest = serde_json::from_slice(&bytes)
                .map_err(|error| Error::runtime(format!("its manifest makes no sense: {error}")))?;
            let usual = if manifest.config.is_some() {
                OCI_IMAGE_MEDIA_TYPE
            } else {
                OCI_IMAGE_INDEX_MEDIA_TYPE
            };
            let kind = manifest.media_type.clone().unwrap_or_else(|| usual.to_owned());
            let stored = descriptor(kind, digest(&bytes), bytes.len() as u64);
            // Stored first, it keeps a blob that is here already from the garbage collector.
            let children = manifest
                .for_this_host()
                .into_iter()
                .chain(&manifest.config)
                .chain(&manifest.layers);
            let references = children.enumerate().map(|(index, child)| {
                (format!("containerd.io/gc.ref.content.{index}"), child.digest().to_string())
            });
            content::write(self.client, &stored, references.collect(), Cursor::new(bytes)).await?;
            let top = top.get_or_insert(stored);

            if let Some(config) = &manifest.config {
                self.download(config, &PullOptions::default()).await?;
                let layers: Vec<_> = manifest
                    .layers
                    .iter()
                    .map(|layer| self.download(layer, self.options))
                    .collect();
                futures::stream::iter(layers)
                    .buffer_unordered(DOWNLOADS)
                    .try_collect::<()>()
                    .await?;
                return Ok(top.clone());
            }
            let Some(entry) = manifest.for_this_host() else { break };
            source = source.clone_with_digest(entry.digest().to_string());
        }
        Err(nothing_for_this_host(&self.source.whole()))
    }

    async fn download(&self, blob: &Descriptor, listener: &PullOptions) -> Result<()> {
        let (name, size) = (blob.digest().to_string(), blob.size());
        if content::has(self.client, &name).await? {
            return Ok(());
        }
        let chunks = self.registry.pull_blob_stream(&self.source, name.as_str()).await;
        let (layer, listener, mut done) = (name.clone(), listener.clone(), 0);
        let chunks = chunks.map_err(|error| refused(&error))?.inspect_ok(move |chunk| {
            done += chunk.len() as u64;
            listener.report(PullProgress::new(&layer, done, Some(size)));
        });
        let stored = descriptor(blob.media_type().to_string(), name, size);
        content::write(self.client, &stored, HashMap::new(), StreamReader::new(chunks)).await
    }
}
