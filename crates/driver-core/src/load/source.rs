//! The files of a folder or of a tar archive, by name.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sandbox_driver_api::excerpt;
use sandbox_driver_api::limits::{IMAGE_ARCHIVE_ENTRIES, MANIFEST_BYTES};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::scratch;
use crate::archive::{CHUNK_BYTES, Entries, Kind, clean, decompress, malformed};

/// The files that list the images of a `docker save` archive, and of an OCI layout.
pub(super) const MANIFEST: &str = "manifest.json";
pub(super) const INDEX: &str = "index.json";

#[derive(Debug)]
pub(super) enum Source {
    Folder(PathBuf),
    Archive {
        file: File,
        /// Whether it is a plain copy of a stream, or of a file that was compressed.
        is_scratch: bool,
        /// The offset and the size of each file.
        index: HashMap<PathBuf, (u64, u64)>,
        /// The folder in it that holds everything, if it was packed from outside that.
        top: PathBuf,
    },
}

/// Writes what it reads.
struct Tee<R, W>(R, W);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        self.1.write_all(&buffer[..read]).map(|()| read)
    }
}

/// Reads a file from an offset of its own, which the file's other descriptors do not move.
pub(super) struct At(File, u64);

impl Read for At {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, self.1).inspect(|read| self.1 += *read as u64)
    }
}

impl Source {
    /// Keeps a plain archive that comes as a stream.
    pub(super) fn spool(stream: &mut dyn Read) -> io::Result<Self> {
        let mut file = scratch::file()?;
        io::copy(stream, &mut file)?;
        let index = index(BufReader::new(At(file.try_clone()?, 0)))?;
        Ok(Self::Archive { file, is_scratch: true, index, top: PathBuf::new() })
    }

    pub(super) fn open(path: &Path) -> io::Result<Self> {
        // Opening it by name fails if it is a socket, or another user's pipe.
        let is_input = path == Path::new("/dev/stdin");
        let given = match is_input {
            true => File::from(io::stdin().as_fd().try_clone_to_owned()?),
            false => File::open(path)?,
        };
        let kind = given.metadata()?.file_type();
        if kind.is_dir() {
            return Ok(Self::Folder(path.to_owned()));
        }
        let (plain, compression) = decompress(BufReader::with_capacity(CHUNK_BYTES, &given))?;
        let is_scratch = is_input || !kind.is_file() || compression.is_some();
        let file = if is_scratch { scratch::file()? } else { given.try_clone()? };
        let index = if is_scratch {
            let mut tee = Tee(plain, BufWriter::with_capacity(CHUNK_BYTES, &file));
            let index = index(&mut tee)?;
            tee.1.write_all(&[0; 512]).and_then(|()| tee.1.flush())?;
            // A checksum comes last, and a pipe's writer is not to be cut off.
            io::copy(&mut tee.0, &mut io::sink())?;
            index
        } else {
            index(plain)?
        };
        let is_listing = |name: &&PathBuf| name.ends_with(MANIFEST) || name.ends_with(INDEX);
        let listing =
            index.keys().filter(is_listing).min_by_key(|name| (name.iter().count(), *name));
        let top = listing.and_then(|name| name.parent()).unwrap_or(Path::new("")).to_owned();
        Ok(Self::Archive { file, is_scratch, index, top })
    }

    /// The archive if it has its files at the top, and whether it is a scratch file.
    pub(super) fn as_archive(&self) -> Option<(&File, bool)> {
        match self {
            Self::Archive { file, is_scratch, top, .. } if top.as_os_str().is_empty() => {
                Some((file, *is_scratch))
            }
            _ => None,
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.file(name).is_ok()
    }

    /// A file's bytes, whose limit is its size.
    pub(super) fn file(&self, name: &str) -> io::Result<io::Take<BufReader<At>>> {
        let lacks = || malformed(format!("it lacks {:?}", excerpt(name)));
        let (file, (offset, size)) = match self {
            Self::Folder(folder) => {
                let path = folder.join(clean(name.as_ref()));
                let found =
                    path.metadata().ok().filter(|found| found.is_file()).ok_or_else(lacks)?;
                (File::open(path)?, (0, found.len()))
            }
            Self::Archive { file, index, top, .. } => {
                (file.try_clone()?, *index.get(&top.join(clean(name.as_ref()))).ok_or_else(lacks)?)
            }
        };
        Ok(BufReader::with_capacity(CHUNK_BYTES, At(file, offset)).take(size))
    }

    /// An index, a manifest or a config, which must have this digest if one is given.
    pub(super) fn document(&self, name: &str, digest: Option<&str>) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (self.file(name)?, Vec::new());
        if file.limit() > MANIFEST_BYTES {
            let limit = MANIFEST_BYTES >> 20;
            return Err(malformed(format!(
                "{:?} is larger than the limit of {limit} MiB",
                excerpt(name)
            )));
        }
        file.read_to_end(&mut bytes)?;
        match digest.is_some_and(|digest| digest != hex::encode(Sha256::digest(&bytes))) {
            true => Err(malformed(format!("{name:?} does not match its digest"))),
            false => Ok(bytes),
        }
    }

    pub(super) fn json<T: DeserializeOwned>(
        &self,
        name: &str,
        digest: Option<&str>,
    ) -> io::Result<T> {
        serde_json::from_slice(&self.document(name, digest)?).map_err(|error| {
            malformed(format!("{:?} makes no sense: {:.200}", excerpt(name), error.to_string()))
        })
    }
}

fn index(archive: impl Read) -> io::Result<HashMap<PathBuf, (u64, u64)>> {
    // The runtimes ask for no end block, and a manifest names every file that matters.
    let mut entries = Entries::new(archive).with_optional_end();
    let (mut index, mut links) = (HashMap::new(), Vec::new());
    for _ in 0..=IMAGE_ARCHIVE_ENTRIES {
        let Some(entry) = entries.next_entry()? else {
            // A layer that appears twice is saved once, with a link in its second place.
            for (name, target) in links {
                index.extend(index.get(&target).copied().map(|place| (name, place)));
            }
            return Ok(index);
        };
        match entry.kind {
            Kind::File(size) => {
                let sparse = || malformed(format!("{:?} is packed as a sparse file", entry.name));
                let offset = entries.offset().ok_or_else(sparse)?;
                index.insert(entry.name, (offset, size));
            }
            Kind::HardLink(first) => links.push((entry.name, first)),
            Kind::Symlink(target) => {
                links.push((entry.name.clone(), clean(&entry.name.with_file_name(target))))
            }
            _ => {}
        }
    }
    Err(malformed(format!("it has more than the limit of {IMAGE_ARCHIVE_ENTRIES} entries")))
}
