//! One check of a probe. It gives a pass, or else why not, or `None` if it could not be run.

use std::io;
use std::time::Duration;

use sandbox_driver_api::{Duplex, Error, ErrorKind, Exec, Reason, Result, Subject};
use sandbox_driver_guest::Guest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::excerpt::Excerpt;

/// Room for an HTTP status line.
const STATUS_LINE_BYTES: u64 = 1024;
/// How much of a command's output is kept as its answer.
const ANSWER_BYTES: usize = 512;

/// Connects to a port through a guest, and with a `path` sends a GET. An error is the guest's own.
pub async fn check_port(
    guest: Guest,
    port: u16,
    path: Option<&str>,
    timeout: Duration,
) -> Result<Option<Result<(), String>>> {
    let exchange = async {
        let connection = guest.dial(port).await?;
        let Some(path) = path else { return Ok(()) };
        http_get(connection, port, path).await.map_err(|error| {
            let own = |error| Error::runtime(format!("port {port}: {error}"));
            error.downcast().unwrap_or_else(own)
        })
    };
    match tokio::time::timeout(timeout, exchange).await {
        Ok(Err(error)) if error.subject() == Some(Subject::Guest) => Err(error),
        Ok(answered) => Ok(Some(answered.map_err(|error| error.to_string()))),
        Err(_) => Ok(guest.answers().await.then(|| Err(format!("no answer within {timeout:?}")))),
    }
}

/// Runs a command that has this `timeout`. Running out of it counts only if the runtime `is_serving`.
pub async fn check_command(
    starting: impl Future<Output = Result<Exec>>,
    timeout: Duration,
    is_serving: impl Future<Output = bool>,
) -> Option<Result<(), String>> {
    let mut said = Excerpt::new(ANSWER_BYTES);
    let ran: Result<_> = async {
        let exec = starting.await?;
        said.read(exec.output).await?;
        exec.process.wait().await
    }
    .await;
    let end = match ran {
        Ok(Some(0)) => return Some(Ok(())),
        Ok(code) => format!("the command exited {}", code?),
        Err(error) if error.reason() == Some(Reason::Lost) => return None,
        Err(error) if error.kind() == ErrorKind::StartFailed => error.to_string(),
        Err(error) if error.kind() == ErrorKind::Timeout => {
            is_serving.await.then(|| format!("no answer within {timeout:?}"))?
        }
        Err(_) => return None,
    };
    let said = said.lines().join(" | ");
    Some(Err(if said.is_empty() { end } else { format!("{end}: {said}") }))
}

pub(crate) async fn http_get(
    mut connection: impl Duplex + Unpin,
    port: u16,
    path: &str,
) -> io::Result<()> {
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\nUser-Agent: sandbox-driver\r\nConnection: close\r\n\r\n"
    );
    connection.write_all(request.as_bytes()).await?;
    let (mut reply, mut head) = (connection.take(STATUS_LINE_BYTES), Vec::new());
    loop {
        let ended = reply.read_buf(&mut head).await? == 0;
        let mut response = httparse::Response::new(&mut []);
        // Only the status matters, and it is filled in whatever becomes of the headers.
        let parsed = response.parse(&head);
        match response.code {
            Some(200..400) => return Ok(()),
            Some(code) => return Err(io::Error::other(format!("HTTP status {code}"))),
            None if ended || parsed.is_err() => {
                return Err(io::Error::other("the reply is not HTTP"));
            }
            None => {}
        }
    }
}
