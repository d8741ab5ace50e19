//! The calls that podman-api gets wrong, as direct requests.
//!
//! Its create and its remove each misspell a key, its inspect always has the container's size
//! computed, its events cannot be replayed, its ping hides the socket, its commit cannot squash, and
//! its info decodes every field, though their types change between Podman's releases.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use sandbox_driver_api::{ContainerId, Error, Result, Stats};
use sandbox_driver_core::backend::RuntimeEvent;
use sandbox_driver_core::backend::http::{Api, Refusal};
use serde_json::{Value, json};

use crate::facts;

/// The oldest API that has all that is used. Later releases still serve it.
pub(crate) const PREFIX: &str = "/v4.0.0/libpod";

/// Returns the pid behind the socket.
pub(crate) async fn ping(api: &Api) -> Result<Option<u32>> {
    let reply = api.get("/_ping").send().await?;
    if reply.header("Libpod-Api-Version").is_none() {
        let socket = api.socket().display();
        return Err(Error::runtime(format!("what answers on {socket} is not Podman")));
    }
    Ok(reply.peer_pid)
}

/// The user behind the socket.
pub(crate) async fn user(api: &Api) -> Option<u32> {
    let stream = sandbox_driver_core::backend::socket::connect(api.socket()).await.ok()?;
    Some(stream.peer_cred().ok()?.uid())
}

/// What the service's clock shows, in whole seconds. It may be another machine's.
pub(crate) async fn time(api: &Api) -> Result<Timestamp> {
    Ok(api.get("/_ping").send().await?.date().unwrap_or_else(Timestamp::now))
}

pub(crate) async fn info(api: &Api) -> Result<facts::System> {
    api.get("/info").accepted().await?.json().await
}

pub(crate) async fn inspect(api: &Api, id: &ContainerId) -> Result<Option<facts::Container>> {
    match inspect_once(api, id).await {
        // Podman 4.3 fails if the task is reaped while it reads `/proc/PID/cgroup`. That happens
        // to a task once, and from then on the file is missing, which Podman expects.
        Err(error) if error.message().ends_with("/cgroup: no such process") => {
            inspect_once(api, id).await
        }
        inspected => inspected,
    }
}

async fn inspect_once(api: &Api, id: &ContainerId) -> Result<Option<facts::Container>> {
    let reply = api.get(&format!("/containers/{id}/json")).send().await?;
    if reply.status() == 200 {
        return reply.json().await.map(Some);
    }
    let refusal: Refusal = reply.json().await?;
    // The second is a container that was removed while the request waited for its lock.
    match refusal.cause.as_str() {
        "no such container" | "container has already been removed" => Ok(None),
        _ => Err(api.says(&refusal.message)),
    }
}

/// Removes a container, and with `volumes` its nameless volumes.
pub(crate) async fn remove(api: &Api, id: &ContainerId, volumes: bool) -> Result<()> {
    let call = api.delete(&format!("/containers/{id}")).query("force", true).query("timeout", 0);
    // The key is `volumes` in some releases and `v` in others.
    call.query("v", volumes).query("volumes", volumes).done_or_gone().await
}

/// Follows the events of all containers, or replays those of one.
pub(crate) async fn events(
    api: &Api,
    since: i64,
    replay: Option<&ContainerId>,
) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
    let filters = replay.map_or(json!({"type": ["container"]}), |id| json!({"container": [id]}));
    let call = api.get("/events").query("since", since).query("stream", replay.is_none());
    let lines = call.query("filters", filters).accepted().await?.lines();
    Ok(lines.try_filter_map(|line| std::future::ready(Ok(facts::event(&line)))).boxed())
}

/// Saves a container as an image. The service undoes its own `pause`, even if this caller is gone.
pub(crate) async fn commit(
    api: &Api,
    id: &ContainerId,
    (repository, tag): (&str, &str),
    pause: bool,
) -> Result<()> {
    let commit = async |squash: bool| {
        let call = api.post("/commit").query("container", id).query("pause", pause);
        let call = call.query("repo", repository).query("tag", tag).query("squash", squash);
        call.accepted().await?.json::<serde::de::IgnoredAny>().await.map(drop)
    };
    match commit(false).await {
        // Podman gives the commit of an image without history one entry for all its layers,
        // and then refuses to commit on top of that. A squashed image starts a new history.
        Err(error) if error.message().contains("history lists") => commit(true).await,
        committed => committed,
    }
}

/// Podman tells no peak.
pub(crate) async fn stats(api: &Api, id: &ContainerId) -> Result<Stats> {
    let call = api.get("/containers/stats").query("containers", id).query("stream", false);
    let reply: Value = call.accepted().await?.json().await?;
    let figure = |key: &str| {
        reply["Stats"][0][key].as_u64().ok_or_else(|| Error::runtime("Podman has no stats of it"))
    };
    let cpu_time = Duration::from_micros(figure("CPUNano")? / 1000);
    Ok(Stats::default().memory(figure("MemUsage")?).cpu_time(cpu_time).pids(figure("PIDs")?))
}

pub(crate) async fn is_bridge(api: &Api, network: &str) -> Result<bool> {
    let found: Value =
        api.get(&format!("/networks/{network}/json")).accepted().await?.json().await?;
    Ok(found["driver"] == "bridge")
}
