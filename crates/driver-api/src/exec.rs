//! Running a command inside a sandbox.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;

use crate::spec::{process, words};
use crate::written::{is_default, span};
use crate::{
    Env, Error, ErrorKind, OutputStream, Result, SandboxId, Signal, StreamKind, Writer, limits,
};

/// A command to run inside a live container.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ExecRequest {
    /// The program and its arguments. No shell reads them.
    pub command: Vec<String>,
    /// The container to run it in. The default is the first workload.
    #[serde(default, skip_serializing_if = "is_default")]
    pub container: Option<String>,
    /// When the command and its children are killed. The default is never.
    #[serde(default, skip_serializing_if = "is_default", with = "span")]
    #[schemars(with = "Option<String>")]
    pub timeout: Option<Duration>,
    /// Whether it gets an input to write to. Without one, its input is empty.
    #[serde(default, skip_serializing_if = "is_default")]
    pub stdin: bool,
    /// Gives it a terminal of this size. Its two output streams are then one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub tty: Option<TerminalSize>,
    /// `USER[:GROUP]`, by name or number. The default is the container's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub user: Option<String>,
    /// Added to the container's environment.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: Env,
    /// An absolute working directory. The default is the container's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub workdir: Option<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub if_id: Option<SandboxId>,
}

impl ExecRequest {
    /// A request to run `command` in the first workload.
    pub fn new(command: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            container: None,
            timeout: None,
            stdin: false,
            tty: None,
            user: None,
            env: Env::default(),
            workdir: None,
            if_id: None,
        }
    }

    /// Adds an environment variable.
    #[must_use]
    pub fn env(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.insert(key.into(), value.into());
        self
    }

    setter!(container: Option<impl Into<String>>);
    setter!(timeout: Option<Duration>);
    setter!(stdin: bool);
    setter!(tty: Option<TerminalSize>);
    setter!(user: Option<impl Into<String>>);
    setter!(workdir: Option<impl Into<String>>);
    setter!(if_id: Option<SandboxId>);

    /// Checks the request without a runtime. The error names the field.
    pub fn validate(&self) -> Result<()> {
        words("the command", &self.command)?;
        let sane = self.timeout.is_none_or(|timeout| timeout <= limits::LONGEST_WAIT);
        require!(sane, "the timeout is longer than 7 days");
        process(&self.env, self.user.as_deref(), self.workdir.as_deref())
    }
}

/// It shows the program and not its arguments, which may be secrets.
impl fmt::Debug for ExecRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExecRequest")
            .field("program", &self.command.first())
            .finish_non_exhaustive()
    }
}

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TerminalSize {
    /// Its width.
    pub columns: u16,
    /// Its height.
    pub rows: u16,
}

impl TerminalSize {
    /// A width and a height.
    pub const fn new(columns: u16, rows: u16) -> Self {
        Self { columns, rows }
    }
}

/// 80 by 24.
impl Default for TerminalSize {
    fn default() -> Self {
        Self::new(80, 24)
    }
}

/// A command that is running. Its parts can go to different tasks. Dropping them does not end it.
///
/// Little is buffered, so a command whose output nobody reads is blocked.
#[non_exhaustive]
pub struct Exec {
    /// Its input, if the request asked for one. Shut it down to end the input.
    pub stdin: Option<Writer>,
    /// Its output. After a timeout, the stream ends with that error.
    pub output: OutputStream,
    /// The process itself.
    pub process: Arc<dyn ExecProcess>,
}

/// The process of an [`Exec`].
#[async_trait]
pub trait ExecProcess: Send + Sync {
    /// Waits for its end, and gives its exit code. `None` if the runtime does not know it.
    async fn wait(&self) -> Result<Option<i32>>;

    /// Changes the size of its terminal.
    async fn resize(&self, size: TerminalSize) -> Result<()>;

    /// Kills it and its children. Succeeds if it has ended.
    async fn kill(&self) -> Result<()>;

