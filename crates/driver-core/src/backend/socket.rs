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
    let stat = crate::procfs::Stat::read(pid?).ok()?;
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let name = format!("pid {} from tick {} of boot {}", stat.pid, stat.started, boot.trim());
    stat.program.starts_with(program).then_some(name)
}

/// Names the process that answers HTTP on the socket, as [`daemon_instance`] does.
///
/// Under socket activation the peer is systemd, which made the socket. The kernel also tells who
/// wrote each reply, and that is the daemon.
pub async fn serving_process(path: &Path, program: &str) -> Option<String> {
    daemon_instance(serving_pid(path, program).await, program)
}

/// The pid of that process.
pub async fn serving_pid(path: &Path, program: &str) -> Option<u32> {
    let mut stream = connect(path).await.ok()?;
    // Across pid namespaces the writer's pid would be 0 too.
    let peer = peer_of(&stream).filter(|pid| *pid > 0)?;
    let is_daemon = |pid: &u32| daemon_instance(Some(*pid), program).is_some();
    if is_daemon(&peer) { Some(peer) } else { writer_of_reply(&mut stream).await.filter(is_daemon) }
}

#[cfg(target_os = "linux")]
async fn writer_of_reply(stream: &mut UnixStream) -> Option<u32> {
    use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
    use tokio::io::{AsyncWriteExt, Interest};

    rustix::net::sockopt::set_socket_passcred(&*stream, true).ok()?;
    stream.write_all(b"GET /_ping HTTP/1.1\r\nHost: localhost\r\n\r\n").await.ok()?;
    let receive = || {
        let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        let (mut control, mut reply) = (RecvAncillaryBuffer::new(&mut space), [0; 1024]);
        let mut parts = [io::IoSliceMut::new(&mut reply)];
        rustix::net::recvmsg(&*stream, &mut parts, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        Ok(control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmCredentials(writer) => Some(writer.pid.as_raw_pid()),
            _ => None,
        }))
    };
    stream.async_io(Interest::READABLE, receive).await.ok()??.try_into().ok()
}

#[cfg(not(target_os = "linux"))]
async fn writer_of_reply(_: &mut UnixStream) -> Option<u32> {
    None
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

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::os::fd::OwnedFd;
    use std::process::Stdio;

    use super::*;

    /// This process makes the socket, as systemd does, and `cat` answers on it.
    #[tokio::test]
    async fn the_process_that_answers_is_named_and_not_the_one_that_listens() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("activated.sock");
        let listener = tokio::net::UnixListener::bind(&path).unwrap();
        let activate = async {
            let (mut stream, _) = listener.accept().await.unwrap();
            // A daemon answers only a request. What is written before it may not name its writer.
            tokio::io::AsyncReadExt::read_u8(&mut stream).await.unwrap();
            let stream = stream.into_std().unwrap();
            stream.set_nonblocking(false).unwrap();
            let mut cat = tokio::process::Command::new("cat");
            // It prints its own status, and then waits for its input.
            cat.args(["/proc/self/stat", "-"]).stdin(Stdio::piped());
            cat.stdout(OwnedFd::from(stream)).kill_on_drop(true).spawn().unwrap()
        };
        let (named, cat) = tokio::join!(serving_process(&path, "cat"), activate);
        assert!(named.is_some());
        assert_eq!(named, daemon_instance(cat.id(), "cat"));
    }
}
