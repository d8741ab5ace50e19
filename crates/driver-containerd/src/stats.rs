//! What a task uses, as its shim tells it. The messages have only the fields that are read.

use std::time::Duration;

use containerd_client::services::v1::MetricsRequest;
use prost::Message;
use sandbox_driver_api::{ContainerId, Error, Result, Stats};

use crate::client::Client;

/// Any message whose first field is the figure.
#[derive(Clone, Copy, Message)]
struct First {
    #[prost(uint64, tag = "1")]
    value: u64,
}

#[derive(Clone, Message)]
struct V1 {
    #[prost(message, required, tag = "2")]
    pids: First,
    #[prost(message, required, tag = "3")]
    cpu: CpuV1,
    #[prost(message, required, tag = "4")]
    memory: MemoryV1,
}

#[derive(Clone, Message)]
struct CpuV1 {
    #[prost(message, required, tag = "1")]
    nanos: First,
}

#[derive(Clone, Message)]
struct MemoryV1 {
    #[prost(uint64, tag = "30")]
    total_inactive_file: u64,
    #[prost(message, required, tag = "33")]
    usage: MemoryEntry,
}

#[derive(Clone, Message)]
struct MemoryEntry {
    #[prost(uint64, tag = "2")]
    usage: u64,
    #[prost(uint64, tag = "3")]
    max: u64,
}

#[derive(Clone, Message)]
struct V2 {
    #[prost(message, required, tag = "1")]
    pids: First,
    #[prost(message, required, tag = "2")]
    cpu_micros: First,
    #[prost(message, required, tag = "4")]
    memory: MemoryV2,
}

#[derive(Clone, Message)]
struct MemoryV2 {
    #[prost(uint64, tag = "13")]
    inactive_file: u64,
    #[prost(uint64, tag = "32")]
    usage: u64,
    #[prost(uint64, tag = "36")]
    max_usage: u64,
}

pub(crate) async fn read(client: &Client, id: &ContainerId) -> Result<Stats> {
    let request =
        client.request(MetricsRequest { filters: vec![format!("id=={:?}", id.as_str())] });
    let found = client.answer(client.api.tasks().metrics(request).await)?.metrics.pop();
    let data = found.and_then(|metric| metric.data);
    let data = data.ok_or_else(|| Error::runtime("containerd has no stats of it"))?;
    let figures = match data.type_url.rsplit('/').next() {
        Some("io.containerd.cgroups.v1.Metrics") => {
            V1::decode(&*data.value).map(|V1 { pids, cpu, memory }| {
                [
                    memory.usage.usage,
                    memory.total_inactive_file,
                    memory.usage.max,
                    cpu.nanos.value / 1000,
                    pids.value,
                ]
            })
        }
        Some("io.containerd.cgroups.v2.Metrics") => {
            V2::decode(&*data.value).map(|V2 { pids, cpu_micros, memory }| {
                [memory.usage, memory.inactive_file, memory.max_usage, cpu_micros.value, pids.value]
            })
        }
        _ => return Err(Error::unsupported(format_args!("stats of the type {:?}", data.type_url))),
    };
    let [used, inactive, peak, micros, pids] = figures
        .map_err(|error| Error::runtime(format!("containerd's stats make no sense: {error}")))?;
    let mut stats = Stats::default().memory(used.saturating_sub(inactive)).pids(pids);
    (stats.cpu_time, stats.memory_peak) =
        (Duration::from_micros(micros), (peak > 0).then_some(peak));
    Ok(stats)
}
