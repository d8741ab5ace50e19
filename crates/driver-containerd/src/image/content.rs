//! Blobs in containerd's content store.

use std::collections::HashMap;
use std::io;

use containerd_client::services::v1::{
    Info, ReadContentRequest, UpdateRequest, WriteAction, WriteContentRequest,
};
use containerd_client::tonic::Code;
use containerd_client::types::Descriptor;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::{Error, Result};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use crate::client::Client;

const CHUNK_BYTES: usize = 1 << 20;

pub(super) async fn read(
    client: &Client,
    digest: &str,
    into: &mut (impl AsyncWrite + Unpin),
) -> Result<()> {
    let request =
        client.request(ReadContentRequest { digest: digest.to_owned(), ..Default::default() });
    let mut chunks = client.answer(client.api.content().read(request).await)?;
    let unwritable =
        |error: io::Error| Error::runtime(format!("cannot buffer the blob {digest}: {error}"));
    while let Some(chunk) = chunks.try_next().await.map_err(|status| client.error(&status))? {
        into.write_all(&chunk.data).await.map_err(unwritable)?;
    }
    into.flush().await.map_err(unwritable)
}

pub(super) async fn read_json<T: DeserializeOwned>(client: &Client, digest: &str) -> Result<T> {
    let mut json = Vec::new();
    read(client, digest, &mut json).await?;
    serde_json::from_slice(&json)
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
    let writes = ReaderStream::with_capacity(bytes, CHUNK_BYTES).scan(0, move |offset, chunk| {
        std::future::ready(chunk.ok().map(|data| {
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
        Err(status) if status.code() != Code::AlreadyExists => return Err(client.error(&status)),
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
