//! `sandboxctl`: sandboxes on Docker, Podman or containerd from the command line.

mod args;
mod commands;
mod conformance;
mod explain;
mod output;
mod spec;
mod tables;

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::Parser;
use output::{Failure, Output};
use tracing_subscriber::EnvFilter;

fn main() -> ExitCode {
    sandbox_driver_testbed::run_helper_if_asked();
    let cli = match args::Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) if error.use_stderr() && std::env::args_os().any(|word| word == "--json") => {
            return Output { json: true }
                .fail(&sandbox_driver::Error::invalid(error.to_string().trim()).into());
        }
        Err(error) => error.exit(),
    };
    let filter = EnvFilter::try_from_env("SANDBOX_LOG")
        .unwrap_or_else(|_| EnvFilter::new(cli.default_log()));
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(colour)
        .init();

    let output = Output { json: cli.json };
    let run = || {
        tokio::runtime::Runtime::new().map_err(Failure::from)?.block_on(commands::run(cli, output))
    };
    run().unwrap_or_else(|failure| output.fail(&failure))
}
