//! What an OCI spec is made from.

use sandbox_driver_api::{ContainerId, ImageInfo};
use sandbox_driver_core::backend::ContainerConfig;

use crate::ContainerdOptions;
use crate::data::Data;

/// What a spec is made from. Its user and its hooks are filled in at each start.
pub(crate) struct Draft<'a> {
    pub id: &'a ContainerId,
    pub config: &'a ContainerConfig,
    pub image: ImageInfo,
    pub options: &'a ContainerdOptions,
    pub data: &'a Data,
}
