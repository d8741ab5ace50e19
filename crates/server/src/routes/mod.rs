//! Every route, as the router and as the OpenAPI document.

mod commands;
mod events;
mod files;
mod images;
mod sandboxes;
mod table;

use std::sync::{Arc, LazyLock};

use axum::http::{StatusCode, header};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::IntoResponse;
use axum::{Json, Router};
use sandbox_driver_api::{DriverInfo, Error, ErrorKind};
use sandbox_driver_wire::Health;
use serde_json::Value;
use table::Table;

use crate::call::{Activity, Call};
use crate::config::Config;
use crate::failure::{Failure, Reply};
use crate::gate;
use crate::operation::Operation;

const PROMETHEUS: &str = "text/plain";

/// The OpenAPI 3.1 document of the API, which is made from the types that it serves.
pub fn openapi() -> &'static Value {
    static DOCUMENT: LazyLock<Value> =
        LazyLock::new(|| crate::openapi::document(table().operations()));
    &DOCUMENT
}

fn table() -> Table {
    let mut table = Table::default();
    table.add(
        Operation::new("GET /health", "health", "Whether the server lives")
            .public()
            .gives::<Health>(),
        async || Json(Health { status: "ok" }),
    );
    table.add(
        Operation::new("GET /openapi.json", "openapi", "This document").public().gives::<Value>(),
        async || Json(openapi()),
    );
    table.add(
        Operation::new("GET /metrics", "metrics", "Metrics for Prometheus").gives_bytes(PROMETHEUS),
        metrics,
    );
    table.add(
        Operation::new("GET /v1/info", "info", "The runtime, and what the driver can do there")
            .gives::<DriverInfo>(),
        async |call: Call| Reply::Ok(Json(call.driver().info().await?)),
    );
    for add in [sandboxes::add, events::add, commands::add, files::add, images::add] {
        add(&mut table);
    }
    table
}

pub(crate) fn router(config: Arc<Config>, activity: Arc<Activity>) -> Router {
    let lacking = |status, what| {
        let message = format!("this server has no such {what}: see /openapi.json");
        move || std::future::ready(Failure::new(status, ErrorKind::Unsupported, &message))
    };
    let (public, private) = table().into_routers();
    let [public, private] = [public, private].map(|router| {
        router.method_not_allowed_fallback(lacking(StatusCode::METHOD_NOT_ALLOWED, "method"))
    });
    private
        .fallback(lacking(StatusCode::NOT_FOUND, "route"))
        .layer(from_fn_with_state((config, activity), gate::private))
        .merge(public)
        .layer(from_fn(gate::public))
}

async fn metrics(call: Call) -> Reply<impl IntoResponse> {
    call.caller.require_operator("/metrics")?;
    let none = || Error::new(ErrorKind::Unsupported, "this server was given no metrics to serve");
    let render = call.config.metrics.as_ref().ok_or_else(none)?;
    Ok(([(header::CONTENT_TYPE, PROMETHEUS)], render()))
}
