//! Finding the init and the OCI runtime on the host.

use std::path::{Path, PathBuf};

use containerd_client::services::v1::Container;
use containerd_client::services::v1::container::Runtime;
use prost::Message;
use sandbox_driver_api::{Error, Result};
use sandbox_driver_core::backend::not_on_this_host;

pub(crate) const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const RUNC_SHIM: &str = "io.containerd.runc.v2";
const INITS: [&str; 5] = [
    "/usr/bin/catatonit",
    "/usr/libexec/podman/catatonit",
    "/usr/bin/tini-static",
    "/usr/libexec/docker/docker-init",
    "/usr/bin/docker-init",
];

/// The one option of the runc shim that is used.
#[derive(Clone, Message)]
struct RuncOptions {
    #[prost(string, tag = "6")]
    binary_name: String,
}

pub(crate) fn init(chosen: Option<&Path>) -> Result<PathBuf> {
    let installed = || INITS.iter().map(Path::new).find(|path| path.exists());
    let missing =
        || Error::unsupported("the field `init` without catatonit or tini-static installed");
    chosen.or_else(installed).map(Into::into).ok_or_else(missing)
}

/// A name like `io.containerd.kata.v2` is a shim's. Any other is a program that acts like runc.
pub(crate) fn runtime(name: Option<&str>) -> Result<Runtime> {
    let shim = |name: &str, options| Ok(Runtime { name: name.to_owned(), options });
    let Some(name) = name else { return shim(RUNC_SHIM, None) };
    if let [version, kind, _, ..] = name.rsplit('.').collect::<Vec<_>>()[..]
        && !name.contains('/')
    {
        return find(&format!("containerd-shim-{kind}-{version}")).and_then(|_| shim(name, None));
    }
    let value = RuncOptions { binary_name: find(name)?.display().to_string() }.encode_to_vec();
    shim(RUNC_SHIM, Some(prost_types::Any { type_url: "containerd.runc.v1.Options".into(), value }))
}

/// Whether the container runs on the daemon's own runc.
pub(crate) fn is_plain_runc(container: &Container) -> bool {
    container
        .runtime
        .as_ref()
        .is_some_and(|runtime| runtime.name == RUNC_SHIM && runtime.options.is_none())
}

fn find(program: &str) -> Result<PathBuf> {
    let own = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&own).chain(std::env::split_paths(USUAL_PATH));
    let found = folders
        .map(|folder| folder.join(program))
        .find(|path| path.is_absolute() && path.is_file());
    found.ok_or_else(|| not_on_this_host("runtime").context(format!("{program} is not installed")))
}
