//! The driver's end of one channel.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::{Stream, TryStreamExt};
use sandbox_driver_api::{Connection, Error, Output, Result};
use tokio::io::AsyncWrite;
use tokio_util::io::StreamReader;

use crate::connection::Guest;
use crate::errors::{nonsense, unsent};
use crate::protocol::{CHUNK_BYTES, Message, REQUEST_BYTES, Request, encode_data};
use crate::state::{OUTBOX_BYTES, Slot, State};

/// It is closed when it is dropped.
pub(crate) struct Channel {
    pub guest: Guest,
    number: u32,
}

impl Channel {
    pub(crate) fn open(guest: &Guest, request: Request) -> Result<Arc<Self>> {
        let nonce = guest.is_unchecked.then(|| uuid::Uuid::new_v4().as_u64_pair().1);
        let number = guest.shared.update(|state| {
            if let Some(error) = &state.broken {
                return Err(unsent(error));
            }
            let (number, before) = (state.last_channel + 1, state.outbox.len());
            Message::Open { request, nonce }.encode(number, &mut state.outbox);
            if state.outbox.len() - before > REQUEST_BYTES {
                state.outbox.truncate(before);
                let limit = REQUEST_BYTES >> 20;
                return Err(Error::invalid(format!(
                    "the request is past the limit of {limit} MiB"
                )));
            }
            state.last_channel = number;
            state.is_suspect |= number > u32::MAX / 2;
            state.slots.insert(number, Slot::new(nonce));
            Ok(number)
        })?;
        Ok(Arc::new(Self { guest: guest.clone(), number }))
    }

    /// Works on its slot, and may add to the outbox.
    pub(crate) fn with<T>(&self, work: impl FnOnce(&mut Slot, &mut Vec<u8>) -> T) -> T {
        self.guest.shared.update(|State { slots, outbox, .. }| {
            work(slots.entry(self.number).or_default(), outbox)
        })
    }

    pub(crate) fn send(&self, message: &Message) {
        self.with(|slot, outbox| {
            if !slot.is_closed {
                message.encode(self.number, outbox);
            }
        });
    }

    /// Sends a signal or a kill, and waits for the answer. Returns whether a process was beyond reach.
    pub(crate) async fn ask(&self, message: Message) -> Result<bool> {
        let ticket = self.with(|slot, outbox| {
            if !slot.is_closed {
                message.encode(self.number, outbox);
            }
            slot.asked += 1;
            slot.asked
        });
        let answer = self.until(|slot| match slot.answered >= ticket {
            true => Some(slot.beyond_reach),
            false => (slot.is_closed && slot.exit.is_some()).then_some(false),
        });
        self.guest.in_time(answer).await
    }

    /// Waits until `found` makes something of the slot. Fails if the channel is over without that.
    pub(crate) async fn until<T>(&self, found: impl Fn(&Slot) -> Option<T>) -> Result<T> {
        poll_fn(|cx| {
            self.with(|slot, _| match found(slot) {
                Some(value) => Poll::Ready(Ok(value)),
                None if slot.is_closed => Poll::Ready(Err(cut_short(slot))),
                None => slot.waiters.add(cx),
            })
        })
        .await
    }
}

fn cut_short(slot: &Slot) -> Error {
    slot.failure.clone().unwrap_or_else(|| nonsense("no answer before it closed the channel"))
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.guest.shared.update(|state| {
            state.used = tokio::time::Instant::now();
            if state.slots.remove(&self.number).is_some() {
                Message::Close.encode(self.number, &mut state.outbox);
            }
        });
    }
}

/// A channel's output. Once it is dropped, the rest is thrown away as it comes.
pub(crate) struct Incoming {
    channel: Arc<Channel>,
    is_over: bool,
}

impl Incoming {
    pub(crate) fn new(channel: Arc<Channel>) -> Self {
        Self { channel, is_over: false }
    }
}

impl Stream for Incoming {
    type Item = Result<Output>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.is_over {
            return Poll::Ready(None);
        }
        let number = self.channel.number;
        let next = self.channel.with(|slot, outbox| match slot.output.pop_front() {
            Some(piece) => {
                slot.consume(piece.bytes.len()).iter().for_each(|due| due.encode(number, outbox));
                Poll::Ready(Some(Ok(piece)))
            }
            None if slot.output_has_ended => Poll::Ready(None),
            None if slot.is_closed => Poll::Ready(Some(Err(cut_short(slot)))),
            None => slot.waiters.add(cx),
        });
        self.is_over = matches!(next, Poll::Ready(None | Some(Err(_))));
        next
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.channel.with(|slot, outbox| {
            slot.discards = true;
            for piece in std::mem::take(&mut slot.output) {
                let due = slot.consume(piece.bytes.len());
                due.iter().for_each(|due| due.encode(self.channel.number, outbox));
            }
        });
    }
}

/// A channel's input. It ends when it is shut down or dropped.
pub(crate) struct Outgoing(Option<Arc<Channel>>);

impl Outgoing {
    pub(crate) fn new(channel: Arc<Channel>) -> Self {
        Self(Some(channel))
    }

    fn end(&mut self) {
        self.0.take().iter().for_each(|channel| channel.send(&Message::End));
    }
}

impl AsyncWrite for Outgoing {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let channel = self.0.as_ref().ok_or(io::ErrorKind::BrokenPipe)?;
        channel.guest.shared.update(|State { slots, outbox, waiters, .. }| {
            let slot = slots.entry(channel.number).or_default();
            let count = bytes.len().min(slot.input_room()).min(CHUNK_BYTES);
            match &slot.failure {
                Some(error) => {
                    Poll::Ready(Err(io::Error::new(io::ErrorKind::BrokenPipe, error.clone())))
                }
                _ if slot.is_closed || slot.input_is_closed => {
                    Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()))
                }
                _ if slot.input_room() == 0 => slot.waiters.add(cx),
                _ if outbox.len() >= OUTBOX_BYTES => waiters.add(cx),
                _ => {
                    encode_data(channel.number, false, &bytes[..count], outbox);
                    slot.input_in_flight += count;
                    Poll::Ready(Ok(count))
                }
            }
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.end();
        Poll::Ready(Ok(()))
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.end();
    }
}

impl Guest {
    /// Connects to a TCP port on the container's loopback.
    pub async fn dial(&self, port: u16) -> Result<Connection> {
        let channel = Channel::open(self, Request::Dial { port })?;
        let connected = self.in_time(channel.until(|slot| slot.pid)).await;
        connected.map_err(|error| error.context(format_args!("port {port}")))?;
        let bytes = Incoming::new(channel.clone()).map_ok(|piece| piece.bytes);
        let reader = StreamReader::new(bytes.map_err(io::Error::other));
        Ok(Box::pin(tokio::io::join(reader, Outgoing::new(channel))))
    }
}
