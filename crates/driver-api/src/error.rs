//! The error of every driver call.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::SandboxId;

/// The result of a driver call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

words! {
    /// What went wrong. Whether to try again is a separate question: see [`Error::is_retryable`].
    ErrorKind("an error kind") else Other {
        /// This owner has no sandbox of that name.
        NotFound = "not_found",
        /// The name is taken.
        AlreadyExists = "already_exists",
        /// A spec, URL or option is malformed or past a limit.
        InvalidInput = "invalid_input",
        /// The backend cannot do this. The message names the field or the operation.
        Unsupported = "unsupported",
        /// The runtime does not have the image.
        ImageNotFound = "image_not_found",
        /// The container has no such file or folder.
        PathNotFound = "path_not_found",
        /// A registry refused the pull, or could not be reached.
        Registry = "registry",
        /// The container's command could not be started.
        StartFailed = "start_failed",
        /// The sandbox is in a phase where the call makes no sense.
        WrongPhase = "wrong_phase",
        /// Another operation holds the sandbox, or changed it first, or the name has another id.
        Conflict = "conflict",
        /// The runtime cannot be asked. This says nothing about any sandbox.
        Unreachable = "unreachable",
        /// The runtime's socket is closed to this user, or a [path](Subject::Path) in a container
        /// to the one who was named.
        PermissionDenied = "permission_denied",
        /// The deadline passed.
        Timeout = "timeout",
        /// The state folder cannot be read or written, or belongs to another runtime.
        Store = "store",
        /// The runtime answered with an error, or with something that makes no sense.
        Runtime = "runtime",
        /// One from a later release.
        Other = "other",
        /// A path in a container is a folder, where a file is needed.
        IsADirectory = "is_a_directory",
        /// Nothing in the sandbox listens on that port.
        ConnectionRefused = "connection_refused",
        /// The container has no detached command with that id.
        CommandNotFound = "command_not_found",
    }
}

words! {
    /// The thing inside a sandbox that an error is about.
    Subject("a subject") else Other {
        /// A command's program.
        Program = "program",
        /// A command's working directory.
        Workdir = "workdir",
        /// The user or group to act as.
        User = "user",
        /// A file or folder.
        Path = "path",
        /// The guest, which the workload may have killed, frozen or imitated.
        Guest = "guest",
        /// One from a later release.
        Other = "other",
    }
}

words! {
    /// What is the matter with an error's [`Subject`].
    Reason("a reason") else Other {
        /// It does not exist.
        NotFound = "not_found",
        /// The user lacks the right.
        PermissionDenied = "permission_denied",
        /// It is a folder.
        IsADirectory = "is_a_directory",
        /// It, or something on the way to it, is not a folder.
        NotADirectory = "not_a_directory",
        /// It is a device, a FIFO or a socket.
        NotAFile = "not_a_file",
        /// It is a folder with something in it.
        NotEmpty = "not_empty",
        /// The kernel cannot run it.
        NotExecutable = "not_executable",
        /// It is past a limit on size.
        TooLarge = "too_large",
        /// It is on a read-only file system.
        ReadOnly = "read_only",
        /// Its file system is full.
        NoSpace = "no_space",
        /// The sandbox has reached its limit on processes, memory or open files.
        Exhausted = "exhausted",
        /// It has died, fallen silent, or stopped making sense.
        Lost = "lost",
        /// Something else, which the message says.
        Other = "other",
    }
}

