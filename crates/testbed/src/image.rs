//! The test images, built offline from the host's static busybox.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sandbox_driver_conformance::{PushedImage, puppet};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tar::{Builder, EntryType, Header};

use crate::host::find_program;

/// Busybox and the puppet, in two layers. Its own command waits for ever, so it serves as an anchor.
pub const IMAGE: &str = "localhost/sandbox-driver-test:1";

/// [`IMAGE`] with a third layer that deletes `/www`, and a config that sets a user (`app`, 1000),
/// a working directory (`/tmp`), an entrypoint (`sh -c`), `FROM_IMAGE=yes` and the stop signal USR1.
pub const CONFIGURED_IMAGE: &str = "localhost/sandbox-driver-configured:1";

pub(crate) const PASSWD: &str = "root:x:0:0::/:/bin/sh\napp:x:1000:100::/tmp:/bin/sh\n";

/// [`IMAGE`] with a stamp in [`PushedImage::STAMP`], and whatever else a test needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CustomImage {
    /// Its tag.
    pub name: String,
    /// The stamp.
    pub stamp: String,
    /// The `config` object of its configuration.
    pub config: Value,
    /// Whether the configuration has a `history`, which is optional.
    pub history: bool,
}

impl CustomImage {
    /// An image whose own command waits for ever.
    pub fn new(name: impl Into<String>, stamp: impl Into<String>) -> Self {
        let config = json!({"Env": ["PATH=/bin"], "Cmd": [puppet::PATH, "graceful"]});
        Self { name: name.into(), stamp: stamp.into(), config, history: true }
    }

    /// Writes it as a `docker save` archive.
    pub fn write(&self, path: &Path) -> Result<()> {
        let layers = stamped_layers(&self.stamp)?;
        let mut config: serde_json::Map<_, _> =
            serde_json::from_str(&config_file(architecture(), &self.config, &layers))?;
        config.retain(|key, _| self.history || key != "history");
        save(path, &self.name, &Value::from(config).to_string(), &layers)
    }
}

/// Writes one image as a `docker save` archive.
pub(crate) fn save(path: &Path, tag: &str, config: &str, layers: &[Vec<u8>]) -> Result<()> {
    let mut archive = Tar::new();
    let names: Vec<_> = layers.iter().map(|layer| format!("{}.tar", digest(layer))).collect();
    for (name, layer) in names.iter().zip(layers) {
        archive.file(name, 0o644, layer)?;
    }
    let file = format!("{}.json", digest(config.as_bytes()));
    archive.file(&file, 0o644, config.as_bytes())?;
    let manifest = json!([{"Config": file, "RepoTags": [tag], "Layers": names}]);
    archive.file("manifest.json", 0o644, manifest.to_string().as_bytes())?;
    Ok(fs::write(path, archive.0.into_inner()?)?)
}

/// Writes an image of nothing but a static catatonit, which waits for ever.
pub(crate) fn write_pause(path: &Path, tag: &str, catatonit: &[u8]) -> Result<()> {
    let mut layer = Tar::new();
    layer.file("pause", 0o755, catatonit)?;
    let (layers, config) =
        ([layer.0.into_inner()?], json!({"Entrypoint": ["/pause", "-P"], "User": "65535:65535"}));
    save(path, tag, &config_file(architecture(), &config, &layers), &layers)
}

struct Tar(Builder<Vec<u8>>);

impl Tar {
    fn new() -> Self {
        Self(Builder::new(Vec::new()))
    }

    fn header(kind: EntryType, mode: u32, size: usize) -> Header {
        let mut header = Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size as u64);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header
    }

    fn file(&mut self, path: &str, mode: u32, bytes: &[u8]) -> Result<()> {
        Ok(self.0.append_data(
            &mut Self::header(EntryType::Regular, mode, bytes.len()),
            path,
            bytes,
        )?)
    }

    fn folder(&mut self, path: &str, mode: u32) -> Result<()> {
        Ok(self.0.append_data(&mut Self::header(EntryType::Directory, mode, 0), path, &[][..])?)
    }
}

