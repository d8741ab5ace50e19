//! Bytes in JSON: as text, and where that loses something, as base64 too.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sandbox_driver_api::{Error, Result};

pub(crate) fn encode(bytes: &[u8]) -> (String, Option<String>) {
    match String::from_utf8_lossy(bytes) {
        Cow::Borrowed(text) => (text.to_owned(), None),
        Cow::Owned(text) => (text, Some(STANDARD.encode(bytes))),
    }
}

pub(crate) fn decode(text: String, base64: Option<String>) -> Result<Vec<u8>> {
    base64.map_or(Ok(text.into_bytes()), |exact| {
        STANDARD.decode(exact).map_err(|_| Error::invalid("it is not base64 with padding"))
    })
}
