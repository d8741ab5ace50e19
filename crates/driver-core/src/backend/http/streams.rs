//! Logs and archives.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use bytes::Buf;
use futures::{StreamExt, TryStreamExt};
use hyper::Method;
use sandbox_driver_api::{
    ContainerId, Error, LogOptions, Output, OutputStream, Reader, Result, StreamKind,
};
use serde_json::Value;
use tokio_util::codec::LengthDelimitedCodec;
use tokio_util::io::ReaderStream;

use super::{Api, CHUNK_BYTES};
use crate::backend::path_not_found;

/// Each frame starts with its stream's number, three zeros, and its length.
const HEADER_BYTES: usize = 8;
/// The bits of Go's `FileMode` that mark a folder and a link.
const FOLDER_MODE: u64 = 1 << 31;
const LINK_MODE: u64 = 1 << 27;

impl Api {
    /// Splits a reply into its two streams. A terminal's output comes without frames.
    pub(super) fn output(&self, reader: Reader, framed: bool) -> OutputStream {
        let api = self.clone();
        if !framed {
            let pieces = ReaderStream::with_capacity(reader, CHUNK_BYTES);
            let pieces = pieces.map_ok(|bytes| Output::new(StreamKind::Stdout, bytes));
            return pieces.map_err(move |error| api.broken(&error)).boxed();
        }
        let mut frames = LengthDelimitedCodec::builder();
        frames.length_field_offset(4).num_skip(0).length_adjustment(HEADER_BYTES as isize);
        let pieces = frames.new_read(reader).map(move |frame| {
            let mut frame = frame.map_err(|error| api.broken(&error))?;
            let stream = frame[0];
            frame.advance(HEADER_BYTES);
            match stream {
                0 | 1 => Ok(Output::new(StreamKind::Stdout, frame)),
                2 => Ok(Output::new(StreamKind::Stderr, frame)),
                _ => Err(api.says(&String::from_utf8_lossy(&frame))),
            }
        });
        pieces.boxed()
    }

    /// A container's log. `framed` says whether the daemon keeps its two streams apart.
    pub async fn logs(
        &self,
        id: &ContainerId,
        options: &LogOptions,
        framed: bool,
    ) -> Result<OutputStream> {
        let call = self.get(&format!("/containers/{id}/logs")).query("follow", options.follow);
        let mut call = call.query("stdout", true).query("stderr", true);
        if let Some(tail) = options.tail {
            call = call.query("tail", tail.min(i32::MAX as u64));
        }
        if let Some(since) = options.since.filter(|since| since.as_second() > 0) {
            call = call
                .query("since", format!("{}.{:09}", since.as_second(), since.subsec_nanosecond()));
        }
        Ok(self.output(call.accepted().await?.reader(), framed))
    }

    /// The mode of a path, and where it leads if it is a link. `None` if there is no such path.
    async fn stat(&self, id: &ContainerId, path: &str) -> Result<Option<(u64, String)>> {
        let call = self.call(Method::HEAD, &format!("/containers/{id}/archive"));
        let reply = call.query("path", path).send().await?;
        // A reply to HEAD has no words, and a path through a file gives an error status.
        let Some(stat) = reply.header("X-Docker-Container-Path-Stat") else { return Ok(None) };
        // Docker and Podman use different alphabets.
        let stat = BASE64_STANDARD.decode(stat).or_else(|_| BASE64_URL_SAFE.decode(stat));
        let stat = stat.ok().and_then(|json| serde_json::from_slice::<Value>(&json).ok());
        let read =
            |stat: Value| Some((stat["mode"].as_u64()?, stat["linkTarget"].as_str()?.into()));
        let (mode, target) = stat
            .and_then(read)
            .ok_or_else(|| Error::runtime("the description of a path makes no sense"))?;
        Ok((reply.status() == 200 || mode & LINK_MODE != 0).then_some((mode, target)))
    }

    /// Whether a path in a container is a folder, or a link to one.
    pub async fn is_folder(&self, id: &ContainerId, path: &str) -> Result<bool> {
        let found = self.stat(id, &format!("{}/.", path.trim_end_matches('/'))).await?;
        Ok(found.is_some_and(|(mode, _)| mode & FOLDER_MODE != 0))
    }

    /// If the path is a link, an archive of it that names its target by an absolute path.
    pub async fn copy_link(&self, id: &ContainerId, path: &str) -> Result<Option<Reader>> {
        let link = self.stat(id, path).await?.filter(|(mode, _)| mode & LINK_MODE != 0);
        let name = path.rsplit('/').next().unwrap_or(path).to_owned();
        Ok(link.map(|(_, target)| {
            crate::archive::produce(move |out| {
                let (mut archive, mut header) = (tar::Builder::new(out), tar::Header::new_gnu());
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_mode(0o777);
                header.set_size(0);
                archive.append_link(&mut header, name, target)?;
                archive.finish()
            })
        }))
    }

    /// Unpacks an archive in a container.
    pub async fn copy_in(&self, id: &ContainerId, folder: &str, archive: Reader) -> Result<()> {
        let call =
            self.call(Method::PUT, &format!("/containers/{id}/archive")).query("path", folder);
        let call = call.query("copyUIDGID", false).query("noOverwriteDirNonDir", true);
        call.archive(archive).accepted().await.map(drop)
    }

    /// Packs a path of a container.
    pub async fn copy_out(&self, id: &ContainerId, path: &str) -> Result<Reader> {
        match self.get(&format!("/containers/{id}/archive")).query("path", path).send().await? {
            reply if reply.status() == 404 => Err(path_not_found(path)),
            reply => Ok(reply.accepted().await?.reader()),
        }
    }
}
