//! What must go on beside a containerd task while no driver runs: keeping its log, and holding its
//! place on a network. The shim and the OCI runtime start it.
//!
//! It uses the standard library alone, so that the build script can compile it.

#[cfg(target_os = "linux")]
mod log;
#[cfg(target_os = "linux")]
mod network;
#[cfg(target_os = "linux")]
mod segments;
#[cfg(target_os = "linux")]
mod sys;

use std::io;
use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let done = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        #[cfg(target_os = "linux")]
        ["log", size_and_folder] => log::keep(size_and_folder),
        #[cfg(target_os = "linux")]
        [verb, folder] => network::run(verb, folder.as_ref()),
        _ => Err(io::Error::other("only sandbox-driver's containerd backend runs this program")),
    };
    done.map_or_else(
        |error: io::Error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
