//! When each probe of each live task is due.

use std::time::Duration;

use sandbox_driver_api::Probe;

use super::{ProbeKind, Record};
use crate::clock::{Moment, signed};

/// Until a sandbox is first ready, it is checked at least this often. It is also how soon the
/// probes of a new task begin.
pub(crate) const EAGER_PERIOD: Duration = Duration::from_millis(250);
/// For how many periods after its start period that lasts.
const EAGER_PERIODS: u32 = 10;
/// The longest pause after a check that could not be run.
const LONGEST_RETRY: Duration = Duration::from_secs(1);

/// The next check of one probe.
pub(crate) struct DueProbe {
    /// The index of the member.
    pub member: usize,
    pub kind: ProbeKind,
    pub probe: Probe,
    /// How long until it is due.
    pub wait: Duration,
}

impl DueProbe {
    /// How long to pause if it could not be run.
    pub(crate) fn retry_after(&self) -> Duration {
        self.probe.period.min(LONGEST_RETRY)
    }
}

impl Record {
    /// The next check of each probe of each task that is alive and not paused.
    pub(crate) fn probe_schedule(&self, now: Moment) -> Vec<DueProbe> {
        let mut schedule = Vec::new();
        for (index, member) in self.members().iter().enumerate() {
            let task = member.alive().filter(|task| !task.paused);
            let Some((task, spec)) = task.zip(self.current.container_spec(member)) else {
                continue;
            };
            for kind in [ProbeKind::Readiness, ProbeKind::Liveness] {
                let (Some(probe), state) = (kind.of(spec), task.probe(kind)) else { continue };
                let young = now.since(task.born)
                    < signed(probe.start_period + probe.period * EAGER_PERIODS);
                let eager =
                    kind == ProbeKind::Readiness && !state.passed && state.passes == 0 && young;
                let period = if eager { probe.period.min(EAGER_PERIOD) } else { probe.period };
                let since =
                    state.checked.map_or(period, |checked| now.since(checked).unsigned_abs());
                let wait = period.saturating_sub(since);
                schedule.push(DueProbe { member: index, kind, probe: probe.clone(), wait });
            }
        }
        schedule
    }
}
