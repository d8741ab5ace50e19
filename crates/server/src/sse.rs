//! Streams of server-sent events.

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt};
use sandbox_driver_wire::KEEPALIVE;
use serde::Serialize;

use crate::call::Call;

/// Takes an event only when the connection has room for it, so a slow reader costs no memory here.
pub(crate) fn reply(call: Call, events: impl Stream<Item: Serialize> + Send + 'static) -> Response {
    let events = events.map(move |event| {
        let _under_way = &call;
        Event::default().json_data(event)
    });
    let events = Sse::new(events).keep_alive(KeepAlive::new().interval(KEEPALIVE));
    // nginx would hold the events back.
    ([("x-accel-buffering", "no")], events).into_response()
}
