//! The calls that podman-api gets wrong, as direct requests.
//!
//! Its inspect always has the container's size computed, its events cannot be replayed, its load
//! needs the whole archive in memory, its ping hides the socket, and its info decodes every field,
//! though their types change between Podman's releases.

use std::io;
use std::path::Path;

use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use sandbox_driver_api::{ContainerId, Error, Result};
use sandbox_driver_core::backend::{RuntimeEvent, socket};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::io::AsyncBufReadExt;
use tokio::net::UnixStream;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::facts;

/// The oldest API that has all that is used. Later releases still serve it.
const PREFIX: &str = "/v4.0.0/libpod";

type Body = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Deserialize)]
struct Refusal {
    message: String,
    #[serde(default)]
    cause: String,
}

async fn send(
    path: &Path,
    stream: UnixStream,
    method: Method,
    target: &str,
    body: Body,
) -> Result<Response<Incoming>> {
    let broken = |error: hyper::Error| socket::transport_error(path, &error);
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broken)?;
    // It ends when the response is dropped, and its errors show up there.
    tokio::spawn(connection);
    let request =
        Request::builder().method(method).uri(format!("{PREFIX}{target}")).header("Host", "podman");
    let request = request.body(body).map_err(|error| Error::invalid(error.to_string()))?;
    sender.send_request(request).await.map_err(broken)
}

async fn get(path: &Path, target: &str) -> Result<Response<Incoming>> {
    send(path, socket::connect(path).await?, Method::GET, target, Body::default()).await
}

/// The error names a position and never the reply, which holds the container's environment.
async fn decode<T: DeserializeOwned>(path: &Path, response: Response<Incoming>) -> Result<T> {
    let status = response.status();
    let body = response.collect().await.map_err(|error| socket::transport_error(path, &error))?;
    serde_json::from_slice(&body.to_bytes()).map_err(|error| {
        Error::runtime(format!(
            "Podman's reply ({status}) makes no sense at column {}",
            error.column()
        ))
    })
}

fn refused(refusal: &Refusal) -> Error {
    Error::runtime(format!("Podman says: {}", refusal.message))
}

async fn accepted(path: &Path, response: Response<Incoming>) -> Result<Response<Incoming>> {
    if response.status().is_success() {
        Ok(response)
    } else {
        Err(refused(&decode(path, response).await?))
    }
}

/// Returns the pid behind the socket.
pub(crate) async fn ping(path: &Path) -> Result<Option<i32>> {
    let stream = socket::connect(path).await?;
    let peer = stream.peer_cred().ok().and_then(|peer| peer.pid());
    let response = send(path, stream, Method::GET, "/_ping", Body::default()).await?;
    if !response.headers().contains_key("Libpod-Api-Version") {
        return Err(Error::runtime(format!("what answers on {} is not Podman", path.display())));
    }
    Ok(peer)
}

pub(crate) async fn info(path: &Path) -> Result<facts::System> {
    decode(path, accepted(path, get(path, "/info").await?).await?).await
}

pub(crate) async fn inspect(path: &Path, id: &ContainerId) -> Result<Option<facts::Container>> {
    let response = get(path, &format!("/containers/{id}/json")).await?;
    if response.status() == StatusCode::OK {
        return decode(path, response).await.map(Some);
    }
    let refusal: Refusal = decode(path, response).await?;
    // The second is a container that was removed while the request waited for its lock.
    match refusal.cause.as_str() {
        "no such container" | "container has already been removed" => Ok(None),
        _ => Err(refused(&refusal)),
    }
}

/// Follows the events of all containers, or replays those of one.
pub(crate) async fn events(
    path: &Path,
    since: i64,
    replay: Option<&ContainerId>,
) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
    let filters = replay.map_or(json!({"type": ["container"]}), |id| json!({"container": [id]}));
    let query = url::form_urlencoded::Serializer::new(String::new())
        .append_pair("since", &since.to_string())
        .append_pair("stream", &replay.is_none().to_string())
        .append_pair("filters", &filters.to_string())
        .finish();
    let response = accepted(path, get(path, &format!("/events?{query}")).await?).await?;
    let lines = StreamReader::new(response.into_data_stream().map_err(io::Error::other)).lines();
    let lines = futures::stream::try_unfold(lines, |mut lines| async move {
        io::Result::Ok(lines.next_line().await?.map(|line| (line, lines)))
    });
    let path = path.to_owned();
    let events = lines.try_filter_map(|line| std::future::ready(Ok(facts::event(&line))));
    Ok(events.map_err(move |error| socket::transport_error(&path, &error)).boxed())
}

pub(crate) async fn load(path: &Path, archive: tokio::fs::File) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Loaded {
        #[serde(rename = "Names")]
        names: Vec<String>,
    }
    let body = StreamBody::new(ReaderStream::with_capacity(archive, 1 << 18).map_ok(Frame::data));
    let response =
        send(path, socket::connect(path).await?, Method::POST, "/images/load", body.boxed_unsync())
            .await?;
    Ok(decode::<Loaded>(path, accepted(path, response).await?).await?.names)
}
