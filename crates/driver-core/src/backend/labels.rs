//! Labels, and what the driver's own say about a container.

use std::collections::BTreeMap;

use sandbox_driver_api::AnchorSpec;
use serde::{Deserialize, Serialize};

pub(crate) const OWNER: &str = "sandbox-driver.owner";
pub(crate) const SANDBOX: &str = "sandbox-driver.sandbox";
pub(crate) const NAME: &str = "sandbox-driver.name";
pub(crate) const MEMBER: &str = "sandbox-driver.member";
/// The container's name at creation. It is stored before the container exists.
pub(crate) const TAG: &str = "sandbox-driver.tag";
/// The name of an anchor's image.
pub(crate) const IMAGE: &str = "sandbox-driver.image";
/// Rises with each replace, to tell old containers from new.
pub(crate) const GENERATION: &str = "sandbox-driver.generation";
pub(crate) const FORMAT: &str = "sandbox-driver.format";
const VOLUMES: &str = "sandbox-driver.volumes.";
pub(crate) const CURRENT_FORMAT: &str = "1";
/// Four bytes for each character still fit containerd's limit of 4096 for a label.
const CHUNK_CHARS: usize = 1000;

/// A label's key and value.
pub type Label<'a> = (&'a str, &'a str);

/// The labels of a container or volume.
pub type Labels = BTreeMap<String, String>;

/// The names of an image's volumes, by their targets.
pub(crate) type ImageVolumes = BTreeMap<String, String>;

/// The volumes of a container that its spec does not name.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct OwnVolumes {
    /// Those of its image. `None` if they are left to the runtime.
    pub image: Option<ImageVolumes>,
    /// The one that holds its mounted files.
    pub files: Option<String>,
    /// The one that holds the guest, which other containers share.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub guest: Option<String>,
}

/// Whose a container is, and nothing else.
pub(crate) fn owner(of: &Labels) -> Labels {
    let mut own = of.clone();
    own.retain(|key, _| [OWNER, SANDBOX, NAME].contains(&key.as_str()));
    own
}

/// The labels of a container that is made for a moment on behalf of the one that has these.
///
/// They name an anchor of no generation. So if it is left behind, it is a leftover to `gc` and
/// nothing to `adopt`.
pub fn draft_labels(of: &Labels) -> Labels {
    let mut labels = owner(of);
    let own = [(MEMBER, AnchorSpec::NAME), (GENERATION, "0"), (FORMAT, CURRENT_FORMAT)];
    labels.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
    labels
}

/// Adds what `adopt` needs to know of the volumes that the spec does not name.
pub(crate) fn add_volumes(labels: &mut Labels, volumes: &OwnVolumes) {
    labels.extend(split(VOLUMES, volumes));
}

pub(crate) fn volumes(labels: &Labels) -> OwnVolumes {
    serde_json::from_str(&join(VOLUMES, labels)).unwrap_or_default()
}

/// A value as JSON, in pieces under numbered keys.
pub(crate) fn split(prefix: &str, value: &impl Serialize) -> Vec<(String, String)> {
    let json: Vec<char> = serde_json::json!(value).to_string().chars().collect();
    let chunks = json.chunks(CHUNK_CHARS).enumerate();
    chunks.map(|(index, chunk)| (format!("{prefix}{index}"), chunk.iter().collect())).collect()
}

pub(crate) fn join(prefix: &str, pieces: &Labels) -> String {
    (0..).map_while(|index| pieces.get(&format!("{prefix}{index}"))).map(String::as_str).collect()
}

/// Whether a container with these labels is a draft. A preserved image does not go with one.
pub fn is_draft(labels: &Labels) -> bool {
    draft_labels(labels).iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// Whether the driver has given a container with these labels its image's volumes, by name.
pub fn has_image_volumes(labels: &Labels) -> bool {
    volumes(labels).image.is_some_and(|volumes| !volumes.is_empty())
}
