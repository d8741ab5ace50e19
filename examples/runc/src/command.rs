//! Running a program, and turning its failure into an error of the driver.

use std::io;

use sandbox_driver_api::{Error, Result};

pub(crate) fn failed(error: io::Error) -> Error {
    Error::runtime(error.to_string())
}

/// Runs a program that must succeed, and returns its output.
pub(crate) async fn output_of(command: &mut tokio::process::Command) -> Result<String> {
    let output = command.output().await.map_err(failed)?;
    match output.status.success() {
        true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        false => Err(Error::runtime(String::from_utf8_lossy(&output.stderr).trim())),
    }
}
