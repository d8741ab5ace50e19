//! An image like those that people run, built from the host's static busybox.

use std::io;
use std::path::Path;

use anyhow::Result;
use sandbox_driver::archive::{Entry, Kind, write_end};
use sandbox_driver_conformance::{RealisticImage, puppet};
use serde_json::json;

use crate::image;

/// [`IMAGE`](crate::IMAGE) as [`RealisticImage`] describes it, in 100 layers.
pub const REALISTIC_IMAGE: &str = "localhost/sandbox-driver-realistic:1";

const LAYERS: usize = 100;
const BUILT_AT: i64 = 1_500_000_000;
/// `cap_net_bind_service=ep`, as the kernel stores it.
const BINDS_LOW_PORTS: [u8; 20] = [1, 0, 0, 2, 0, 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

#[derive(Default)]
struct Layer(Vec<(Entry, Vec<u8>)>);

impl Layer {
    fn add(&mut self, name: &str, kind: Kind, mode: u32, content: &[u8]) -> &mut Entry {
        let mut entry = Entry::new(name.trim_start_matches('/'), kind, mode);
        entry.modified = BUILT_AT;
        &mut self.0.push_mut((entry, content.to_vec())).0
    }

    fn file(&mut self, name: &str, mode: u32, content: impl AsRef<[u8]>) -> &mut Entry {
        self.add(name, Kind::File(content.as_ref().len() as u64), mode, content.as_ref())
    }

    fn folder(&mut self, name: &str, mode: u32) -> &mut Entry {
        self.add(name, Kind::Folder, mode, b"")
    }

    fn link(&mut self, name: &str, target: &str) -> &mut Entry {
        self.add(name, Kind::Symlink(target.into()), 0o777, b"")
    }

    fn hard_link(&mut self, name: &str, first: &str, mode: u32) -> &mut Entry {
        self.add(name, Kind::HardLink(first.trim_start_matches('/').into()), mode, b"")
    }

    fn pack(self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.0.iter().try_for_each(|(entry, content)| entry.write(&content[..], &mut bytes))?;
        write_end(&mut bytes).map(|()| bytes)
    }
}

fn system() -> Result<Layer> {
    let (mut layer, (busybox, applets)) = (Layer::default(), image::busybox()?);
    for folder in "etc opt run usr usr/bin usr/lib usr/share var var/lib var/cache www".split(' ') {
        layer.folder(folder, 0o755);
    }
    layer.folder("tmp", 0o1777);
    for (link, target) in [("bin", "usr/bin"), ("lib", "usr/lib"), ("var/run", "../run")] {
        layer.link(link, target);
    }
    layer.file("usr/bin/busybox", 0o755, &busybox);
    for applet in applets {
        layer.hard_link(&format!("usr/bin/{applet}"), "usr/bin/busybox", 0o755);
    }
    layer.file(&format!("usr{}", puppet::PATH), 0o755, puppet::SCRIPT);
    layer.file("etc/passwd", 0o644, image::PASSWD);
    layer.file("etc/group", 0o644, "root:x:0:\nwheel:x:10:root\naudio:x:29:app\nusers:x:100:\n");
    layer.file("www/index.html", 0o644, "hello\n");
    layer.file("opt/removed", 0o644, "");
    layer.file("var/cache/stale", 0o644, "");
    Ok(layer)
}

/// What a database might start with.
fn data(layer: &mut Layer, top: &str, busybox: &[u8]) {
    let at = |name: &str| format!("{top}/{name}");
    layer.folder(top, 0o2770).owner = (1000, 100);
    layer.file(&at("table"), 0o640, "rows\n").owner = (1000, 29);
    layer.hard_link(&at("table-too"), &at("table"), 0o640).owner = (1000, 29);
    layer.file(&at("setuid"), 0o4755, "").owner = (7, 8);
    layer.file(&at("odd *[ é"), 0o444, "odd\n").owner = (3_000_000, 3_000_000);
    layer
        .file(&at("busybox"), 0o755, busybox)
        .xattrs
        .push(("security.capability".into(), BINDS_LOW_PORTS.into()));
    layer.link(&at("current"), "sys").owner = (1000, 100);
    layer.add(&at("pipe"), Kind::Fifo, 0o660, b"");
    layer.folder(&at("sys"), 0o1555).owner = (9, 9);
    layer.file(&at("sys/inner"), 0o644, "inner\n");
}

pub(crate) fn write(path: &Path) -> Result<()> {
    let (mut application, mut cleaning) = (Layer::default(), Layer::default());
    let (busybox, _) = image::busybox()?;
    data(&mut application, RealisticImage::VOLUME, &busybox);
    data(&mut application, RealisticImage::VOLUME_TWIN, &busybox);
    for name in ["opt/.wh.removed", "var/cache/.wh..wh..opq", "var/cache/fresh"] {
        cleaning.file(name, 0o644, "");
    }
    let mut layers = vec![system()?, application, cleaning];
    while layers.len() < LAYERS {
        let number = layers.len().to_string();
        layers.push_mut(Layer::default()).file(&format!("usr/share/layer-{number}"), 0o644, number);
    }
    let config = json!({
        "Env": ["PATH=/bin"],
        "Cmd": [puppet::PATH, "hang"],
        "User": "app",
        "Volumes": {RealisticImage::VOLUME: {}},
        "StopSignal": "SIGUSR1",
    });
    let layers = layers.into_iter().map(Layer::pack).collect::<io::Result<Vec<_>>>()?;
    let config = image::config_file(image::architecture(), &config, &layers);
    image::save(path, REALISTIC_IMAGE, &config, &layers)
}
