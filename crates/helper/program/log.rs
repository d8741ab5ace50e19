//! Writing a task's output to a log of bounded size.

use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::UNIX_EPOCH;

use crate::segments::{self, HEADER_BYTES, MAX_RECORD_BYTES};
use crate::{sys, task};

const SEGMENTS: u64 = 4;

struct Log<'a> {
    folder: &'a Path,
    segment_bytes: u64,
    number: u64,
    file: File,
    length: u64,
}

pub(crate) fn keep(size_and_folder: &str) -> io::Result<()> {
    let [stdout, stderr, ready] = sys::shim_pipes();
    sys::ignore_termination();
    let (size, folder) = size_and_folder.split_once(':').ok_or(io::ErrorKind::InvalidInput)?;
    let (size, folder) = (size.parse::<u64>().map_err(io::Error::other)?, Path::new(folder));
    let lock = File::create(folder.join(segments::LOCK))?;
    lock.lock()?;
    let mut log = Log::open(folder, size / SEGMENTS, segments::list(folder)?.pop().unwrap_or(0))?;
    let flush = File::options().read(true).write(true).open(folder.join(segments::FLUSH))?;
    let home = folder.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let _shared = task::SharedMemory::mount(home);
    // Only a driver in another pid namespace needs it, and a log matters more.
    let _ = task::serve_root(folder, home.file_name().unwrap_or_default().to_string_lossy().into());
    // Only a start that is cut short needs it.
    let _ = task::note_bundle(folder);
    drop(ready);

    // The FIFO is polled first, so that output from before a flush shows in the same round.
    let (mut pipes, mut streams) = (vec![flush, stdout, stderr], vec![0, 1, 2]);
    let mut record = vec![0; HEADER_BYTES + MAX_RECORD_BYTES];
    while pipes.len() > 1 {
        let mut ready = sys::wait(&pipes)?;
        ready[0] = !ready[1..].contains(&true);
        let mut index = 0;
        for readable in ready {
            if readable {
                let length = pipes[index].read(&mut record[HEADER_BYTES..])?;
                if length == 0 {
                    drop((pipes.remove(index), streams.remove(index)));
                    continue;
                }
                // A full disk loses output, and must not end the workload with a broken pipe.
                if index > 0 {
                    let _ = log.append(streams[index], &mut record[..HEADER_BYTES + length]);
                }
            }
            index += 1;
        }
    }
    Ok(())
}

impl<'a> Log<'a> {
    /// Opens a segment, and cuts off a record that is not whole.
    fn open(folder: &'a Path, segment_bytes: u64, number: u64) -> io::Result<Self> {
        let mut options = File::options();
        let file =
            options.read(true).write(true).create(true).open(folder.join(number.to_string()))?;
        let (size, mut reader) = (file.metadata()?.len(), BufReader::new(&file));
        let (mut length, mut header) = (0, [0; HEADER_BYTES]);
        while reader.read_exact(&mut header).is_ok()
            && let Some((_, _, bytes)) = segments::header(&header)
            && length + (HEADER_BYTES + bytes) as u64 <= size
        {
            length += (HEADER_BYTES + bytes) as u64;
            reader.seek_relative(bytes as i64)?;
        }
        file.set_len(length)?;
        Ok(Self { folder, segment_bytes, number, file, length })
    }

    /// Fills in the record's header, and writes it.
    fn append(&mut self, stream: u8, record: &mut [u8]) -> io::Result<()> {
        if self.length + record.len() as u64 > self.segment_bytes {
            segments::prune(self.folder, self.segment_bytes * SEGMENTS / 2)?;
            *self = Self::open(self.folder, self.segment_bytes, self.number + 1)?;
        }
        let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let length = (record.len() - HEADER_BYTES) as u32;
        record[0] = stream;
        record[1..9].copy_from_slice(&now.to_le_bytes());
        record[9..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
        if let Err(error) = self.file.write_all_at(record, self.length) {
            return self.file.set_len(self.length).and(Err(error));
        }
        self.length += record.len() as u64;
        Ok(())
    }
}
