//! What a harness sets up around a runtime that runs real containers.

use std::net::IpAddr;
use std::path::PathBuf;

use sandbox_driver_api::Credentials;

/// The runtime's host. A scenario that needs something which is `None` here is not applicable.
///
/// Scenarios listen on the host's network, at ports from 20000 to 20099, so it must be private.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Host {
    /// An empty folder that has the same path for the suite, the driver and the runtime.
    pub folder: PathBuf,
    /// A bridged network other than the default one, with another subnet.
    pub network: Option<String>,
    /// Another OCI runtime, which puts [`Host::RUNTIME_MARK`] in each container's environment.
    pub oci_runtime: Option<String>,
    /// A character device that is harmless to open, and that containers may not open by default.
    pub device: Option<PathBuf>,
    /// What a spec names gVisor, if the runtime has it.
    pub gvisor: Option<String>,
    /// Whether the kernel enforces AppArmor.
    pub apparmor: bool,
}

impl Host {
    /// The variable by which a container can tell that [`oci_runtime`](Self::oci_runtime) made it.
    pub const RUNTIME_MARK: &'static str = "OCI_RUNTIME=marked";

    /// A host that offers only a folder.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            network: None,
            oci_runtime: None,
            device: None,
            gvisor: None,
            apparmor: false,
        }
    }
}

/// Hosts beyond the runtime's own, which the harness has made and which have no route out.
///
/// Each address serves [`TEXT`](Self::TEXT) over HTTP on both [`PORTS`](Self::PORTS). The name server
/// that containers get by default has a private address, and gives the first public one for any name.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Outside {
    /// Addresses that stand for the internet, an IPv4 one first.
    pub public: Vec<IpAddr>,
    /// Addresses in private ranges, an IPv4 one first. None may be link-local.
    pub private: Vec<IpAddr>,
    /// The addresses by which the runtime's host reaches them, which are not in a private range.
    pub host: Vec<IpAddr>,
    /// A bridged network with IPv4 and IPv6, neither in a private range.
    pub dual_stack_network: Option<String>,
}

impl Outside {
    /// What each address serves.
    pub const TEXT: &'static str = "outside";
    /// The ports that it does so on.
    pub const PORTS: [u16; 2] = [20_050, 20_051];
}

/// Who may pull from a registry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Anybody.
    Open,
    /// Whoever has the password.
    Password,
}

/// An image that is in a registry, and that the runtime does not have yet.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PushedImage {
    /// Its name, with the registry and a tag.
    pub name: String,
    /// Its name with a digest in place of the tag.
    pub by_digest: String,
    /// The digest of its config.
    pub id: String,
    /// What its file [`PushedImage::STAMP`] holds, which no other image has there.
    pub stamp: String,
    /// The login that its registry asks for.
    pub credentials: Option<Credentials>,
}

impl PushedImage {
    /// The file by which a container can tell which image it was made from.
    pub const STAMP: &'static str = "/stamp";
}

/// A loaded image like those that people run, with all that the harness's usual image has.
///
/// - `/bin` and `/lib` are links into `/usr`, `/var/run` is one to `/run`, and `/bin/sh` is a hard link
///   to `/usr/bin/busybox`.
/// - A later layer removes all that is in `/opt`, and all in `/var/cache` but for a file `fresh`.
/// - It runs as `app` (1000:100), who is also in group 29. Root is also in group 10.
/// - Its stop signal is SIGUSR1.
/// - It declares [`VOLUME`](Self::VOLUME), where `app` may write. That has ten entries of every
///   kind, among them a file `table`, a folder `sys`, and a `busybox` with the capability
///   `NET_BIND_SERVICE`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RealisticImage {
    /// Its name.
    pub name: String,
}

impl RealisticImage {
    /// Its volume.
    pub const VOLUME: &'static str = "/var/lib/app";
    /// A folder that is no volume, and has just the same in it.
    pub const VOLUME_TWIN: &'static str = "/usr/share/app";

    /// The image of this name.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into() }
    }
}
