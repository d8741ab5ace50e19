//! Taking files out of a layer, and leaving every other byte as it is.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use sandbox_driver_api::Error;
use sha2::{Digest, Sha256};

use super::scratch;
use crate::archive::{CHUNK_BYTES, clean};

const BLOCK: u64 = 512;
/// How the file begins in which gVisor keeps a whole overlay.
const GVISOR_STORES: [&[u8]; 2] = [b".gvisor.filestore.", b".gvisor.overlay.img."];

/// A plain tar archive in a file without a name.
#[derive(Debug)]
#[non_exhaustive]
pub struct CleanLayer {
    /// The file, at its start.
    pub file: File,
    /// With `sha256:` before it.
    pub digest: String,
    /// In bytes.
    pub size: u64,
}

impl CleanLayer {
    /// Copies a layer without the files at these paths, and their hard links. It blocks.
    pub(crate) fn of(layer: &mut dyn Read, omit: &[PathBuf]) -> io::Result<Self> {
        let mut file = scratch::file()?;
        io::copy(layer, &mut file)?;
        file.rewind()?;
        let (kept, mut hash) = (kept_ranges(&file, omit)?, Sha256::new());
        // What is kept only moves towards the start, so the file can be its own source.
        let (mut size, mut buffer) = (0, vec![0; CHUNK_BYTES]);
        for (mut from, end) in kept {
            while from < end {
                let chunk = &mut buffer[..(end - from).min(CHUNK_BYTES as u64) as usize];
                file.read_exact_at(chunk, from)?;
                if from != size {
                    file.write_all_at(chunk, size)?;
                }
                hash.update(&*chunk);
                (from, size) = (from + chunk.len() as u64, size + chunk.len() as u64);
            }
        }
        let end = [0; 2 * BLOCK as usize];
        file.write_all_at(&end, size)?;
        hash.update(end);
        size += end.len() as u64;
        file.set_len(size)?;
        file.rewind()?;
        Ok(Self { file, digest: format!("sha256:{}", hex::encode(hash.finalize())), size })
    }
}

/// Where each entry that stays begins and ends, with the headers that extend it.
fn kept_ranges(file: &File, omit: &[PathBuf]) -> io::Result<Vec<(u64, u64)>> {
    let mut omitted: HashSet<_> = omit.iter().map(|path| clean(path)).collect();
    let (mut archive, mut entries, mut start) =
        (tar::Archive::new(BufReader::new(file)), Vec::new(), 0);
    for entry in archive.entries_with_seek()? {
        let entry = entry?;
        let (name, kind) = (clean(&entry.path()?), entry.header().entry_type());
        if GVISOR_STORES.iter().any(|own| name.as_os_str().as_encoded_bytes().starts_with(own)) {
            return Err(io::Error::other(Error::unsupported(
                "a snapshot under gVisor's own overlay, which hides the changes: give runsc --overlay2=none",
            )));
        }
        let end = entry.raw_file_position() + entry.size().next_multiple_of(BLOCK);
        let original = entry.link_name()?.filter(|_| kind.is_hard_link()).map(|path| clean(&path));
        // The content is under whichever of a file's names came first.
        if omitted.contains(&name) {
            omitted.extend(original.clone());
        }
        entries.push((original.unwrap_or(name), kind.is_dir(), (start, end)));
        start = end;
    }
    entries.retain(|(name, is_folder, _)| *is_folder || !omitted.contains(name));
    Ok(entries.into_iter().map(|(.., range)| range).collect())
}

#[cfg(test)]
mod tests {
    use tar::{Builder, EntryType, Header};

    use super::*;

    /// Each entry is a name and its content, or with `=` before that the name that it links to.
    fn layer(entries: &[(&str, &str)]) -> Vec<u8> {
        let mut layer = Builder::new(Vec::new());
        for (name, content) in entries {
            let mut header = Header::new_gnu();
            if let Some(original) = content.strip_prefix('=') {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                layer.append_link(&mut header, name, original).unwrap();
            } else {
                header.set_size(content.len() as u64);
                layer.append_data(&mut header, name, content.as_bytes()).unwrap();
            }
        }
        layer.into_inner().unwrap()
    }

    #[test]
    fn a_file_goes_under_all_its_names_and_the_rest_stays_byte_for_byte() {
        let (long, large) = ("deep/".repeat(40) + "secret", "x".repeat(3 * CHUNK_BYTES + 1));
        let stays = [(".wh.gone", ""), (&*format!("{long}.txt"), &*large), ("twin", "=.wh.gone")];
        let given = layer(&[
            ("a", "first"),
            stays[0],
            (&long, "hunter2"),
            stays[1],
            ("run/key", "=a"),
            ("z", "=a"),
            stays[2],
        ]);
        let omit = [format!("/{long}").into(), "/run/./key".into()];
        let mut clean = CleanLayer::of(&mut &given[..], &omit).unwrap();
        let (mut bytes, expected) = (Vec::new(), layer(&stays));
        clean.file.read_to_end(&mut bytes).unwrap();
        assert!(bytes == expected && clean.size == expected.len() as u64);
        assert_eq!(clean.digest, format!("sha256:{}", hex::encode(Sha256::digest(expected))));
    }
}
