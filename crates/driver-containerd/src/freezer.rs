//! Freezing a task through the helper. containerd's own pause would outlast a caller who is killed.

use std::path::PathBuf;
use std::process::Stdio;

use containerd_client::types::v1::Status;
use sandbox_driver_api::{ContainerId, Error, Result};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::data::file_error;
use crate::{ContainerdBackend, oci};

/// The task is frozen until this is dropped, which ends the helper's input.
pub(crate) struct Frozen(Option<Child>);

impl Frozen {
    /// Returns once the task runs again.
    pub(crate) async fn thaw(self) {
        if let Some(mut helper) = self.0
            && let Err(error) = helper.wait().await
        {
            tracing::warn!(%error, "the helper that thaws the task was lost");
        }
    }
}

impl ContainerdBackend {
    /// Freezes the container's task, if it has one that runs.
    pub(crate) async fn freeze(&self, id: &ContainerId) -> Result<Frozen> {
        let runs = async || {
            Ok::<_, Error>(self.task(id).await?.filter(|task| task.status() == Status::Running))
        };
        let Some(task) = runs().await? else { return Ok(Frozen(None)) };
        let program = self.data().await?.helper().await?;
        let mut command = Command::new(&program);
        command.arg("freeze").arg(self.freezer_of(id, task.pid).await).process_group(0);
        let helper =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut helper = helper.map_err(|error| file_error(&program, &error))?;
        if let Some(output) = &mut helper.stdout
            && output.read_u8().await.is_ok()
        {
            return Ok(Frozen(Some(helper)));
        }
        let words =
            helper.wait_with_output().await.map_err(|error| file_error(&program, &error))?.stderr;
        match runs().await? {
            Some(_) => Err(Error::runtime(format!(
                "cannot freeze it: {}",
                String::from_utf8_lossy(&words).trim()
            ))),
            None => Ok(Frozen(None)),
        }
    }

    /// The folder of the cgroup that freezes a task. The daemon may be in a cgroup namespace, so
    /// the path that it was given is only for a task that is out of sight.
    async fn freezer_of(&self, id: &ContainerId, pid: u32) -> PathBuf {
        let v1 = PathBuf::from("/sys/fs/cgroup/freezer");
        let (top, controller) =
            if v1.exists() { (v1, "freezer") } else { ("/sys/fs/cgroup".into(), "") };
        let given = oci::cgroup(&self.options.namespace, id.as_str());
        let cgroups =
            tokio::fs::read_to_string(format!("/proc/{pid}/cgroup")).await.unwrap_or_default();
        let seen =
            cgroups.lines().find_map(|line| match line.splitn(3, ':').collect::<Vec<_>>()[..] {
                [_, own, path] if own == controller && path.ends_with(&given) => Some(path),
                _ => None,
            });
        top.join(seen.unwrap_or(&given).trim_start_matches('/'))
    }
}