/// A failed call: a [kind](ErrorKind) for programs and a message for people.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize, JsonSchema)]
#[schemars(description = "A failed call: a kind for programs and a message for people.")]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Whether the call may have taken effect all the same.
    #[serde(default)]
    outcome_unknown: bool,
    /// Set where the kind alone would invite a retry that cannot succeed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    permanent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    subject: Option<Subject>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
    #[serde(skip)]
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of a call that had no effect.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            outcome_unknown: false,
            permanent: false,
            subject: None,
            reason: None,
            source: None,
        }
    }

    /// An [`ErrorKind::InvalidInput`] error.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An [`ErrorKind::Runtime`] error.
    pub fn runtime(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Runtime, message)
    }

    /// An [`ErrorKind::Unsupported`] error that names the field or operation.
    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, format!("this driver does not support {what}"))
    }

    /// The [`ErrorKind::NotFound`] error for a sandbox.
    pub fn no_such_sandbox(name: &str) -> Self {
        Self::new(ErrorKind::NotFound, format!("there is no sandbox named {name:?}"))
    }

    /// Checks a call's `if_id` against the sandbox that has the name. For drivers.
    ///
    /// Another id gives an [`ErrorKind::Conflict`] that is not [retryable](Self::is_retryable),
    /// since an id never comes back.
    pub fn check_id(name: &str, found: &SandboxId, if_id: Option<&SandboxId>) -> Result<()> {
        let Some(wanted) = if_id.filter(|wanted| *wanted != found) else { return Ok(()) };
        let wanted = excerpt(wanted.as_str());
        let message = format!("{name} is the sandbox {found}, not {wanted:?}");
        Err(Self { permanent: true, ..Self::new(ErrorKind::Conflict, message) })
    }

    /// The [`ErrorKind::InvalidInput`] error for what serde says of a document. It leaves out the
    /// value in `invalid type: string "…", expected …`, which may be a secret.
    pub fn malformed(message: &str) -> Self {
        let found = message.split_once("invalid type: ");
        let found = found.and_then(|(at, rest)| Some((at, rest.rsplit_once(", expected ")?)));
        Self::invalid(found.map_or(message.to_owned(), |(at, (value, expected))| {
            let kind = value.split(['"', '`']).next().unwrap_or_default().trim_end();
            format!("{at}found {kind}, expected {expected}")
        }))
    }

    /// The error that a driver's [`Reader`](crate::Reader) or [`Connection`](crate::Connection) has
    /// failed with, or else an [`ErrorKind::Runtime`] one.
    pub fn from_io(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(|other| Self::runtime(other.to_string()))
    }

    /// The error that ends a watch whose driver gave no reason.
    pub fn watch_ended() -> Self {
        Self::new(ErrorKind::Unreachable, "the watch has ended: its driver is closed or lost")
    }

    /// Marks that the call may have taken effect all the same.
    #[must_use]
    pub fn with_outcome_unknown(mut self) -> Self {
        self.outcome_unknown = true;
        self
    }

    /// Says what inside the sandbox the error is about, and what is the matter with it.
    #[must_use]
    pub fn about(mut self, subject: Subject, reason: Reason) -> Self {
        (self.subject, self.reason) = (Some(subject), Some(reason));
        self
    }

    /// Keeps the underlying error, for [`std::error::Error::source`].
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        self.source = Some(Arc::new(source));
        self
    }

    /// Puts what was being done in front of the message.
    #[must_use]
    pub fn context(mut self, doing: impl std::fmt::Display) -> Self {
        self.message = format!("{doing}: {}", self.message);
        self
    }

    /// Says the same in other words.
    #[must_use]
    pub fn with_message(mut self, message: impl Into<String>) -> Self {
        self.message = message.into();
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What inside the sandbox it is about. A driver with the
    /// [guest](crate::Capability::Guest) says so for commands and files.
    pub fn subject(&self) -> Option<Subject> {
        self.subject
    }

    /// What is the matter with the [`subject`](Self::subject).
    pub fn reason(&self) -> Option<Reason> {
        self.reason
    }

    /// The cause, in words.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Whether the same call may succeed later, with nobody changing anything.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::{Conflict, Timeout, Unreachable};
        matches!(self.kind, Unreachable | Timeout | Conflict) && !self.permanent
    }

    /// Whether the call may have taken effect. Ask for the status to find out.
    pub fn is_outcome_unknown(&self) -> bool {
        self.outcome_unknown
    }
}

/// The first 200 characters of a text, which is as much of its input as an error quotes.
pub fn excerpt(text: &str) -> &str {
    text.char_indices().nth(200).map_or(text, |(end, _)| &text[..end])
}
