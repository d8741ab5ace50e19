//! What a runtime must tell the driver. A backend reports facts about single containers, never
//! causes, and holds no lifecycle logic.
//!
//! [`Backend`] is the trait, and the types here are what its calls take and give. The modules hold
//! what more than one backend needs, and any backend may build on them.

mod by_path;
mod config;
mod default_seccomp;
pub mod errors;
mod facts;
mod files;
#[cfg(feature = "http")]
pub mod http;
pub mod images;
mod interface;
mod io;
pub mod labels;
#[cfg(target_os = "linux")]
mod local;
pub mod logs;
pub mod reference;
mod seccomp;
pub mod snapshot;
pub mod socket;

pub use crate::manifest::{Descriptor, INDEX_DEPTH, Manifest, Platform};
pub(crate) use by_path::ByPath;
pub use config::{ContainerConfig, EGRESS_MARKER, FIELDS, FIELDS_0_1, Join, Launch, Networking};
pub(crate) use config::{FILE_VOLUME, GUEST_FILE, GUEST_VOLUME};
pub use default_seccomp::default_seccomp_profile;
pub use errors::{
    container_gone, image_not_found, network_not_found, not_a_bridge, not_on_this_host,
    path_not_found, start_failed,
};
pub use facts::{
    Delivery, Endpoints, EventKind, Listed, Pong, Reservation, RuntimeEvent, RuntimeInfo,
    RuntimeTraits, Snapshot, Task, parse_time,
};
pub(crate) use files::NAME_FILES;
#[allow(deprecated)]
pub use files::Sight;
pub use files::{Files, Node, Place, Visibility};
pub use images::{
    PRESERVED_IMAGES, image_info, image_info_with_volumes, is_preserved, open_archive,
    preserved_image,
};
pub use interface::Backend;
pub use io::{Spawned, SpawnedProcess};
pub use labels::{Label, Labels, draft_labels, has_image_volumes, is_draft};
#[cfg(target_os = "linux")]
pub use local::LocalFiles;
pub use reference::Reference;
