//! The devices that a container has, and may use.

use std::fs::Metadata;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use sandbox_driver_api::{ContainerSpec, Error, Result};
use serde_json::{Value, json};

/// The character devices null, zero, full, random, urandom, tty, ptmx, and every pts.
const HARMLESS: [(u32, Option<u32>); 8] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
];
/// What a container has of its own in `/dev`.
const OWN: [&str; 6] = ["console", "fd", "mqueue", "ptmx", "pts", "shm"];

/// The nodes to make, and the cgroup's rules.
pub(super) fn of(spec: &ContainerSpec) -> Result<(Vec<Value>, Vec<Value>)> {
    let (mut nodes, mut rules) =
        (Vec::new(), vec![json!({"allow": spec.privileged, "access": "rwm"})]);
    if spec.privileged {
        collect(Path::new("/dev"), &mut nodes);
    } else {
        rules.extend(HARMLESS.map(|(major, minor)| {
            json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"})
        }));
    }
    for device in &spec.devices {
        let found = std::fs::metadata(&device.source).ok();
        let node = found.and_then(|found| node(Path::new(device.path_inside()), &found));
        let node = node.ok_or_else(|| {
            Error::invalid(format!("{} is not a device of the host", device.source))
        })?;
        rules.push(json!({
            "allow": true, "type": node["type"], "major": node["major"], "minor": node["minor"],
            "access": device.access,
        }));
        nodes.retain(|other| other["path"] != node["path"]);
        nodes.push(node);
    }
    Ok((nodes, rules))
}

fn collect(folder: &Path, nodes: &mut Vec<Value>) {
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        match entry.metadata() {
            _ if OWN.iter().any(|own| entry.path() == Path::new("/dev").join(own)) => {}
            Ok(found) if found.is_dir() => collect(&entry.path(), nodes),
            found => nodes.extend(found.ok().and_then(|found| node(&entry.path(), &found))),
        }
    }
}

fn node(path: &Path, found: &Metadata) -> Option<Value> {
    let kind = match found.file_type() {
        kind if kind.is_char_device() => "c",
        kind if kind.is_block_device() => "b",
        _ => return None,
    };
    let number = found.rdev() as rustix::fs::Dev;
    Some(json!({
        "path": path.to_str()?, "type": kind,
        "major": rustix::fs::major(number), "minor": rustix::fs::minor(number),
        "fileMode": found.mode() & 0o777, "uid": found.uid(), "gid": found.gid(),
    }))
}
