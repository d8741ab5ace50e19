//! Everything that sandboxes can leave behind in a testbed, found with no help from a driver.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::Result;

use super::Testbed;

/// The folders, as the daemons see them, that have an entry for each container or task.
const RUNNING: [&str; 7] = [
    "/run/containerd/s",
    "/run/containerd/runc/testbed",
    "/run/containerd/io.containerd.runtime.v2.task/testbed",
    "/run/containerd/io.containerd.runtime.v2.task/moby",
    "/run/docker/runtime-runc/moby",
    "/run/runc",
    "/run/netns",
];
/// The same, in the testbed's own folder.
const STORED: [&str; 5] = [
    "containerd/sandbox-driver/testbed/containers",
    "containerd/io.containerd.runtime.v2.task/testbed",
    "containerd/io.containerd.snapshotter.v1.overlayfs/snapshots",
    "docker/containers",
    "podman/overlay-containers",
];

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

impl Testbed {
    /// Names each container, volume, image, lease, process, address and per-container file.
    /// containerd collects its garbage first.
    pub async fn traces(&self) -> Result<BTreeSet<String>> {
        let mut found = BTreeSet::from_iter(self.client.stored().await?);
        let containers = self.client.containers().await?;
        found.extend(containers.iter().map(|container| format!("the container {}", container.id)));
        let volumes = self.client.volumes().await?;
        found.extend(volumes.iter().map(|volume| format!("the volume {volume}")));
        found.extend(self.network_allocations().await?);
        let running = RUNNING.map(|folder| self.host.path_inside(folder));
        for folder in running.into_iter().chain(STORED.map(|folder| self.host.path(folder))) {
            found
                .extend(entries(&folder).map(|file| format!("the file {}", file.path().display())));
        }
        found.extend(entries("/proc".as_ref()).filter_map(|entry| {
            let process = self.host.processes.daemon(entry.file_name().to_str()?.parse().ok()?)?;
            let command = fs::read(entry.path().join("cmdline")).ok()?;
            let command = String::from_utf8_lossy(&command).replace('\0', " ");
            // Podman keeps the conmon of each exec for five minutes, for the sake of its exit code.
            let expires = command.contains(" --exit-delay ");
            (!expires).then(|| format!("the process {}: {command}", process.pid))
        }));
        Ok(found)
    }
}
