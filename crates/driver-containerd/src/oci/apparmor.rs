//! The default AppArmor profile.

use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use sandbox_driver_api::{Error, ErrorKind, Result};
use tokio::io::AsyncWriteExt;

use crate::programs::USUAL_PATH;

pub(crate) const DEFAULT: &str = "sandbox-driver-default";
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

pub(super) fn is_enabled() -> bool {
    std::fs::read("/sys/module/apparmor/parameters/enabled")
        .is_ok_and(|flag| flag.starts_with(b"Y"))
}

fn parser() -> Option<PathBuf> {
    std::env::split_paths(USUAL_PATH)
        .map(|folder| folder.join("apparmor_parser"))
        .find(|path| path.is_file())
}

/// The default profile's name, if this process can load it. Inside a container it mostly cannot.
pub(super) fn default() -> Option<&'static str> {
    (is_enabled() && parser().is_some() && std::fs::File::open(LOADED).is_ok()).then_some(DEFAULT)
}

/// Loads the default profile unless the kernel has it. A reboot takes it away.
pub(crate) async fn load_default() -> Result<()> {
    let load = async {
        let loaded = tokio::fs::read_to_string(LOADED).await?;
        if loaded.lines().any(|line| line.split(' ').next() == Some(DEFAULT)) {
            return Ok(());
        }
        let mut command = tokio::process::Command::new(parser().ok_or(io::ErrorKind::NotFound)?);
        command.args(["--replace", "--skip-cache"]).stdin(Stdio::piped()).stdout(Stdio::null());
        let mut child = command.stderr(Stdio::piped()).spawn()?;
        if let Some(mut input) = child.stdin.take() {
            input.write_all(include_bytes!("apparmor.profile")).await?;
        }
        let output = child.wait_with_output().await?;
        let said = String::from_utf8_lossy(&output.stderr);
        if output.status.success() { Ok(()) } else { Err(io::Error::other(said.trim().to_owned())) }
    };
    load.await.map_err(|error| {
        Error::new(
            ErrorKind::StartFailed,
            format!("apparmor_parser cannot load {DEFAULT}: {error}"),
        )
    })
}
