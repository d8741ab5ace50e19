//! The bodies of requests and replies.

use sandbox_driver_api::{
    Backoff, Credentials, Error, ExecOutput, ExecRequest, Result, SandboxId, Signal,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bytes;

/// The body of every reply that is an error.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ErrorBody {
    /// What went wrong.
    pub error: Error,
}

/// Says that the server lives, and nothing of its runtime.
#[derive(Debug, Serialize, JsonSchema)]
pub struct Health {
    /// Always `ok`.
    pub status: &'static str,
}

/// A command to run to its end.
#[derive(JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct ExecCall {
    /// The command.
    #[schemars(flatten)]
    pub request: ExecRequest,
    /// What it reads.
    #[schemars(flatten)]
    pub input: ExecInput,
}

/// The part of an [`ExecCall`] that is its input.
#[derive(Deserialize, JsonSchema)]
pub struct ExecInput {
    /// Its whole input, as text.
    pub input: Option<String>,
    /// The same for any bytes.
    pub input_base64: Option<String>,
}

impl ExecInput {
    /// Its keys.
    pub const KEYS: [&str; 2] = ["input", "input_base64"];

    /// The bytes, if it gives any.
    pub fn into_bytes(self) -> Result<Option<Vec<u8>>> {
        match (self.input, self.input_base64) {
            (Some(_), Some(_)) => Err(Error::invalid("give input or input_base64, and not both")),
            (None, None) => Ok(None),
            (text, exact) => bytes::decode(text.unwrap_or_default(), exact)
                .map(Some)
                .map_err(|error| error.context("input_base64")),
        }
    }
}

/// What a command wrote, and how it ended.
#[derive(Debug, Serialize, JsonSchema)]
pub struct ExecReply {
    /// The exit code, which after a signal is 128 more than its number. Null if it is not known.
    pub code: Option<i32>,
    /// The signal that ended it. Without the guest that is never known.
    pub signal: Option<Signal>,
    /// Whether it was killed for taking too long.
    pub timed_out: bool,
    /// Its standard output, with U+FFFD for what is not UTF-8.
    pub stdout: String,
    /// Its standard error, likewise.
    pub stderr: String,
    /// The exact bytes of a standard output that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stdout_base64: Option<String>,
    /// The exact bytes of a standard error that is not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stderr_base64: Option<String>,
    /// Whether either stream went past 16 MiB and was cut there.
    pub truncated: bool,
}

impl From<ExecOutput> for ExecReply {
    fn from(output: ExecOutput) -> Self {
        let ExecOutput { code, signal, timed_out, truncated, .. } = output;
        let (stdout, stdout_base64) = bytes::encode(&output.stdout);
        let (stderr, stderr_base64) = bytes::encode(&output.stderr);
        Self { code, signal, timed_out, stdout, stderr, stdout_base64, stderr_base64, truncated }
    }
}

/// An image to make of a container's root file system.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SnapshotRequest {
    /// The new image's name.
    pub image: String,
    /// The container. The default is the first workload.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub if_id: Option<SandboxId>,
}

/// A supervisor's backoff to store.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BackoffRequest {
    /// The revision that the status must still have.
    pub revision: u64,
    /// The backoff.
    pub backoff: Backoff,
    /// Act only on the sandbox with this id. Another of the same name gives `Conflict`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub if_id: Option<SandboxId>,
}

/// What is left of a sandbox's time.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Expiry {
    /// Null if it has no deadline, or has just expired.
    pub seconds_left: Option<f64>,
}

/// An image to pull.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    /// Its name.
    pub image: String,
    /// The login. The default is the server's for that registry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials: Option<Credentials>,
}
