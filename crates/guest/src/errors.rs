//! The errors of calls through the guest. Their words are the driver's: the guest gives only a
//! number and a name, which is quoted.

use std::fmt::Display;

use sandbox_driver_api::{Error, ErrorKind, Reason, Subject, excerpt};

use crate::protocol::{self, Failure, errno};

const TOO_BIG: &str = "it is too large";

/// Whether a file's content is too large, and not its name.
pub(crate) fn is_too_big(error: &Error) -> bool {
    error.reason() == Some(Reason::TooLarge) && error.message().ends_with(TOO_BIG)
}

/// Whether a call may be given to a new guest, since this one has done nothing: it was gone before
/// the request was sent, or it was [not checked](crate::Guest::unchecked) and has declined.
pub fn needs_new_guest(error: &Error) -> bool {
    error.kind() == ErrorKind::Unreachable && error.subject() == Some(Subject::Guest)
}

pub(crate) fn unsent(why: &Error) -> Error {
    Error::new(ErrorKind::Unreachable, why.message()).about(Subject::Guest, Reason::Lost)
}

pub(crate) fn declined() -> Error {
    unsent(&Error::runtime("the container's accounts have changed since its guest started"))
}

/// The error of a call whose guest is of no more use.
pub(crate) fn lost(kind: ErrorKind, what: impl Display) -> Error {
    let error = Error::new(kind, format!("the guest {what}"));
    error.about(Subject::Guest, Reason::Lost).with_outcome_unknown()
}

pub(crate) fn nonsense(what: impl Display) -> Error {
    lost(ErrorKind::Runtime, format_args!("sent {what}"))
}

pub(crate) fn no_such_command(id: &str) -> Error {
    let message = format!("the container has no detached command {:?}", excerpt(id));
    Error::new(ErrorKind::CommandNotFound, message)
}

fn explain(number: i32) -> (Reason, String) {
    let (reason, words) = match number {
        errno::ENOENT => (Reason::NotFound, "no such file or directory"),
        errno::EACCES | errno::EPERM => (Reason::PermissionDenied, "permission denied"),
        errno::EISDIR => (Reason::IsADirectory, "it is a directory"),
        errno::ENOTDIR | errno::EEXIST => (Reason::NotADirectory, "not a directory"),
        errno::ENODEV => (Reason::NotAFile, "it is not a regular file"),
        errno::ENOTEMPTY => (Reason::NotEmpty, "the directory is not empty"),
        errno::ENOEXEC => (Reason::NotExecutable, "it is not a program for this machine"),
        errno::EFBIG => (Reason::TooLarge, TOO_BIG),
        errno::E2BIG => (Reason::TooLarge, "its arguments and environment are too long"),
        errno::ENAMETOOLONG => (Reason::TooLarge, "the name is too long"),
        errno::EROFS => (Reason::ReadOnly, "the file system is read-only"),
        errno::ENOSPC | errno::EDQUOT => (Reason::NoSpace, "no space is left"),
        errno::EAGAIN => (Reason::Exhausted, "the container has reached its limit on processes"),
        errno::ENOMEM => (Reason::Exhausted, "the container is out of memory"),
        errno::EMFILE => (Reason::Exhausted, "the guest has reached its limit on open files"),
        errno::EBUSY => (Reason::Other, "it is a mount point"),
        errno::ELOOP => (Reason::Other, "it leads through too many links"),
        errno::EINVAL => (Reason::Other, "the path is not fit for that"),
        errno::EIO => (Reason::Other, "it could not be read or written whole"),
        _ => return (Reason::Other, format!("Linux gave the error {number}")),
    };
    (reason, words.to_owned())
}

pub(crate) fn refusal(Failure { subject, errno: number, name }: &Failure) -> Error {
    let name = String::from_utf8_lossy(&name.0);
    let (name, (reason, why)) = (excerpt(&name), explain(*number));
    let failed = |subject, doing: &str| {
        Error::new(ErrorKind::StartFailed, format!("cannot {doing} {name:?}: {why}"))
            .about(subject, reason)
    };
    match (subject, *number) {
        (protocol::Subject::Program, _) => failed(Subject::Program, "run"),
        (protocol::Subject::Workdir, _) => failed(Subject::Workdir, "enter the working directory"),
        (protocol::Subject::Path, _) => {
            let kind = match (reason, *number) {
                (Reason::NotFound, _) => ErrorKind::PathNotFound,
                (Reason::PermissionDenied | Reason::ReadOnly, _) => ErrorKind::PermissionDenied,
                (Reason::IsADirectory, _) => ErrorKind::IsADirectory,
                (_, errno::EBUSY | errno::ELOOP | errno::EINVAL) => ErrorKind::InvalidInput,
                (Reason::NoSpace | Reason::Exhausted | Reason::Other, _) => ErrorKind::Runtime,
                _ => ErrorKind::InvalidInput,
            };
            Error::new(kind, format!("{name:?}: {why}")).about(Subject::Path, reason)
        }
        (protocol::Subject::Port, errno::ECONNREFUSED) => {
            Error::new(ErrorKind::ConnectionRefused, "connection refused")
        }
        (protocol::Subject::Port, errno::ECONNRESET) => Error::runtime("the connection was reset"),
        (protocol::Subject::Port, _) => Error::runtime(format!("the connection failed: {why}")),
        (protocol::Subject::Job, errno::ECONNREFUSED | errno::EINVAL) => no_such_command(name),
        (protocol::Subject::Job, _) => {
            Error::runtime(format!("the keeper of the command {name:?} does not answer"))
        }
        (protocol::Subject::Lost, _) => {
            lost(ErrorKind::Runtime, "had a process killed during the call")
        }
        (protocol::Subject::Guest, errno::ENOSYS) => {
            Error::unsupported("this call in a container with an earlier release's guest")
        }
        // Only a command has a name here.
        (protocol::Subject::Guest, _) if !name.is_empty() => failed(Subject::Guest, "run"),
        (protocol::Subject::Guest, _) => {
            Error::runtime(format!("the guest cannot do it: {why}")).about(Subject::Guest, reason)
        }
    }
}

/// The error of a call that needs the guest, where none runs.
pub fn no_guest(why: impl std::fmt::Display) -> Error {
    let error = Error::new(ErrorKind::Unsupported, format!("this call needs the guest, and {why}"));
    error.about(Subject::Guest, Reason::NotFound)
}

/// Whether this is the error of [`no_guest`].
pub fn is_no_guest(error: &Error) -> bool {
    error.kind() == ErrorKind::Unsupported && error.subject() == Some(Subject::Guest)
}
