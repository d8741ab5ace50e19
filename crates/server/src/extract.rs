//! The parts of a request as handlers take them. Each refusal is an error in the API's own form.

use axum::extract::{FromRequest, FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use sandbox_driver_api::{Error, Result};
use serde::Deserializer;
use serde::de::DeserializeOwned;

use crate::call::Call;
use crate::failure::{Failure, Reply};
use crate::upload::Upload;

/// As much of serde's words as an error has. They may quote a key of any size.
const MESSAGE_CHARS: usize = 1000;

/// Reads a value. An error names the key, and quotes no value of the wrong type.
pub(crate) fn decode<'de, T: DeserializeOwned>(from: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(from).map_err(|error| {
        let error = Error::malformed(&error.to_string());
        let message = format!("{error:.MESSAGE_CHARS$}", error = error.message());
        error.with_message(message)
    })
}

/// Reads JSON as people save it. Nothing at all stands for `{}`.
pub(crate) fn decode_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes).trim_ascii();
    // serde would read a struct from an array too, by the order of its fields.
    if bytes.first().is_some_and(|first| *first != b'{') {
        return Err(Error::invalid("it is not a JSON object"));
    }
    let mut json =
        serde_json::Deserializer::from_slice(if bytes.is_empty() { b"{}" } else { bytes });
    let value = decode(&mut json)?;
    json.end().map(|()| value).map_err(|error| Error::invalid(error.to_string()))
}

fn call_of(extensions: &axum::http::Extensions) -> Reply<Call> {
    Ok(extensions.get().cloned().ok_or_else(|| Error::runtime("the route is outside the gate"))?)
}

impl<S: Sync> FromRequestParts<S> for Call {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        call_of(&parts.extensions)
    }
}

/// The parameters in a route's path.
pub(crate) struct Segments(RawPathParams);

impl Segments {
    /// A gateway's own parameters, in the path that the router is mounted at, come before ours.
    pub(crate) fn get(&self, key: &str) -> &str {
        self.0.iter().filter(|(own, _)| *own == key).last().map_or("", |(_, value)| value)
    }
}

impl<S: Send + Sync> FromRequestParts<S> for Segments {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let found = RawPathParams::from_request_parts(parts, state).await;
        Ok(Self(found.map_err(|_| Error::invalid("the path is not UTF-8"))?))
    }
}

/// The name in a route's path, as the driver has it.
pub(crate) struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let segments = Segments::from_request_parts(parts, state).await?;
        Ok(Self(call_of(&parts.extensions)?.caller.qualify(segments.get("name"))))
    }
}

/// A query whose keys the route takes.
pub(crate) struct Query(Vec<(String, String)>);

impl Query {
    pub(crate) fn of(text: Option<&str>) -> Result<Self> {
        let text = text.unwrap_or_default();
        // The parser would put U+FFFD there, and so name another file.
        if percent_encoding::percent_decode_str(text).decode_utf8().is_err() {
            return Err(Error::invalid("the query is not UTF-8"));
        }
        Ok(Self(form_urlencoded::parse(text.as_bytes()).into_owned().collect()))
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(key, _)| key.as_str())
    }

    /// Takes a parameter out.
    pub(crate) fn take<T: std::str::FromStr<Err: std::fmt::Display>>(
        &mut self,
        key: &str,
    ) -> Result<Option<T>> {
        let found = self.0.iter().position(|(own, _)| own == key).map(|at| self.0.remove(at).1);
        let parsed = found.map(|value| value.parse()).transpose();
        parsed.map_err(|error| Error::invalid(format!("the query: {key}: {error}")))
    }

    pub(crate) fn require(&mut self, key: &str) -> Result<String> {
        self.take(key)?.ok_or_else(|| Error::invalid(format!("the query needs {key}")))
    }

    /// The options that the rest gives.
    pub(crate) fn options<T: DeserializeOwned>(self) -> Result<T> {
        let text = form_urlencoded::Serializer::new(String::new()).extend_pairs(self.0).finish();
        let pairs = serde_urlencoded::Deserializer::new(form_urlencoded::parse(text.as_bytes()));
        decode(pairs).map_err(|error| error.context("the query"))
    }
}

impl<S: Sync> FromRequestParts<S> for Query {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        Ok(Self::of(parts.uri.query())?)
    }
}

/// A JSON body, whatever its `Content-Type` says.
pub(crate) struct Body<T>(pub T);

impl<S: Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Reply<Self> {
        let call = call_of(request.extensions())?;
        let upload = Upload::new(request, call.limits().json_bytes, call.limits().stall)?;
        let bytes = upload.whole(&call).await?;
        Ok(Self(decode_json(&bytes).map_err(|error| error.context("the body"))?))
    }
}
