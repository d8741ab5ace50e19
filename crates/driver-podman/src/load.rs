//! Loading an image archive as a stream. podman-api needs all of it in memory.

use std::io::{self, Read, Write};

use sandbox_driver_api::limits::MANIFEST_BYTES;
use sandbox_driver_api::{Reader, Result};
use sandbox_driver_core::archive::{self, Entries, Kind};
use sandbox_driver_core::backend::http::Api;
use serde::Deserialize;

pub(crate) async fn load(api: &Api, archive: Reader) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Loaded {
        #[serde(rename = "Names")]
        names: Vec<String>,
    }
    let archive = archive::blocking(archive, &tokio::runtime::Handle::current());
    let archive = archive::produce(|out| keep_one_listing(archive::decompress(archive)?.0, out));
    let reply = api.post("/images/load").archive(archive).accepted().await?;
    Ok(reply.json::<Loaded>().await?.names)
}

/// Docker saves an OCI index beside its manifest. Podman would go by that, which may have only bare
/// tags. So the index is held back, and sent only if no manifest has come.
fn keep_one_listing(archive: impl Read, out: &mut dyn Write) -> io::Result<()> {
    let mut entries = Entries::new(archive).with_optional_end();
    let (mut index, mut has_manifest) = (Vec::new(), false);
    while let Some(entry) = entries.next_entry()? {
        has_manifest |= entry.name.as_os_str() == "manifest.json";
        let fits = |size: u64| size.saturating_add(index.len() as u64) <= MANIFEST_BYTES;
        match (entry.name.to_str(), &entry.kind) {
            (Some(""), _) => {}
            (Some("index.json" | "oci-layout"), Kind::File(size)) if fits(*size) => {
                entry.write(&mut entries, &mut index)?;
            }
            _ => entry.write(&mut entries, out)?,
        }
    }
    if !has_manifest {
        out.write_all(&index)?;
    }
    archive::write_end(out)
}

#[cfg(test)]
mod tests {
    use sandbox_driver_core::archive::Entry;

    use super::*;

    fn files(names: &[&str]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for name in names {
            let entry = Entry::new(name, Kind::File(name.len() as u64), 0o644);
            entry.write(name.as_bytes(), &mut bytes).unwrap();
        }
        bytes
    }

    /// A backend that is called directly, or wrapped in another, gets the caller's own archive.
    #[test]
    fn an_index_stays_unless_there_is_a_manifest() {
        for (given, kept) in [
            (
                &["index.json", "blob", "manifest.json", "oci-layout"][..],
                &["blob", "manifest.json"][..],
            ),
            (&["index.json", "blob", "oci-layout"], &["blob", "index.json", "oci-layout"]),
        ] {
            let (mut sent, mut expected) = (Vec::new(), files(kept));
            keep_one_listing(&files(given)[..], &mut sent).unwrap();
            archive::write_end(&mut expected).unwrap();
            assert!(sent == expected, "{given:?}");
        }
    }
}
