//! Resizing a command's terminal before the input that follows.
//!
//! Podman answers a resize once it has put it in a FIFO. conmon takes two turns of its loop to act
//! on that, and one to pass input on, so on a busy host the input comes first. On Podman's own
//! host the size is therefore also set directly, on the terminal that conmon holds.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::termios::{Winsize, tcsetwinsize};
use sandbox_driver_api::{ContainerId, Result, TerminalSize};
use sandbox_driver_core::backend::SpawnedProcess;

/// A command with a terminal.
pub(crate) struct OnTerminal {
    pub container: ContainerId,
    pub process: Arc<dyn SpawnedProcess>,
}

#[async_trait]
impl SpawnedProcess for OnTerminal {
    async fn wait(&self) -> Result<Option<i32>> {
        self.process.wait().await
    }

    async fn pid(&self) -> Result<Option<u32>> {
        self.process.pid().await
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        // conmon must hear of it too, or an earlier size that it has yet to read would be the last.
        self.process.resize(size).await?;
        if let Some(pid) = self.pid().await?
            && let Err(error) = set_size(&self.container, pid, size)
        {
            tracing::debug!(%error, "a resize is left to conmon");
        }
        Ok(())
    }
}

/// Needs Linux 5.6, and the right to trace conmon, which is the command's parent.
fn set_size(container: &ContainerId, command: u32, size: TerminalSize) -> io::Result<()> {
    let not_here = || io::Error::other("its conmon is not among this host's processes");
    let parent = Stat::from_file(format!("/proc/{command}/stat")).map_err(io::Error::other)?.ppid;
    let conmon = pidfd_open(Pid::from_raw(parent).ok_or_else(not_here)?, PidfdFlags::empty())?;
    let arguments = std::fs::read(format!("/proc/{parent}/cmdline"))?;
    let has = |word: &str| arguments.split(|byte| *byte == 0).any(|one| one == word.as_bytes());
    if !has("--exec-attach") || !has(container.as_str()) {
        return Err(not_here());
    }
    let master = std::fs::read_dir(format!("/proc/{parent}/fd"))?
        .flatten()
        .filter(|entry| std::fs::read_link(entry.path()).is_ok_and(|to| to.ends_with("ptmx")))
        .find_map(|entry| entry.file_name().to_str()?.parse().ok())
        .ok_or_else(|| io::Error::other("its conmon holds no terminal"))?;
    let master = pidfd_getfd(conmon, master, PidfdGetfdFlags::empty())?;
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(tcsetwinsize(master, size)?)
}
