//! A connection to one guest.

use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use sandbox_driver_api::{Error, ErrorKind, OutputStream, Result, Writer};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

use crate::errors::lost;
use crate::protocol::Message;
use crate::state::{Shared, State};
use crate::supervise::{Container, HEARTBEAT, Supervisor, Timeouts};

/// A guest that was heard this recently is taken to be there.
const FRESH: Duration = Duration::from_millis(500);

/// A connection to a guest. Clones share it.
///
/// It ends once its last clone and all that came from them are dropped, or after 30 s without a
/// call. The guest then leaves, unless a command still needs it.
#[derive(Clone)]
pub struct Guest {
    pub(crate) shared: Arc<Shared>,
    pub(crate) timeouts: Timeouts,
    pub(crate) is_unchecked: bool,
    _wanted: Arc<oneshot::Sender<()>>,
}

impl fmt::Debug for Guest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guest").finish_non_exhaustive()
    }
}

impl Guest {
    /// Takes the streams of a guest that has just been started, and waits for its hello.
    pub async fn connect(
        input: Writer,
        output: OutputStream,
        container: impl Container,
        timeouts: Timeouts,
    ) -> Result<Self> {
        let (shared, container) = (Arc::new(Shared::new()), Box::new(container));
        let (wanted, unwanted) = oneshot::channel();
        let supervisor = Supervisor { shared: shared.clone(), container, timeouts };
        tokio::spawn(supervisor.run(input, output, unwanted));
        let guest = Self { shared, timeouts, is_unchecked: false, _wanted: Arc::new(wanted) };
        let late =
            |_| lost(ErrorKind::Runtime, format_args!("said nothing for {:?}", timeouts.silence));
        timeout(timeouts.silence, guest.until(|state| state.uid.is_some()))
            .await
            .map_err(late)??;
        Ok(guest)
    }

    /// The user that it says it runs as.
    pub fn uid(&self) -> u32 {
        self.shared.lock().uid.unwrap_or_default()
    }

    /// Whether it is known to be of no use for a new call.
    pub fn is_spent(&self) -> bool {
        let state = self.shared.lock();
        state.broken.is_some() || state.is_suspect
    }

    /// Keeps new calls from it. Those in flight go on.
    pub(crate) fn retire(&self) {
        self.shared.lock().is_suspect = true;
    }

    /// Whether it is fit for a call: it answers, and the container's accounts are as they were when
    /// it started. If not, it is retired.
    ///
    /// Ask before each call: a request that has gone to a frozen guest may be carried out at any
    /// time, so it cannot be given to another.
    pub async fn is_ready(&self) -> bool {
        if self.is_spent() {
            return false;
        }
        let ticket = self.shared.update(|state| {
            Message::Check.encode(0, &mut state.outbox);
            (state.used, state.checks) = (Instant::now(), state.checks + 1);
            state.checks
        });
        // The answer may be behind the output of other calls.
        let answered = async {
            while let Some(frames) = self.frames_if(|state| state.checked < ticket)
                && self.says_more_than(frames).await
            {}
        };
        if timeout(self.timeouts.silence / 3, answered).await.is_err() {
            self.retire();
        }
        !self.is_spent()
    }

    /// If it was heard a moment ago, a handle that needs no [`is_ready`](Self::is_ready), which saves a
    /// round trip. The guest then checks the accounts with each request, and may decline it.
    ///
    /// To decline it must repeat a random number from the request. Whoever could read that could as
    /// well have the request carried out twice, so a lie gains nothing.
    pub fn unchecked(&self) -> Option<Self> {
        let is_fresh = self.shared.lock().heard.elapsed() < FRESH;
        (is_fresh && !self.is_spent()).then(|| Self { is_unchecked: true, ..self.clone() })
    }

    /// Whether it gives a sign of life within a second. If not, it is retired.
    pub async fn answers(&self) -> bool {
        let frames = self.shared.update(|state| {
            Message::Ping.encode(0, &mut state.outbox);
            state.frames
        });
        self.says_more_than(frames).await
    }

    fn frames_if(&self, holds: impl Fn(&State) -> bool) -> Option<u64> {
        let state = self.shared.lock();
        holds(&state).then_some(state.frames)
    }

    async fn says_more_than(&self, frames: u64) -> bool {
        let heard = timeout(HEARTBEAT, self.until(|state| state.frames > frames)).await;
        heard.is_ok_and(|heard| heard.is_ok()) || {
            self.retire();
            false
        }
    }

    async fn until(&self, holds: impl Fn(&State) -> bool) -> Result<()> {
        poll_fn(|cx| {
            let mut state = self.shared.lock();
            match &state.broken {
                _ if holds(&state) => Poll::Ready(Ok(())),
                Some(error) => Poll::Ready(Err(error.clone())),
                None => state.waiters.add(cx),
            }
        })
        .await
    }

    /// Awaits one step of a call.
    pub(crate) async fn in_time<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        timeout(self.timeouts.step, step).await.unwrap_or_else(|_| Err(self.too_slow()))
    }

    pub(crate) fn too_slow(&self) -> Error {
        self.retire();
        lost(ErrorKind::Timeout, format_args!("made no progress for {:?}", self.timeouts.step))
    }
}
