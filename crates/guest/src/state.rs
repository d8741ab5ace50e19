//! All that is known of one connection. Each message is checked here before any of it is kept.

use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use sandbox_driver_api::{Error, Output, Result, Signal, StreamKind};
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::errors::{declined, nonsense, refusal};
use crate::protocol::{
    Exit, Frame, INPUT_WINDOW, Job, Message, OUTPUT_WINDOW, PIECE_COST, Subject, VERSION,
};

/// No input is taken while this much waits to be sent, whatever credit the guest has given.
pub(crate) const OUTBOX_BYTES: usize = 1 << 20;

/// The tasks that wait for a change.
#[derive(Default)]
pub(crate) struct Waiters(Vec<Waker>);

impl Waiters {
    pub(crate) fn add<T>(&mut self, cx: &Context<'_>) -> Poll<T> {
        if !self.0.iter().any(|waker| waker.will_wake(cx.waker())) {
            self.0.push(cx.waker().clone());
        }
        Poll::Pending
    }

    pub(crate) fn wake(&mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }
}

/// What the guest has said on one channel.
#[derive(Default)]
pub(crate) struct Slot {
    /// What the guest must say if it declines the request, which it can only with its first word.
    nonce: Option<u64>,
    pub pid: Option<u32>,
    pub job: Option<Job>,
    pub exit: Option<Exit>,
    /// Why the channel is over, if it did not come to its proper end.
    pub failure: Option<Error>,
    pub output: VecDeque<Output>,
    /// How much of the output window is in use, and how much of that has been read.
    used: usize,
    read: usize,
    pub output_has_ended: bool,
    /// Whether nobody is going to read the output.
    pub discards: bool,
    /// How much input the guest has not taken yet.
    pub input_in_flight: usize,
    pub input_is_closed: bool,
    /// How many signals and kills have been asked for, and answered.
    pub asked: u64,
    pub answered: u64,
    pub beyond_reach: bool,
    pub is_closed: bool,
    pub waiters: Waiters,
}

impl Slot {
    pub(crate) fn new(nonce: Option<u64>) -> Self {
        Self { nonce, ..Self::default() }
    }

    /// Notes that a piece of output has been read, and gives the credit that is now due.
    pub(crate) fn consume(&mut self, bytes: usize) -> Option<Message> {
        self.read += bytes + PIECE_COST;
        (self.read >= OUTPUT_WINDOW / 4 && !self.is_closed).then(|| {
            self.used -= self.read;
            Message::Credit { bytes: std::mem::take(&mut self.read) as u32 }
        })
    }

    /// Ends it with an error, which only those get who wait for something that has not come.
    pub(crate) fn fail(&mut self, error: Error) {
        if !self.is_closed {
            self.failure.get_or_insert(error);
        }
        self.is_closed = true;
        self.waiters.wake();
    }

    /// Whether it is a command that has started and not ended.
    pub(crate) fn is_running(&self) -> bool {
        self.has_started() && self.exit.is_none() && !self.is_closed
    }

    /// A connection starts with the pid 0.
    fn has_started(&self) -> bool {
        self.pid.is_some_and(|pid| pid > 0) || self.job.is_some()
    }

    /// The kernel kills whatever is in a container when that ends.
    pub(crate) fn die_with_container(&mut self) {
        if self.is_running() {
            self.exit = Some(Exit { status: Some(Signal::KILL.number()), ..Exit::default() });
            (self.output_has_ended, self.is_closed) = (true, true);
        }
    }

