//! Describing images, opening their archives, and naming those that preserve a container's files.

use std::collections::BTreeSet;
use std::path::Path;

use sandbox_driver_api::{ContainerId, Env, Error, ImageInfo, Result};
use serde_json::Value;

/// The repository of the images that [`Backend::preserve`](super::Backend::preserve) makes.
pub const PRESERVED_IMAGES: &str = "localhost/sandbox-driver-preserved";

/// The name of the image that holds this container's preserved files.
pub fn preserved_image(id: &ContainerId) -> String {
    format!("{PRESERVED_IMAGES}:{id}")
}

/// Whether an image holds a container's preserved files, and goes with the container made from it.
pub fn is_preserved(image: &str) -> bool {
    image.strip_prefix(PRESERVED_IMAGES).is_some_and(|tag| tag.starts_with(':'))
}

/// Reads `KEY=value` entries.
pub(super) fn env_of(entries: impl IntoIterator<Item = String>) -> Env {
    let mut env = Env::default();
    for entry in entries {
        env.extend(entry.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())));
    }
    env
}

/// Describes an image from its id and the `config` object of its OCI configuration. It names no
/// volumes, which leaves them to the runtime.
pub fn image_info(id: &str, config: &Value) -> ImageInfo {
    fn field<T: serde::de::DeserializeOwned + Default>(config: &Value, key: &str) -> T {
        T::deserialize(&config[key]).unwrap_or_default()
    }
    let named = |key| Some(field::<String>(config, key)).filter(|text| !text.is_empty());
    let mut image = ImageInfo::default();
    image.id = format!("sha256:{}", id.trim_start_matches("sha256:"));
    (image.user, image.workdir) = (named("User"), named("WorkingDir"));
    (image.entrypoint, image.command) = (field(config, "Entrypoint"), field(config, "Cmd"));
    (image.env, image.labels) = (env_of(field::<Vec<_>>(config, "Env")), field(config, "Labels"));
    image
}

/// The same with its volumes, for a backend whose `create` fills an empty volume from the image.
/// The driver mounts a named volume at each.
pub fn image_info_with_volumes(id: &str, config: &Value) -> ImageInfo {
    let mut image = image_info(id, config);
    // Docker takes a relative path from the root.
    let absolute = |target: &String| {
        let path = Path::new("/").join(crate::archive::clean(target.as_ref()));
        path.file_name().map(|_| path.to_string_lossy().into_owned())
    };
    let targets = config["Volumes"].as_object().into_iter().flat_map(|volumes| volumes.keys());
    image.volumes = Vec::from_iter(targets.filter_map(absolute).collect::<BTreeSet<_>>());
    image
}

/// Opens an image archive.
pub async fn open_archive(path: &Path) -> Result<tokio::fs::File> {
    let file = tokio::fs::File::open(path).await;
    file.map_err(|error| Error::invalid(format!("cannot read {}: {error}", path.display())))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A backend of release 0.1 need not fill a volume, and an empty one would hide the image's files.
    #[test]
    fn only_a_backend_that_asks_for_them_gets_an_images_volumes() {
        let config = serde_json::json!({"Volumes": {"/data/": {}, "data": {}, "/": {}, "/a": {}}});
        assert!(image_info("0", &config).volumes.is_empty());
        assert_eq!(image_info_with_volumes("0", &config).volumes, ["/a", "/data"]);
    }
}
