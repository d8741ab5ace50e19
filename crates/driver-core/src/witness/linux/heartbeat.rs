//! Notices when this process was frozen or starved, since it cannot then say when things happened.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::witness::tracker::UNNOTICED_GAP;
use crate::{Freezer, freezer, lock};

const BEAT: Duration = Duration::from_millis(250);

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
            while weak.upgrade().map(|heartbeat| heartbeat.beat()).is_some() {
                tokio::time::sleep(BEAT).await;
            }
        }));
        heartbeat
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
