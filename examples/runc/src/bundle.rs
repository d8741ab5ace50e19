//! Making an OCI bundle.

use std::path::Path;

use sandbox_driver_api::{Error, ErrorKind, Namespace, Network, Result};
use sandbox_driver_core::backend::{self, ContainerConfig};
use serde_json::{Value, json};
use tokio::fs;
use tokio::process::Command;

use crate::command::{failed, output_of};
use crate::container::Container;
use crate::record::{RECORD, Record, read_json};

pub(crate) async fn create(images: &Path, to: &Container, config: &ContainerConfig) -> Result<()> {
    let (spec, image) = (&config.spec, images.join(config.image().replace('/', "%")));
    if !image.join("rootfs").is_dir() {
        return Err(backend::image_not_found(config.image()));
    }
    let defaults = backend::image_info("", &read_json(&image.join("config.json")).await?);
    fs::create_dir_all(&to.folder).await.map_err(failed)?;
    output_of(Command::new("cp").arg("-a").arg(image.join("rootfs")).arg(&to.folder)).await?;
    // runc's own template has few capabilities, and the usual mounts and masks.
    output_of(Command::new("runc").arg("spec").current_dir(&to.folder)).await?;
    let mut oci: Value = read_json(&to.folder.join("config.json")).await?;

    let command = spec.command.clone().or(spec.entrypoint.is_none().then_some(defaults.command));
    let entrypoint = spec.entrypoint.clone().unwrap_or(defaults.entrypoint);
    oci["process"]["args"] = json!([entrypoint, command.unwrap_or_default()].concat());
    oci["process"]["env"] = json!([defaults.env.entries(), spec.env.entries()].concat());
    (oci["process"]["terminal"], oci["root"]["readonly"]) = (json!(false), json!(false));
    oci["hostname"] = json!(config.hostname);
    if let Some(limit) = spec.memory.map(|limit| limit.bytes()) {
        oci["linux"]["resources"]["memory"] = json!({"limit": limit, "swap": limit});
    }
    let on_host = config.networking.as_ref().is_some_and(|own| own.network == Network::Host);
    let mut namespaces = vec![json!({"type": "mount"}), json!({"type": "uts"})];
    for (kind, name) in
        [(Namespace::Pid, "pid"), (Namespace::Ipc, "ipc"), (Namespace::Net, "network")]
    {
        if !(on_host && kind == Namespace::Net) {
            namespaces.push(json!({"type": name, "path": config.joins(kind).map(|_| kind)}));
        }
    }
    oci["linux"]["namespaces"] = namespaces.into();

    let anchor = config.join.as_ref().map(|join| join.anchor.clone());
    let record = json!(Record { labels: config.labels.clone(), anchor, config: oci });
    let draft = to.folder.join("draft");
    fs::write(&draft, record.to_string()).await.map_err(failed)?;
    fs::rename(draft, to.folder.join(RECORD)).await.map_err(failed)
}

/// Writes the configuration for the next start. The anchor has a new pid after each of its own.
pub(crate) async fn configure(container: &Container, anchor: Option<u32>) -> Result<()> {
    let mut oci = Record::read(&container.folder).await?.config;
    for namespace in oci["linux"]["namespaces"].as_array_mut().into_iter().flatten() {
        if let Some(kind) = namespace["path"].as_str() {
            let dead = || Error::new(ErrorKind::StartFailed, "its anchor is not running");
            namespace["path"] = format!("/proc/{}/ns/{kind}", anchor.ok_or_else(dead)?).into();
        }
    }
    fs::write(container.folder.join("config.json"), oci.to_string()).await.map_err(failed)
}
