//! A request, as it is put together.

use std::io;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};
use hyper::Method;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use hyper::http::Extensions;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sandbox_driver_api::{Error, Result, excerpt, limits};
use serde::Serialize;
use serde_json::Value;

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;

pub(crate) const BYTES: &str = "application/octet-stream";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Text as one segment of a path. `None` for what nothing is named, and a proxy would take for more.
pub(crate) fn segment(text: &str) -> Option<String> {
    let is_plain = !matches!(text, "" | "." | "..") && text.len() <= 4 * limits::NAME_CHARS;
    is_plain.then(|| utf8_percent_encode(text, ESCAPED).to_string())
}

pub(crate) struct Route {
    pub method: Method,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub extensions: Extensions,
    pub body: Body,
}

impl Route {
    pub(crate) fn new(method: Method, path: impl Into<String>) -> Self {
        let (headers, extensions, body) = Default::default();
        Self { method, target: path.into(), headers, extensions, body }
    }

    /// A route below a sandbox's path.
    pub(crate) fn of(method: Method, name: &str, rest: &str) -> Result<Self> {
        let segment = segment(name).ok_or_else(|| Error::no_such_sandbox(excerpt(name)))?;
        Ok(Self::new(method, format!("/v1/sandboxes/{segment}{rest}")))
    }

    pub(crate) fn parameter(mut self, key: &str, value: &str) -> Self {
        let joint = if self.target.contains('?') { '&' } else { '?' };
        self.target += &format!("{joint}{key}={}", utf8_percent_encode(value, ESCAPED));
        self
    }

    /// Puts a call's options in the query.
    pub(crate) fn query(self, options: &impl Serialize) -> Result<Self> {
        let options = serde_json::to_value(options).map_err(unwritable)?;
        Ok(options.as_object().into_iter().flatten().fold(self, |route, (key, value)| {
            match (value, value.as_u64().filter(|_| key == "mode")) {
                (_, Some(mode)) => route.parameter(key, &format!("{mode:o}")),
                (Value::String(text), _) => route.parameter(key, text),
                (other, _) => route.parameter(key, &other.to_string()),
            }
        }))
    }

    pub(crate) fn header(mut self, name: HeaderName, value: &'static str) -> Self {
        self.headers.insert(name, HeaderValue::from_static(value));
        self
    }

    pub(crate) fn json(self, body: &impl Serialize) -> Result<Self> {
        Ok(self.bytes("application/json", serde_json::to_vec(body).map_err(unwritable)?.into()))
    }

    pub(crate) fn bytes(self, media_type: &'static str, bytes: Bytes) -> Self {
        let body = Full::new(bytes).map_err(|never| match never {}).boxed_unsync();
        Self { body, ..self.header(CONTENT_TYPE, media_type) }
    }
}

fn unwritable(error: serde_json::Error) -> Error {
    Error::invalid(format!("the call has no form in JSON: {error}"))
}
