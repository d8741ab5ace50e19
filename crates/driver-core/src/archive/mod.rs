//! Copying between the host's files and a sandbox, and the tar streams that carry them.
//!
//! A gateway needs only [`upload`] and [`download`]. The rest is for a backend that has to read or
//! write an archive itself: [`Entries`] reads one that cannot be trusted, [`Entry::write`] writes
//! one, and [`produce`] and [`consume`] join such blocking code to an async stream.
//!
//! ```
//! use sandbox_driver_core::archive::{Entries, Entry, Kind, write_end};
//!
//! let mut tar = Vec::new();
//! Entry::new("motd", Kind::File(5), 0o644).write(&b"hello"[..], &mut tar)?;
//! write_end(&mut tar)?;
//!
//! let mut entries = Entries::new(&tar[..]);
//! assert_eq!(entries.next_entry()?.map(|entry| entry.name), Some("motd".into()));
//! assert_eq!(std::io::read_to_string(&mut entries)?, "hello");
//! # std::io::Result::Ok(())
//! ```

mod compression;
mod entry;
mod errors;
mod folder;
mod host;
mod pack;
mod pipe;
mod read;
mod records;
mod sparse;
#[cfg(test)]
mod tests;
mod unpack;

pub use compression::{Compression, decompress};
pub use entry::{Entry, Kind, clean, write_end};
pub(crate) use errors::{clash, escapes, malformed};
pub(crate) use folder::Tree;
pub use host::{download, upload};
pub(crate) use pack::pack_tree;
pub use pack::{Owners, pack};
pub(crate) use pipe::{CHUNK_BYTES, PipeWriter, pipe};
pub use pipe::{blocking, consume, on_thread, produce};
pub use read::Entries;
pub(crate) use unpack::{Side, unpack};
