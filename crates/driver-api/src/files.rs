//! Single files inside a sandbox.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::spec::process;
use crate::written::{Mode, Time, is_default, mode};
use crate::{ByteSize, Env, Result, SandboxId, Timestamp, excerpt, limits};

/// Options of `read_file`, `write_file`, `stat`, `list_dir` and `remove`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FileOptions {
    /// The container. The default is the first workload.
    #[serde(skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// Act with the rights of this `USER[:GROUP]`, by name or number. The default is the container's.
    #[serde(skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// For `read_file`, refuse a longer file. The default is 16 MiB.
    #[serde(skip_serializing_if = "is_default")]
    pub max_size: Option<ByteSize>,
    /// For `write_file`, the file's mode. The default is the old file's, or what the umask leaves of 0666.
    #[serde(skip_serializing_if = "is_default", deserialize_with = "mode")]
    #[schemars(with = "Option<Mode>")]
    pub mode: Option<u32>,
    /// For `stat` of a link, describe what it leads to.
    #[serde(skip_serializing_if = "is_default")]
    pub follow_link: bool,
    /// For `remove`, take a folder with all that is in it.
    #[serde(skip_serializing_if = "is_default")]
    pub recursive: bool,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl FileOptions {
    setter!(container: Option<impl Into<String>>);
    setter!(user: Option<impl Into<String>>);
    setter!(max_size: Option<ByteSize>);
    setter!(mode: Option<u32>);
    setter!(follow_link: bool);
    setter!(recursive: bool);
    setter!(if_id: Option<SandboxId>);

    /// Checks the options and a call's path without a runtime.
    pub fn validate(&self, path: &str) -> Result<()> {
        let (shown, longest) = (excerpt(path), limits::ARCHIVE_NAME_BYTES);
        require!(path.starts_with('/'), "the path {shown:?} must be absolute");
        require!(!path.contains('\0'), "the path {shown:?} has a NUL in it");
        require!(path.len() < longest, "the path {shown:?} is past the limit of {longest} bytes");
        require!(self.mode.is_none_or(|mode| mode <= 0o7777), "the mode is above 0o7777");
        process(&Env::default(), self.user.as_deref(), None)
    }
}

words! {
    /// What a file is.
    FileKind("a kind of file") else Other {
        /// A regular file.
        File = "file",
        /// A folder.
        Directory = "directory",
        /// A symbolic link.
        Symlink = "symlink",
        /// A device, a FIFO or a socket.
        Other = "other",
    }
}

/// A file in a container, as the sandbox describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileInfo {
    /// The last part of its path, with U+FFFD for bytes that are not UTF-8.
    pub name: String,
    /// What it is.
    pub kind: FileKind,
    /// Its size in bytes.
    pub size: u64,
    /// Its permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written.
    #[schemars(with = "Time")]
    pub modified: Timestamp,
    /// The text of a link.
    pub target: Option<String>,
}

impl FileInfo {
    /// A file of root's, written in 1970.
    pub fn new(name: impl Into<String>, kind: FileKind, size: u64, mode: u32) -> Self {
        let (name, modified) = (name.into(), Timestamp::UNIX_EPOCH);
        Self { name, kind, size, mode, uid: 0, gid: 0, modified, target: None }
    }
}
