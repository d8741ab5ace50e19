//! The memory and descriptors that this process holds.

use anyhow::{Result, ensure};
use procfs_core::FromRead;
use procfs_core::process::Status;
use serde::{Deserialize, Serialize};

/// Allocators and SQLite's page cache settle slowly, and pools of connections vary.
const MEMORY_SLACK_KIB: u64 = 4096;
const DESCRIPTOR_SLACK: u64 = 16;

/// What a process holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Usage {
    /// Its resident memory that no file backs, in KiB.
    pub memory_kib: u64,
    /// Its open file descriptors.
    pub descriptors: u64,
}

impl Usage {
    /// `None` on a system without Linux's `/proc`.
    pub(super) fn now() -> Option<Self> {
        Some(Self {
            memory_kib: Status::from_file("/proc/self/status").ok()?.rssanon?,
            descriptors: std::fs::read_dir("/proc/self/fd").ok()?.count() as u64,
        })
    }

    pub(super) fn median(samples: &[Self]) -> Option<Self> {
        let median = |of: fn(&Self) -> u64| {
            let mut values: Vec<_> = samples.iter().map(of).collect();
            values.sort_unstable();
            values.get(values.len() / 2).copied()
        };
        Some(Self {
            memory_kib: median(|s| s.memory_kib)?,
            descriptors: median(|s| s.descriptors)?,
        })
    }

    /// Fails if this has grown from `earlier`.
    pub(super) fn within(self, earlier: Self) -> Result<()> {
        ensure!(
            self.memory_kib <= earlier.memory_kib + MEMORY_SLACK_KIB
                && self.descriptors <= earlier.descriptors + DESCRIPTOR_SLACK,
            "the process grew from {earlier:?} to {self:?}"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::Usage;

    #[test]
    fn a_leak_is_growth_and_a_spike_is_not() {
        let usage = |memory_kib, descriptors| Usage { memory_kib, descriptors };
        let (early, spike) = (usage(9000, 100), usage(90_000, 900));
        assert!(Usage::median(&[early, spike, early]).unwrap().within(early).is_ok());
        assert!(usage(9000, 200).within(early).is_err());
        assert!(usage(19_000, 100).within(early).is_err());
    }
}