    /// Waits for its end, and says how that came. Here a timeout is a result, and no error.
    async fn result(&self) -> Result<ExecResult> {
        match self.wait().await {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                Ok(ExecResult::default().timed_out(true))
            }
            code => code.map(|code| ExecResult { code, ..ExecResult::default() }),
        }
    }

    /// Sends a signal to its process group, as a terminal does. Succeeds if it has ended.
    async fn signal(&self, signal: Signal) -> Result<()> {
        Err(Error::unsupported(format_args!("sending {signal} to a command without the guest")))
    }

    /// Sends a signal, gives it `grace` to end, and then kills what is left of it and its children.
    /// Where no signal can be sent, it kills at once.
    async fn interrupt(&self, signal: Signal, grace: Duration) -> Result<()> {
        let gently = async {
            self.signal(signal).await?;
            self.result().await
        };
        // Whatever went wrong with that, the kill tells whether the command is gone.
        let _ = tokio::time::timeout(grace, gently).await;
        self.kill().await
    }
}

/// How a command ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ExecResult {
    /// The exit code, which after a signal is 128 more than its number. `None` if it is not known.
    pub code: Option<i32>,
    /// The signal that ended it. Without the guest that is never known.
    pub signal: Option<Signal>,
    /// Whether it was killed for taking too long.
    pub timed_out: bool,
}

impl ExecResult {
    setter!(code: Option<i32>);
    setter!(signal: Option<Signal>);
    setter!(timed_out: bool);
}

impl Exec {
    /// Puts the parts of a running command together.
    pub fn new(stdin: Option<Writer>, output: OutputStream, process: Arc<dyn ExecProcess>) -> Self {
        Self { stdin, output, process }
    }

    /// Writes `input` and ends it, collects the output, and waits for the exit code.
    pub async fn communicate(self, input: &[u8]) -> Result<ExecOutput> {
        self.collect(input, false).await
    }

    /// The same, but a timeout is no error: it gives the output so far, and
    /// [`timed_out`](field@ExecOutput::timed_out).
    pub async fn capture(self, input: &[u8]) -> Result<ExecOutput> {
        self.collect(input, true).await
    }

    async fn collect(self, input: &[u8], may_time_out: bool) -> Result<ExecOutput> {
        let Self { stdin, mut output, process } = self;
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A command may end without reading all of its input.
                let _ = stdin.write_all(input).await.and(stdin.shutdown().await);
            }
            std::future::pending().await
        };
        let collect = async {
            let (mut stdout, mut stderr, mut truncated) = (BytesMut::new(), BytesMut::new(), false);
            let ended: Result<_> = async {
                while let Some(piece) = output.try_next().await? {
                    let kept =
                        if piece.stream == StreamKind::Stderr { &mut stderr } else { &mut stdout };
                    let room = limits::EXEC_OUTPUT_BYTES - kept.len();
                    truncated |= piece.bytes.len() > room;
                    kept.extend_from_slice(&piece.bytes[..piece.bytes.len().min(room)]);
                }
                process.wait().await
            }
            .await;
            let ExecResult { code, signal, timed_out } = match ended {
                Ok(code @ Some(129..)) => {
                    let signal = process.result().await.ok().and_then(|result| result.signal);
                    ExecResult { code, signal, timed_out: false }
                }
                Ok(code) => ExecResult { code, ..ExecResult::default() },
                Err(error) if may_time_out && error.kind() == ErrorKind::Timeout => {
                    process.result().await.ok().filter(|result| result.timed_out).ok_or(error)?
                }
                Err(error) => return Err(error),
            };
            let (stdout, stderr) = (stdout.freeze(), stderr.freeze());
            Ok(ExecOutput { code, signal, stdout, stderr, truncated, timed_out })
        };
        tokio::select! {
            collected = collect => collected,
            never = feed => never,
        }
    }
}

impl fmt::Debug for Exec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exec").finish_non_exhaustive()
    }
}

/// What a command wrote, and how it ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ExecOutput {
    /// The exit code. `None` if the runtime does not know it.
    pub code: Option<i32>,
    /// The signal that ended it, if the guest saw one. The code is then 128 more.
    pub signal: Option<Signal>,
    /// Standard output, up to [`limits::EXEC_OUTPUT_BYTES`].
    pub stdout: Bytes,
    /// Standard error, up to the same limit.
    pub stderr: Bytes,
    /// Whether either stream went past the limit and was cut there.
    pub truncated: bool,
    /// Whether it was killed for taking too long. Only [`Exec::capture`] gives that as a result.
    pub timed_out: bool,
}

impl ExecOutput {
    /// Whether the command is known to have exited 0.
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }
}
