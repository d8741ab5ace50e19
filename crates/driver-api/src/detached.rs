//! Commands that go on apart from the driver that started them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::written::Time;
use crate::{ExecResult, Timestamp};

/// A detached command, as the sandbox describes it. The workload can make any of it up.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct DetachedCommand {
    /// Names it within its container.
    pub id: String,
    /// Its pid in the container.
    pub pid: u32,
    /// The user that it runs as.
    pub uid: u32,
    /// The first 4 KiB of its command line.
    pub command: Vec<String>,
    /// When it started.
    #[schemars(with = "Time")]
    pub started_at: Timestamp,
    /// How many bytes at the start of its output are no longer kept.
    pub dropped_bytes: u64,
    /// How it ended. `None` while it runs.
    pub result: Option<ExecResult>,
}

impl DetachedCommand {
    /// A command of root's that runs.
    pub fn new(
        id: impl Into<String>,
        pid: u32,
        command: Vec<String>,
        started_at: Timestamp,
    ) -> Self {
        Self { id: id.into(), pid, uid: 0, command, started_at, dropped_bytes: 0, result: None }
    }
}

/// It shows the program and not its arguments, which may be secrets.
impl std::fmt::Debug for DetachedCommand {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DetachedCommand")
            .field("id", &self.id)
            .field("pid", &self.pid)
            .field("program", &self.command.first())
            .field("result", &self.result)
            .finish_non_exhaustive()
    }
}
