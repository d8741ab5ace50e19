//! The guest: the program that runs commands, reads and writes files, and makes connections inside
//! a sandbox, for a driver on its standard streams.
//!
//! It is one thread, since threads count against a limit on pids. The server relays the channels
//! and never blocks. Each command gets a forked keeper, which is the subreaper of all its
//! descendants, and each file request a forked worker.
//!
//! It uses the standard library alone, so that the build script can compile it.
#![cfg_attr(not(target_os = "linux"), no_main)]
#![cfg(target_os = "linux")]

#[allow(unreachable_pub, reason = "the library shares it")]
mod accounts;
mod channel;
mod context;
mod control;
mod descendants;
mod dial;
mod files;
mod job;
mod keeper;
mod launch;
mod leaders;
mod open;
#[allow(dead_code, unreachable_pub, unused_imports, reason = "the library shares it")]
mod protocol;
mod server;
mod sys;
mod tools;
mod tree;

use std::io;
use std::process::ExitCode;

use context::Context;
use open::Forked;
use server::Server;

fn serve(scope: &str, workdir: Option<&String>) -> io::Result<()> {
    let context = Context::new(scope, workdir)?;
    // A child comes back here too. By then the server is dropped, with every descriptor that it held.
    let forked = Server::new()?.run(&context)?;
    match forked {
        None => {}
        Some(Forked::Keeper { run, stdio, control }) => {
            keeper::keep(&context, &run, stdio, control)
        }
        Some(Forked::Worker { request, input, output, control }) => {
            files::work(&context, request, input, output, control);
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let served = match &args[..] {
        [version, scope, rest @ ..] if version.parse() == Ok(protocol::VERSION) => {
            serve(scope, rest.first())
        }
        _ => tools::run(&Vec::from_iter(args.iter().map(String::as_str))).unwrap_or_else(|| {
            Err(io::Error::other(format!(
                "only sandbox-driver runs this program, with protocol {}",
                protocol::VERSION
            )))
        }),
    };
    served.map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
