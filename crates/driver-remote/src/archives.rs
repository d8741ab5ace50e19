//! Archives on their way to a server and back.

use std::io;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::{StreamExt, stream};
use http_body_util::{BodyExt, StreamBody};
use hyper::StatusCode;
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, EXPECT, TE, TRAILER};
use sandbox_driver_api::{Bytes, Error, Reader, Result};
use sandbox_driver_wire::trailer;
use tokio::io::AsyncReadExt;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};
use tokio_util::sync::CancellationToken;

use crate::client::{Client, cause};
use crate::route::{BYTES, Route};

const PIECE_BYTES: usize = 64 << 10;
/// How long a server gets to ask for the body. A proxy may not pass that on.
const GO_AHEAD: Duration = Duration::from_secs(10);

/// Sends an archive as a request's body. None of it is read before the server asks for it.
pub(crate) async fn upload(client: &Client, route: Route, archive: Reader) -> Result<Bytes> {
    let (asked, answered) = (CancellationToken::new(), CancellationToken::new());
    let mut carrier = hyper::Request::new(());
    let ask = asked.clone();
    hyper::ext::on_informational(&mut carrier, move |reply| {
        if reply.status() == StatusCode::CONTINUE {
            ask.cancel();
        }
    });
    let unreadable = Arc::new(OnceLock::new());
    let fault = unreadable.clone();
    let pieces = stream::once(async move {
        tokio::time::timeout(GO_AHEAD, asked.cancelled()).await.ok();
        ReaderStream::with_capacity(archive, PIECE_BYTES)
    });
    let frames = pieces.flatten().map(move |piece| {
        let failed = |error| io::Error::other(fault.get_or_init(|| Error::from_io(error)).clone());
        piece.map(Frame::data).map_err(failed)
    });
    // A body that is given up must not look whole.
    let given_up = answered.clone();
    let frames =
        frames.take_until(answered.clone().cancelled_owned()).chain(stream::poll_fn(move |_| {
            given_up.is_cancelled().then(|| Err(io::ErrorKind::ConnectionAborted.into())).into()
        }));
    let mut route = route.header(EXPECT, "100-continue").header(CONTENT_TYPE, BYTES);
    (route.extensions, route.body) =
        (carrier.into_parts().0.extensions, StreamBody::new(frames).boxed_unsync());
    let client = client.clone();
    let sent = tokio::spawn(async move {
        let _answered = answered.drop_guard();
        client.call(route).await
    });
    let sent = sent
        .await
        .unwrap_or_else(|error| Err(Error::runtime(error.to_string()).with_outcome_unknown()));
    sent.map_err(|error| match unreadable.get() {
        Some(fault) => fault.clone().context("cannot read the archive").with_outcome_unknown(),
        None => error,
    })
}

/// The archive in a reply. One that breaks off gives an error, and never an early end.
pub(crate) async fn download(client: &Client, route: Route) -> Result<Reader> {
    let response = client.open(route.header(TE, "trailers")).await?;
    let owes_trailer = response.headers().get(TRAILER).is_some_and(|name| name == trailer::NAME);
    let download = Download { client: client.clone(), body: response.into_body(), owes_trailer };
    let pieces = stream::try_unfold(download, async |mut download| {
        let piece = download.next().await.map_err(io::Error::other)?;
        io::Result::Ok(piece.map(|piece| (piece, download)))
    });
    Ok(Box::pin(StreamReader::new(pieces.fuse())))
}

struct Download {
    client: Client,
    body: Incoming,
    owes_trailer: bool,
}

impl Download {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while let Some(frame) = self.client.patiently(self.body.frame()).await? {
            match frame.map_err(|error| self.client.lost(cause(&error)))?.into_data() {
                Ok(piece) => return Ok(Some(piece)),
                Err(frame) => {
                    if let Some(verdict) =
                        frame.trailers_ref().and_then(|all| all.get(trailer::NAME))
                    {
                        self.owes_trailer = false;
                        trailer::check(verdict.as_bytes())?;
                    }
                }
            }
        }
        match self.owes_trailer {
            true => Err(self
                .client
                .nonsense("the archive lacks the trailer that says that it is whole")),
            false => Ok(None),
        }
    }
}

/// What is at a path of this machine, as an archive: a folder is packed on the way.
pub(crate) async fn open(path: &Path) -> Result<Reader> {
    let shown = path.display().to_string();
    let unreadable =
        move |error: io::Error| Error::invalid(format!("cannot read {shown}: {error}"));
    let file = tokio::fs::File::open(path).await.map_err(&unreadable)?;
    if !file.metadata().await.map_err(&unreadable)?.is_dir() {
        return Ok(Box::pin(file));
    }
    let ((from, to), folder) = (tokio::io::duplex(PIECE_BYTES), path.to_owned());
    let mut archive = tar::Builder::new(SyncIoBridge::new(to));
    archive.sparse(false);
    let packing = tokio::task::spawn_blocking(move || {
        archive.append_dir_all("", folder).and_then(|()| archive.finish()).map_err(unreadable)
    });
    let verdict = async { packing.await?.map(|()| Bytes::new()).map_err(io::Error::other) };
    Ok(Box::pin(from.chain(StreamReader::new(stream::once(verdict)))))
}
