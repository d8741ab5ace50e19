//! The routes that stream events: watches and logs.

use axum::response::Response;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use sandbox_driver_api::{Event, LogOptions, Result, WatchOptions};
use sandbox_driver_wire::{LogEvent, WatchEvent};

use super::table::Table;
use crate::call::{Call, shutting_down};
use crate::extract::{Name, Query};
use crate::failure::Reply;
use crate::operation::Operation;
use crate::sse;

pub(super) fn add(table: &mut Table) {
    let operation = Operation::new("GET /v1/events", "watch", "Every status, and then each change");
    table.add(operation.query::<WatchOptions>().gives_events::<WatchEvent>(), watch);
    let operation = Operation::new("GET ~/logs", "logs", "What a container has written");
    table.add(operation.query::<LogOptions>().gives_events::<LogEvent>(), logs);
}

async fn watch(call: Call, query: Query) -> Reply<Response> {
    let mut options: WatchOptions = query.options()?;
    if options.supervising {
        call.caller.require_operator("supervising")?;
    }
    options.name = options.name.map(|name| call.caller.qualify(&name));
    let (events, caller) = (call.driver().watch_with(options).await?, call.caller.clone());
    let shown = until_shutdown(&call, events).filter_map(move |item| {
        let is_own = |event: &Event| event.name().is_none_or(|name| caller.sees(name));
        future::ready(match item {
            Ok(event) => is_own(&event).then(|| WatchEvent::Event(caller.show(event))),
            Err(error) => Some(WatchEvent::Error { error: caller.show_error(error) }),
        })
    });
    Ok(sse::reply(call, shown))
}

async fn logs(call: Call, Name(name): Name, query: Query) -> Reply<Response> {
    let pieces = call.driver().logs(&name, query.options()?).await?;
    let state = Some((until_shutdown(&call, pieces), call.caller.clone()));
    let events = stream::unfold(state, async |state| {
        let (mut pieces, caller) = state?;
        Some(match pieces.next().await {
            Some(Ok(piece)) => (piece.into(), Some((pieces, caller))),
            Some(Err(error)) => (LogEvent::Error { error: caller.show_error(error) }, None),
            None => (LogEvent::End, None),
        })
    });
    Ok(sse::reply(call, events))
}

/// Ends a stream with an error when a shutdown begins.
fn until_shutdown<T: Send + 'static>(
    call: &Call,
    items: BoxStream<'static, Result<T>>,
) -> BoxStream<'static, Result<T>> {
    let closing = call.activity.closing.clone();
    let items = items.take_until(closing.clone().cancelled_owned());
    let last = async move { closing.is_cancelled().then(|| Err(shutting_down())) };
    items.chain(stream::once(last).filter_map(future::ready)).boxed()
}
