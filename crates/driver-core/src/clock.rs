//! Time that can be compared across processes, and that notices when the wall clock is set.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

/// A point in time on both of the host's clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Moment {
    /// For people, and for comparing with a runtime's stamps.
    pub wall: Timestamp,
    /// Microseconds since boot. It orders moments, since nobody can set it.
    pub tick: i64,
    /// A digest of the boot id that `tick` belongs to.
    pub boot: u64,
}

impl Moment {
    /// The time since `earlier`. A moment from another boot is longer ago than any time limit.
    pub(crate) fn since(self, earlier: Self) -> SignedDuration {
        if self.boot == earlier.boot {
            SignedDuration::from_micros(self.tick - earlier.tick)
        } else {
            SignedDuration::from_hours(24 * 365)
        }
    }

    /// The moment that lies `age` before this one.
    pub(crate) fn earlier_by(self, age: SignedDuration) -> Self {
        Self { wall: self.wall - age, tick: self.tick - age.as_micros() as i64, ..self }
    }

    /// The moment that lies `wait` after this one.
    pub(crate) fn later_by(self, wait: SignedDuration) -> Self {
        self.earlier_by(-wait)
    }

    /// How far the wall clock was set between `earlier` and this moment of the same boot.
    pub(crate) fn step_since(self, earlier: Self) -> SignedDuration {
        self.wall.duration_since(earlier.wall) - self.since(earlier)
    }
}

/// A source of moments.
pub(crate) trait Clock: Send + Sync {
    fn now(&self) -> Moment;
}

/// The host's clocks.
pub(crate) struct SystemClock {
    boot: u64,
}

impl SystemClock {
    pub(crate) fn new(boot_id: Option<&str>) -> Self {
        let id = match boot_id {
            Some(id) => id.to_owned(),
            None => std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default(),
        };
        // The digest is stored, so it must be one that never changes between releases.
        let digest = uuid::Uuid::new_v5(&uuid::Uuid::NAMESPACE_OID, id.trim().as_bytes());
        Self { boot: digest.as_u64_pair().0 }
    }
}

impl Clock for SystemClock {
    fn now(&self) -> Moment {
        // Being preempted between the two clocks would look as if the wall clock had been set.
        loop {
            let (tick, wall) = (ticks(), Timestamp::now());
            if (ticks() - tick).abs() < 10_000 {
                return Moment { wall, tick, boot: self.boot };
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn ticks() -> i64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    time.tv_sec * 1_000_000 + time.tv_nsec / 1_000
}

/// Without a boot id, a clock that restarts at boot cannot be stored.
#[cfg(not(target_os = "linux"))]
fn ticks() -> i64 {
    Timestamp::now().as_microsecond()
}

/// A duration for comparing with [`Moment::since`].
pub(crate) fn signed(duration: std::time::Duration) -> SignedDuration {
    duration.try_into().unwrap_or(SignedDuration::MAX)
}

/// That many milliseconds.
pub(crate) const fn ms(milliseconds: i64) -> SignedDuration {
    SignedDuration::from_millis(milliseconds)
}
