//! A container's log, from its files or else from the API.

use std::path::Path;

use async_trait::async_trait;
use bytes::BytesMut;
use futures::{StreamExt, TryStreamExt};
use sandbox_driver_api::{ContainerId, LogOptions, Output, OutputStream, Result, StreamKind};
use sandbox_driver_core::backend::http::{self, Api};
use sandbox_driver_core::backend::logs::{self, LogRequests};
use sandbox_driver_core::backend::{Backend, container_gone};

use crate::DockerBackend;
use crate::log_files::OnDisk;

/// Docker stores a longer line in pieces of this size.
const PIECE_BYTES: usize = 16 << 10;
/// The form of a time before a record, with 0 for each digit.
const STAMP: &[u8] = b"0000-00-00T00:00:00.000000000Z ";

impl DockerBackend {
    pub(crate) async fn read_log(
        &self,
        id: &ContainerId,
        options: &LogOptions,
    ) -> Result<OutputStream> {
        let container = self.describe(id).await?.ok_or_else(|| container_gone(id))?;
        let (api, path) = (self.api(), format!("/containers/{id}/wait"));
        let end =
            async move { api.post(&path).query("condition", "not-running").done_or_gone().await };
        // This file is in the container's own folder, or in its anchor's beside that.
        let beside = container.hostname_path.as_deref().and_then(|file| Path::new(file).parent());
        let folder = beside.map(|folder| folder.with_file_name(id.as_str()).join("local-logs"));
        if let Some(folder) = folder.filter(|folder| folder.read_dir().is_ok())
            && self.serving_process().await.is_some()
        {
            return logs::read_files(OnDisk::new(folder), options.clone(), end);
        }
        let server = self.client().await?.version().await.map_err(|e| self.error(e))?.version;
        let requests = Requests {
            api: self.api(),
            id: id.clone(),
            has_terminal: container.config.and_then(|config| config.tty) == Some(true),
            drops_newlines: server.is_some_and(|version| version.starts_with("20.")),
        };
        Ok(logs::read_requests(requests, options.clone(), end))
    }
}

struct Requests {
    api: Api,
    id: ContainerId,
    has_terminal: bool,
    drops_newlines: bool,
}

#[async_trait]
impl LogRequests for Requests {
    async fn last(&self, count: Option<u64>) -> Result<OutputStream> {
        let tail = count.map_or("all".to_owned(), |count| count.to_string());
        let output = self.api.logs(&self.id, &[("tail", &tail)], !self.has_terminal).await?;
        let records = http::stamped(if self.has_terminal { into_records(output) } else { output });
        Ok(if self.drops_newlines { end_long_lines(records) } else { records })
    }

    async fn news(&self) -> Result<OutputStream> {
        self.api.logs(&self.id, &[("tail", "0"), ("follow", "true")], false).await
    }
}

/// A terminal's log comes without frames. A record ends at a newline or at its largest size. Only
/// the last piece of a long line may end sooner, and then where the next time begins.
fn into_records(output: OutputStream) -> OutputStream {
    const FULL: usize = STAMP.len() + PIECE_BYTES;
    let is_stamp = |text: &[u8]| {
        let fits =
            |(byte, form): (&u8, &u8)| byte == form || *form == b'0' && byte.is_ascii_digit();
        text.iter().zip(STAMP).all(fits)
    };
    let (mut rest, mut in_a_line) = (BytesMut::new(), false);
    let split = move |piece: Option<Output>| {
        rest.extend(piece.iter().flat_map(|piece| &piece.bytes[..]));
        let mut records = Vec::new();
        while !rest.is_empty() {
            let seen = &rest[..rest.len().min(FULL + STAMP.len())];
            let line = seen.iter().take(FULL).position(|byte| *byte == b'\n').map(|at| at + 1);
            let texts = seen[..line.unwrap_or(seen.len())].windows(STAMP.len()).skip(STAMP.len());
            let next =
                texts.take_while(|_| in_a_line).position(is_stamp).map(|at| at + STAMP.len());
            let is_decided = piece.is_none() || seen.len() == FULL + STAMP.len();
            let Some(end) = next.or(line).or(is_decided.then_some(seen.len().min(FULL))) else {
                break;
            };
            in_a_line = end == FULL && line.is_none();
            records.push(Ok(Output::new(StreamKind::Stdout, rest.split_to(end))));
        }
        futures::stream::iter(records)
    };
    output.map_ok(Some).chain(futures::stream::iter([Ok(None)])).map_ok(split).try_flatten().boxed()
}

/// Puts back the newline that Docker 20.10 drops from the last piece of a long line. A long line
/// that the workload never finished gets one too, since the two look alike.
fn end_long_lines(log: OutputStream) -> OutputStream {
    let mut in_a_line = [false; 2];
    let repair = move |mut piece: Output| {
        let open = !piece.bytes.ends_with(b"\n");
        let goes_on = open && piece.bytes.len() == PIECE_BYTES;
        let stream = usize::from(piece.stream == StreamKind::Stderr);
        if std::mem::replace(&mut in_a_line[stream], goes_on) && open && !goes_on {
            piece.bytes = [&piece.bytes[..], b"\n"].concat().into();
        }
        piece
    };
    log.map_ok(repair).boxed()
}
