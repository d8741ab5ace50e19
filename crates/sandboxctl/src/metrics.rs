//! Serving the driver's metrics to Prometheus.
//!
//! The exporter's own listener would bring a whole HTTP/2 stack along, which it never uses.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};
use sandbox_driver::{Error, Result};
use tokio::net::TcpListener;

const LATENCY_BUCKETS: [f64; 10] = [0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0, 120.0];
const CPU_BUCKETS: [f64; 7] = [0.1, 1.0, 10.0, 60.0, 600.0, 3600.0, 36_000.0];
/// How often samples are folded into their buckets. Without a scraper they would pile up.
const UPKEEP_PERIOD: Duration = Duration::from_secs(5);
/// The wait after a connection that could not be taken, as when no descriptor is left.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Records metrics from now on.
pub(crate) fn record() -> Result<PrometheusHandle> {
    let ending = |end: &str| Matcher::Suffix(end.to_owned());
    let from_4_mib = [22, 24, 26, 28, 30, 32, 34].map(|power| 2_f64.powi(power));
    let requests = [&[0.001, 0.0025, 0.01], &LATENCY_BUCKETS[..]].concat();
    let builder = (PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS))
        .and_then(|builder| builder.set_buckets_for_metric(ending("_bytes"), &from_4_mib))
        .and_then(|builder| builder.set_buckets_for_metric(ending("_cpu_seconds"), &CPU_BUCKETS))
        .and_then(|builder| {
            builder.set_buckets_for_metric(ending("_request_duration_seconds"), &requests)
        });
    let installed = builder.and_then(PrometheusBuilder::install_recorder);
    let metrics =
        installed.map_err(|error| Error::runtime(format!("cannot record metrics: {error}")))?;
    let kept = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(UPKEEP_PERIOD).await;
            kept.run_upkeep();
        }
    });
    Ok(metrics)
}

/// Records metrics from now on, and serves them until the process ends.
pub(crate) async fn serve(address: SocketAddr) -> Result<()> {
    let failed = |why| Error::runtime(format!("cannot serve metrics on {address}: {why}"));
    tokio::spawn(listen(TcpListener::bind(address).await.map_err(failed)?, record()?));
    Ok(())
}

async fn listen(listener: TcpListener, metrics: PrometheusHandle) {
    loop {
        let Ok((client, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let metrics = metrics.clone();
        let service = service_fn(move |request| {
            std::future::ready(Ok::<_, Infallible>(answer(&request, &metrics)))
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(client), service));
    }
}

/// `/health` says only that the process lives. Every other path gives the metrics.
fn answer<B>(request: &Request<B>, metrics: &PrometheusHandle) -> Response<String> {
    let body = if request.uri().path() == "/health" { "OK".to_owned() } else { metrics.render() };
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    response
}
