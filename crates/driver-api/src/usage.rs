//! What a sandbox uses.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::{is_default, seconds};

/// What live workloads use now, and have used in this run. Their commands and guests count too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Stats {
    /// Bytes of memory in use, without the inactive file cache that the kernel frees first.
    pub memory: u64,
    /// The most bytes that were ever in use, all cache included. `None` if nothing keeps that figure.
    pub memory_peak: Option<u64>,
    /// CPU time, in the kernel too. In JSON it is a number of seconds.
    #[serde(rename = "cpu_seconds", with = "seconds")]
    #[schemars(with = "f64")]
    pub cpu_time: Duration,
    /// Processes and threads.
    pub pids: u64,
}

impl Stats {
    setter!(memory: u64);
    setter!(memory_peak: Option<u64>);
    setter!(cpu_time: Duration);
    setter!(pids: u64);
}

/// Adds the figures of several containers. Their peaks may not have come at the same time.
impl std::iter::Sum for Stats {
    fn sum<I: Iterator<Item = Self>>(each: I) -> Self {
        each.fold(Self::default().memory_peak(0), |all, one| Self {
            memory: all.memory.saturating_add(one.memory),
            memory_peak: add_peaks(all.memory_peak, one.memory_peak),
            cpu_time: all.cpu_time.saturating_add(one.cpu_time),
            pids: all.pids.saturating_add(one.pids),
        })
    }
}

fn add_peaks(one: Option<u64>, other: Option<u64>) -> Option<u64> {
    Some(one?.saturating_add(other?))
}

/// What a run, or one container in it, had used by its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Usage {
    /// The most bytes of memory that were ever in use. `None` if nothing keeps that figure.
    pub memory_peak: Option<u64>,
    /// CPU time, in the kernel too. In JSON it is a number of seconds.
    #[serde(rename = "cpu_seconds", with = "seconds")]
    #[schemars(with = "f64")]
    pub cpu_time: Duration,
    /// Whether the figures are from before the end, so that the true ones may be higher.
    #[serde(default, skip_serializing_if = "is_default")]
    pub partial: bool,
}

impl Usage {
    setter!(partial: bool);
}

impl From<Stats> for Usage {
    fn from(Stats { memory_peak, cpu_time, .. }: Stats) -> Self {
        Self { memory_peak, cpu_time, partial: false }
    }
}

impl std::ops::Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            memory_peak: add_peaks(self.memory_peak, other.memory_peak),
            cpu_time: self.cpu_time.saturating_add(other.cpu_time),
            partial: self.partial || other.partial,
        }
    }
}