    fn accept(&mut self, message: Message) -> Result<Option<Message>> {
        let expected = self.nonce.take();
        match message {
            _ if self.is_closed => {}
            Message::Declined { nonce } if expected == Some(nonce) => self.fail(declined()),
            Message::Declined { .. } => return Err(nonsense("a forged refusal")),
            Message::Data { is_stderr, bytes } => {
                self.used += bytes.0.len() + PIECE_COST;
                if self.used > OUTPUT_WINDOW || self.output_has_ended {
                    return Err(nonsense("more output than was asked for"));
                }
                if self.discards {
                    return Ok(self.consume(bytes.0.len()));
                }
                let stream = if is_stderr { StreamKind::Stderr } else { StreamKind::Stdout };
                self.output.push_back(Output::new(stream, bytes.0));
            }
            Message::Credit { bytes } => {
                let left = self.input_in_flight.checked_sub(bytes as usize);
                self.input_in_flight = left.ok_or_else(|| nonsense("credit for nothing"))?;
            }
            Message::Started { pid } => self.pid = self.pid.or(Some(pid)),
            Message::Found { job } => self.job = self.job.take().or(Some(job)),
            Message::Exited { exit } => self.exit = self.exit.or(Some(exit)),
            // The caller must not take a command that has run for one that could not start.
            Message::Failed { failure }
                if self.has_started() && failure.subject != Subject::Lost =>
            {
                return Err(nonsense("a refusal of a command that has started"));
            }
            Message::Failed { failure } => self.fail(refusal(&failure)),
            Message::End => self.output_has_ended = true,
            Message::InputClosed => self.input_is_closed = true,
            Message::Done { beyond_reach } => {
                (self.answered, self.beyond_reach) =
                    (self.asked.min(self.answered + 1), beyond_reach);
            }
            Message::Close => self.is_closed = true,
            _ => return Err(nonsense("a message that is the driver's to send")),
        }
        Ok(None)
    }

    pub(crate) fn input_room(&self) -> usize {
        INPUT_WINDOW - self.input_in_flight
    }
}

pub(crate) struct State {
    /// The guest's user, once it has said hello.
    pub uid: Option<u32>,
    pub slots: HashMap<u32, Slot>,
    pub last_channel: u32,
    pub outbox: Vec<u8>,
    /// How many frames have come, and when the last did.
    pub frames: u64,
    pub heard: Instant,
    /// How many checks have been asked for, and answered.
    pub checks: u64,
    pub checked: u64,
    /// When a caller last had a use for the connection.
    pub used: Instant,
    /// Whether it has been slow to answer or is stale, so that it should get no new call.
    pub is_suspect: bool,
    /// Why the connection is over.
    pub broken: Option<Error>,
    /// Those who wait for the guest's next frame, or for room in the outbox.
    pub waiters: Waiters,
}

impl State {
    pub(crate) fn accept(&mut self, Frame { channel, message }: Frame) -> Result<()> {
        (self.frames, self.heard) = (self.frames + 1, Instant::now());
        match (message, self.uid) {
            (Message::Hello { version: VERSION, uid }, None) => self.uid = Some(uid),
            (Message::Hello { version, .. }, None) => {
                return Err(nonsense(format_args!("a hello of protocol {version}")));
            }
            (Message::Pong, Some(_)) => {}
            (Message::Checked { is_stale }, Some(_)) if self.checked < self.checks => {
                self.checked += 1;
                self.is_suspect |= is_stale;
            }
            (message, Some(_)) if (1..=self.last_channel).contains(&channel) => {
                // A channel that the driver has closed may still get what was on its way.
                if let Some(slot) = self.slots.get_mut(&channel) {
                    let credit = slot.accept(message)?;
                    credit.iter().for_each(|credit| credit.encode(channel, &mut self.outbox));
                    slot.waiters.wake();
                }
            }
            _ => return Err(nonsense("a message out of turn")),
        }
        Ok(())
    }

    pub(crate) fn fail(&mut self, error: &Error) {
        self.broken.get_or_insert_with(|| error.clone());
        self.slots.values_mut().for_each(|slot| slot.fail(error.clone()));
        self.outbox = Vec::new();
        self.waiters.wake();
    }
}

/// The state, between the callers and the connection's own task.
pub(crate) struct Shared {
    state: Mutex<State>,
    /// Told when the outbox has gained something.
    pub has_mail: Notify,
}

impl Shared {
    pub(crate) fn new() -> Self {
        let state = State {
            uid: None,
            slots: HashMap::new(),
            last_channel: 0,
            outbox: Vec::new(),
            frames: 0,
            heard: Instant::now(),
            checks: 0,
            checked: 0,
            used: Instant::now(),
            is_suspect: false,
            broken: None,
            waiters: Waiters::default(),
        };
        Self { state: Mutex::new(state), has_mail: Notify::new() }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes the state, and has whatever that puts in the outbox sent.
    pub(crate) fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let value = change(&mut state);
        if state.broken.is_some() {
            state.outbox.clear();
        } else if !state.outbox.is_empty() {
            self.has_mail.notify_one();
        }
        value
    }
}
