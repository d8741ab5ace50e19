//! When the driver must act again though nothing prompts it, and how long it waits for anything.
//!
//! The shell keeps no schedule: it sleeps until a time that it got from here. What the user may
//! set is in [`DriverConfig`](crate::DriverConfig).

use std::time::Duration;

use jiff::SignedDuration;
use sandbox_driver_api::SandboxSpec;

use super::Record;
use crate::clock::{Moment, ms, signed};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// The least and the most time between two observations of a death that is open.
pub(super) const SOONEST: SignedDuration = ms(15);
const LATEST: SignedDuration = ms(500);
/// A death has its cause, and the runtime has yet to admit it. After this, the relist will do.
const AWAIT_REPORT: SignedDuration = ms(20_000);
/// Nothing announces that a lease's holder has died.
const LEASE_POLL: SignedDuration = ms(500);
/// Nor that a container which gave no answer does again, or that the store works again.
pub(crate) const RETRY: Duration = millis(1000);

/// A death is not recorded until its observation ends, so a ping or a replay that hangs must not
/// hold it up for long.
pub(crate) const FOLLOW_UP_TIMEOUT: Duration = millis(2000);
/// After this the observation of a container that gives no answer holds up no other.
pub(crate) const LONGEST_TURN: Duration = millis(1000);
/// How long a caller waits for a cause: longer than any window on a runtime that answers at once.
pub(crate) const SETTLE_TIMEOUT: Duration = millis(8000);
/// How long a call that reads or changes a container waits for the runtime to handle its task's death.
pub(crate) const CATCH_UP_TIMEOUT: Duration = millis(2000);
/// How long a task gets to die of SIGKILL.
pub(crate) const DEATH_TIMEOUT: Duration = millis(30_000);
/// An anchor exits at once, a workload fails to join it, and only then is that exit reported.
pub(crate) const ANCHOR_REPORT: Duration = millis(500);
/// A container ends, the kernel kills its guest, and only then is the task itself dead.
pub(crate) const DEATH_AFTER_GUEST: Duration = millis(1000);
/// The time that a load gets for each MiB, which is far more than a slow disk needs.
const LOAD_TIME_PER_MIB: Duration = millis(4000);

/// How long a workload gets to stop, unless its spec or the caller says.
pub(crate) const DEFAULT_GRACE: Duration = millis(10_000);
/// No grace period.
pub(crate) const NO_GRACE: Option<Duration> = Some(Duration::ZERO);
/// How long the new containers of a replace get to become ready, unless the caller says.
pub(crate) const DEFAULT_READY_TIMEOUT: Duration = millis(60_000);
/// How long those without a readiness probe must stay up to count as working.
const TRIAL: Duration = millis(1000);

/// How often an operation checks whether the lease has come free.
pub(crate) const QUEUE_POLL: Duration = millis(25);
/// How often it asks whether a removal is complete, or new containers are ready.
pub(crate) const PROGRESS_POLL: Duration = millis(50);
/// While the kernel vouches for every task, only one relist in this many is made. All that it
/// could find is a pause whose event was lost.
pub(crate) const QUIET_ROUNDS: u32 = 6;
/// The longest pause before the next subscription. A stream that lasted longer was a sound one.
pub(crate) const LONGEST_RECONNECT: Duration = millis(1000);

/// How far the runtime's event stream keeps the records up to date.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum WatchState {
    /// Nothing watches. A sandbox is observed only during a call.
    #[default]
    Off,
    /// There is no stream, and changes may have been missed.
    Disconnected,
    /// The stream is open, and what was missed is being caught up on.
    Syncing,
    /// The stream is open, and nothing has been missed.
    Synced,
    /// It was synced until the stream ended a moment ago.
    Interrupted,
}

impl WatchState {
    pub(crate) fn is_watching(self) -> bool {
        self != Self::Off
    }

    /// Whether the records are known to have been right until now.
    pub(crate) fn is_continuous(self) -> bool {
        matches!(self, Self::Synced | Self::Interrupted)
    }
}