/// The program, and its other names.
pub(crate) fn busybox() -> Result<(Vec<u8>, Vec<String>)> {
    let path = find_program("busybox").context("busybox is not installed")?;
    let program = fs::read(&path)?;
    let head = String::from_utf8_lossy(&program[..program.len().min(4096)]);
    ensure!(!head.contains("/ld-"), "{} is not static: install busybox-static", path.display());
    let applets = String::from_utf8(Command::new(&path).arg("--list").output()?.stdout)?;
    Ok((program, applets.lines().filter(|applet| *applet != "busybox").map(String::from).collect()))
}

fn busybox_layer() -> Result<Vec<u8>> {
    let (mut layer, (program, applets)) = (Tar::new(), busybox()?);
    for (folder, mode) in [("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        layer.folder(folder, mode)?;
    }
    layer.file("bin/busybox", 0o755, &program)?;
    for applet in applets {
        layer.0.append_link(
            &mut Tar::header(EntryType::Symlink, 0o777, 0),
            format!("bin/{applet}"),
            "busybox",
        )?;
    }
    Ok(layer.0.into_inner()?)
}

fn puppet_layer() -> Result<Vec<u8>> {
    let mut layer = Tar::new();
    layer.file(puppet::PATH.trim_start_matches('/'), 0o755, puppet::SCRIPT.as_bytes())?;
    layer.file("etc/passwd", 0o644, PASSWD.as_bytes())?;
    layer.file("etc/group", 0o644, b"root:x:0:\nusers:x:100:\n")?;
    layer.folder("www", 0o755)?;
    layer.file("www/index.html", 0o644, b"hello\n")?;
    Ok(layer.0.into_inner()?)
}

/// The layers of [`IMAGE`], and one more that holds a stamp.
pub(crate) fn stamped_layers(stamp: &str) -> Result<[Vec<u8>; 3]> {
    let mut layer = Tar::new();
    layer.file(PushedImage::STAMP.trim_start_matches('/'), 0o644, stamp.as_bytes())?;
    Ok([busybox_layer()?, puppet_layer()?, layer.0.into_inner()?])
}

pub(crate) fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// This machine's architecture, as images name it.
pub(crate) fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

/// The file whose digest is an image's id.
pub(crate) fn config_file(architecture: &str, config: &Value, layers: &[Vec<u8>]) -> String {
    let diff_ids: Vec<_> = layers.iter().map(|layer| format!("sha256:{}", digest(layer))).collect();
    let file = json!({
        "architecture": architecture,
        "os": "linux",
        "created": "2020-01-01T00:00:00Z",
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": diff_ids},
        "history": vec![json!({"created": "2020-01-01T00:00:00Z"}); layers.len()],
    });
    file.to_string()
}

pub(crate) fn write_archive(path: &Path) -> Result<()> {
    let mut whiteout = Tar::new();
    whiteout.file(".wh.www", 0o644, b"")?;
    let layers = [busybox_layer()?, puppet_layer()?, whiteout.0.into_inner()?];
    let digests: Vec<String> = layers.iter().map(|layer| digest(layer)).collect();
    let mut archive = Tar::new();
    for (digest, layer) in digests.iter().zip(&layers) {
        archive.file(&format!("{digest}.tar"), 0o644, layer)?;
    }

    let plain = json!({"Env": ["PATH=/bin"], "Cmd": [puppet::PATH, "graceful"]});
    let configured = json!({
        "Env": ["PATH=/bin", "FROM_IMAGE=yes"],
        "User": "app",
        "WorkingDir": "/tmp",
        "StopSignal": "SIGUSR1",
        "Entrypoint": ["sh", "-c"],
        "Cmd": ["trap 'exit 42' USR1; touch /tmp/up; while :; do sleep 0.1; done"],
    });
    let mut manifest = Vec::new();
    for (name, config, count) in [(IMAGE, plain, 2), (CONFIGURED_IMAGE, configured, 3)] {
        let config = config_file(architecture(), &config, &layers[..count]);
        let file = format!("{}.json", digest(config.as_bytes()));
        archive.file(&file, 0o644, config.as_bytes())?;
        let layers: Vec<_> =
            digests[..count].iter().map(|digest| format!("{digest}.tar")).collect();
        manifest.push(json!({"Config": file, "RepoTags": [name], "Layers": layers}));
    }
    archive.file("manifest.json", 0o644, Value::from(manifest).to_string().as_bytes())?;
    std::io::Write::write_all(&mut File::create(path)?, &archive.0.into_inner()?)?;
    Ok(())
}
