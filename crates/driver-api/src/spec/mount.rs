//! Named volumes, bind mounts and tmpfs.

use std::path::PathBuf;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ByteSize;
use crate::written::{Mode, mode, text_or_table};
use crate::{Error, Result};

text_or_table! {
    /// Storage that outlives the container. As text: `SOURCE:TARGET[:OPTIONS]`, with `ro`, `z` or `Z`.
    Mount {
        /// Where the files live.
        source: MountSource,
        /// The absolute path inside the container.
        target: String,
        /// Whether the container may only read.
        #[serde(default)]
        read_only: bool,
        /// For a bind mount, how to relabel its files on a host with SELinux.
        #[serde(default)]
        relabel: Option<Relabel>,
    }
}

/// Where a mount's files live. As text, a source with a `/` in it is a path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "String", into = "String")]
#[non_exhaustive]
pub enum MountSource {
    /// A named volume, made on first use.
    Volume(String),
    /// An existing absolute path on the runtime's host.
    Bind(PathBuf),
}

words! {
    /// Who may use a bind mount's files after SELinux has relabelled them.
    Relabel("a way to relabel") {
        /// Every container: Docker's `z`.
        Shared = "shared",
        /// This container alone: Docker's `Z`.
        Private = "private",
    }
}

impl Mount {
    fn new(source: MountSource, target: impl Into<String>) -> Self {
        Self { source, target: target.into(), read_only: false, relabel: None }
    }

    /// Mounts a named volume.
    pub fn volume(name: impl Into<String>, target: impl Into<String>) -> Self {
        Self::new(MountSource::Volume(name.into()), target)
    }

    /// Mounts a path of the runtime's host.
    pub fn bind(path: impl Into<PathBuf>, target: impl Into<String>) -> Self {
        Self::new(MountSource::Bind(path.into()), target)
    }

    setter!(read_only: bool);
    setter!(relabel: Option<Relabel>);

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
        let is_path = source.contains('/') || source.starts_with('.');
        if is_path { Self::Bind(source.into()) } else { Self::Volume(source) }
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
        let bad = || Error::invalid(format!("{text:?} is not a mount: write SOURCE:TARGET[:ro,z]"));
        let mut parts = text.splitn(3, ':');
        let (source, target) = parts.next().zip(parts.next()).ok_or_else(bad)?;
        let mut options = parts.flat_map(|options| options.split(','));
        options.try_fold(
            Self::new(source.to_owned().into(), target),
            |mount, option| match option {
                "ro" | "rw" => Ok(mount.read_only(option == "ro")),
                "z" => Ok(mount.relabel(Relabel::Shared)),
                "Z" => Ok(mount.relabel(Relabel::Private)),
                _ => Err(bad()),
            },
        )
    }
}

text_or_table! {
    /// A file system in memory. As text: `TARGET[:size=64m,mode=1777,uid=0,gid=0,noexec]`.
    Tmpfs {
        /// The absolute path inside the container.
        target: String,
        /// How much it holds. The default is half the host's memory.
        #[serde(default)]
        size: Option<ByteSize>,
        /// The permission bits of its root. The default is 1777.
        #[serde(default, deserialize_with = "mode")]
        #[schemars(with = "Option<Mode>")]
        mode: Option<u32>,
        /// Whether programs in it are kept from running.
        #[serde(default)]
        noexec: bool,
        /// The owner of its root. The default is root.
        #[serde(default)]
        #[written(skip_serializing_if = "Option::is_none")]
        uid: Option<u32>,
        /// The group of its root. The default is root's.
        #[serde(default)]
        #[written(skip_serializing_if = "Option::is_none")]
        gid: Option<u32>,
    }
}

impl Tmpfs {
    /// A tmpfs at this path.
    pub fn new(target: impl Into<String>) -> Self {
        Self { target: target.into(), size: None, mode: None, noexec: false, uid: None, gid: None }
    }

    setter!(size: Option<ByteSize>);
    setter!(mode: Option<u32>);
    setter!(noexec: bool);
    setter!(uid: Option<u32>);
    setter!(gid: Option<u32>);
}

impl FromStr for Tmpfs {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (target, options) = text.split_once(':').unwrap_or((text, "rw"));
        options.split(',').try_fold(Self::new(target), |tmpfs, option| {
            let bad = || {
                Error::invalid(format!(
                    "{option:?} is not an option of a tmpfs: use size=, mode=, uid=, gid= or noexec"
                ))
            };
            match option.split_once('=') {
                Some(("size", size)) => Ok(tmpfs.size(size.parse()?)),
                Some(("mode", mode)) => {
                    Ok(tmpfs.mode(u32::from_str_radix(mode, 8).map_err(|_| bad())?))
                }
                Some(("uid", id)) => Ok(tmpfs.uid(id.parse().map_err(|_| bad())?)),
                Some(("gid", id)) => Ok(tmpfs.gid(id.parse().map_err(|_| bad())?)),
                None if matches!(option, "exec" | "noexec") => Ok(tmpfs.noexec(option == "noexec")),
                None if matches!(option, "rw" | "nosuid" | "nodev") => Ok(tmpfs),
                _ => Err(bad()),
            }
        })
    }
}
