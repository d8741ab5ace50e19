//! What a task uses, as Docker tells it.

use std::time::Duration;

use sandbox_driver_api::{Error, Result, Stats};
use serde_json::Value;

/// Reads a reply from a host with either version of cgroups.
pub(crate) fn read(reply: &Value) -> Result<Stats> {
    let memory = &reply["memory_stats"];
    // A container that has stopped gets a reply of zeroes.
    let used =
        memory["usage"].as_u64().ok_or_else(|| Error::runtime("Docker has no stats of it"))?;
    let inactive = ["total_inactive_file", "inactive_file"]
        .iter()
        .find_map(|key| memory["stats"][key].as_u64());
    let nanos = reply["cpu_stats"]["cpu_usage"]["total_usage"].as_u64().unwrap_or_default();
    let mut stats = Stats::default()
        .memory(used.saturating_sub(inactive.unwrap_or_default()))
        .cpu_time(Duration::from_micros(nanos / 1000))
        .pids(reply["pids_stats"]["current"].as_u64().unwrap_or_default());
    stats.memory_peak = memory["max_usage"].as_u64().filter(|peak| *peak > 0);
    Ok(stats)
}
