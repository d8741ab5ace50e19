//! Named volumes and bind mounts.

use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use crate::{Error, Result};

/// Storage that outlives the container. It parses from `SOURCE:TARGET[:ro]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Mount {
    /// Where the files live.
    pub source: MountSource,
    /// The absolute path inside the container.
    pub target: String,
    /// Whether the container may only read.
    pub read_only: bool,
}

/// Where a [`Mount`]'s files live. As text, a source with a `/` in it is a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
#[non_exhaustive]
pub enum MountSource {
    /// A named volume, made on first use.
    Volume(String),
    /// An existing absolute path on the runtime's host.
    Bind(PathBuf),
}

impl Mount {
    /// Mounts a named volume.
    pub fn volume(name: impl Into<String>, target: impl Into<String>) -> Self {
        Self { source: MountSource::Volume(name.into()), target: target.into(), read_only: false }
    }

    /// Mounts a path of the runtime's host.
    pub fn bind(path: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        Self { source: MountSource::Bind(path.into()), target: target.into(), read_only: false }
    }

    /// Sets whether the container may only read.
    #[must_use]
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }

    /// The volume's name, unless this is a bind mount.
    pub fn volume_name(&self) -> Option<&str> {
        match &self.source {
            MountSource::Volume(name) => Some(name),
            MountSource::Bind(_) => None,
        }
    }
}

impl From<String> for MountSource {
    fn from(source: String) -> Self {
        if source.contains('/') { Self::Bind(source.into()) } else { Self::Volume(source) }
    }
}

impl From<MountSource> for String {
    fn from(source: MountSource) -> Self {
        match source {
            MountSource::Volume(name) => name,
            MountSource::Bind(path) => path.to_string_lossy().into_owned(),
        }
    }
}

impl FromStr for Mount {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (source, target, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
            [source, target] | [source, target, "rw"] => (source, target, false),
            [source, target, "ro"] => (source, target, true),
            _ => {
                let message = format!("{text:?} is not a mount: write SOURCE:TARGET[:ro]");
                return Err(Error::invalid(message));
            }
        };
        Ok(Self { source: source.to_owned().into(), target: target.to_owned(), read_only })
    }
}

impl<'de> Deserialize<'de> for Mount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrTable)
    }
}

/// Reads either form. An untagged enum would lose the name and line of an unknown key.
struct TextOrTable;

impl<'de> de::Visitor<'de> for TextOrTable {
    type Value = Mount;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("\"SOURCE:TARGET[:ro]\", or a table with source and target")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Mount, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Mount, A::Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Table {
            source: MountSource,
            target: String,
            #[serde(default)]
            read_only: bool,
        }
        let Table { source, target, read_only } =
            Table::deserialize(de::value::MapAccessDeserializer::new(map))?;
        Ok(Mount { source, target, read_only })
    }
}
