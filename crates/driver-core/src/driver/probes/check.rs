//! One check of one probe.

use std::sync::Arc;

use sandbox_driver_api::{Check, ErrorKind, ExecRequest, Probe};

use crate::driver::link::Link;
use crate::driver::transfer::{Commands, Guests};
use crate::model::deadlines::FOLLOW_UP_TIMEOUT;
use crate::model::{Answer, Member, ProbeKind, Record, TaskRecord};
use crate::parts::{check_command, check_port, http_get};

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
                (Ok(connection), Some(path)) => http_get(connection, port, path).await,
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
        let check = |guest| check_port(guest, port, path.map(String::as_str), probe.timeout);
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
        let request = ExecRequest::new(command).timeout(probe.timeout);
        let is_serving =
            async { matches!(self.link.ping(FOLLOW_UP_TIMEOUT).await.answer, Answer::Serving(_)) };
        check_command(self.commands.start(record, member, request), probe.timeout, is_serving).await
    }
}
