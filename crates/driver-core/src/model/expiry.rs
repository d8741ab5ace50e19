//! When a sandbox expires, and what puts that off.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{OnExpiry, Request};

use super::Record;

/// The use that no driver attends, as found when a sandbox seems idle.
#[derive(Clone, Copy, Default)]
pub(crate) struct Unattended {
    /// Whether a detached command runs, or a connection to a published port is open.
    pub is_busy: bool,
    /// How many connections it has accepted.
    pub accepted: Option<u64>,
}

impl Record {
    pub(crate) fn expires_at(&self) -> Option<Timestamp> {
        // A stop that has failed for good leaves it due.
        let is_open = !self.lifetime.spent || self.pending.is_none() && self.any_workload_alive();
        self.lifetime.due_at(self.current.spec.idle_timeout).filter(|_| is_open)
    }

    /// How long until it expires. It is zero once that is due.
    pub(crate) fn time_left(&self, now: Timestamp) -> Option<Duration> {
        Some(self.expires_at()?.duration_since(now).try_into().unwrap_or_default())
    }

    pub(crate) fn is_overdue(&self, now: Timestamp) -> bool {
        self.time_left(now) == Some(Duration::ZERO)
    }

    /// Whether no use can save it.
    pub(crate) fn has_outlived_ttl(&self, now: Timestamp) -> bool {
        self.lifetime.has_outlived_ttl(now)
    }

    /// Whether its expiry is being carried out.
    pub(crate) fn is_expiring(&self) -> bool {
        self.lifetime.spent
            && self
                .pending
                .as_ref()
                .is_some_and(|pending| pending.request.reason.as_deref() == Some(Request::EXPIRED))
    }

    /// Notes that its expiry has begun. A deletion that fails is taken up as any other.
    pub(crate) fn spend(&mut self) -> OnExpiry {
        self.lifetime.spent = true;
        self.current.spec.on_expiry
    }

    /// Counts it as used now. Returns how soon a use that goes on must be stored again.
    pub(crate) fn touch(&mut self, now: Timestamp) -> Option<Duration> {
        self.lifetime.touch(self.current.spec.idle_timeout, now)
    }

    /// A caller, and no restart policy, wants it running. One that has ended past its `ttl` gets another.
    pub(crate) fn revive(&mut self, now: Timestamp) {
        let is_alive = self.any_workload_alive();
        self.lifetime.revive(self.current.spec.ttl, is_alive, now);
        self.touch(now);
    }

    /// Gives it `ttl` from now, or no deadline.
    pub(crate) fn renew(&mut self, ttl: Option<Duration>, now: Timestamp) {
        self.lifetime.renew(ttl, now);
        self.touch(now);
    }

    pub(crate) fn note_detached(&mut self) {
        if self.current.spec.idle_timeout.is_some() {
            self.lifetime.note_detached();
        }
    }

    /// A probe's connection is no use of the sandbox.
    pub(crate) fn count_probe_connection(&mut self, answer: &Result<(), String>) {
        let counts =
            self.current.spec.idle_timeout.is_some() && !self.current.spec.ports.is_empty();
        let was_refused = answer.as_ref().is_err_and(|why| why.contains("refused"));
        self.lifetime.accepted += u64::from(counts && !was_refused);
    }

    /// Takes in what was found of a sandbox that seemed idle.
    pub(crate) fn found(&mut self, found: Unattended, now: Timestamp) {
        self.lifetime.found(found.is_busy, found.accepted, now);
    }
}
