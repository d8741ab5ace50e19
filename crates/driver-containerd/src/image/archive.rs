//! Importing a `docker save` archive. containerd 1.6 has no service that does it.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use containerd_client::types::Descriptor;
use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::archive::Compression;
use sandbox_driver_core::backend::Reference;
use sandbox_driver_core::load::Blobs;

use super::content;
use super::stored::{CONFIG, LAYER, descriptor, publish};
use crate::client::Client;

pub(crate) async fn import(client: &Client, snapshotter: &str, path: &Path) -> Result<Vec<String>> {
    let owned = path.to_owned();
    let opened = tokio::task::spawn_blocking(move || Blobs::open(&owned))
        .await
        .map_err(io::Error::other)
        .flatten();
    let archive = opened.map_err(|error| {
        Error::invalid(format!("{} is not a `docker save` archive: {error}", path.display()))
    })?;
    let leased = client.leased().await?;
    let imported = import_images(&leased, snapshotter, &archive).await;
    leased.unlease().await;
    imported
}

async fn import_images(client: &Client, snapshotter: &str, archive: &Blobs) -> Result<Vec<String>> {
    let mut loaded = Vec::new();
    for saved in &archive.images {
        let config = upload(client, archive, &saved.config, CONFIG).await?;
        let mut layers = Vec::new();
        for name in saved.layers.iter().flatten() {
            layers.push(upload(client, archive, name, LAYER).await?);
        }
        let tags = saved.repo_tags.iter().flatten();
        let mut names: Vec<_> = tags.map(|tag| Reference::new(tag).to_string()).collect();
        if names.is_empty() {
            names.push(config.digest.clone());
        }
        publish(client, snapshotter, (&config, &layers), &names).await?;
        loaded.extend(names);
    }
    Ok(loaded)
}

async fn upload(
    client: &Client,
    archive: &Blobs,
    name: &str,
    media_type: &str,
) -> Result<Descriptor> {
    let unreadable = |error| Error::invalid(format!("cannot read the archive: {error}"));
    let (blob, bytes) = archive.get(name).map_err(unreadable)?;
    let suffix = match blob.compression {
        Some(Compression::Gzip) => "+gzip",
        Some(Compression::Zstd) => "+zstd",
        _ => "",
    };
    let described = descriptor(format!("{media_type}{suffix}"), blob.digest.clone(), blob.size);
    content::write(client, &described, HashMap::new(), bytes).await?;
    Ok(described)
}
