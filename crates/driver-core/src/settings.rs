//! JSON files that are written for Docker, read as Docker reads them.

use std::io;
use std::path::Path;

use sandbox_driver_api::limits::SETTINGS_BYTES;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Reads a document of bounded size, which may have a BOM. An empty one is `null`.
pub(crate) async fn read(source: impl AsyncRead + Unpin) -> io::Result<Value> {
    let mut text = String::new();
    if source.take(SETTINGS_BYTES + 1).read_to_string(&mut text).await? as u64 > SETTINGS_BYTES {
        return Err(io::Error::other(format!(
            "it is larger than the limit of {} MiB",
            SETTINGS_BYTES >> 20
        )));
    }
    match text.trim_start_matches('\u{feff}').trim_end() {
        "" => Ok(Value::Null),
        // An error gives a place and never the text, which may hold secrets.
        text => serde_json::from_str(text)
            .map_err(|error| io::Error::other(format!("it is not JSON: {error}"))),
    }
}

pub(crate) async fn read_file(path: &Path) -> io::Result<Value> {
    read(tokio::fs::File::open(path).await?).await
}

/// An object's field under any capitalisation, as Go finds it.
pub(crate) fn field<'a>(object: &'a Value, key: &str) -> &'a Value {
    let mut fields = object.as_object().into_iter().flatten();
    let other = || fields.find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value);
    object.get(key).or_else(other).unwrap_or(&Value::Null)
}
