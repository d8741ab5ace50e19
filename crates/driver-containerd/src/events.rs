//! containerd's events as facts.

use containerd_client::events::{
    ContainerDelete, TaskDelete, TaskExit, TaskOom, TaskPaused, TaskResumed, TaskStart,
};
use containerd_client::services::v1::SubscribeRequest;
use containerd_client::tonic::Response;
use containerd_client::types::Envelope;
use futures::future::MaybeDone;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use prost::Message;
use sandbox_driver_api::{ContainerId, Result};
use sandbox_driver_core::backend::{EventKind, RuntimeEvent};

use crate::client::{self, Client};

pub(crate) async fn subscribe(client: &Client) -> Result<BoxStream<'static, Result<RuntimeEvent>>> {
    let filters =
        vec![format!(r#"namespace=={:?},topic~="^/(tasks|containers)/""#, client.namespace)];
    let (mut events, request) = (client.api.events(), client.request(SubscribeRequest { filters }));
    // The reply comes only with the first event. So the request is sent, and a round trip behind
    // it on the same connection shows that it has arrived.
    let mut reply =
        futures::future::maybe_done(async move { events.subscribe(request).await }.boxed());
    let _ = futures::poll!(&mut reply);
    client.answer(client.api.version().version(()).await)?;

    let reply = async move {
        match reply {
            MaybeDone::Future(reply) => reply.await,
            MaybeDone::Done(reply) => reply,
            MaybeDone::Gone => {
                Err(containerd_client::tonic::Status::cancelled("the subscription is gone"))
            }
        }
    };
    let client = client.clone();
    let envelopes = reply
        .map_ok(Response::into_inner)
        .try_flatten_stream()
        .map_err(move |status| client.error(&status));
    Ok(envelopes.try_filter_map(|envelope| std::future::ready(Ok(event(&envelope)))).boxed())
}

fn event(envelope: &Envelope) -> Option<RuntimeEvent> {
    // `Any::to_msg` rejects containerd's type URLs, so the topic picks the type.
    let body = envelope.event.as_ref()?.value.as_slice();
    let mut at = client::time(envelope.timestamp)?;
    let (container, kind, pid) = match envelope.topic.as_str() {
        "/tasks/start" => {
            let start = TaskStart::decode(body).ok()?;
            (start.container_id, EventKind::Started, Some(start.pid))
        }
        "/tasks/exit" => {
            // The exit of an exec'd command has an id of its own.
            let exit = TaskExit::decode(body).ok().filter(|exit| exit.id == exit.container_id)?;
            at = client::time(exit.exited_at).unwrap_or(at);
            (
                exit.container_id,
                EventKind::Died(client::exit_code(exit.exit_status)),
                Some(exit.pid),
            )
        }
        "/tasks/oom" => (TaskOom::decode(body).ok()?.container_id, EventKind::Oom, None),
        "/tasks/paused" => (TaskPaused::decode(body).ok()?.container_id, EventKind::Changed, None),
        "/tasks/resumed" => {
            (TaskResumed::decode(body).ok()?.container_id, EventKind::Changed, None)
        }
        "/tasks/delete" => (TaskDelete::decode(body).ok()?.container_id, EventKind::Changed, None),
        "/containers/delete" => (ContainerDelete::decode(body).ok()?.id, EventKind::Changed, None),
        _ => return None,
    };
    let mut event = RuntimeEvent::new(ContainerId::new(container), kind, at);
    event.life = pid.map(|pid| pid.to_string());
    Some(event)
}
