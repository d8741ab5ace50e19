//! Notices when this process was frozen or starved, since it cannot then say when things happened.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;

use crate::witness::tracker::UNNOTICED_GAP;
use crate::{Freezer, freezer, lock, reactor};

/// Each beat is timed from the last, so that the one after a gap has a whole period too.
const BEAT: Itimerspec = Itimerspec {
    it_value: Timespec { tv_sec: 0, tv_nsec: 250_000_000 },
    it_interval: Timespec { tv_sec: 0, tv_nsec: 0 },
};

pub(super) struct Heartbeat(Mutex<Beats>);

struct Beats {
    last: Instant,
    /// Whether the last beat was late. What happened before it may be unread until the next.
    late: bool,
}

impl Heartbeat {
    /// Starts the one timer that all handles share. It stops with the last of them.
    pub(super) fn start(freezer: Option<Freezer>) -> Arc<Self> {
        let heartbeat = Arc::new(Self(Mutex::new(Beats { last: Instant::now(), late: false })));
        let weak = Arc::downgrade(&heartbeat);
        tokio::spawn(freezer::subject_to(freezer, async move {
            if let Err(error) = Self::run(weak).await {
                tracing::warn!(%error, "the witness has no timer, so more causes will be unknown");
            }
        }));
        heartbeat
    }

    /// Tokio's own timers wake twice for a sleep this long, and waking is most of what an idle watcher costs.
    async fn run(heartbeat: Weak<Self>) -> io::Result<()> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let timer = reactor::register(timer, Interest::READABLE)?;
        while heartbeat.upgrade().map(|heartbeat| heartbeat.beat()).is_some() {
            rustix::time::timerfd_settime(&timer, TimerfdTimerFlags::empty(), &BEAT)?;
            timer.readable().await?.clear_ready();
        }
        Ok(())
    }

    fn beat(&self) {
        let mut beats = lock(&self.0);
        *beats = Beats { late: beats.last.elapsed() > UNNOTICED_GAP, last: Instant::now() };
    }

    /// Whether the process has been running without a gap.
    pub(super) fn is_steady(&self) -> bool {
        let beats = lock(&self.0);
        !beats.late && beats.last.elapsed() <= UNNOTICED_GAP
    }
}
