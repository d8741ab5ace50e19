//! Blobs in containerd's content store.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use containerd_client::services::v1::{
    Info, InfoRequest, ReadContentRequest, UpdateRequest, WriteAction, WriteContentRequest,
};
use containerd_client::tonic::Code;
use containerd_client::types::Descriptor;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::{Error, Reader, Result};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use tokio::io::AsyncRead;
use tokio_util::io::{ReaderStream, StreamReader};

use crate::client::Client;

const CHUNK_BYTES: usize = 1 << 20;
/// A manifest or config is read no further, and so does not parse if it is larger.
const JSON_BYTES: i64 = 16 << 20;

pub(super) async fn has(client: &Client, digest: &str) -> Result<bool> {
    let request = client.request(InfoRequest { digest: digest.to_owned() });
    Ok(client.unless(Code::NotFound, client.api.content().info(request).await)?.is_some())
}

/// A blob's bytes.
pub(super) async fn read(client: &Client, digest: &str) -> Result<Reader> {
    let request =
        client.request(ReadContentRequest { digest: digest.to_owned(), offset: 0, size: 0 });
    let (chunks, client) =
        (client.answer(client.api.content().read(request).await)?, client.clone());
    let chunks = chunks.map_ok(|chunk| bytes::Bytes::from(chunk.data));
    Ok(Box::pin(StreamReader::new(
        chunks.map_err(move |status| std::io::Error::other(client.error(&status))),
    )))
}

pub(super) async fn read_json<T: DeserializeOwned>(client: &Client, digest: &str) -> Result<T> {
    let request = client.request(ReadContentRequest {
        digest: digest.to_owned(),
        offset: 0,
        size: JSON_BYTES,
    });
    let chunks = client.answer(client.api.content().read(request).await)?;
    let json = chunks.map_ok(|chunk| chunk.data).try_concat().await;
    serde_json::from_slice(&json.map_err(|status| client.error(&status))?)
        .map_err(|error| Error::runtime(format!("the blob {digest} makes no sense: {error}")))
}

/// Stores a blob under the client's lease. containerd checks it against its descriptor.
pub(super) async fn write(
    client: &Client,
    blob: &Descriptor,
    labels: HashMap<String, String>,
    bytes: impl AsyncRead + Send + 'static,
) -> Result<()> {
    let base = WriteContentRequest {
        r#ref: format!("sandbox-driver-{}", uuid::Uuid::new_v4().simple()),
        total: blob.size,
        expected: blob.digest.clone(),
        ..Default::default()
    };
    let commit = WriteContentRequest {
        action: WriteAction::Commit.into(),
        offset: blob.size,
        ..base.clone()
    };
    // A failed read ends the writes early, and the commit then fails on the size.
    let failure = Arc::new(OnceLock::new());
    let noted = failure.clone();
    let writes = ReaderStream::with_capacity(bytes, CHUNK_BYTES).scan(0, move |offset, chunk| {
        std::future::ready(chunk.map_err(|error| noted.set(error)).ok().map(|data| {
            let at = std::mem::replace(offset, *offset + data.len() as i64);
            WriteContentRequest {
                action: WriteAction::Write.into(),
                offset: at,
                data: data.into(),
                ..base.clone()
            }
        }))
    });
    let requests = client.request(writes.chain(futures::stream::iter([commit])));
    let written = async {
        client
            .api
            .content()
            .write(requests)
            .await?
            .into_inner()
            .try_for_each(|_| async { Ok(()) })
            .await
    };
    match written.await {
        Err(status) if status.code() != Code::AlreadyExists => {
            let unread = |error| Error::runtime(format!("cannot read {}: {error}", blob.digest));
            return Err(failure.get().map_or_else(|| client.error(&status), unread));
        }
        _ if labels.is_empty() => return Ok(()),
        _ => {}
    }
    let request = UpdateRequest {
        update_mask: Some(prost_types::FieldMask {
            paths: labels.keys().map(|key| format!("labels.{key}")).collect(),
        }),
        info: Some(Info { digest: blob.digest.clone(), labels, ..Default::default() }),
    };
    client.answer(client.api.content().update(client.request(request)).await).map(drop)
}

pub(super) fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}
