//! What every request passes through before its route.

use std::sync::Arc;
use std::time::Instant;

use axum::extract::{MatchedPath, Request, State};
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sandbox_driver_api::{Error, ErrorKind};

use crate::call::{Activity, Call, shutting_down};
use crate::caller::Caller;
use crate::config::Config;
use crate::failure::{Failure, Reply};

pub(crate) async fn public(request: Request, next: Next) -> Response {
    let began = Instant::now();
    let route = request.extensions().get::<MatchedPath>().map(|path| path.as_str().to_owned());
    // A caller must not be able to make up values of a label.
    let known = [Method::GET, Method::POST, Method::PUT, Method::DELETE];
    let method = known.iter().find(|own| *own == request.method()).map_or("other", Method::as_str);
    let mut response = match refuse_browsers(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(failure) => failure.into_response(),
    };
    let (status, headers) = (response.status().as_u16(), response.headers_mut());
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    let route = format!("{method} {}", route.as_deref().unwrap_or("other"));
    // Only the route's pattern is logged, since a path or a query may hold anything.
    tracing::debug!(route, status, took = ?began.elapsed(), "answered");
    let labels = [("route", route), ("status", status.to_string())];
    metrics::histogram!("sandbox_server_request_duration_seconds", &labels).record(began.elapsed());
    response
}

/// A browser sends one of these with each request that changes something or leaves its origin,
/// WebSockets included, and no script can take them off. Other clients send neither.
fn refuse_browsers(headers: &HeaderMap) -> Reply<()> {
    match ["origin", "sec-fetch-site"].into_iter().find(|name| headers.contains_key(*name)) {
        Some(name) => Err(Failure::new(
            StatusCode::FORBIDDEN,
            ErrorKind::PermissionDenied,
            format!("this server answers no web page, and the request has the header {name}"),
        )),
        None => Ok(()),
    }
}

pub(crate) async fn private(
    State((config, activity)): State<(Arc<Config>, Arc<Activity>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let caller = match authenticate(&config, &request) {
        Ok(caller) => caller,
        Err(failure) => {
            let headers = [(header::WWW_AUTHENTICATE, "Bearer"), (header::CONNECTION, "close")];
            return (headers, failure).into_response();
        }
    };
    let call = match Call::admit(caller, config, activity) {
        Ok(call) => call,
        Err(failure) => return failure.into_response(),
    };
    request.extensions_mut().insert(call.clone());
    let response = match request.method().is_safe() {
        true => call.activity.work.track_future(next.run(request)).await,
        false => to_its_end(&call, next.run(request)).await,
    };
    let Some(Failure { status, error }) = response.extensions().get().cloned() else {
        return response;
    };
    if status.is_server_error() {
        tracing::warn!(tenant = call.caller.name(), kind = %error.kind(), "a call has failed");
    }
    match call.caller.is_tenant() && status != StatusCode::METHOD_NOT_ALLOWED {
        true => Failure { status, error: call.caller.show_error(error) }.into_response(),
        false => response,
    }
}

/// A connection drops the future of a request whose caller has hung up. So this runs on a task.
async fn to_its_end(
    call: &Call,
    work: impl Future<Output = Response> + Send + 'static,
) -> Response {
    let own = call.clone();
    let work = async move { own.activity.closed.run_until_cancelled(work).await };
    let error = match call.activity.work.spawn(work).await {
        Ok(Some(response)) => return response,
        Ok(None) => shutting_down(),
        Err(_) => Error::runtime("the server has failed in the middle of the call"),
    };
    Failure::from(error.with_outcome_unknown()).into_response()
}

fn authenticate(config: &Config, request: &Request) -> Reply<Caller> {
    let Some(tokens) = &config.tokens else {
        return Ok(request.extensions().get().cloned().unwrap_or(Caller::operator()));
    };
    let refused = |why| Failure::new(StatusCode::UNAUTHORIZED, ErrorKind::PermissionDenied, why);
    let given = request.headers().get(header::AUTHORIZATION).map(HeaderValue::as_bytes);
    match given.and_then(|given| given.split_at_checked("bearer ".len())) {
        Some((scheme, token)) if scheme.eq_ignore_ascii_case(b"bearer ") => (tokens
            .find(token.trim_ascii()))
        .ok_or_else(|| refused("the server does not know this token")),
        _ => Err(refused(
            "the server needs a token: set SANDBOX_TOKEN, or send Authorization: Bearer TOKEN",
        )),
    }
}
