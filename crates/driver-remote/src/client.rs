//! Sending requests, and telling what became of one that has no answer.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, HeaderValue, USER_AGENT};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use sandbox_driver_api::{Error, ErrorKind, Result};
use sandbox_driver_wire::{ErrorBody, SILENCE};
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

use crate::address::Address;
use crate::connector::Connector;
use crate::options::RemoteOptions;
use crate::route::{Body, Route};

/// Half the time after which a server closes an idle connection, so that no call meets that.
const IDLE: Duration = Duration::from_secs(15);
/// How long a call waits before it asks whether the server still lives.
const PATIENCE: Duration = Duration::from_secs(10);
const REPLY_BYTES: usize = 1 << 30;
const ERROR_BYTES: usize = 1 << 20;

#[derive(Clone)]
pub(crate) struct Client {
    http: legacy::Client<Connector, Body>,
    address: Arc<Address>,
    authorization: Option<HeaderValue>,
}

impl Client {
    pub(crate) fn new(url: &str, options: &RemoteOptions) -> Result<Self> {
        let address = Address::new(url)?;
        let token = options.token.as_deref().map(|own| own.trim_start_matches('\u{feff}').trim());
        let authorization = token.filter(|token| !token.is_empty()).map(bearer).transpose()?;
        let http = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE)
            .build(Connector::new(address.place.clone(), options)?);
        Ok(Self { http, address: Arc::new(address), authorization })
    }

    pub(crate) fn url(&self) -> &str {
        &self.address.shown
    }

    /// The error for a connection that is gone.
    pub(crate) fn lost(&self, why: impl Display) -> Error {
        Error::new(ErrorKind::Unreachable, format!("the server at {} was lost: {why}", self.url()))
    }

    pub(crate) fn silent(&self) -> Error {
        self.lost(format_args!("it has not answered for {SILENCE:?}"))
    }

    pub(crate) fn nonsense(&self, why: impl Display) -> Error {
        Error::runtime(format!("the reply of the server at {} makes no sense: {why}", self.url()))
    }

    /// Makes a call, and reads its reply as JSON.
    pub(crate) async fn json<T: DeserializeOwned>(&self, route: Route) -> Result<T> {
        let doubt = doubt(&route.method);
        let read = serde_json::from_slice(&self.call(route).await?);
        read.map_err(|error| doubt(self.nonsense(Error::malformed(&error.to_string()))))
    }

    /// Makes a call, and gives its reply. One that changes something is sent even if the future is
    /// dropped.
    pub(crate) async fn call(&self, route: Route) -> Result<Bytes> {
        let (client, is_read, doubt) = (self.clone(), route.method.is_safe(), doubt(&route.method));
        let call = async move {
            let body = client.open(route).await?.into_body();
            client.read(body, REPLY_BYTES).await.map_err(doubt)
        };
        if is_read {
            return call.await;
        }
        tokio::spawn(call).await.unwrap_or_else(|error| Err(doubt(self.lost(error))))
    }

    /// Makes a call, and gives the head of a reply that says that it succeeds.
    pub(crate) async fn open(&self, route: Route) -> Result<Response<Incoming>> {
        let doubt = doubt(&route.method);
        let sent = self.patiently(self.http.request(self.request(route)?)).await.map_err(doubt)?;
        let response = sent.map_err(|error| match error.is_connect() {
            true => self.unreachable(&error),
            false => doubt(self.lost(cause(&error))),
        })?;
        let status = response.status();
        if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok(response);
        }
        let body = self.read(response.into_body(), ERROR_BYTES).await.unwrap_or_default();
        let foreign = |kind| {
            Error::new(
                kind,
                format!("{} answers {status}, and not as a sandbox server does", self.url()),
            )
        };
        Err(match (serde_json::from_slice(&body), status.as_u16()) {
            (Ok(ErrorBody { error }), _) => error,
            (Err(_), 401 | 403) => foreign(ErrorKind::PermissionDenied),
            (Err(_), 413 | 414 | 431) => foreign(ErrorKind::InvalidInput),
            // It may be a proxy's, which knows nothing of any sandbox, or of what became of the call.
            (Err(_), _) => doubt(foreign(ErrorKind::Unreachable)),
        })
    }

    async fn read(&self, body: Incoming, most: usize) -> Result<Bytes> {
        let read = self.patiently(Limited::new(body, most).collect()).await?;
        Ok(read.map_err(|error| self.lost(cause(&*error)))?.to_bytes())
    }

    /// Waits for as long as the server lives. Only its driver knows how long a call may take.
    pub(crate) async fn patiently<T>(&self, reply: impl Future<Output = T>) -> Result<T> {
        let silence = async {
            loop {
                sleep(PATIENCE).await;
                let health = self.http.request(self.request(Route::new(Method::GET, "/health"))?);
                // A server that is shutting down refuses this, and still finishes its calls.
                let answer = timeout(SILENCE - PATIENCE, health).await;
                let is_silent = |error| io_kind(&error) == Some(io::ErrorKind::TimedOut);
                if answer.map_or(true, |answer| answer.is_err_and(is_silent)) {
                    break;
                }
            }
            Err(self.silent())
        };
        tokio::select! {
            biased;
            reply = reply => Ok(reply),
            lost = Box::pin(silence) => lost,
        }
    }

    fn request(&self, route: Route) -> Result<Request<Body>> {
        let uri = format!("{}{}", self.address.base, route.target).parse();
        let mut request = Request::new(route.body);
        *request.uri_mut() =
            uri.map_err(|why| Error::invalid(format!("the call has no URL: {why}")))?;
        (*request.method_mut(), *request.extensions_mut()) = (route.method, route.extensions);
        let headers = request.headers_mut();
        *headers = route.headers;
        headers.extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let agent = concat!("sandbox-driver/", env!("CARGO_PKG_VERSION"));
        headers.insert(USER_AGENT, HeaderValue::from_static(agent));
        Ok(request)
    }

    fn unreachable(&self, error: &legacy::Error) -> Error {
        let cause = cause(error);
        let (kind, why) = match io_kind(error) {
            Some(io::ErrorKind::PermissionDenied) => (ErrorKind::PermissionDenied, &*cause),
            Some(io::ErrorKind::NotFound) => (ErrorKind::Unreachable, "the socket does not exist"),
            Some(io::ErrorKind::ConnectionRefused) => {
                (ErrorKind::Unreachable, "nothing is listening")
            }
            _ => (ErrorKind::Unreachable, &*cause),
        };
        Error::new(kind, format!("cannot reach the server at {}: {why}", self.url()))
    }
}

fn bearer(token: &str) -> Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {token}")).ok();
    let value = value.filter(|_| token.bytes().all(|byte| byte.is_ascii_graphic()));
    let mut value =
        value.ok_or_else(|| Error::invalid("a token is printable ASCII with no spaces"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// What to make of an error that came once the request may have arrived.
fn doubt(method: &Method) -> fn(Error) -> Error {
    if method.is_safe() { std::convert::identity } else { Error::with_outcome_unknown }
}

fn io_kind(error: &legacy::Error) -> Option<io::ErrorKind> {
    error.source()?.downcast_ref::<io::Error>().map(io::Error::kind)
}

/// The innermost error, which is the one that says something.
pub(crate) fn cause(error: &(dyn StdError + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| (*error).source());
    chain.last().unwrap_or(error).to_string()
}
