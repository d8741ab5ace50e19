//! Running a command in a container, with its output captured.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use sandbox_driver_api::{
    Capability, Error, ErrorKind, ExecOutput, ExecRequest, Result, Signal, limits,
};

use super::engine::{Engine, in_time, published, require_answer};
use super::holds::candidate;
use crate::backend::{ExecSession, Output};
use crate::model::{Member, Record};

pub(super) fn member_named<'a>(record: &'a Record, name: &str) -> Result<&'a Member> {
    let unknown = || Error::invalid(format!("{} has no container named {name:?}", record.name()));
    record.current.member(name).ok_or_else(unknown)
}

impl Engine {
    pub(super) async fn exec(
        self: &Arc<Self>,
        name: &str,
        request: ExecRequest,
    ) -> Result<ExecOutput> {
        self.require(Capability::Exec, "exec")?;
        if request.command.is_empty() || request.command.iter().any(|word| word.contains('\0')) {
            return Err(Error::invalid("the command is empty, or contains a NUL byte"));
        }
        let record = self.look(&self.find(name).await?.id).await?;
        require_answer(&record)?;
        let first = record.current.spec.containers.first().map(|container| &container.name);
        let member =
            member_named(&record, request.container.as_ref().or(first).map_or("", String::as_str))?;
        if member.alive().is_none_or(|life| life.paused) {
            let phase = published(&record)?.phase;
            let message =
                format!("cannot exec in {name}: it is {phase}, and {} is not running", member.name);
            return Err(Error::new(ErrorKind::WrongPhase, message));
        }
        let (engine, member) = (self.clone(), member.clone());
        self.detached(async move {
            engine.run(&record, &member, &request.command, request.timeout).await
        })
        .await
    }

    /// Runs a command. The time limit starts once the runtime has taken it on.
    pub(super) async fn run(
        &self,
        record: &Record,
        member: &Member,
        command: &[String],
        limit: Option<Duration>,
    ) -> Result<ExecOutput> {
        let container =
            member.container.as_ref().ok_or_else(|| Error::runtime("it has no container"))?;
        let starting = self.backend.exec(container, command);
        let mut session = in_time(self.config.operation_timeout, starting).await?;
        let Some(limit) = limit else { return capture(&mut *session).await };
        if let Ok(output) = tokio::time::timeout(limit, capture(&mut *session)).await {
            return output;
        }
        if let Some(pid) = self.ask(session.abort()).await? {
            let process = candidate(record, member, pid).zip(self.local_kernel().ok());
            let hold = process.and_then(|(process, kernel)| kernel.attach(&process).ok());
            if !hold.is_some_and(|hold| hold.signal(Signal::KILL)) {
                tracing::debug!(pid, "a command that timed out is gone, or out of reach");
            }
        }
        let message = format!("the command did not end within {limit:?}");
        Err(Error::new(ErrorKind::Timeout, message).with_outcome_unknown())
    }
}

async fn capture(session: &mut dyn ExecSession) -> Result<ExecOutput> {
    let mut output = ExecOutput::default();
    let (mut stdout, mut stderr) = (BytesMut::new(), BytesMut::new());
    while let Some(piece) = session.next().await? {
        let (kept, bytes) = match piece {
            Output::Stdout(bytes) => (&mut stdout, bytes),
            Output::Stderr(bytes) => (&mut stderr, bytes),
        };
        let room = limits::EXEC_OUTPUT_BYTES - kept.len();
        output.truncated |= bytes.len() > room;
        kept.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }
    output.code = session.wait().await?;
    (output.stdout, output.stderr) = (stdout.freeze(), stderr.freeze());
    Ok(output)
}
