//! The connection between a driver and the simulated runtime.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use sandbox_driver_api::ContainerId;
use tokio::sync::watch;

/// A connection that can be made to fail. Clones are handles on the same one.
#[derive(Clone, Debug, Default)]
pub struct Link(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared {
    state: watch::Sender<LinkState>,
    changes: AtomicUsize,
    holding: AtomicBool,
}

/// What a [`Link`] does to the calls that go through it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// Nothing.
    #[default]
    Sound,
    /// Event streams and replays break off.
    EventsCut,
    /// Event streams and replays stay open and deliver nothing.
    EventsStalled,
    /// Events on the stream are delayed, dropped, duplicated and reordered, from this seed.
    EventsShuffled(u64),
    /// Questions about this container go unanswered.
    RepliesHeld(ContainerId),
    /// Replies about this container make no sense.
    RepliesGarbled(ContainerId),
    /// While the daemon is away, calls hang in place of being refused.
    HangsWhileDown,
    /// Each reply and each event is this late.
    Slow(Duration),
    /// Each replay of past events is this late.
    ReplaysSlow(Duration),
    /// A request to send a signal is late, and then its reply. It arrives even if its sender dies.
    SignalsDelayed {
        /// How long the request is on its way.
        request: Duration,
        /// How long the reply is.
        reply: Duration,
    },
    /// The call that changes something after `skip` such calls is held.
    ChangeHeld {
        /// How many such calls go through first.
        skip: usize,
        /// Whether the runtime acts on it first.
        applied: bool,
    },
}

impl Link {
    /// Changes what the link does. Whatever it no longer holds goes through.
    pub fn set(&self, state: LinkState) {
        self.0.changes.store(0, Ordering::SeqCst);
        self.0.holding.store(false, Ordering::SeqCst);
        self.0.state.send_replace(state);
    }

    /// Whether [`LinkState::ChangeHeld`] has caught its call.
    pub fn is_holding(&self) -> bool {
        self.0.holding.load(Ordering::SeqCst)
    }

    pub(super) fn state(&self) -> LinkState {
        self.0.state.borrow().clone()
    }

    pub(super) async fn until(&self, holds: impl Fn(&LinkState) -> bool) {
        // The sender is in `self`, so the wait cannot fail.
        drop(self.0.state.subscribe().wait_for(holds).await);
    }

    /// How late a reply is.
    pub(super) fn delay(&self) -> Duration {
        if let LinkState::Slow(delay) = self.state() { delay } else { Duration::ZERO }
    }

    /// Counts a call that changes something. If it is to be held, says whether it is applied first.
    pub(super) fn catches(&self) -> Option<bool> {
        match self.state() {
            LinkState::ChangeHeld { skip, applied } => {
                (self.0.changes.fetch_add(1, Ordering::SeqCst) == skip).then_some(applied)
            }
            _ => None,
        }
    }

    pub(super) async fn hold(&self) {
        self.0.holding.store(true, Ordering::SeqCst);
        self.until(|state| !matches!(state, LinkState::ChangeHeld { .. })).await;
    }
}
