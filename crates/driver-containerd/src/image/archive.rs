//! Importing a `docker save` archive. containerd 1.6 has no service that does it.
//!
//! Nothing is extracted: the archive is indexed, and each blob is streamed from its place in it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use containerd_client::types::Descriptor;
use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::archive::clean;
use sandbox_driver_core::backend::Reference;
use serde::Deserialize;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::io::{AsyncReadExt, AsyncSeekExt};

use super::{Image, MANIFEST, content, descriptor, digest, name_image};
use crate::client::Client;

const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
const ZSTD_MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const MAX_MANIFEST_BYTES: u64 = 16 << 20;

/// One entry of `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Vec<PathBuf>,
}

#[derive(Clone)]
struct Blob {
    offset: u64,
    size: u64,
    digest: String,
}

struct Archive {
    file: File,
    blobs: HashMap<PathBuf, Blob>,
    images: Vec<Saved>,
}

pub(crate) async fn import(client: &Client, snapshotter: &str, path: &Path) -> Result<Vec<String>> {
    let owned = path.to_owned();
    let indexed = tokio::task::spawn_blocking(move || Archive::index(&owned))
        .await
        .map_err(io::Error::other)
        .flatten();
    let archive = indexed.map_err(|error| {
        Error::invalid(format!("{} is not a `docker save` archive: {error}", path.display()))
    })?;
    let leased = client.leased().await?;
    let imported = archive.import(&leased, snapshotter).await;
    leased.unlease().await;
    imported
}

impl Archive {
    fn index(path: &Path) -> io::Result<Self> {
        let mut reader = BufReader::new(File::open(path)?);
        let mut file = if reader.fill_buf()?.starts_with(&GZIP_MAGIC) {
            let mut plain = tempfile::tempfile()?;
            io::copy(&mut flate2::bufread::MultiGzDecoder::new(reader), &mut plain)?;
            plain
        } else {
            reader.into_inner()
        };
        file.rewind()?;

        let (mut blobs, mut links, mut images) = (HashMap::new(), Vec::new(), None);
        for entry in tar::Archive::new(BufReader::new(&file)).entries()? {
            let mut entry = entry?;
            let name = clean(&entry.path()?);
            if let Some(target) = entry.link_name()? {
                // A layer that appears twice is saved once, with a link in its second place.
                let base = name.parent().filter(|_| entry.header().entry_type().is_symlink());
                links.push((name.clone(), clean(&base.unwrap_or(Path::new("")).join(target))));
            } else if name == Path::new("manifest.json") {
                images = Some(serde_json::from_reader(entry.take(MAX_MANIFEST_BYTES))?);
            } else {
                let (offset, mut hash) = (entry.raw_file_position(), Sha256::new());
                let size = io::copy(&mut entry, &mut hash)?;
                blobs.insert(
                    name,
                    Blob {
                        offset,
                        size,
                        digest: format!("sha256:{}", hex::encode(hash.finalize())),
                    },
                );
            }
        }
        for (name, target) in links {
            blobs.extend(blobs.get(&target).cloned().map(|blob| (name, blob)));
        }
        Ok(Self {
            file,
            blobs,
            images: images.ok_or_else(|| io::Error::other("it has no manifest.json"))?,
        })
    }

    async fn import(&self, client: &Client, snapshotter: &str) -> Result<Vec<String>> {
        let mut loaded = Vec::new();
        for saved in &self.images {
            let config = self.upload(client, &saved.config, CONFIG).await?;
            let mut references = HashMap::from([(
                "containerd.io/gc.ref.content.config".to_owned(),
                config.digest.clone(),
            )]);
            let mut layers = Vec::new();
            for (index, path) in saved.layers.iter().enumerate() {
                let layer = self.upload(client, path, LAYER).await?;
                references.insert(
                    format!("containerd.io/gc.ref.content.l.{index}"),
                    layer.digest.clone(),
                );
                layers.push(describe(&layer));
            }
            let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": describe(&config), "layers": layers});
            let manifest = manifest.to_string().into_bytes();
            let target = descriptor(MANIFEST.to_owned(), digest(&manifest), manifest.len() as u64);
            content::write(client, &target, references, io::Cursor::new(manifest)).await?;

            let mut names: Vec<String> = saved
                .repo_tags
                .iter()
                .flatten()
                .map(|tag| Reference::new(tag).to_string())
                .collect();
            if names.is_empty() {
                names.push(config.digest);
            }
            // An image gets its name only once it is known to unpack.
            Image::read(client, names[0].clone(), target.digest.clone())
                .await?
                .unpack(client, snapshotter)
                .await?;
            for name in &names {
                name_image(client, name, &target).await?;
            }
            loaded.extend(names);
        }
        Ok(loaded)
    }

    async fn upload(&self, client: &Client, path: &Path, media_type: &str) -> Result<Descriptor> {
        let missing = || {
            Error::invalid(format!(
                "the archive lacks {}, which its manifest names",
                path.display()
            ))
        };
        let blob = self.blobs.get(&clean(path)).ok_or_else(missing)?;
        let opened = async {
            let mut magic = [0; 4];
            self.file.read_at(&mut magic, blob.offset)?;
            let mut file = tokio::fs::File::from_std(self.file.try_clone()?);
            file.seek(SeekFrom::Start(blob.offset)).await?;
            io::Result::Ok((magic, file.take(blob.size)))
        };
        let (magic, bytes) = opened
            .await
            .map_err(|error| Error::invalid(format!("cannot read the archive: {error}")))?;
        let compression = match magic {
            _ if magic.starts_with(&GZIP_MAGIC) => "+gzip",
            ZSTD_MAGIC => "+zstd",
            _ => "",
        };
        let blob = descriptor(format!("{media_type}{compression}"), blob.digest.clone(), blob.size);
        content::write(client, &blob, HashMap::new(), bytes).await?;
        Ok(blob)
    }
}

fn describe(blob: &Descriptor) -> serde_json::Value {
    json!({"mediaType": blob.media_type, "digest": blob.digest, "size": blob.size})
}
