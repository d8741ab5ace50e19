//! A `docker save` archive as blobs, for a runtime that has a content store and no way to load one.

use std::collections::HashMap;
use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};
use tokio::io::AsyncRead;

use super::saved::Image;
use super::source::{MANIFEST, Source};
use crate::archive::{Compression, decompress, produce};

/// A config or a layer, as it is in the archive.
#[derive(Debug)]
#[non_exhaustive]
pub struct Blob {
    /// With `sha256:` before it.
    pub digest: String,
    /// In bytes.
    pub size: u64,
    /// `None` if it is plain.
    pub compression: Option<Compression>,
}

/// An archive's images and their blobs. Nothing is extracted.
#[derive(Debug)]
pub struct Blobs {
    /// The entries of its manifest.
    pub images: Vec<Image>,
    source: Source,
    blobs: HashMap<String, Blob>,
}

impl Blobs {
    /// Reads every blob that the manifest names. It blocks.
    pub fn open(path: &Path) -> io::Result<Self> {
        let source = Source::open(path)?;
        let (images, mut blobs) = (source.json::<Vec<Image>>(MANIFEST, None)?, HashMap::new());
        for image in &images {
            for name in image.layers.iter().flatten().chain([&image.config]) {
                if !blobs.contains_key(name) {
                    let (compression, mut hash) =
                        (decompress(source.file(name)?)?.1, Sha256::new());
                    let size = io::copy(&mut source.file(name)?, &mut hash)?;
                    let digest = format!("sha256:{}", hex::encode(hash.finalize()));
                    blobs.insert(name.clone(), Blob { digest, size, compression });
                }
            }
        }
        Ok(Self { images, source, blobs })
    }

    /// A blob that one of the images names, and its bytes.
    pub fn get(&self, name: &str) -> io::Result<(&Blob, impl AsyncRead + Send + use<>)> {
        let (blob, mut file) =
            (self.blobs.get(name).ok_or(io::ErrorKind::NotFound)?, self.source.file(name)?);
        Ok((blob, produce(move |out| io::copy(&mut file, out).map(drop))))
    }
}
