//! How a command ended: as this process's exit status, and in the file of `--result`.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use sandbox_driver::{Error, ErrorKind, ExecResult, Reason, Subject};
use serde_json::json;

use crate::output::{Failure, Output, Result};

/// A shell's codes for a command that cannot run, and for one that is not there.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

pub(crate) struct Outcome {
    file: Option<File>,
    /// What is known of the command's end.
    pub result: Option<ExecResult>,
    /// When its time runs out, which counts even if the guest never says so.
    pub deadline: Option<Instant>,
}

impl Outcome {
    /// Makes the file now, so that a bad path runs nothing and no earlier result is left in it.
    pub(crate) fn new(file: Option<&Path>) -> Result<Self> {
        let create = |path: &Path| {
            let failed =
                |error| Error::invalid(format!("cannot write {}: {error}", path.display()));
            File::create(path).map_err(failed)
        };
        Ok(Self { file: file.map(create).transpose()?, result: None, deadline: None })
    }

    /// Writes the file, and gives the exit status for a command's code or for its failure.
    pub(crate) fn finish(self, code: Result<Option<i32>>, output: Output) -> Result<ExitCode> {
        let unknown = || Error::runtime("the runtime does not know the command's exit code").into();
        let code =
            code.and_then(|code| code.and_then(|c| u8::try_from(c).ok()).ok_or_else(unknown));
        let error = code.as_ref().err().map(|failure| match failure {
            Failure::Driver(error) => error.clone(),
            Failure::Io(error) => Error::runtime(error.to_string()),
        });
        let mut result = self.result.unwrap_or_default();
        let not_started = error.as_ref().filter(|error| error.kind() == ErrorKind::StartFailed);
        result.code = result.code.or(not_started.map(|error| code_for_failed_start(error).into()));
        let is_late = self.deadline.is_some_and(|deadline| deadline <= Instant::now());
        result.timed_out |=
            is_late && error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Timeout);
        if let Some(mut file) = self.file {
            let mut json = json!(result);
            json["error"] = json!(error);
            let failed = |error| io::Error::other(format!("cannot write the result: {error}"));
            file.write_all(format!("{json}\n").as_bytes()).map_err(failed)?;
        }
        match not_started {
            Some(error) => Ok(report_failed_start(error, output)),
            None => code.map(ExitCode::from),
        }
    }
}

pub(crate) fn report_failed_start(error: &Error, output: Output) -> ExitCode {
    output.report(error);
    code_for_failed_start(error).into()
}

fn code_for_failed_start(error: &Error) -> u8 {
    let missing = match error.subject() {
        Some(subject) => subject == Subject::Program && error.reason() == Some(Reason::NotFound),
        // No runtime has a type for a missing program, so its words decide.
        None => {
            let said = error.message().to_lowercase();
            said.contains("executable file") && said.contains("not found")
                || said.contains("no such file") && !said.contains("chdir")
        }
    };
    if missing { NOT_FOUND } else { CANNOT_RUN }
}
