//! A connection's own task: it reads, it writes, and it gives up on a guest that has fallen silent.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;
use sandbox_driver_api::{Error, ErrorKind, OutputStream, StreamKind, Writer};
use tokio::io::AsyncWriteExt;
use tokio::sync::oneshot;

use crate::errors::{lost, nonsense};
use crate::protocol::{CHUNK_BYTES, Decoder, Message, REPLY_BYTES};
use crate::state::{Shared, Slot};

/// How often a guest with a call in flight has to give a sign of life.
pub(crate) const HEARTBEAT: Duration = Duration::from_secs(1);
/// Half the time after which the guest leaves by itself.
const IDLE: Duration = Duration::from_secs(30);
/// How much is kept of what comes in place of a hello.
const EXCERPT_BYTES: usize = 400;
/// Only a guest that reads nothing lets this much pile up.
const MOST_UNSENT_BYTES: usize = 64 << 20;

/// How long the guest gets.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Timeouts {
    /// To start a command, and for each step of any other call. The default is 60 s.
    pub step: Duration,
    /// To say hello, and to give a sign of life while a call is in flight. The default is 15 s.
    pub silence: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { step: Duration::from_secs(60), silence: Duration::from_secs(15) }
    }
}

/// What a driver knows of the guest's container, and the guest cannot be asked.
#[async_trait]
pub trait Container: Send + Sync + 'static {
    /// Completes once the container's task has ended and its last output has had time to come.
    async fn ended(&self) {
        std::future::pending().await
    }

    /// Whether the container is paused, which explains any silence.
    async fn is_paused(&self) -> bool {
        false
    }

    /// Whether the guest was killed by the end of its container, and so every command with it.
    async fn took_guest_with_it(&self) -> bool {
        false
    }
}

/// A guest that is a plain process.
impl Container for () {}

pub(crate) struct Supervisor {
    pub shared: Arc<Shared>,
    pub container: Box<dyn Container>,
    pub timeouts: Timeouts,
}

impl Supervisor {
    /// Runs until the connection breaks or is idle, or `unwanted` says that its last handle is gone.
    pub(crate) async fn run(
        self,
        input: Writer,
        output: OutputStream,
        unwanted: oneshot::Receiver<()>,
    ) {
        let error = tokio::select! {
            // The reading comes last, since a flood would leave the others no share of the task's budget.
            biased;
            error = self.write(input, unwanted) => error,
            error = self.listen() => error,
            () = self.container.ended() => lost(ErrorKind::Runtime, "has ended with its container"),
            error = self.read(output) => error,
        };
        let has_commands = self.shared.update(|state| {
            state.broken = Some(error.clone());
            state.slots.values().any(Slot::is_running)
        });
        let may_be_killed = has_commands && error.kind() != ErrorKind::Timeout;
        if may_be_killed && self.container.took_guest_with_it().await {
            self.shared.lock().slots.values_mut().for_each(Slot::die_with_container);
        }
        self.shared.lock().fail(&error);
    }

    async fn read(&self, mut output: OutputStream) -> Error {
        let (mut decoder, mut said, mut noise) = (Decoder::new(REPLY_BYTES), Vec::new(), 0);
        let broke = |why: Error| lost(ErrorKind::Runtime, format_args!("was cut off: {why}"));
        let error = loop {
            let piece = match output.next().await {
                None => break lost(ErrorKind::Runtime, "has ended"),
                Some(Err(error)) => break broke(error),
                Some(Ok(piece)) => piece,
            };
            // A runtime that cannot start the guest says why on either stream.
            let room = EXCERPT_BYTES.saturating_sub(said.len());
            said.extend(piece.bytes.iter().take(room));
            if piece.stream == StreamKind::Stderr {
                noise += piece.bytes.len();
                if noise > CHUNK_BYTES {
                    break nonsense("a flood on its standard error");
                }
                continue;
            }
            decoder.push(&piece.bytes);
            let accepted = self.shared.update(|state| {
                while let Some(frame) = decoder.next_frame().map_err(nonsense)? {
                    state.accept(frame)?;
                }
                state.waiters.wake();
                match state.outbox.len() > MOST_UNSENT_BYTES {
                    true => Err(lost(ErrorKind::Runtime, "reads nothing")),
                    false => Ok(()),
                }
            });
            if let Err(error) = accepted {
                break error;
            }
            // A stream that is always ready must not keep the timers from running.
            tokio::task::consume_budget().await;
        };
        match String::from_utf8_lossy(&said).trim() {
            said if self.shared.lock().uid.is_none() && !said.is_empty() => {
                lost(ErrorKind::Runtime, format_args!("did not start: {said:?}"))
            }
            _ => error,
        }
    }

    async fn write(&self, mut input: Writer, mut unwanted: oneshot::Receiver<()>) -> Error {
        let mut mail = Vec::new();
        let sent = async {
            loop {
                let is_last = tokio::select! {
                    () = self.shared.has_mail.notified() => false,
                    _ = &mut unwanted => true,
                };
                mail.clear();
                mail.shrink_to(2 * CHUNK_BYTES);
                self.shared.update(|state| {
                    std::mem::swap(&mut state.outbox, &mut mail);
                    state.waiters.wake();
                });
                input.write_all(&mail).await?;
                input.flush().await?;
                if is_last {
                    return input.shutdown().await;
                }
            }
        };
        // The guest may have had last words, and the end of its output tells what became of it.
        let _ = sent.await;
        tokio::time::sleep(HEARTBEAT).await;
        lost(ErrorKind::Runtime, "no longer reads its input")
    }

    /// It counts beats and not time, so that a driver that was itself frozen blames nobody.
    async fn listen(&self) -> Error {
        let (mut frames, mut silent) = (0, Duration::ZERO);
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let is_idle = self.shared.update(|state| {
                let is_waiting = state.slots.values().any(|slot| !slot.is_closed);
                let was_heard = std::mem::replace(&mut frames, state.frames) != state.frames;
                silent = if is_waiting && !was_heard { silent + HEARTBEAT } else { Duration::ZERO };
                if is_waiting {
                    state.used = tokio::time::Instant::now();
                    Message::Ping.encode(0, &mut state.outbox);
                }
                state.uid.is_some() && state.used.elapsed() >= IDLE
            });
            if is_idle {
                return lost(ErrorKind::Runtime, "has left, since it was idle");
            }
            if silent >= self.timeouts.silence / 3 && self.container.is_paused().await {
                silent = Duration::ZERO;
            } else if silent >= self.timeouts.silence {
                return lost(ErrorKind::Timeout, format_args!("has not answered for {silent:?}"));
            }
        }
    }
}
