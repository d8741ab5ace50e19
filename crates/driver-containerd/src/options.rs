//! Where containerd is, and how to use it.

use std::path::PathBuf;

/// Where containerd is, and how to use it. Start from [`new`](Self::new) and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContainerdOptions {
    /// The daemon's socket.
    pub socket: PathBuf,
    /// The containerd namespace. The default is `default`, as for `ctr`.
    pub namespace: String,
    /// The snapshotter. The default is `overlayfs`.
    pub snapshotter: String,
    /// The folder for logs and volumes. The default is `sandbox-driver` in containerd's root.
    pub data_dir: Option<PathBuf>,
    /// A static init for containers that ask for one. The default is the first of catatonit,
    /// tini-static and docker-init that is installed.
    pub init: Option<PathBuf>,
    /// The folder of the CNI configurations of named networks. The default is `/etc/cni/net.d`.
    pub cni_config: PathBuf,
    /// The folder of the CNI plugins. The default is `/opt/cni/bin`, then where packages put them.
    pub cni_bin: Option<PathBuf>,
    /// The addresses of the default bridge. The default is `10.89.128.0/20`.
    pub subnet: String,
    /// The folders with each registry's `hosts.toml` or certificates. The default is
    /// `/etc/containerd/certs.d`, then `/etc/docker/certs.d`.
    pub hosts_dirs: Vec<PathBuf>,
}

impl ContainerdOptions {
    /// The default options, with this socket.
    pub fn new(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
            namespace: "default".to_owned(),
            snapshotter: "overlayfs".to_owned(),
            data_dir: None,
            init: None,
            cni_config: "/etc/cni/net.d".into(),
            cni_bin: None,
            subnet: "10.89.128.0/20".to_owned(),
            hosts_dirs: vec!["/etc/containerd/certs.d".into(), "/etc/docker/certs.d".into()],
        }
    }
}
