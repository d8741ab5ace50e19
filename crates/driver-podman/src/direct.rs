//! The calls that podman-api gets wrong, as direct requests.
//!
//! Its create and its remove each misspell a key, its inspect always has the container's size
//! computed, its events cannot be replayed, its ping hides the socket, its commit cannot squash, and
//! its info decodes every field, though their types change between Podman's releases.

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::http::{Api, Refusal};
use sandbox_driver_core::backend::{PRESERVED_IMAGES, RuntimeEvent};
use serde_json::json;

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

/// Saves a container's files as its preserved image. `squash` copies them all into one layer.
pub(crate) async fn commit(api: &Api, id: &ContainerId, squash: bool) -> Result<()> {
    let call = api.post("/commit").query("container", id).query("pause", false);
    let call = call.query("repo", PRESERVED_IMAGES).query("tag", id).query("squash", squash);
    call.accepted().await?.json::<serde::de::IgnoredAny>().await.map(drop)
}
