//! The runtimes that a testbed can run, and the names that it uses in them.

use std::fmt;
use std::path::Path;

/// A bridged network that every testbed has, beside its runtime's default one.
pub(crate) const NETWORK: &str = "testnet";
/// One more, with IPv4 and IPv6, which is made along with the outside hosts.
pub(crate) const DUAL_STACK: &str = "dualnet";
/// Its subnets, which are for documentation and so neither private nor anybody's.
pub(crate) const DUAL_STACK_SUBNETS: [&str; 2] = ["192.0.2.128/25", "2001:db8:2::/64"];
/// The namespace that it uses on containerd.
pub(crate) const NAMESPACE: &str = "testbed";
/// The folder with containerd's named networks.
pub(crate) const CNI_CONFIG: &str = "cni";

/// A runtime that a testbed can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Runtime {
    /// dockerd, with a containerd of its own.
    Docker,
    /// The same, with live-restore.
    DockerLiveRestore,
    /// Podman's API service.
    Podman,
    /// containerd.
    Containerd,
    /// dockerd with containerd's image store. It needs Docker 25 or later.
    DockerContainerdStore,
}

impl Runtime {
    /// The three runtimes as they come.
    pub const DEFAULTS: &'static [Self] = &[Self::Docker, Self::Podman, Self::Containerd];
    /// Every runtime.
    pub const ALL: &'static [Self] = &[
        Self::Docker,
        Self::DockerLiveRestore,
        Self::DockerContainerdStore,
        Self::Podman,
        Self::Containerd,
    ];

    /// Its name in reports and on the command line.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Docker => "docker",
            Self::DockerLiveRestore => "docker-live-restore",
            Self::DockerContainerdStore => "docker-containerd-store",
            Self::Podman => "podman",
            Self::Containerd => "containerd",
        }
    }

    pub(crate) fn url(self, socket: &Path) -> String {
        match self {
            Self::Docker | Self::DockerLiveRestore | Self::DockerContainerdStore => {
                format!("docker://{}", socket.display())
            }
            Self::Podman => format!("podman://{}", socket.display()),
            Self::Containerd => {
                let cni = socket.with_file_name(CNI_CONFIG);
                format!(
                    "containerd://{}?cni-config={}&namespace={NAMESPACE}",
                    socket.display(),
                    cni.display()
                )
            }
        }
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}
