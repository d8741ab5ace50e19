//! One connection to containerd, which carries all of a client's calls.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bytes::{BufMut, Bytes, BytesMut};
use containerd_client::services::v1::GetResponse;
use futures::{StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2::SendRequest;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tokio::net::UnixStream;

use super::link::{Link, Treatment, pause};

type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

const CHANGES: [&str; 6] = [
    "Containers/Create",
    "Containers/Delete",
    "Tasks/Create",
    "Tasks/Start",
    "Tasks/Kill",
    "Tasks/Delete",
];
/// A gRPC message comes after a flag and its length.
const PREFIX_BYTES: usize = 5;

pub(super) async fn relay(client: UnixStream, daemon: UnixStream, link: Arc<Link>) -> Result<()> {
    let (daemon, upstream) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(daemon)).await?;
    // It lasts as long as any call does, since a held request outlives its sender.
    let upstream = tokio::spawn(upstream);
    let service =
        hyper::service::service_fn(move |request| call(request, daemon.clone(), link.clone()));
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::select! {
        ended = upstream => Ok(ended??),
        ended = server.serve_connection(TokioIo::new(client), service) => Ok(ended?),
    }
}

async fn call(
    request: Request<Incoming>,
    mut daemon: SendRequest<Full<Bytes>>,
    link: Arc<Link>,
) -> Result<Response<Body>> {
    let (head, body) = request.into_parts();
    let (body, path) = (body.collect().await?.to_bytes(), head.uri.path().to_owned());
    let changes = CHANGES.iter().any(|method| path.ends_with(method));
    let treatment =
        link.treatment(changes, path.ends_with("Tasks/Get"), &String::from_utf8_lossy(&body));
    let (on_its_way, answer) = link.delays(path.ends_with("Tasks/Kill"));
    let request = Request::from_parts(head, Full::new(body));
    if path.ends_with("Events/Subscribe") {
        return events(daemon.send_request(request), link).await;
    }
    let holder = link.clone();
    let reply = async move {
        if treatment == Treatment::HoldRequest {
            holder.hold().await;
        }
        pause(on_its_way).await;
        daemon.send_request(request).await
    };
    let is_late = treatment == Treatment::HoldRequest || !on_its_way.is_zero();
    let reply = if is_late { tokio::spawn(reply).await?? } else { reply.await? };
    pause(answer).await;
    if treatment == Treatment::HoldReply {
        link.hold().await;
    }
    Ok(reply.map(|body| {
        body.map_frame(move |frame| garble(frame, treatment)).map_err(Into::into).boxed_unsync()
    }))
}

async fn events(
    reply: impl Future<Output = hyper::Result<Response<Incoming>>>,
    link: Arc<Link>,
) -> Result<Response<Body>> {
    let cut = |link: Arc<Link>| async move {
        link.events_cut().await;
        anyhow!("the stream is cut")
    };
    let reply = tokio::select! {
        biased;
        error = cut(link.clone()) => return Err(error),
        reply = reply => reply?,
    };
    Ok(reply.map(|body| {
        let frames =
            BodyStream::new(body).err_into::<anyhow::Error>().take_until(cut(link.clone()));
        let frames = frames.then(move |frame| {
            let link = link.clone();
            async move {
                link.events_flow().await;
                frame
            }
        });
        StreamBody::new(frames).boxed_unsync()
    }))
}

/// A task's state is small enough to come in one frame.
fn garble(frame: Frame<Bytes>, how: Treatment) -> Frame<Bytes> {
    if !matches!(how, Treatment::UnknownState | Treatment::NullState) {
        return frame;
    }
    frame.map_data(|data| {
        let Some(mut reply) =
            data.get(PREFIX_BYTES..).and_then(|message| GetResponse::decode(message).ok())
        else {
            return data;
        };
        reply.process = reply.process.filter(|_| how == Treatment::UnknownState);
        reply.process.iter_mut().for_each(|process| process.status = 77);
        let mut garbled = BytesMut::from(&[0][..]);
        garbled.put_u32(reply.encoded_len() as u32);
        garbled.put_slice(&reply.encode_to_vec());
        garbled.freeze()
    })
}
