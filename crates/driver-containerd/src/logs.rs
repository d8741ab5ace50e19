//! The records of the log that the helper keeps.

use std::fs::File;
use std::io::{self, BufReader, Read, Take, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::StreamKind;
use sandbox_driver_core::backend::logs::{LogFiles, Record};
use sandbox_driver_helper::segments::{self, HEADER_BYTES};

use crate::data::make_fifo;

const FLUSH_POLL: Duration = Duration::from_millis(2);

/// Makes what the helper needs in a log's folder.
pub(crate) fn prepare(folder: &Path) -> io::Result<()> {
    match make_fifo(&folder.join(segments::FLUSH)) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// A log's folder, and its size.
pub(crate) struct Log(pub PathBuf, pub u64);

impl LogFiles for Log {
    fn folder(&self) -> &Path {
        &self.0
    }

    fn newest_first(&self) -> Box<dyn Iterator<Item = PathBuf> + '_> {
        Box::new(segments::newest_first(&self.0))
    }

    fn read(
        &self,
        file: &mut Take<&mut BufReader<File>>,
        bytes: &mut Vec<u8>,
    ) -> io::Result<Record> {
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header)?;
        let (stream, nanos, length) =
            segments::header(&header).ok_or(io::ErrorKind::UnexpectedEof)?;
        bytes.resize(length, 0);
        file.read_exact(bytes)?;
        let stream = if stream == 1 { StreamKind::Stdout } else { StreamKind::Stderr };
        Ok((stream, Timestamp::from_nanosecond(nanos.into()).map_err(io::Error::other)?))
    }

    fn has_rotated(&self) -> bool {
        segments::has_rotated(&self.0)
    }

    fn prune(&self) -> io::Result<()> {
        segments::prune(&self.0, self.1 / 4 * 3).map(drop)
    }

    /// The shim keeps the helper's pipes open, so this waits until it has stored all that is in them.
    fn flush(&self) -> io::Result<()> {
        let mut fifo =
            match File::options().read(true).write(true).open(self.0.join(segments::FLUSH)) {
                // It has never been started, or has just been removed.
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                fifo => fifo?,
            };
        fifo.write_all(&[0])?;
        while rustix::io::ioctl_fionread(&fifo)? > 0
            && segments::is_written(&self.0).unwrap_or(false)
        {
            std::thread::sleep(FLUSH_POLL);
        }
        Ok(())
    }
}
