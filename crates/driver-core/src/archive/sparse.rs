//! Files with holes, in each of the four forms that GNU tar writes.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;

use sandbox_driver_api::limits::ARCHIVE_HEADER_BYTES;
use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::entry::BLOCK;
use super::errors::{damaged, long_header, malformed};
use super::records::Records;

const MAP_BLOCKS: usize = ARCHIVE_HEADER_BYTES / BLOCK;

/// The parts of a file that an archive stores. The rest is zeros.
#[derive(Debug)]
pub(super) struct Extents {
    stored: VecDeque<Range<u64>>,
    position: u64,
    size: u64,
}

impl Extents {
    pub(super) fn whole(size: u64) -> Self {
        Self { stored: std::iter::once(0..size).collect(), position: 0, size }
    }

    pub(super) fn size(&self) -> u64 {
        self.size
    }

    pub(super) fn is_whole(&self) -> bool {
        self.stored.front() == Some(&(0..self.size))
    }

    /// Reads a file's map, if it has one. Of its `stored` bytes, says how many are left.
    pub(super) fn read(
        header: &Header,
        records: &Records,
        mut stored: u64,
        source: &mut impl Read,
    ) -> io::Result<(Self, u64)> {
        let size = records.number("GNU.sparse.realsize")?.or(records.number("GNU.sparse.size")?);
        let (map, size) = match (size, records.number::<u32>("GNU.sparse.major")?) {
            _ if header.entry_type() == EntryType::GNUSparse => map_in_headers(header, source)?,
            (None, None) => return Ok((Self::whole(stored), stored)),
            (Some(size), Some(1)) => (map_in_content(&mut stored, source)?, size),
            (Some(size), None | Some(0)) => {
                (numbers(records.get("GNU.sparse.map").unwrap_or_default(), b',')?, size)
            }
            _ => return Err(malformed("it has a sparse file of an unknown format")),
        };
        let (mut extents, mut end, mut total) = (VecDeque::new(), 0, 0);
        for pair in map.chunks(2) {
            let &[offset, length] = pair else { return Err(damaged()) };
            let fits = |next: &u64| offset >= end && *next <= size;
            end = offset.checked_add(length).filter(fits).ok_or_else(damaged)?;
            total += length;
            extents.push_back(offset..end);
        }
        if total != stored {
            return Err(damaged());
        }
        Ok((Self { stored: extents, position: 0, size }, stored))
    }

    /// Gives the file's next bytes.
    pub(super) fn fill(&mut self, buffer: &mut [u8], source: &mut impl Read) -> io::Result<usize> {
        while self.stored.pop_front_if(|extent| extent.end <= self.position).is_some() {}
        let next = self.stored.front().cloned().unwrap_or(self.size..self.size);
        let in_hole = self.position < next.start;
        let left = if in_hole { next.start } else { next.end } - self.position;
        let mut length = buffer.len().min(left.try_into().unwrap_or(usize::MAX));
        if in_hole {
            buffer[..length].fill(0);
        } else if length > 0 {
            length = source.read(&mut buffer[..length])?;
        }
        self.position += length as u64;
        Ok(length)
    }
}

fn numbers(text: &[u8], separator: u8) -> io::Result<Vec<u64>> {
    let words = text.split(|byte| *byte == separator).filter(|word| !word.is_empty());
    words
        .map(|word| str::from_utf8(word).ok()?.parse().ok())
        .collect::<Option<_>>()
        .ok_or_else(damaged)
}

/// The old GNU form: in the header, and in as many blocks after it as it takes.
fn map_in_headers(header: &Header, source: &mut impl Read) -> io::Result<(Vec<u64>, u64)> {
    let (gnu, mut map) = (header.as_gnu().ok_or_else(damaged)?, Vec::new());
    let mut add = |extents: &[GnuSparseHeader]| {
        let used = extents.iter().filter(|extent| !extent.is_empty());
        map.extend(used.flat_map(|extent| [extent.offset().ok(), extent.length().ok()]));
    };
    add(&gnu.sparse);
    let (mut goes_on, mut blocks) = (gnu.is_extended(), 0..MAP_BLOCKS);
    while goes_on {
        blocks.next().ok_or_else(long_header)?;
        let mut more = GnuExtSparseHeader::new();
        source.read_exact(more.as_mut_bytes())?;
        add(more.sparse());
        goes_on = more.is_extended();
    }
    map.into_iter().collect::<Option<_>>().zip(gnu.real_size().ok()).ok_or_else(damaged)
}

/// The pax form 1.0: whole blocks of lines before the data, the first with the number of extents.
fn map_in_content(stored: &mut u64, source: &mut impl Read) -> io::Result<Vec<u64>> {
    let (mut map, mut unfinished) = (Vec::new(), Vec::new());
    for _ in 0..MAP_BLOCKS {
        *stored = stored.checked_sub(BLOCK as u64).ok_or_else(damaged)?;
        let mut block = [0; BLOCK];
        source.read_exact(&mut block)?;
        for byte in block {
            match byte {
                b'\n' => map.extend(numbers(&std::mem::take(&mut unfinished), b'\n')?),
                _ => unfinished.push(byte),
            }
            if map
                .first()
                .is_some_and(|count| (map.len() / 2) as u64 == *count && map.len() % 2 == 1)
            {
                return Ok(map.split_off(1));
            }
        }
    }
    Err(long_header())
}
