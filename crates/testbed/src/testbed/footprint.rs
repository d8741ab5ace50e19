//! What a runtime holds on its host: addresses, ports and disk space.

use std::fs::{self, Metadata};
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Testbed;
use crate::daemon;

/// Every file below a folder. One that goes away meanwhile is left out.
fn files(folder: &Path) -> Vec<(PathBuf, Metadata)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let found = entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)));
    found.flat_map(|file| if file.1.is_dir() { files(&file.0) } else { vec![file] }).collect()
}

impl Testbed {
    pub(crate) async fn network_allocations(&self) -> Result<Vec<String>> {
        // CNI's host-local plugin keeps each lease in a file that is named after the address.
        let folders = [
            self.host.path_inside("/var/lib/cni"),
            self.host.path(daemon::CNI_LEASES),
            self.host.path("containerd/sandbox-driver"),
        ];
        let names = folders.iter().flat_map(|folder| files(folder));
        let leased = names.filter_map(|(path, _)| path.file_name()?.to_str()?.parse().ok());
        let addresses = leased.chain(self.client.addresses().await?);
        let mut held: Vec<_> =
            addresses.map(|address: IpAddr| format!("the address {address}")).collect();

        let rules = self.on_its_network("iptables-save -t nat").await?;
        held.extend(rules.lines().filter(|rule| rule.contains("-j DNAT")).map(String::from));
        Ok(held)
    }

    pub(crate) fn bytes_on_disk(&self) -> u64 {
        let roots = ["containerd", "docker", "podman"].map(|root| self.host.path(root));
        roots.iter().flat_map(|root| files(root)).map(|(_, file)| file.blocks() * 512).sum()
    }
}
