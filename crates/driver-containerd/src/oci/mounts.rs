//! A container's mounts.

use std::path::Path;

use sandbox_driver_api::{Error, MountSource, Namespace, Result};
use sandbox_driver_core::backend::EGRESS_MARKER;
use serde_json::{Value, json};

use super::draft::Draft;
use crate::programs;

pub(super) const INIT_INSIDE: &str = "/dev/init";

fn special(kind: &str, at: &str, options: &str) -> Value {
    let options: Vec<_> = options.split(',').collect();
    json!({"type": kind, "source": kind, "destination": at, "options": options})
}

fn bind(source: &Path, at: &str, read_only: bool) -> Value {
    let options = ["rbind", "rprivate", if read_only { "ro" } else { "rw" }];
    json!({"type": "bind", "source": source, "destination": at, "options": options})
}

impl Draft<'_> {
    pub(super) fn mounts(&self) -> Result<Vec<Value>> {
        let (config, spec) = (self.config, &self.config.spec);
        let system = if spec.privileged { "nosuid,noexec,nodev" } else { "nosuid,noexec,nodev,ro" };
        let mut mounts = vec![
            special("proc", "/proc", "nosuid,noexec,nodev"),
            special("tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
            special(
                "devpts",
                "/dev/pts",
                "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5",
            ),
            special("mqueue", "/dev/mqueue", "nosuid,noexec,nodev"),
            special("sysfs", "/sys", system),
            special("cgroup", "/sys/fs/cgroup", system),
        ];
        mounts.push(match config.joins(Namespace::Ipc) {
            Some(anchor) => json!({
                "type": "bind",
                "source": self.data.container(anchor).join("shm"),
                "destination": "/dev/shm",
                "options": ["rbind", "rprivate", "rw", "nosuid", "noexec", "nodev"],
            }),
            None => special("tmpfs", "/dev/shm", "nosuid,noexec,nodev,mode=1777,size=65536k"),
        });
        let names = self.data.container(config.joins(Namespace::Net).unwrap_or(self.id));
        for file in ["hostname", "hosts", "resolv.conf"] {
            mounts.push(bind(&names.join(file), &format!("/etc/{file}"), spec.read_only));
        }
        if spec.init {
            mounts.push(bind(&programs::init(self.options.init.as_deref())?, INIT_INSIDE, true));
        }

        let mut own: Vec<_> = config
            .tmpfs_mounts()
            .map(|(at, options)| special("tmpfs", at, &options.join(",")))
            .collect();
        // The container gets no SELinux label, so `relabel` has nothing to do.
        for volume in &spec.volumes {
            let source = match &volume.source {
                MountSource::Volume(name) => self.data.volume(name),
                MountSource::Bind(path) if path.exists() || volume.target == EGRESS_MARKER => {
                    path.clone()
                }
                MountSource::Bind(path) => {
                    return Err(Error::invalid(format!(
                        "the bind source {} does not exist",
                        path.display()
                    )));
                }
                _ => return Err(Error::unsupported("this kind of volume")),
            };
            own.push(bind(&source, &volume.target, volume.read_only));
        }
        let target =
            |mount: &Value| Path::new(mount["destination"].as_str().unwrap_or_default()).to_owned();
        mounts.retain(|mount| own.iter().all(|own| target(own) != target(mount)));
        mounts.extend(own);
        // An outer mount must come before those inside it.
        mounts.sort_by_key(|mount| target(mount).components().count());
        Ok(mounts)
    }
}