impl Record {
    /// When to observe it again for a change that no event would announce. `None` if it is at rest.
    pub(crate) fn next_poll(&self, now: Moment, watch: WatchState) -> Option<Moment> {
        let tasks = self.members().iter().filter_map(|member| member.task.as_ref());
        let open_for = tasks.filter_map(|task| {
            let death = task.death.as_ref().filter(|_| task.is_unsettled() || task.awaits_report());
            let age = now.since(death.map(|death| death.seen).or(task.denied)?);
            (task.is_unsettled() || age < AWAIT_REPORT).then(|| age.abs())
        });
        let settling = open_for.min().map(|age| (age / 4).clamp(SOONEST, LATEST));
        let leased = (watch.is_watching() && self.lease.is_some()).then_some(LEASE_POLL);
        let unanswered = (watch.is_continuous() && self.outage().is_some()).then(|| signed(RETRY));
        [settling, leased, unanswered].into_iter().flatten().min().map(|wait| now.later_by(wait))
    }

    /// How long the inspects' follow-up may take. A slow runtime gets longer. So does a death that
    /// still has no cause, since a replay can be far slower than an inspect, as Podman's is.
    pub(crate) fn follow_up_timeout(&self, began: Moment, now: Moment, most: Duration) -> Duration {
        let tasks = self.members().iter().filter_map(|member| member.task.as_ref());
        let open = tasks.filter(|task| task.is_open()).filter_map(|task| task.death.as_ref());
        let waited = open.map(|death| began.since(death.seen).unsigned_abs()).max();
        let wanted = (now.since(began).unsigned_abs() * 4).max(waited.unwrap_or_default());
        wanted.min(most).max(FOLLOW_UP_TIMEOUT)
    }

    /// How long it may take to finish the pending operation, which comes before any other.
    pub(crate) fn time_to_finish(&self) -> Duration {
        self.pending.as_ref().map_or(Duration::ZERO, |pending| {
            let trial = pending.swap.as_ref().map(|swap| swap.ready_timeout).unwrap_or_default();
            longest_grace(&self.current.spec, pending.grace) + trial
        })
    }
}

/// The longest that any of a spec's workloads gets to stop.
pub(crate) fn longest_grace(spec: &SandboxSpec, given: Option<Duration>) -> Duration {
    let own = spec.containers.iter().map(|container| container.stop_grace.unwrap_or(DEFAULT_GRACE));
    given.or(own.max()).unwrap_or_default()
}

/// The pause before an observation that is due at `deadline`. A slow write of the one before must
/// not use it all up, or a busy host would be asked without rest.
pub(crate) fn pause_until(deadline: Moment, now: Moment) -> Duration {
    deadline.since(now).max(SOONEST).unsigned_abs()
}

/// The pauses between the observations of a caller who waits for a change.
pub(crate) fn waiting_pauses() -> impl Iterator<Item = Duration> {
    std::iter::successors(Some(millis(10)), |pause| Some((*pause * 3 / 2).min(millis(250))))
}

/// The pause before subscribing again, after this many subscriptions in a row came to nothing.
/// `jitter`, from 0 to 1, cuts it by up to half.
pub(crate) fn reconnect_pause(failures: u32, jitter: f64) -> Duration {
    let doubled = millis(25).saturating_mul(2_u32.saturating_pow(failures));
    doubled.min(LONGEST_RECONNECT).mul_f64(1.0 - jitter / 2.0)
}

/// A runtime takes longer to describe itself than to answer any other question.
pub(crate) fn info_timeout(read_timeout: Duration) -> Duration {
    read_timeout * 2
}

/// How long the load of an archive of this size may take.
pub(crate) fn load_timeout(operation_timeout: Duration, bytes: u64) -> Duration {
    operation_timeout * 2 + LOAD_TIME_PER_MIB * u32::try_from(bytes >> 20).unwrap_or(u32::MAX)
}

/// How long a replace's new container without a readiness probe must stay up.
pub(crate) fn trial_uptime(ready_timeout: Duration) -> Duration {
    TRIAL.min(ready_timeout / 2)
}

/// How much is left of a trial that another driver began `age` ago. It is enough to pass one.
pub(crate) fn trial_left(ready_timeout: Duration, age: Duration) -> Duration {
    ready_timeout.saturating_sub(age).max(TRIAL * 2)
}

/// How often an operation renews its lease, so that three renewals can be late.
pub(crate) fn renewal_period(lease_ttl: Duration) -> Duration {
    lease_ttl / 4
}

/// A task's monitor is dead, the runtime sends a signal, the task dies, and the runtime waits for
/// ever to hear of that. The caller goes on this long after the death.
pub(crate) fn orphan_answer_timeout(read_timeout: Duration) -> Duration {
    read_timeout / 10
}
