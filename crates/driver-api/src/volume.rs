//! Named volumes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Result;

/// A named volume that the runtime has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct VolumeInfo {
    /// Its name.
    pub name: String,
    /// Whether this driver's owner made it. Any other may hold anything of the host's.
    pub owned: bool,
}

impl VolumeInfo {
    /// Describes a volume.
    pub fn new(name: impl Into<String>, owned: bool) -> Self {
        Self { name: name.into(), owned }
    }

    /// Checks that text can be the name of a volume, and so means nothing else in a path or a URL.
    pub fn validate_name(name: &str) -> Result<()> {
        crate::spec::name("volume name", name)
    }
}
