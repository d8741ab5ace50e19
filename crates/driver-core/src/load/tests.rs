//! Layouts with several entries. The live tests load what real programs write.

use std::{fs, io};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::source::{MANIFEST, Source};
use super::*;
use crate::archive::{self, Entry, Kind};

struct Layout(tempfile::TempDir);

impl Layout {
    fn blob(&self, kind: &str, bytes: impl AsRef<[u8]>) -> Value {
        let (hex, folder) =
            (hex::encode(Sha256::digest(&bytes)), self.0.path().join("blobs/sha256"));
        fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join(&hex), &bytes)).unwrap();
        json!({"mediaType": kind, "digest": format!("sha256:{hex}"), "size": bytes.as_ref().len()})
    }

    fn image(&self, content: &str, layer_kind: &str, name: &str) -> Value {
        let layer = self.blob(layer_kind, content);
        let config = json!({"rootfs": {"diff_ids": [layer["digest"]]}}).to_string();
        let config = self.blob("application/vnd.oci.image.config.v1+json", config);
        let mut entry = self.blob("", json!({"config": config, "layers": [layer]}).to_string());
        entry["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        entry
    }

    fn tags(&self, entries: &[Value]) -> io::Result<Vec<Option<Vec<String>>>> {
        fs::write(self.0.path().join("index.json"), json!({"manifests": entries}).to_string())?;
        let prepared = prepare(self.0.path())?;
        let images: Vec<saved::Image> = Source::open(&prepared.path)?.json(MANIFEST, None)?;
        Ok(images.into_iter().map(|image| image.repo_tags).collect())
    }
}

#[test]
fn an_image_keeps_each_full_name_and_a_signature_is_passed_over() {
    let layout = Layout(tempfile::tempdir().unwrap());
    let entries = [
        layout.image("one", "tar", "r.io:5/web"),
        layout.image("one", "tar", "web:2@sha256:0"),
        layout.image("two", "tar", "latest"),
        layout.image("two", "tar", "r.io/web@sha256:0"),
        layout.image("{}", "application/vnd.in-toto+json", "web:signature"),
    ];
    let both = ["r.io:5/web:latest", "web:2"].map(String::from).to_vec();
    assert_eq!(layout.tags(&entries).unwrap(), [None, Some(both)]);
}

#[test]
fn a_digest_is_never_a_path_and_an_image_for_another_machine_is_named() {
    let layout = Layout(tempfile::tempdir().unwrap());
    for (key, value, cause) in [
        ("digest", json!("sha256:../../index.json"), "not a SHA-256 digest"),
        ("platform", json!({"os": "windows", "architecture": "amd64"}), "no image for linux/"),
    ] {
        let mut entry = layout.image("one", "tar", "web:1");
        entry[key] = value;
        let error = layout.tags(&[entry]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn an_archive_of_too_many_entries_is_refused() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let mut bytes = Vec::new();
    for _ in 0..=sandbox_driver_api::limits::IMAGE_ARCHIVE_ENTRIES {
        Entry::new("a", Kind::Folder, 0o755).write(io::empty(), &mut bytes).unwrap();
    }
    archive::write_end(&mut bytes).and(io::Write::write_all(&mut file, &bytes)).unwrap();
    assert!(prepare(file.path()).unwrap_err().to_string().contains("limit of 20000 entries"));
}

/// The runtimes take such an archive, and its digests show whether it is whole.
#[test]
fn an_archive_needs_no_end_block_but_every_file() {
    let config = json!({"rootfs": {"diff_ids": [format!("sha256:{:x}", Sha256::digest("one"))]}});
    let manifest = json!([{"Config": "config", "Layers": ["layer"]}]);
    let mut bytes = Vec::new();
    for (name, content) in
        [("config", config.to_string()), (MANIFEST, manifest.to_string()), ("layer", "one".into())]
    {
        let entry = Entry::new(name, Kind::File(content.len() as u64), 0o644);
        entry.write(content.as_bytes(), &mut bytes).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    for (missing, cause) in
        [(1, "cut short"), (600, "cut short"), (1024, "lacks \"layer\""), (2048, "cut short")]
    {
        fs::write(&file, &bytes[..bytes.len() - missing]).unwrap();
        let error = prepare(file.path()).unwrap_err().to_string();
        assert!(error.contains(cause), "without {missing} bytes: {error}");
    }
    fs::write(&file, &bytes).unwrap();
    assert_eq!(prepare(file.path()).unwrap().path, file.path());
    assert_eq!(Blobs::open(file.path()).unwrap().images.len(), 1);
}
