//! The records of a log that conmon writes, and the helper that rotates it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Take};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use sandbox_driver_api::{ContainerId, LogOptions, Output, OutputStream, Result, StreamKind};
use sandbox_driver_core::backend::http::{self, Api};
use sandbox_driver_core::backend::logs::{self, LogFiles, LogRequests, Record};
use sandbox_driver_core::backend::{Backend, container_gone};
use sandbox_driver_helper::segments::{self, CONMON_LOG, CONMON_SEGMENTS};

use crate::{PodmanBackend, facts};

/// The label with the size that the helper is to keep a container's log to.
pub(crate) const SIZE: &str = "sandbox-driver.podman.log-bytes";
/// Far more than conmon puts in one record.
const RECORD_BYTES: u64 = 1 << 20;
/// Podman takes far longer over a long tail than over the whole log.
const LONGEST_TAIL: u64 = 4096;
const HELPER_POLL: Duration = Duration::from_millis(5);

impl PodmanBackend {
    /// Whether the logs are files that this process can use: it is on Podman's host, as root or as
    /// Podman's own user.
    pub(crate) async fn shares_host(&self) -> bool {
        let user = rustix::process::geteuid();
        (user.is_root() || crate::direct::user(&self.api).await == Some(user.as_raw()))
            && self.serving_process().await.is_some()
    }

    pub(crate) async fn read_log(
        &self,
        id: &ContainerId,
        options: &LogOptions,
    ) -> Result<OutputStream> {
        let container = self.describe(id).await?.ok_or_else(|| container_gone(id))?;
        let (api, path, is_alive) =
            (self.api.clone(), format!("/containers/{id}/wait"), container.is_alive());
        let end = async move {
            let wait = api.post(&path).query("interval", "100ms").query("condition", "stopped");
            if is_alive { wait.query("condition", "exited").done_or_gone().await } else { Ok(()) }
        };
        let size = container.labels().get(SIZE).and_then(|size| size.parse().ok());
        match container.home() {
            Some(home) if self.shares_host().await => {
                logs::read_files(OnDisk(home, size), options.clone(), end)
            }
            _ => {
                let (api, id, since) =
                    (self.api.clone(), id.clone(), options.since.unwrap_or_default());
                Ok(logs::read_requests(Requests { api, id, since }, options.clone(), end))
            }
        }
    }
}

impl facts::Container {
    /// The folder with its log and conmon's FIFO, if this process may read it.
    fn home(&self) -> Option<PathBuf> {
        Some(PathBuf::from(&self.static_dir)).filter(|home| home.read_dir().is_ok())
    }

    /// Waits for the helper of its last task, which may be about to put a new file in the log's place.
    pub(crate) async fn await_log_helper(&self) {
        let Some(home) = self.home().filter(|_| !self.is_alive() && self.pid().is_none()) else {
            return;
        };
        while segments::is_written(&home.join(CONMON_SEGMENTS)).unwrap_or(false) {
            tokio::time::sleep(HELPER_POLL).await;
        }
    }

    /// Starts the helper beside its conmon. Without one, conmon's own limit still holds.
    pub(crate) async fn start_log_helper(&self) {
        let Some((home, size)) = self.home().zip(self.labels().remove(SIZE)) else { return };
        if segments::is_written(&home.join(CONMON_SEGMENTS)).unwrap_or(false) {
            return;
        }
        if let Err(error) = detach(self.conmon_pid(), &size, &home).await {
            tracing::warn!(%error, "the log will be emptied at its limit, and not rotated");
        }
    }
}

/// Runs the helper from memory, since Podman's host has no folder of the driver's.
#[cfg(target_os = "linux")]
async fn detach(conmon: u32, size: &str, home: &Path) -> io::Result<()> {
    use std::io::Write;
    use std::os::fd::AsRawFd;
    use std::process::Stdio;

    static PROGRAM: tokio::sync::OnceCell<File> = tokio::sync::OnceCell::const_new();
    let load = async || {
        let mut file = File::from(rustix::fs::memfd_create(
            "sandbox-helper",
            rustix::fs::MemfdFlags::CLOEXEC,
        )?);
        file.write_all(sandbox_driver_helper::PROGRAM)?;
        File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
    };
    let program = PROGRAM.get_or_try_init(load).await?;
    let mut helper = tokio::process::Command::new(format!("/proc/self/fd/{}", program.as_raw_fd()));
    helper.args(["detach", &conmon.to_string(), size]).arg(home).env_clear();
    let status =
        helper.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().await?;
    if status.success() {
        Ok(())
    } else {
        Err(io::Error::other(format!("the helper ended with {status}")))
    }
}

