//! Files through the guest, with the rights of its user.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use sandbox_driver_api::{
    Error, ErrorKind, FileInfo, FileKind, Reader, Reason, Result, Subject, Timestamp, excerpt,
    limits,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::StreamReader;

use crate::channel::{Channel, Incoming, Outgoing};
use crate::connection::Guest;
use crate::errors::{is_too_big, nonsense};
use crate::protocol::{Blob, CHUNK_BYTES, Entry, Kind, Request, Wire, read_record};

/// Room for the longest list of the longest names.
const RECORDS_BYTES: u64 = 32 << 20;

fn blob(path: impl AsRef<[u8]>) -> Blob {
    Blob(path.as_ref().to_vec())
}

fn too_large(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message).about(Subject::Path, Reason::TooLarge)
}

fn info(entry: Entry) -> FileInfo {
    let text = |bytes: Blob| String::from_utf8_lossy(&bytes.0).into_owned();
    let (kind, target) = match entry.kind {
        Kind::File => (FileKind::File, None),
        Kind::Folder => (FileKind::Directory, None),
        Kind::Symlink { target } => (FileKind::Symlink, Some(text(target))),
        _ => (FileKind::Other, None),
    };
    let mut info = FileInfo::new(text(entry.name), kind, entry.size, entry.mode & 0o7777);
    ((info.uid, info.gid), info.target) = (entry.owner, target);
    let (seconds, nanoseconds) = entry.modified;
    let nearest = if seconds < 0 { Timestamp::MIN } else { Timestamp::MAX };
    info.modified = Timestamp::new(seconds, nanoseconds as i32).unwrap_or(nearest);
    info
}

/// The next piece of a request's output, or `None` once the request has succeeded.
async fn next(channel: &Channel, incoming: &mut Incoming) -> Result<Option<Bytes>> {
    channel
        .guest
        .in_time(async {
            while let Some(piece) = incoming.try_next().await? {
                if !piece.bytes.is_empty() {
                    return Ok(Some(piece.bytes));
                }
            }
            channel.until(|slot| slot.exit).await.map(|_| None)
        })
        .await
}

impl Guest {
    /// All of a request's output. `None` if that is more than `limit` bytes.
    async fn collect(&self, request: Request, limit: u64) -> Result<Option<Vec<u8>>> {
        let channel = Channel::open(self, request)?;
        let (mut incoming, mut all) = (Incoming::new(channel.clone()), Vec::new());
        // The whole has a deadline too, or a byte now and then would hold the caller for ever.
        self.in_time(async {
            while let Some(bytes) = next(&channel, &mut incoming).await? {
                if (all.len() + bytes.len()) as u64 > limit {
                    return Ok(None);
                }
                all.extend_from_slice(&bytes);
            }
            Ok(Some(all))
        })
        .await
    }

    /// What is to be kept of the records that a request gives, if there are at most `most`.
    pub(crate) async fn records<R: Wire, T>(
        &self,
        request: Request,
        most: usize,
        keep: impl Fn(R) -> T,
    ) -> Result<Vec<T>> {
        let too_many = || too_large(format!("the list is past the limit of {most} entries"));
        let bytes = self.collect(request, RECORDS_BYTES).await?.ok_or_else(too_many)?;
        let mut bytes = &bytes[..];
        let records = std::iter::from_fn(|| read_record(&mut bytes).transpose()).take(most + 1);
        let records = records.map(|record| record.map(&keep)).collect::<io::Result<Vec<T>>>();
        let records = records.map_err(|_| nonsense("a list that makes no sense"))?;
        if records.len() > most { Err(too_many()) } else { Ok(records) }
    }

    /// Sends a request with its input, and waits until it is done.
    async fn feed(&self, request: Request, mut input: Reader) -> Result<()> {
        let channel = Channel::open(self, request)?;
        let (mut outgoing, mut chunk) = (Outgoing::new(channel.clone()), vec![0; CHUNK_BYTES]);
        let unreadable = |error: io::Error| {
            error
                .downcast()
                .unwrap_or_else(|error| Error::runtime(format!("the input broke off: {error}")))
        };
        while let count @ 1.. = input.read(&mut chunk).await.map_err(unreadable)? {
            // A worker that reads no more says why.
            if self
                .in_time(async { Ok(outgoing.write_all(&chunk[..count]).await.is_err()) })
                .await?
            {
                break;
            }
        }
        drop(outgoing);
        self.in_time(channel.until(|slot| slot.exit)).await.map(drop)
    }

    /// The content of a file of at most `limit` bytes.
    pub async fn read_file(&self, path: &str, limit: u64) -> Result<Bytes> {
        let refused =
            || too_large(format!("{:?} is past the limit of {limit} bytes", excerpt(path)));
        match self.collect(Request::Read { path: blob(path), limit }, limit).await {
            Err(error) if is_too_big(&error) => Err(refused()),
            content => content?.map(Bytes::from).ok_or_else(refused),
        }
    }

    /// Gives a file this content in one step, and makes the folders above it.
    pub async fn write_file(&self, path: &str, content: Bytes, mode: Option<u32>) -> Result<()> {
        let request = Request::Write { path: blob(path), size: content.len() as u64, mode };
        self.feed(request, Box::pin(io::Cursor::new(content))).await
    }

    /// Describes a path, or with `follow` what a link there leads to.
    pub async fn stat(&self, path: &str, follow: bool) -> Result<FileInfo> {
        self.entry(path.as_bytes(), follow).await.map(info)
    }

    /// The same for a path that need not be text, as the guest has it.
    pub async fn entry(&self, path: &[u8], follow: bool) -> Result<Entry> {
        let entry =
            self.records(Request::Stat { path: blob(path), follow }, 1, |entry| entry).await?.pop();
        entry.ok_or_else(|| nonsense("no description of the file"))
    }

    /// Describes what is in a folder, by name.
    pub async fn list_dir(&self, path: &str) -> Result<Vec<FileInfo>> {
        let mut entries =
            self.records(Request::List { path: blob(path) }, limits::FOLDER_ENTRIES, info).await?;
        let is_name = |name: &str| !matches!(name, "" | "." | "..") && !name.contains('/');
        if !entries.iter().all(|entry| is_name(&entry.name)) {
            return Err(nonsense("a name that no file in a folder has"));
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(entries)
    }

    /// Removes a file, a link or an empty folder, or if `recursive` any folder.
    pub async fn remove(&self, path: &str, recursive: bool) -> Result<()> {
        self.collect(Request::Remove { path: blob(path), recursive }, 0).await.map(drop)
    }

    /// A tree as [`Request::Pack`] gives it. An error of the stream holds the driver's.
    pub async fn pack(&self, path: &[u8]) -> Result<Reader> {
        let channel = Channel::open(self, Request::Pack { path: blob(path) })?;
        let mut incoming = Incoming::new(channel.clone());
        let first = next(&channel, &mut incoming).await?;
        let rest = stream::try_unfold(
            (channel, incoming),
            async |(channel, mut incoming): (Arc<Channel>, _)| {
                Ok::<_, Error>(
                    next(&channel, &mut incoming).await?.map(|bytes| (bytes, (channel, incoming))),
                )
            },
        );
        let pieces = stream::iter(first.map(Ok)).chain(rest).map_err(io::Error::other);
        Ok(Box::pin(StreamReader::new(pieces)))
    }

    /// Makes such a tree in a folder. Without `owners` it all belongs to the guest's user.
    pub async fn unpack(&self, folder: &[u8], owners: bool, tree: Reader) -> Result<()> {
        self.feed(Request::Unpack { path: blob(folder), owners }, tree).await
    }
}
