//! Reading a tar archive that cannot be trusted.
//!
//! The `tar` crate decodes the fields of a header. Its own reader is not used, since it takes a
//! name of any size into memory and passes a pax sparse file's map off as content.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sandbox_driver_api::limits::{ARCHIVE_ENTRIES, ARCHIVE_HEADER_BYTES, ARCHIVE_NAME_BYTES};
use tar::{EntryType, Header};

use super::entry::{BLOCK, Entry, Kind, XATTR, confined, padding};
use super::errors::{cut_short, damaged, escapes, long_header, long_name, malformed};
use super::records::Records;
use super::sparse::Extents;

/// The entries of an archive. Reading from it gives the content of the last one.
///
/// It fails unless the archive reaches its end block: one that stops between two entries would
/// else look whole.
#[derive(Debug)]
pub struct Entries<R> {
    source: Source<R>,
    /// Where the next header starts.
    next_header: u64,
    content: Extents,
    count: u64,
    global: Records,
    needs_end_block: bool,
}

/// Bytes that may not end, and how many have been read.
#[derive(Debug)]
struct Source<R>(R, u64);

impl<R: Read> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1 += read as u64;
        if read == 0 && !buffer.is_empty() { Err(cut_short()) } else { Ok(read) }
    }
}

impl<R: Read> Entries<R> {
    /// Begins to read an uncompressed archive.
    pub fn new(source: R) -> Self {
        let (content, global) = (Extents::whole(0), Records::default());
        Self {
            source: Source(source, 0),
            next_header: 0,
            content,
            count: 0,
            global,
            needs_end_block: true,
        }
    }

    /// Lets it end between two entries, for a caller that has another proof that it is whole.
    pub fn with_optional_end(self) -> Self {
        Self { needs_end_block: false, ..self }
    }

    /// Where the last entry's content starts, until it is read. `None` if it has holes.
    pub(crate) fn offset(&self) -> Option<u64> {
        self.content.is_whole().then_some(self.source.1)
    }

    /// The next entry, or `None` at the end block.
    pub fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let (mut records, mut room) = (self.global.clone(), ARCHIVE_HEADER_BYTES as u64);
        loop {
            let Some(header) = self.header()? else { return Ok(None) };
            let key = match header.entry_type().as_byte() {
                b'L' => Some("path"),
                b'K' => Some("linkpath"),
                b'x' | b'g' | b'V' => None,
                _ => return self.entry(&header, &records).map(Some),
            };
            let size = header.entry_size().map_err(|_| damaged())?;
            if key.is_some() && size > ARCHIVE_NAME_BYTES as u64 + 1 {
                return Err(long_name());
            }
            room = room.checked_sub(size.max(BLOCK as u64)).ok_or_else(long_header)?;
            self.expect(size)?;
            let mut bytes = vec![0; size as usize];
            self.source.read_exact(&mut bytes)?;
            match key {
                Some(key) => {
                    bytes.truncate(bytes.iter().position(|byte| *byte == 0).unwrap_or(bytes.len()));
                    records.0.insert(key.to_owned(), bytes);
                }
                None => records.add(&bytes).ok_or_else(damaged)?,
            }
            if header.entry_type() == EntryType::XGlobalHeader {
                records.0.retain(|key, _| ["uid", "gid", "mtime"].contains(&key.as_str()));
                self.global = records.clone();
            }
        }
    }

    fn header(&mut self) -> io::Result<Option<Header>> {
        let rest = self.next_header.saturating_sub(self.source.1);
        io::copy(&mut (&mut self.source).take(rest), &mut io::sink())?;
        let (mut header, is_first) = (Header::new_old(), self.source.1 == 0);
        match self.source.read_exact(header.as_mut_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
            Err(_) if is_first => {
                return Err(malformed("it is not a tar archive, or is cut short"));
            }
            Err(_) if !self.needs_end_block && self.source.1 == self.next_header => {
                return Ok(None);
            }
            read => read?,
        }
        if header.as_bytes() == &[0; BLOCK] {
            return Ok(None);
        }
        let mut summed = header.clone();
        summed.set_cksum();
        if header.cksum().ok() != summed.cksum().ok() {
            return Err(if is_first { malformed("it is not a tar archive") } else { damaged() });
        }
        Ok(Some(header))
    }

    /// Notes that this many bytes come before the next header.
    fn expect(&mut self, size: u64) -> io::Result<()> {
        let end = self.source.1.checked_add(size).and_then(|end| end.checked_add(padding(size)));
        self.next_header = end.ok_or_else(damaged)?;
        Ok(())
    }

    fn entry(&mut self, header: &Header, records: &Records) -> io::Result<Entry> {
        self.count += 1;
        if self.count > ARCHIVE_ENTRIES {
            return Err(malformed(format!("it has more than {ARCHIVE_ENTRIES} entries")));
        }
        let (own_name, own_target) = (header.path_bytes(), header.link_name_bytes());
        let given = records.get("GNU.sparse.name").or(records.get("path")).unwrap_or(&own_name);
        let name = confined(path(given)?)?;
        let target = || path(records.get("linkpath").or(own_target.as_deref()).unwrap_or_default());
        let device = |number: io::Result<Option<u32>>| number.ok().flatten().unwrap_or(0);

        self.content = Extents::whole(0);
        self.expect(0)?;
        let kind = match header.entry_type().as_byte() {
            b'5' => Kind::Folder,
            // The oldest archives mark a folder by its name alone.
            b'0' | 0 if given.ends_with(b"/") => Kind::Folder,
            b'0' | 0 | b'7' | b'S' => Kind::File(self.file(header, records)?),
            b'1' => Kind::HardLink(confined(target()?).map_err(|_| escapes(&name))?),
            b'2' => Kind::Symlink(target()?.to_owned()),
            b'6' => Kind::Fifo,
            kind @ (b'3' | b'4') => Kind::Device(
                kind == b'4',
                device(header.device_major()),
                device(header.device_minor()),
            ),
            kind => {
                let kind = kind.escape_ascii();
                return Err(malformed(format!("the entry {name:?} has the unknown type '{kind}'")));
            }
        };
        // Archives that are built by hand often leave the numbers blank.
        let id = |key, own: io::Result<u64>| match records.number(key)? {
            Some(id) => Ok(id),
            None => u32::try_from(own.unwrap_or(0)).map_err(|_| damaged()),
        };
        let xattrs = records
            .0
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(XATTR)?.to_owned(), value.clone())));
        Ok(Entry {
            name,
            kind,
            mode: header.mode().map_err(|_| damaged())? & 0o7777,
            owner: (id("uid", header.uid())?, id("gid", header.gid())?),
            modified: records.number("mtime")?.unwrap_or(header.mtime().unwrap_or(0).cast_signed()),
            xattrs: xattrs.collect(),
        })
    }

    /// Gets ready to read a file, and gives its size.
    fn file(&mut self, header: &Header, records: &Records) -> io::Result<u64> {
        let stored = match records.number("size")? {
            Some(size) => size,
            None => header.entry_size().map_err(|_| damaged())?,
        };
        let (content, stored) = Extents::read(header, records, stored, &mut self.source)?;
        self.content = content;
        self.expect(stored)?;
        Ok(self.content.size())
    }
}

impl<R: Read> Read for Entries<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.content.fill(buffer, &mut self.source)
    }
}

fn path(bytes: &[u8]) -> io::Result<&Path> {
    match bytes {
        _ if bytes.len() > ARCHIVE_NAME_BYTES => Err(long_name()),
        _ if bytes.contains(&0) => Err(damaged()),
        _ => Ok(Path::new(OsStr::from_bytes(bytes))),
    }
}
