//! A container's task, and the monitor that outlives the driver to record how it ends.
//!
//! The monitor holds a lock on the bundle for as long as it runs. runc writes `pid` once the task
//! has started, and the monitor writes `code` when it has ended.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use sandbox_driver_api::{ContainerId, Error, ErrorKind, Result, Timestamp};
use sandbox_driver_core::backend::{Snapshot, Task};
use tokio::process::Command;

use crate::command::{failed, output_of};
use crate::record::{RECORD, Record};

/// It gets the lock as its input. `--keep` leaves the cgroup, where the witness counts OOM kills.
const MONITOR: &str = r#"exec 9<&0 </dev/null >>output 2>&1
runc --root "$1" --log errors run --keep --pid-file pid "$2"
echo $? >code"#;
pub(crate) const STARTING_POLL: Duration = Duration::from_millis(5);

#[derive(Clone)]
pub(crate) struct Container {
    pub id: ContainerId,
    pub folder: PathBuf,
    /// The folder of runc's own state.
    pub state: PathBuf,
}

/// Turns "no such file" into `None`.
fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Container {
    pub(crate) fn command(&self) -> Command {
        let mut command = Command::new("runc");
        command.arg("--root").arg(&self.state);
        command
    }

    pub(crate) async fn runc(&self, arguments: &[&str]) -> Result<()> {
        output_of(self.command().args(arguments)).await.map(drop)
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let container = self.clone();
        let done = tokio::task::spawn_blocking(move || work(&container)).await;
        done.map_err(io::Error::other).flatten().map_err(failed)
    }

    /// The number in a file, and when it was written.
    fn number(&self, name: &str) -> io::Result<Option<(u32, Timestamp)>> {
        let Some(file) = if_found(File::open(self.folder.join(name)))? else { return Ok(None) };
        let at = file.metadata()?.modified()?.try_into().map_err(io::Error::other)?;
        Ok(io::read_to_string(file)?.trim().parse().ok().map(|number| (number, at)))
    }

    /// Whether a monitor runs. If none does, none starts until the file is dropped.
    fn is_monitored(&self) -> io::Result<(bool, File)> {
        let lock = File::open(&self.folder)?;
        match lock.try_lock_shared() {
            Err(fs::TryLockError::WouldBlock) => Ok((true, lock)),
            locked => locked.map(|()| (false, lock)).map_err(Into::into),
        }
    }

    pub(crate) async fn snapshot(&self) -> Result<Option<Snapshot>> {
        let read = |this: &Self| {
            let record: Record = serde_json::from_slice(&fs::read(this.folder.join(RECORD))?)?;
            let (monitored, _lock) = this.is_monitored()?;
            let mut snapshot = Snapshot::new(Task::NotStarted, record.labels);
            let Some((pid, started)) = this.number("pid")? else { return Ok(snapshot) };
            (snapshot.life, snapshot.started_at) =
                (Some(format!("{pid} {started}")), Some(started));
            if monitored {
                (snapshot.task, snapshot.pid) = (Task::Running, Some(pid));
            } else {
                // A monitor that was killed has left no code, and none is made up.
                let (code, at) = this.number("code")?.unzip();
                snapshot.task = Task::Exited;
                (snapshot.code, snapshot.finished_at) = (code.map(u32::cast_signed), at);
            }
            Ok(snapshot)
        };
        let mut found = self.blocking(move |this| if_found(read(this))).await?;
        // The task outlives a runc that is killed, and the code is then runc's own.
        if let Some(ended) = found.as_mut().filter(|found| found.task == Task::Exited)
            && let Some(pid) = self.live_pid().await?
        {
            (ended.task, ended.pid) = (Task::Running, Some(pid));
            (ended.code, ended.finished_at) = (None, None);
        }
        Ok(found)
    }

    async fn live_pid(&self) -> Result<Option<u32>> {
        let state =
            self.command().args(["state", self.id.as_str()]).output().await.map_err(failed)?;
        // It prints nothing for a container that it has deleted.
        let state: serde_json::Value = serde_json::from_slice(&state.stdout).unwrap_or_default();
        Ok(state["pid"].as_u64().and_then(|pid| pid.try_into().ok()).filter(|pid| *pid > 0))
    }

    /// Starts the task under a monitor, in a session of its own.
    pub(crate) async fn run(&self) -> Result<()> {
        self.runc(&["delete", "--force", self.id.as_str()]).await?;
        // In this order, no reader takes the last task for alive, or for one with no code.
        let lock = self.blocking(|this| {
            if_found(fs::remove_file(this.folder.join("pid")))?;
            let lock = File::open(&this.folder)?;
            lock.lock()?;
            fs::write(this.folder.join("code"), "")
                .and(fs::write(this.folder.join("errors"), ""))?;
            Ok(lock)
        });
        let mut monitor = Command::new("setsid");
        monitor.args(["-f", "sh", "-c", MONITOR, "monitor"]).arg(&self.state).arg(self.id.as_str());
        monitor.current_dir(&self.folder).stdin(lock.await?).stdout(Stdio::null());
        monitor.status().await.map_err(failed)?;
        drop(monitor);
        loop {
            let observe = |this: &Self| Ok((this.is_monitored()?.0, this.number("pid")?));
            match self.blocking(observe).await? {
                (_, Some(_)) => return Ok(()),
                (true, None) => tokio::time::sleep(STARTING_POLL).await,
                (false, None) => break,
            }
        }
        let why = self.blocking(|this| fs::read_to_string(this.folder.join("errors"))).await?;
        Err(Error::new(ErrorKind::StartFailed, why.trim()))
    }

    pub(crate) async fn remove(&self) -> Result<()> {
        self.runc(&["delete", "--force", self.id.as_str()]).await?;
        let removed = self.blocking(|this| {
            let Some(lock) = if_found(File::open(&this.folder))? else { return Ok(None) };
            // The monitor may still be writing.
            lock.lock_shared()?;
            if_found(fs::remove_file(this.folder.join(RECORD)))?;
            if_found(fs::remove_dir_all(&this.folder))
        });
        removed.await.map(drop)
    }
}
