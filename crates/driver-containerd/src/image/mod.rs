//! Images: finding one, reading its config, and unpacking its layers into snapshots.

mod archive;
mod content;
mod user;

pub(crate) use archive::import;
use containerd_client::services::v1::snapshots::{
    CommitSnapshotRequest, PrepareSnapshotRequest, StatSnapshotRequest,
};
use containerd_client::services::v1::{ApplyRequest, GetImageRequest, Info, UpdateRequest};
use containerd_client::tonic::Code;
use oci_spec::image::{Arch, Config, Descriptor};
use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::backend::image_not_found;
use serde::Deserialize;
use sha2::{Digest, Sha256};
pub(crate) use user::User;

use crate::client::Client;

/// How deep indexes may nest before a manifest.
const INDEX_DEPTH: usize = 4;

/// An image for this host's platform.
pub(crate) struct Image {
    pub name: String,
    config_digest: String,
    config: Config,
    layers: Vec<Descriptor>,
    diff_ids: Vec<String>,
}

/// A manifest or an index, in Docker's format or the OCI's.
#[derive(Deserialize)]
struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    config: Option<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Configuration {
    config: Option<Config>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<String>,
}

impl Image {
    /// Finds an image under the name given, or under its full form.
    pub(crate) async fn find(client: &Client, given: &str) -> Result<Self> {
        for name in [full_name(given), given.to_owned()] {
            let request = client.request(GetImageRequest { name: name.clone() });
            let found = client.unless(Code::NotFound, client.api.images().get(request).await)?;
            if let Some(target) = found.and_then(|reply| reply.image?.target) {
                return Self::read(client, name, target.digest).await;
            }
        }
        Err(image_not_found(given))
    }

    async fn read(client: &Client, name: String, mut digest: String) -> Result<Self> {
        for _ in 0..INDEX_DEPTH {
            let manifest: Manifest = content::read_json(client, &digest).await?;
            if let Some(config) = manifest.config {
                let config_digest = config.digest().to_string();
                let Configuration { config, rootfs } =
                    content::read_json(client, &config_digest).await?;
                if rootfs.diff_ids.len() != manifest.layers.len() {
                    return Err(Error::runtime(format!(
                        "the config of {name} does not match its layers"
                    )));
                }
                let (config, layers) = (config.unwrap_or_default(), manifest.layers);
                return Ok(Self { name, config_digest, config, layers, diff_ids: rootfs.diff_ids });
            }
            let runs_here = |entry: &&Descriptor| {
                entry.platform().as_ref().is_none_or(|p| {
                    *p.architecture() == Arch::default() && p.os().to_string() == "linux"
                })
            };
            let Some(entry) = manifest.manifests.iter().find(runs_here) else { break };
            digest = entry.digest().to_string();
        }
        Err(Error::runtime(format!("the image {name} has nothing for linux/{}", Arch::default())))
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    pub(crate) fn stop_signal(&self) -> Option<String> {
        self.config.stop_signal().clone()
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
    let diff = containerd_client::types::Descriptor {
        media_type: layer.media_type().to_string(),
        digest: layer.digest().to_string(),
        size: layer.size().cast_signed(),
        ..Default::default()
    };
    let request = ApplyRequest { diff: Some(diff), mounts, ..Default::default() };
    let applied = client.answer(client.api.diff().apply(client.request(request)).await)?.applied;
    // Other images share a snapshot by its name, so it must hold just what the name says.
    if applied.is_none_or(|applied| applied.digest != diff_id) {
        return Err(Error::invalid(format!(
            "the layer {} is not what the image's config says",
            layer.digest()
        )));
    }
    let request =
        CommitSnapshotRequest { snapshotter, name: name.to_owned(), key, ..Default::default() };
    client
        .unless(Code::AlreadyExists, client.api.snapshots().commit(client.request(request)).await)
        .map(drop)
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// The name under which Docker and `ctr` know an image: with its registry, and a tag or digest.
fn full_name(name: &str) -> String {
    let mut full = match name.split_once('/') {
        None => format!("docker.io/library/{name}"),
        Some(("docker.io", rest)) if !rest.contains('/') => format!("docker.io/library/{rest}"),
        Some((host, _)) if host.contains(['.', ':']) || host == "localhost" => name.to_owned(),
        Some(_) => format!("docker.io/{name}"),
    };
    if !full.rsplit('/').next().is_some_and(|last| last.contains(':')) {
        full.push_str(":latest");
    }
    full
}

#[cfg(test)]
mod tests {
    #[test]
    fn short_names_mean_what_they_mean_to_docker() {
        for (short, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("docker.io/busybox:1", "docker.io/library/busybox:1"),
            ("acme/web", "docker.io/acme/web:latest"),
            ("localhost:5000/web", "localhost:5000/web:latest"),
            ("example.com/web@sha256:ab", "example.com/web@sha256:ab"),
        ] {
            assert_eq!(super::full_name(short), full);
        }
    }
}
