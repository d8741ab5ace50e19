//! What must go on beside a task while no driver runs. On containerd that is keeping its log and its
//! place on a network, and the shim and the OCI runtime start it. It also thaws a task after a
//! snapshot. On Podman it is rotating its log.
//!
//! It uses the standard library alone, so that the build script can compile it.

#[cfg(target_os = "linux")]
mod conmon;
#[cfg(target_os = "linux")]
mod freeze;
#[cfg(target_os = "linux")]
mod log;
#[cfg(target_os = "linux")]
mod network;
#[cfg(target_os = "linux")]
#[allow(dead_code, unreachable_pub, reason = "the library shares it")]
mod segments;
#[cfg(target_os = "linux")]
mod sys;
#[cfg(target_os = "linux")]
mod task;

use std::io;
use std::process::ExitCode;

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let done = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        #[cfg(target_os = "linux")]
        ["log", size_and_folder] => log::keep(size_and_folder),
        #[cfg(target_os = "linux")]
        ["detach", conmon, size, folder] => conmon::detach(conmon, size, folder),
        #[cfg(target_os = "linux")]
        ["rotate", size, folder] => conmon::rotate(size, folder.as_ref()),
        #[cfg(target_os = "linux")]
        ["freeze", cgroup] => freeze::hold(cgroup.as_ref()),
        #[cfg(target_os = "linux")]
        [verb, folder] => network::run(verb, folder.as_ref()),
        _ => Err(io::Error::other("only sandbox-driver runs this program")),
    };
    done.map_or_else(
        |error: io::Error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
