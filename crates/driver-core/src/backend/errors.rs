//! The errors that every backend gives, so that all word them alike.

use sandbox_driver_api::{ContainerId, Error, ErrorKind, Reason, Subject};

/// The error for an image that the runtime does not have.
pub fn image_not_found(image: &str) -> Error {
    Error::new(
        ErrorKind::ImageNotFound,
        format!("the runtime has no image {image:?}: load or pull it first"),
    )
}

/// The error for a network that the runtime does not have.
pub fn network_not_found(name: &str) -> Error {
    Error::invalid(format!("the runtime has no `network` named {name:?}"))
}

/// The error for a spec field that the runtime's host cannot enforce.
pub fn not_on_this_host(field: &str) -> Error {
    Error::unsupported(format_args!("the field `{field}` on this host"))
}

/// The error for a path that a container does not have.
pub fn path_not_found(path: &str) -> Error {
    Error::new(ErrorKind::PathNotFound, format!("the container has no {path:?}"))
        .about(Subject::Path, Reason::NotFound)
}

/// The error for a container that was there a moment ago.
pub fn container_gone(id: &ContainerId) -> Error {
    Error::runtime(format!("the container {id} is gone"))
}

/// Turns the runtime's refusal to start a command into `StartFailed`, and leaves other errors.
pub fn start_failed(error: Error) -> Error {
    match error.kind() {
        ErrorKind::Runtime => Error::new(ErrorKind::StartFailed, error.message()),
        _ => error,
    }
}

/// The error for egress rules on a network whose frames the host's bridge does not see.
pub fn not_a_bridge(network: &str) -> Error {
    Error::unsupported(format_args!(
        "`egress` on the network {network}, which is not a Linux bridge"
    ))
}
