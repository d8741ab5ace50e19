//! Running a command inside a sandbox.

use std::time::Duration;

use bytes::Bytes;

/// A command to run inside a live container.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExecRequest {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// The container to run it in. The default is the first workload.
    pub container: Option<String>,
    /// How long it may take. The default is no limit.
    pub timeout: Option<Duration>,
}

impl ExecRequest {
    /// A request to run `command` in the first workload.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        Self { command, container: None, timeout: None }
    }

    /// Sets [`container`](field@Self::container).
    #[must_use]
    pub fn container(mut self, container: impl Into<String>) -> Self {
        self.container = Some(container.into());
        self
    }

    /// Sets [`timeout`](field@Self::timeout).
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }
}

/// What a command wrote, and how it ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExecOutput {
    /// The exit code. `None` if the runtime does not know it.
    pub code: Option<i32>,
    /// Standard output, up to [`limits::EXEC_OUTPUT_BYTES`](crate::limits::EXEC_OUTPUT_BYTES).
    pub stdout: Bytes,
    /// Standard error, up to the same limit.
    pub stderr: Bytes,
    /// Whether either stream went past the limit and was cut there.
    pub truncated: bool,
}

impl ExecOutput {
    /// Whether the command is known to have exited 0.
    pub fn success(&self) -> bool {
        self.code == Some(0)
    }
}