#[cfg(not(target_os = "linux"))]
async fn detach(_: u32, _: &str, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Each record is a line: the time, the stream, `F` if the workload ended its own line there or
/// else `P`, and the bytes.
struct OnDisk(PathBuf, Option<u64>);

impl LogFiles for OnDisk {
    fn folder(&self) -> &Path {
        &self.0
    }

    fn newest_first(&self) -> Box<dyn Iterator<Item = PathBuf> + '_> {
        // They are listed only after the current file is open, which may have joined them by then.
        let older = std::iter::once_with(|| segments::newest_first(&self.0.join(CONMON_SEGMENTS)));
        Box::new(std::iter::once(self.0.join(CONMON_LOG)).chain(older.flatten()))
    }

    fn read(
        &self,
        file: &mut Take<&mut BufReader<File>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Record> {
        let length = file.take(RECORD_BYTES).read_until(b'\n', bytes)?;
        if !bytes.ends_with(b"\n") && (length as u64) < RECORD_BYTES {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let parse = |line: &[u8]| {
            let mut fields = line.splitn(4, |byte| *byte == b' ');
            let time = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
            let stream =
                if fields.next()? == b"stderr" { StreamKind::Stderr } else { StreamKind::Stdout };
            let is_ended = fields.next()? == b"F";
            Some(((stream, time), is_ended, fields.next().map_or(1, <[u8]>::len)))
        };
        // A full disk or a power loss leaves part of a record before the next. That line is passed on
        // as it stands, so that the rest of the log can be read.
        let damaged = ((StreamKind::Stdout, Timestamp::UNIX_EPOCH), true, length);
        let (record, is_ended, rest) = parse(bytes).unwrap_or(damaged);
        bytes.drain(..length - rest);
        bytes.pop_if(|_| !is_ended);
        Ok(record)
    }

    fn has_rotated(&self) -> bool {
        segments::has_rotated(&self.0.join(CONMON_SEGMENTS))
    }

    fn prune(&self) -> io::Result<()> {
        // Root leaves a user's files to that user's helper.
        let folder = self.0.join(CONMON_SEGMENTS);
        let is_own = folder.symlink_metadata()?.uid() == rustix::process::geteuid().as_raw();
        self.1.filter(|_| is_own).map_or(Ok(()), |size| segments::shrink(&folder, size))
    }
}

struct Requests {
    api: Api,
    id: ContainerId,
    /// Podman 4 gives only whole seconds, so it has to apply this itself.
    since: Timestamp,
}

#[async_trait]
impl LogRequests for Requests {
    /// Podman's own tail joins records and ends an unfinished line, so it only tells where to begin.
    async fn last(&self, count: Option<u64>) -> Result<OutputStream> {
        let (Self { api, id, .. }, earliest, mut since) = (self, self.since, self.since);
        if let Some(count) = count {
            let mut tail =
                http::stamped(api.logs(id, &[("tail", &count.to_string())], true).await?);
            let first = tail.try_next().await?.and_then(|first| first.time);
            since = since.max(
                first
                    .and_then(|at| Timestamp::from_second(at.as_second() - 1).ok())
                    .unwrap_or(since),
            );
        }
        let text = format!("{}.{:09}", since.as_second(), since.subsec_nanosecond());
        let query = [("since", text.as_str())];
        let records = api.logs(id, if since.as_second() > 0 { &query } else { &[] }, true).await?;
        Ok(http::stamped(records)
            .map_ok(move |record| {
                Output::new(record.stream, record.bytes)
                    .time(record.time.unwrap_or(earliest).max(earliest))
            })
            .boxed())
    }

    fn longest_tail(&self) -> u64 {
        LONGEST_TAIL
    }

    async fn news(&self) -> Result<OutputStream> {
        self.api.logs(&self.id, &[("tail", "0"), ("follow", "true")], false).await
    }
}
