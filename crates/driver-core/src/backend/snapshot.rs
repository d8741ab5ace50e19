//! What goes into the image of a snapshot, and what stays out.

use std::io::{self, Write};
use std::path::PathBuf;

use jiff::Timestamp;
use sandbox_driver_api::limits::RESERVED_LABEL_PREFIX;
use sandbox_driver_api::{Error, Reader, Result};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::Reference;
use crate::archive::{self, Entry, Kind};
pub use crate::load::CleanLayer;
use crate::load::Spooled;

/// The repository of the images that exist only while a snapshot is being made.
pub const DRAFT_IMAGES: &str = "localhost/sandbox-driver-draft";

/// One snapshot to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SnapshotConfig {
    /// The new image's name.
    pub image: Reference,
    /// The id of the image whose config it gets, and whose layers need no cleaning.
    pub base: String,
    /// The absolute paths that must be in none of its other layers.
    pub omit: Vec<PathBuf>,
    /// A tag in [`DRAFT_IMAGES`] for a runtime's own commit. The driver removes that image.
    pub draft_tag: String,
}

impl SnapshotConfig {
    /// The name for a runtime's own commit.
    pub fn draft(&self) -> String {
        format!("{DRAFT_IMAGES}:{}", self.draft_tag)
    }

    /// A plain tar archive of a container's changes, without what is to be left out.
    pub async fn clean(&self, changes: Reader) -> Result<CleanLayer> {
        let omit = self.omit.clone();
        archive::consume(changes, move |changes| CleanLayer::of(changes, &omit).map_err(failed))
            .await
    }

    /// Turns the `docker save` archive of a runtime's own commit into that of the snapshot. A commit
    /// has the container's environment, command and labels, and no request takes those out again.
    ///
    /// `base_config` is the `config` object of the base image, and `base_layers` its diff ids.
    pub async fn rewrite(
        &self,
        commit: Reader,
        base_config: Value,
        base_layers: Vec<String>,
    ) -> Result<Reader> {
        let saved =
            archive::consume(commit, |commit| Spooled::read(commit).map_err(failed)).await?;
        let own = self.clone();
        Ok(archive::produce(move |out| own.write(&saved, base_config, &base_layers, out)))
    }

    fn write(
        &self,
        saved: &Spooled,
        base_config: Value,
        base_layers: &[String],
        mut out: &mut dyn Write,
    ) -> io::Result<()> {
        let mut file = saved.config().clone();
        let kept = saved.diff_ids().zip(base_layers).take_while(|(own, base)| own == base).count();
        let (mut names, mut added) = (Vec::new(), Vec::new());
        let mut add = |name: &str, size, content: &mut dyn io::Read| {
            Entry::new(name, Kind::File(size), 0o644).write(content, &mut out)
        };
        for index in 0..saved.diff_ids().count() {
            let (name, mut layer) = (format!("{index}.tar"), saved.layer(index)?);
            if index < kept {
                add(&name, layer.limit(), &mut layer)?;
            } else {
                let mut clean = CleanLayer::of(&mut archive::decompress(layer)?.0, &self.omit)?;
                add(&name, clean.size, &mut clean.file)?;
                added.push(clean.digest);
            }
            names.push(name);
        }
        file["config"] = base_config;
        let file = image_config(&file, kept, &added).to_string();
        let config = format!("{}.json", hex::encode(Sha256::digest(&file)));
        add(&config, file.len() as u64, &mut file.as_bytes())?;
        let manifest =
            json!([{"Config": config, "RepoTags": [self.image.as_str()], "Layers": names}]);
        let manifest = manifest.to_string();
        add("manifest.json", manifest.len() as u64, &mut manifest.as_bytes())?;
        archive::write_end(&mut out)
    }
}

fn failed(error: io::Error) -> Error {
    error
        .downcast()
        .unwrap_or_else(|error| Error::runtime(format!("cannot make the image: {error}")))
}

/// The configuration of an image with the platform, the `config` and the first `kept` layers of
/// `base`, and then the layers with these digests. Nothing else of `base` is taken over.
pub fn image_config(base: &Value, kept: usize, added: &[String]) -> Value {
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let (mut layers, mut history) = (list(&base["rootfs"]["diff_ids"]), list(&base["history"]));
    let ends = history.iter().enumerate().filter(|(_, step)| step["empty_layer"] != true);
    let ends: Vec<usize> = [0].into_iter().chain(ends.map(|(index, _)| index + 1)).collect();
    // A later step may quote the container's command.
    match ends.get(kept).filter(|_| ends.len() == layers.len() + 1) {
        Some(end) => history.truncate(*end),
        None => history = vec![json!({"created": Timestamp::UNIX_EPOCH}); kept],
    }
    let created = Timestamp::now();
    layers.truncate(kept);
    layers.extend(added.iter().map(|digest| json!(digest)));
    history.extend(added.iter().map(|_| json!({"created": created, "comment": "snapshot"})));

    let mut config = base["config"].clone();
    if let Some(labels) = config.get_mut("Labels").and_then(Value::as_object_mut) {
        labels.retain(|key, _| !key.starts_with(RESERVED_LABEL_PREFIX));
    }
    let rootfs = json!({"type": "layers", "diff_ids": layers});
    let mut file =
        json!({"created": created, "config": config, "rootfs": rootfs, "history": history});
    for key in ["architecture", "variant", "os"] {
        base.get(key).into_iter().for_each(|value| file[key] = value.clone());
    }
    file
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_of_the_container_is_in_the_config_or_the_history() {
        let step = |by: &str, empty: bool| json!({"created_by": by, "empty_layer": empty});
        let mut commit = json!({
            "architecture": "amd64", "os": "linux", "container_config": {"Env": ["A=hunter2"]},
            "config": {"Labels": {"sandbox-driver.owner": "hunter2", "own": "kept"}},
            "rootfs": {"diff_ids": ["base", "dirty"]},
            "history": [step("ADD", false), step("hunter2", true), step("hunter2", false)],
        });
        for first_step in [json!("ADD"), Value::Null] {
            let file = image_config(&commit, 1, &["clean".to_owned()]);
            assert!(!file.to_string().contains("hunter2"), "{file}");
            assert_eq!(file["rootfs"]["diff_ids"], json!(["base", "clean"]));
            assert_eq!(file["config"]["Labels"], json!({"own": "kept"}));
            assert_eq!(
                (file["history"].as_array().unwrap().len(), &file["history"][0]["created_by"]),
                (2, &first_step)
            );
            // Podman writes one step for all the layers of an image that had no history.
            commit["history"] = json!([step("hunter2", false)]);
        }
    }
}
