//! Files and secrets that a spec places in a container.

use std::fmt;
use std::path::PathBuf;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::{Mode, is_default, mode};

/// A file in a container. Its content stays out of labels, the environment, errors and `Debug`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct File {
    /// Its absolute path inside the container. Missing folders are made.
    pub target: String,
    /// What it holds. Give this or `source`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub content: Option<Content>,
    /// A file that the driver reads once, into `content`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: Option<PathBuf>,
    /// Its permission bits. The default is 644.
    #[serde(default, deserialize_with = "mode")]
    #[schemars(with = "Option<Mode>")]
    pub mode: Option<u32>,
    /// Its owner. The default is root.
    #[serde(default)]
    pub uid: u32,
    /// Its group. The default is root's.
    #[serde(default)]
    pub gid: u32,
}

impl File {
    /// A file with this content.
    pub fn new(target: impl Into<String>, content: impl Into<Bytes>) -> Self {
        let content = Some(Content(content.into()));
        Self { target: target.into(), content, source: None, mode: None, uid: 0, gid: 0 }
    }

    /// A copy of a file that the driver can read.
    pub fn from_source(target: impl Into<String>, source: impl Into<PathBuf>) -> Self {
        Self { content: None, source: Some(source.into()), ..Self::new(target, "") }
    }

    setter!(mode: Option<u32>);
    setter!(uid: u32);
    setter!(gid: u32);
}

/// The bytes of a file: text, or an array of numbers if they are not UTF-8.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(from = "Written", into = "Written")]
pub struct Content(Bytes);

impl Content {
    /// The bytes.
    pub const fn bytes(&self) -> &Bytes {
        &self.0
    }
}

impl From<Vec<u8>> for Content {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "text, or an array of bytes")]
#[schemars(inline)]
enum Written {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<Written> for Content {
    fn from(written: Written) -> Self {
        match written {
            Written::Text(text) => Self(text.into()),
            Written::Bytes(bytes) => Self(bytes.into()),
        }
    }
}

impl From<Content> for Written {
    fn from(content: Content) -> Self {
        String::from_utf8(content.0.into())
            .map_or_else(|raw| Self::Bytes(raw.into_bytes()), Self::Text)
    }
}
