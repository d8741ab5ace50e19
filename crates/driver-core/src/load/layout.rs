//! An OCI image layout, read as the manifest that `docker save` would have written.

use std::collections::BTreeMap;
use std::io;

use sandbox_driver_api::limits::LIST_ITEMS;
use serde::Deserialize;

use super::saved::Image;
use super::source::{INDEX, Source};
use crate::archive::malformed;
use crate::manifest::{Descriptor, INDEX_DEPTH, Manifest, Platform};

#[derive(Deserialize)]
struct Index {
    manifests: Vec<Descriptor>,
}

/// The path of a blob, and its digest in hex.
fn blob(descriptor: &Descriptor) -> io::Result<(String, &str)> {
    let hex = descriptor.sha256().map_err(io::Error::other)?;
    Ok((format!("blobs/sha256/{hex}"), hex))
}

/// The name that an entry gives its image. A bare tag such as `latest` is none.
fn name(entry: &Descriptor) -> Option<String> {
    let note = |key| entry.annotations.as_ref()?.get(key);
    let own = note("org.opencontainers.image.ref.name").filter(|name| name.contains(['/', ':']));
    let name =
        note("io.containerd.image.name").or(own).filter(|name| !name.starts_with("sha256:"))?;
    // A name with a digest cannot be given to an image that is loaded, and does not mean `latest`.
    let (name, digest) = name.split_once('@').unwrap_or((name, ""));
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if has_tag {
        Some(name.to_owned())
    } else {
        digest.is_empty().then(|| format!("{name}:latest"))
    }
}

pub(super) fn images(source: &Source) -> io::Result<Vec<Image>> {
    let Index { manifests } = source.json(INDEX, None)?;
    if manifests.len() > LIST_ITEMS {
        return Err(malformed(format!(
            "its index has more than the limit of {LIST_ITEMS} entries"
        )));
    }
    // Entries with one name and a platform each are one image.
    let mut groups = BTreeMap::<_, Manifest>::new();
    for (number, entry) in manifests.into_iter().enumerate() {
        let key = (name(&entry), entry.platform.is_none().then_some(number));
        groups.entry(key).or_default().manifests.push(entry);
    }
    let mut images = Vec::<Image>::new();
    for ((name, _), group) in groups {
        let Some((config, layers)) = resolve(source, group)? else { continue };
        match images.iter_mut().find(|image| image.config == config) {
            Some(_) if name.is_none() => {}
            Some(same) => same.repo_tags.get_or_insert_default().extend(name),
            None => images.push(Image {
                config,
                repo_tags: name.map(|name| vec![name]),
                layers: Some(layers),
            }),
        }
    }
    if images.is_empty() {
        return Err(malformed(format!("it has no image for {}", Platform::host())));
    }
    Ok(images)
}

/// The config and the layers behind an index. `None` if it has no image that runs here.
fn resolve(source: &Source, mut manifest: Manifest) -> io::Result<Option<(String, Vec<String>)>> {
    for _ in 0..=INDEX_DEPTH {
        if let Some(config) = &manifest.config {
            if !manifest.is_image() {
                return Ok(None);
            }
            let layers = manifest.layers.iter().flatten().map(|layer| Ok(blob(layer)?.0));
            return Ok(Some((blob(config)?.0, layers.collect::<io::Result<_>>()?)));
        }
        let Some(entry) = manifest.for_this_host() else { return Ok(None) };
        let (path, digest) = blob(entry)?;
        manifest = source.json(&path, Some(digest))?;
    }
    Err(malformed(format!("its indexes are nested more than {INDEX_DEPTH} deep")))
}
