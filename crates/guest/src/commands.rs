//! Commands through the guest.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver_api::{
    Error, ErrorKind, Exec, ExecProcess, ExecRequest, ExecResult, Output, Result, Signal,
    TerminalSize, Writer,
};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::channel::{Channel, Incoming, Outgoing};
use crate::connection::Guest;
use crate::errors::{lost, nonsense};
use crate::protocol::{Exit, Message, PIECE_COST, Request, Run, Size};

/// How long after a command's timeout the guest gets to say that it has killed it.
const VERDICT: Duration = Duration::from_secs(2);
/// Far more output than can be on its way when a command ends.
const TAIL_BYTES: usize = 64 << 20;

pub(crate) fn run_of(request: &ExecRequest, detach: Option<(String, u32)>) -> Request {
    let run = Run {
        command: request.command.clone(),
        env: request.env.iter().map(|(key, value)| (key.clone(), value.clone())).collect(),
        workdir: request.workdir.clone(),
        stdin: request.stdin,
        terminal: request.tty.map(size_of),
        timeout_ms: request.timeout.map(|limit| limit.as_micros().div_ceil(1000) as u64),
        detach,
    };
    Request::Run { run }
}

fn size_of(size: TerminalSize) -> Size {
    Size { columns: size.columns, rows: size.rows }
}

pub(crate) fn result_of(exit: Exit) -> ExecResult {
    let result = ExecResult::default().timed_out(exit.timed_out);
    match exit.status.map(|status| (status >> 8 & 0xff, Signal::try_from(status & 0x7f))) {
        Some((_, Ok(signal))) => result.code(signal.exit_code()).signal(signal),
        Some((code, Err(_))) => result.code(code),
        None => result,
    }
}

impl Guest {
    /// Starts a command as the guest's own user, whichever the request names.
    pub async fn spawn(&self, request: &ExecRequest) -> Result<Exec> {
        let channel = Channel::open(self, run_of(request, None))?;
        let arm = || request.timeout.map(|limit| give_up_after(&channel, limit));
        let starting = arm();
        if self.in_time(channel.until(|slot| slot.pid)).await? == 0 {
            return Err(nonsense("the pid 0"));
        }
        // The guest counts from the start, however long that took.
        drop(starting);
        let deadline = arm();
        let stdin = request.stdin.then(|| Box::pin(Outgoing::new(channel.clone())) as Writer);
        Ok(Process::new(channel, request.timeout, deadline).into_exec(stdin))
    }
}

/// The guest enforces a timeout. This only keeps the caller from waiting on a guest that does not.
fn give_up_after(channel: &Arc<Channel>, limit: Duration) -> AbortOnDropHandle<()> {
    let channel = Arc::downgrade(channel);
    AbortOnDropHandle::new(tokio::spawn(async move {
        // In two steps, so that a driver that was frozen still waits for what came meanwhile.
        sleep(limit).await;
        sleep(VERDICT).await;
        let Some(channel) = channel.upgrade() else { return };
        if channel.with(|slot, _| slot.exit.is_none() && !slot.is_closed) {
            channel.send(&Message::Kill { forget: false });
            channel.guest.retire();
            let what = format_args!(
                "has not said that the command ended within {limit:?}, and it may still run"
            );
            channel.with(|slot, _| slot.fail(lost(ErrorKind::Timeout, what)));
        }
    }))
}

pub(crate) struct Process {
    channel: Arc<Channel>,
    limit: Option<Duration>,
    _deadline: Option<AbortOnDropHandle<()>>,
}

impl Process {
    pub(crate) fn new(
        channel: Arc<Channel>,
        limit: Option<Duration>,
        deadline: Option<AbortOnDropHandle<()>>,
    ) -> Self {
        Self { channel, limit, _deadline: deadline }
    }

    pub(crate) fn into_exec(self, stdin: Option<Writer>) -> Exec {
        let process = Arc::new(self);
        let output = stream::try_unfold(Pieces::new(process.clone()), async |mut pieces| {
            Ok(pieces.next().await?.map(|piece| (piece, pieces)))
        });
        Exec::new(stdin, output.fuse().boxed(), process)
    }

    async fn exit(&self) -> Result<Exit> {
        self.channel.until(|slot| slot.exit).await
    }

    async fn ask(&self, message: Message) -> Result<()> {
        if self.channel.ask(message).await? { Err(beyond_reach()) } else { Ok(()) }
    }
}

/// A command's output. Once the command has ended, the rest is bounded in size and in time.
struct Pieces {
    incoming: Incoming,
    process: Arc<Process>,
    bytes_left: usize,
    time_left: Duration,
}

impl Pieces {
    fn new(process: Arc<Process>) -> Self {
        let (incoming, time_left) =
            (Incoming::new(process.channel.clone()), process.channel.guest.timeouts.silence);
        Self { incoming, process, bytes_left: TAIL_BYTES, time_left }
    }

    async fn next(&mut self) -> Result<Option<Output>> {
        let channel = &self.process.channel;
        let early = tokio::select! {
            biased;
            Ok(_) = channel.until(|slot| slot.exit) => None,
            piece = self.incoming.try_next() => Some(piece?),
        };
        let piece = match early {
            Some(piece) => piece,
            None => {
                let endless = || {
                    channel.guest.retire();
                    lost(ErrorKind::Timeout, "does not end the output of a command that has ended")
                };
                let began = Instant::now();
                let piece = timeout(self.time_left, self.incoming.try_next())
                    .await
                    .map_err(|_| endless())??;
                self.time_left = self.time_left.saturating_sub(began.elapsed());
                let cost = piece.as_ref().map_or(0, |piece| piece.bytes.len() + PIECE_COST);
                self.bytes_left = self.bytes_left.checked_sub(cost).ok_or_else(endless)?;
                piece
            }
        };
        if piece.is_none() {
            self.process.wait().await?;
        }
        Ok(piece)
    }
}

pub(crate) fn beyond_reach() -> Error {
    Error::runtime("a process of the command has become another user's, and still runs")
}

#[async_trait]
impl ExecProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        let exit = self.exit().await?;
        if !exit.timed_out {
            return Ok(result_of(exit).code);
        }
        let left = exit.beyond_reach.then(|| format!(", and {}", beyond_reach()));
        let limit = self.limit.unwrap_or_default();
        let message =
            format!("the command did not end within {limit:?}{}", left.unwrap_or_default());
        Err(Error::new(ErrorKind::Timeout, message).with_outcome_unknown())
    }

    async fn result(&self) -> Result<ExecResult> {
        self.exit().await.map(result_of)
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.channel.send(&Message::Resize { size: size_of(size) });
        Ok(())
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.ask(Message::Signal { number: signal.number() }).await
    }

    async fn kill(&self) -> Result<()> {
        self.ask(Message::Kill { forget: false }).await
    }
}
