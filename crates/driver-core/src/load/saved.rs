//! The format of `docker save`: checking it, and writing it.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::{self, BufWriter};
use std::path::Path;

use sandbox_driver_api::limits::LIST_ITEMS;
use sandbox_driver_api::validate_image_name;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::scratch;
use super::source::{MANIFEST, Source};
use crate::archive::{self, CHUNK_BYTES, Compression, Entry, Kind, decompress, malformed};

/// One entry of the manifest of a `docker save` archive.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
#[non_exhaustive]
pub struct Image {
    /// The name of its config's file.
    pub config: String,
    /// Its names, if it has any.
    pub repo_tags: Option<Vec<String>>,
    /// The names of its layers' files, the lowest first.
    pub layers: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Config {
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

/// A layer's file, with the digest and the size of its plain bytes.
pub(super) struct Layer {
    compression: Option<Compression>,
    digest: String,
    size: u64,
}

impl Layer {
    fn read(source: &Source, name: &str) -> io::Result<Self> {
        let ((mut plain, compression), mut hash) = (decompress(source.file(name)?)?, Sha256::new());
        let size = io::copy(&mut plain, &mut hash);
        let size =
            size.map_err(|error| malformed(format!("the layer {name:?} is damaged: {error}")))?;
        Ok(Self { compression, digest: hex::encode(hash.finalize()), size })
    }

    pub(super) fn suits_every_runtime(&self) -> bool {
        matches!(self.compression, None | Some(Compression::Gzip))
    }
}

/// The digest in a config's name, if it has one.
fn named_digest(name: &str) -> Option<&str> {
    let stem = Path::new(name).file_stem()?.to_str()?.trim_start_matches("sha256:");
    (stem.len() == 64 && stem.bytes().all(|digit| digit.is_ascii_hexdigit())).then_some(stem)
}

/// Checks each image against its config, and gives the layers by the names of their files.
pub(super) fn check(source: &Source, images: &[Image]) -> io::Result<BTreeMap<String, Layer>> {
    if !(1..=LIST_ITEMS).contains(&images.len()) {
        return Err(malformed(format!(
            "it has {} images, and not 1 to {LIST_ITEMS}",
            images.len()
        )));
    }
    let mut layers = BTreeMap::new();
    for Image { config, repo_tags, layers: names } in images {
        for tag in repo_tags.iter().flatten() {
            validate_image_name(tag).map_err(io::Error::other)?;
        }
        let digests = source.json::<Config>(config, named_digest(config))?.rootfs.diff_ids;
        let (digests, names) = (digests.unwrap_or_default(), names.as_deref().unwrap_or_default());
        if names.len() > LIST_ITEMS {
            return Err(malformed(format!(
                "an image has more than the limit of {LIST_ITEMS} layers"
            )));
        }
        if digests.len() != names.len() {
            return Err(malformed(format!(
                "the config {config:?} does not list its image's layers"
            )));
        }
        for (name, digest) in names.iter().zip(digests) {
            if !layers.contains_key(name) {
                layers.insert(name.clone(), Layer::read(source, name)?);
            }
            if digest.strip_prefix("sha256:") != Some(&layers[name].digest) {
                return Err(malformed(format!("the layer {name:?} does not match its digest")));
            }
        }
    }
    Ok(layers)
}

/// Writes the images as a new archive, with plain layers. Each keeps its config, and so its id.
pub(super) fn write(
    source: &Source,
    images: &[Image],
    layers: &BTreeMap<String, Layer>,
) -> io::Result<File> {
    let mut out = BufWriter::with_capacity(CHUNK_BYTES, scratch::file()?);
    let mut written = HashSet::new();
    let mut add = |name: String, size: u64, content: &mut dyn io::Read| {
        if written.insert(name.clone()) {
            Entry::new(&name, Kind::File(size), 0o644).write(content, &mut out)?;
        }
        io::Result::Ok(name)
    };
    let mut manifest = Vec::new();
    for image in images {
        let config = source.document(&image.config, None)?;
        let name = format!("{}.json", hex::encode(Sha256::digest(&config)));
        let config = add(name, config.len() as u64, &mut &config[..])?;
        let mut names = Vec::new();
        for name in image.layers.iter().flatten() {
            let Layer { digest, size, .. } = &layers[name];
            names.push(add(
                format!("{digest}.tar"),
                *size,
                &mut decompress(source.file(name)?)?.0,
            )?);
        }
        manifest.push(Image { config, repo_tags: image.repo_tags.clone(), layers: Some(names) });
    }
    let manifest = serde_json::to_vec(&manifest)?;
    add(MANIFEST.to_owned(), manifest.len() as u64, &mut &manifest[..])?;
    archive::write_end(&mut out)?;
    Ok(out.into_inner()?)
}
