//! Printing results and failures, for people or as JSON.

use std::io::{self, Write};
use std::process::ExitCode;

use sandbox_driver::{Error, ErrorKind};
use serde::Serialize;

/// Why a command did not succeed.
#[derive(Debug)]
pub(crate) enum Failure {
    Driver(Error),
    Io(io::Error),
}

pub(crate) type Result<T, E = Failure> = std::result::Result<T, E>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Driver(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a value as one line of JSON, or else as `text` renders it.
    pub(crate) fn print<T: Serialize + ?Sized>(
        self,
        value: &T,
        text: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        let line = if self.json {
            serde_json::to_string(value).map_err(io::Error::from)?
        } else {
            harmless(&text(value))
        };
        let mut stdout = io::stdout().lock();
        if !line.is_empty() {
            writeln!(stdout, "{line}")?;
        }
        Ok(stdout.flush()?)
    }

    /// Gives people a hint. With `--json`, standard error carries only the error object.
    pub(crate) fn hint(self, hint: &str) {
        if !self.json {
            note(&format!("sandboxctl: {hint}"));
        }
    }

    /// Reports a failure, and returns the exit status that stands for it.
    pub(crate) fn fail(self, failure: &Failure) -> ExitCode {
        let error = match failure {
            // The reader has all that it wants.
            Failure::Io(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return ExitCode::SUCCESS;
            }
            Failure::Io(error) => &Error::runtime(error.to_string()),
            Failure::Driver(error) => error,
        };
        self.report(error);
        // A right that is lacking inside the sandbox is no trouble with the runtime.
        let is_inside = error.kind() == ErrorKind::PermissionDenied && error.subject().is_some();
        ExitCode::from(if is_inside { 1 } else { exit_status(error.kind()) })
    }

    /// Prints an error on standard error.
    pub(crate) fn report(self, error: &Error) {
        match self.json {
            true => note(&serde_json::json!({"error": error}).to_string()),
            false => note(&format!("sandboxctl: {error}")),
        }
    }
}

/// The exit status that stands for a kind of error.
pub(crate) fn exit_status(kind: ErrorKind) -> u8 {
    match kind {
        ErrorKind::InvalidInput | ErrorKind::Unsupported => 2,
        ErrorKind::NotFound => 3,
        ErrorKind::Unreachable | ErrorKind::PermissionDenied => 4,
        _ => 1,
    }
}

/// Prints a line on standard error. If that is closed, there is nowhere to say so.
pub(crate) fn note(line: &str) {
    let _ = writeln!(io::stderr(), "{}", harmless(line));
}

/// Spells out control characters, so that text from a caller or a runtime cannot drive a terminal.
fn harmless(text: &str) -> String {
    let spell = |c: char| {
        if c.is_control() && c != '\n' { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() }
    };
    text.chars().map(spell).collect()
}
