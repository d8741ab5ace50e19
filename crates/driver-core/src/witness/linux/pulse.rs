//! Notices when this process was frozen or starved, since it cannot then say when things happened.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::lock;

const BEAT: Duration = Duration::from_millis(250);
/// A longer silence is a freeze.
const GAP: Duration = Duration::from_millis(1000);

pub(super) struct Pulse(Mutex<Beats>);

struct Beats {
    last: Instant,
    thawed: Option<Instant>,
}

impl Pulse {
    /// Starts the one timer that all holds share. It stops with the last of them.
    pub(super) fn start() -> Arc<Self> {
        let pulse = Arc::new(Self(Mutex::new(Beats { last: Instant::now(), thawed: None })));
        let weak = Arc::downgrade(&pulse);
        tokio::spawn(async move {
            while weak.upgrade().map(|pulse| pulse.beat()).is_some() {
                tokio::time::sleep(BEAT).await;
            }
        });
        pulse
    }

    /// Records a sign of life, and says whether the process has been running steadily.
    pub(super) fn beat(&self) -> bool {
        let (mut beats, now) = (lock(&self.0), Instant::now());
        if now - std::mem::replace(&mut beats.last, now) > GAP {
            beats.thawed = Some(now);
        }
        beats.thawed.is_none_or(|thawed| now - thawed > BEAT)
    }
}
