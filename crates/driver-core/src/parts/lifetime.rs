//! When a sandbox expires, and what puts that off. It is on the wall clock, to outlast a reboot.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The most by which one write of a sandbox's use reaches ahead.
const LONGEST_LEAD: Duration = Duration::from_secs(30);

/// A sandbox's deadlines, as they are stored. Its `ttl` and `idle` timeout are the spec's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lifetime {
    /// When its `ttl` runs out.
    pub(crate) deadline: Option<Timestamp>,
    /// Until when it counts as used. A use is stored a little ahead, so that many uses cost one
    /// write, and a caller that is killed need not have stored when its use ended.
    pub(crate) used_until: Option<Timestamp>,
    /// Whether it has been stopped for its deadline.
    pub spent: bool,
    /// Whether it was last found in a use that no driver attends, whose end nobody stores.
    pub(crate) was_busy: bool,
    /// Whether a detached command was started in this run.
    pub has_detached: bool,
    /// How many of the connections that it has accepted in this run are accounted for.
    pub(crate) accepted: u64,
}

fn after(now: Timestamp, time: Duration) -> Timestamp {
    now.checked_add(time).unwrap_or(Timestamp::MAX)
}

impl Lifetime {
    /// That of a sandbox which is created now.
    pub fn new(ttl: Option<Duration>, idle: Option<Duration>, now: Timestamp) -> Self {
        let (deadline, used_until) = (ttl.map(|ttl| after(now, ttl)), idle.map(|_| now));
        Self { deadline, used_until, ..Self::default() }
    }

    /// Whoever has started the new run, the deadlines hold for it.
    pub fn begin_run(&mut self) {
        *self = Self { deadline: self.deadline, used_until: self.used_until, ..Self::default() };
    }

    /// The earlier of its two deadlines, whether it is spent or not.
    pub fn due_at(&self, idle: Option<Duration>) -> Option<Timestamp> {
        let idle = self.used_until.zip(idle).map(|(at, idle)| after(at, idle));
        self.deadline.into_iter().chain(idle).min()
    }

    /// Whether no use can save it.
    pub fn has_outlived_ttl(&self, now: Timestamp) -> bool {
        self.deadline.is_some_and(|deadline| deadline <= now)
    }

    /// Counts it as used now. Returns how soon a use that goes on must be stored again.
    pub fn touch(&mut self, idle: Option<Duration>, now: Timestamp) -> Option<Duration> {
        let lead = (idle? / 5).min(LONGEST_LEAD);
        // One that is further ahead is from before the clock was set back.
        let holds = |until: &Timestamp| *until > now && *until <= after(now, lead);
        let until = self.used_until.filter(holds).unwrap_or(after(now, lead));
        self.used_until = Some(until);
        Some(until.duration_since(now).unsigned_abs())
    }

    /// A caller, and no restart policy, wants it running. One that has ended past its `ttl` gets another.
    pub fn revive(&mut self, ttl: Option<Duration>, is_alive: bool, now: Timestamp) {
        if self.has_outlived_ttl(now) && (self.spent || !is_alive) {
            self.renew(ttl, now);
        }
        self.spent = false;
    }

    /// Gives it `ttl` from now, or no deadline.
    pub fn renew(&mut self, ttl: Option<Duration>, now: Timestamp) {
        (self.deadline, self.spent) = (ttl.map(|ttl| after(now, ttl)), false);
    }

    /// A detached command has been started, whose end nobody will store.
    pub fn note_detached(&mut self) {
        (self.has_detached, self.was_busy) = (true, true);
    }

    /// Takes in what was found of a sandbox that seemed idle: whether it is in a use that no driver
    /// attends, and how many connections it has accepted. What was going on at the last look may
    /// have ended just now, and so may a connection that came since.
    pub fn found(&mut self, is_busy: bool, accepted: Option<u64>, now: Timestamp) {
        let was_used = is_busy || self.was_busy || accepted > Some(self.accepted);
        (self.was_busy, self.accepted) = (is_busy, accepted.unwrap_or(self.accepted));
        if was_used {
            self.used_until = Some(now);
        }
    }
}
