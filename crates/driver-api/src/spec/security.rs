//! What confines a container, and the holes that a spec can make in that.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::written::text_or_table;
use crate::{Error, Result};

/// A seccomp filter other than the default. As text it is `unconfined`, or a path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Seccomp {
    /// No filter.
    Unconfined,
    /// A JSON profile in Docker's format. It is read whenever a container is made.
    Profile(PathBuf),
}

impl FromStr for Seccomp {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(if text == "unconfined" { Self::Unconfined } else { Self::Profile(text.into()) })
    }
}

impl fmt::Display for Seccomp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unconfined => f.pad("unconfined"),
            Self::Profile(path) => path.display().fmt(f),
        }
    }
}

as_text!(Seccomp);

text_or_table! {
    /// A device of the host. As text: `SOURCE[:TARGET][:ACCESS]`.
    Device {
        /// Its path on the runtime's host.
        source: String,
        /// Its path inside the container. The default is the same.
        #[serde(default)]
        target: Option<String>,
        /// Any of `r`, `w` and `m` (mknod). The default is all three.
        #[serde(default = "full_access")]
        access: String,
    }
}

fn full_access() -> String {
    "rwm".to_owned()
}

impl Device {
    /// A device under its own path, with full access.
    pub fn new(source: impl Into<String>) -> Self {
        Self { source: source.into(), target: None, access: full_access() }
    }

    setter!(target: Option<impl Into<String>>);
    setter!(access: impl Into<String>);

    /// Its path inside the container.
    pub fn path_inside(&self) -> &str {
        self.target.as_ref().unwrap_or(&self.source)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split(':').collect::<Vec<_>>()[..] {
            [source] => Ok(Self::new(source)),
            [source, target] if target.starts_with('/') => Ok(Self::new(source).target(target)),
            [source, access] => Ok(Self::new(source).access(access)),
            [source, target, access] => Ok(Self::new(source).target(target).access(access)),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a device: write SOURCE[:TARGET][:rwm]"
            ))),
        }
    }
}
