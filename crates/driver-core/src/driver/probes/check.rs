//! One check of one probe.

use std::io;
use std::sync::Arc;

use sandbox_driver_api::{
    Check, Duplex, Error, ErrorKind, ExecRequest, Probe, Reason, Result, Subject,
};
use sandbox_driver_guest::Guest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::driver::link::Link;
use crate::driver::transfer::{Commands, Excerpt, Guests};
use crate::model::deadlines::FOLLOW_UP_TIMEOUT;
use crate::model::{Answer, Member, ProbeKind, Record, TaskRecord};

/// Room for an HTTP status line.
const STATUS_LINE_BYTES: u64 = 1024;
/// How much of a command's output is kept as its answer.
const ANSWER_BYTES: usize = 512;

pub(super) struct Checker {
    link: Arc<Link>,
    commands: Commands,
    guests: Guests,
}

impl Checker {
    pub(super) fn new(link: Arc<Link>, commands: Commands, guests: Guests) -> Self {
        Self { link, commands, guests }
    }

    /// Whether it passed, or else why not. `None` if it could not be run.
    pub(super) async fn run(
        &self,
        record: &Record,
        member: &Member,
        task: &TaskRecord,
        (kind, probe): (ProbeKind, &Probe),
    ) -> Option<Result<(), String>> {
        let late = || Err(format!("no answer within {:?}", probe.timeout));
        let (port, path) = match &probe.check {
            Check::Tcp(port) => (*port, None),
            Check::Http { port, path, .. } => (*port, Some(path)),
            Check::Exec(command) => {
                return self.run_command(record, member, command, probe).await;
            }
            _ => return None,
        };
        // From outside is best where that can be had, since it runs nothing in the sandbox.
        let is_in_reach = self.link.cannot_dial().is_none() && self.link.is_on_host(record, member);
        if !is_in_reach && member.guest.is_some() {
            let is_harmless = kind == ProbeKind::Readiness && !task.probe(kind).passed;
            return self
                .dial_through_guest(record, member, (port, path), (probe, is_harmless))
                .await;
        }
        let (kernel, task) = (
            self.link.local_kernel().ok()?,
            self.link.candidate(record, member, task.pid?).filter(|_| !member.is_gvisor)?,
        );
        let exchange = async {
            let answered = match (kernel.dial(&task, port).await.ok()?, path) {
                (Ok(connection), Some(path)) => get(connection, port, path).await,
                (connected, _) => connected.map(drop),
            };
            Some(answered.map_err(|error| format!("port {port}: {error}")))
        };
        tokio::time::timeout(probe.timeout, exchange).await.unwrap_or_else(|_| Some(late()))
    }

    /// A guest that is lost, silent or cannot run says nothing of the workload. The last is still given
    /// as the answer where a failure `is_harmless`, so that the status says why it is not ready.
    async fn dial_through_guest(
        &self,
        record: &Record,
        member: &Member,
        (port, path): (u16, Option<&String>),
        (probe, is_harmless): (&Probe, bool),
    ) -> Option<Result<(), String>> {
        let check = |guest: Guest| async move {
            let exchange = async {
                let connection = guest.dial(port).await?;
                let Some(path) = path else { return Ok(()) };
                get(connection, port, path).await.map_err(|error| {
                    let own = |error| Error::runtime(format!("port {port}: {error}"));
                    error.downcast().unwrap_or_else(own)
                })
            };
            match tokio::time::timeout(probe.timeout, exchange).await {
                Ok(Err(error)) if error.subject() == Some(Subject::Guest) => Err(error),
                Ok(answered) => Ok(Some(answered.map_err(|error| error.to_string()))),
                Err(_) => Ok(guest
                    .answers()
                    .await
                    .then(|| Err(format!("no answer within {:?}", probe.timeout)))),
            }
        };
        self.guests.call(record, member, None, check).await.unwrap_or_else(|error| {
            let cannot_run = error.kind() == ErrorKind::Unsupported;
            (cannot_run && is_harmless).then(|| Err(error.to_string()))
        })
    }

    async fn run_command(
        &self,
        record: &Record,
        member: &Member,
        command: &[String],
        probe: &Probe,
    ) -> Option<Result<(), String>> {
        let mut said = Excerpt::new(ANSWER_BYTES);
        let ran: Result<_> = async {
            let request = ExecRequest::new(command).timeout(probe.timeout);
            let exec = self.commands.start(record, member, request).await?;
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
                let serving =
                    matches!(self.link.ping(FOLLOW_UP_TIMEOUT).await.answer, Answer::Serving(_));
                serving.then(|| format!("no answer within {:?}", probe.timeout))?
            }
            Err(_) => return None,
        };
        let said = said.lines().join(" | ");
        Some(Err(if said.is_empty() { end } else { format!("{end}: {said}") }))
    }
}

async fn get(mut connection: impl Duplex + Unpin, port: u16, path: &str) -> io::Result<()> {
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
