//! Reading server-sent events.

use std::io;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use hyper::header::ACCEPT;
use sandbox_driver_api::{Error, Result};
use sandbox_driver_wire::SILENCE;
use serde::de::DeserializeOwned;
use tokio_util::codec::{FramedRead, LinesCodec, LinesCodecError};
use tokio_util::io::StreamReader;

use crate::client::{Client, cause};
use crate::route::Route;

/// Far more than the status of a sandbox with the largest spec.
const LINE_BYTES: usize = 64 << 20;

pub(crate) struct Events {
    client: Client,
    lines: BoxStream<'static, Result<String, LinesCodecError>>,
}

impl Events {
    pub(crate) async fn open(client: &Client, route: Route) -> Result<Self> {
        let body = client.open(route.header(ACCEPT, "text/event-stream")).await?.into_body();
        let bytes = StreamReader::new(body.into_data_stream().map_err(io::Error::other));
        let lines = FramedRead::new(bytes, LinesCodec::new_with_max_length(LINE_BYTES));
        Ok(Self { client: client.clone(), lines: lines.boxed() })
    }

    /// The next event. Each stream has one of its own for its end, so here an end is an error.
    pub(crate) async fn next<T: DeserializeOwned>(&mut self) -> Result<T> {
        loop {
            let line = tokio::time::timeout(SILENCE, self.lines.next()).await;
            let line = line.map_err(|_| self.client.silent())?;
            let line = line.ok_or_else(|| self.client.lost("it ended the stream"))?;
            let line = line.map_err(|error| self.client.lost(cause(&error)))?;
            if let Some(data) = line.strip_prefix("data:") {
                let nonsense = |error: serde_json::Error| Error::malformed(&error.to_string());
                return serde_json::from_str(data)
                    .map_err(|error| self.client.nonsense(nonsense(error)));
            }
        }
    }
}
