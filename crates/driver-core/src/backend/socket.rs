//! Reaching a daemon's Unix socket, with the same errors on every backend.

use std::io;
use std::path::Path;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use sandbox_driver_api::{Error, ErrorKind, Result};
use tokio::net::UnixStream;

/// The URL of a socket under a backend's scheme.
pub fn url(scheme: &str, path: &Path) -> String {
    const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'?').add(b'#');
    format!("{scheme}://{}", percent_encode(path.as_os_str().as_encoded_bytes(), ESCAPED))
}

/// Opens a new connection.
pub async fn connect(path: &Path) -> Result<UnixStream> {
    UnixStream::connect(path).await.map_err(|error| io_error(path, &error))
}

/// The pid of the process that listens on the socket: the daemon, a proxy, or systemd.
pub async fn peer_pid(path: &Path) -> Result<Option<u32>> {
    Ok(peer_of(&connect(path).await?))
}

pub(super) fn peer_of(stream: &UnixStream) -> Option<u32> {
    stream.peer_cred().ok()?.pid()?.try_into().ok()
}

/// Names the process `pid` if its program's name starts with `program`, and so is the daemon
/// itself. Two processes never get the same name, whatever pids they have.
pub fn daemon_instance(pid: Option<u32>, program: &str) -> Option<String> {
    let stat = crate::witness::Stat::read(pid?).ok()?;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let name = format!("pid {} from tick {} of boot {}", stat.pid, stat.started, boot.trim());
    stat.program.starts_with(program).then_some(name)
}

/// The error for a request that broke off, from whatever the client library made of it.
pub fn transport_error(path: &Path, error: &(dyn std::error::Error + 'static)) -> Error {
    let chain = || std::iter::successors(Some(error), |error| error.source());
    match chain().find_map(|error| error.downcast_ref::<io::Error>()) {
        Some(error) => io_error(path, error),
        None => broken(path, chain().last().unwrap_or(error)),
    }
}

fn io_error(path: &Path, error: &io::Error) -> Error {
    let shown = path.display();
    let (kind, message) = match error.kind() {
        io::ErrorKind::NotFound => {
            (ErrorKind::Unreachable, format!("the socket {shown} does not exist"))
        }
        io::ErrorKind::ConnectionRefused => {
            (ErrorKind::Unreachable, format!("nothing is listening on {shown}"))
        }
        io::ErrorKind::PermissionDenied => {
            (ErrorKind::PermissionDenied, format!("permission denied on the socket {shown}"))
        }
        io::ErrorKind::InvalidInput => {
            (ErrorKind::InvalidInput, format!("{shown} cannot be a socket: {error}"))
        }
        _ => return broken(path, error),
    };
    Error::new(kind, message)
}

fn broken(path: &Path, error: &dyn std::error::Error) -> Error {
    let message = format!("the connection to {} broke: {error}", path.display());
    Error::new(ErrorKind::Unreachable, message).with_outcome_unknown()
}
