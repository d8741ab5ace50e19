//! The guest: a small static program that runs inside a sandbox, and the driver's end of it.
//!
//! A driver puts [`PROGRAM`] where a container can read it, and starts it with the runtime's own exec
//! and these [`arguments`]. [`Guest::connect`] takes that command's streams, and sends any number of
//! commands, files and connections over them.
//!
//! The workload can kill, freeze or imitate the guest. So every wait for it has a limit, all that
//! it sends is bounded before it is kept, and a request that may have taken effect is never sent again.

#[path = "../program/accounts.rs"]
mod accounts;
mod channel;
mod commands;
mod connection;
mod detached;
mod errors;
mod files;
mod pool;
#[path = "../program/protocol/mod.rs"]
pub mod protocol;
mod state;
mod supervise;

pub use accounts::Account;
pub use connection::Guest;
pub use detached::user_of;
pub use errors::{is_no_guest, needs_new_guest, no_guest};
pub use pool::{Guests, Pool, Starter};
pub use supervise::{Container, Timeouts};

/// The program, for this crate's target. It is empty unless that is Linux on x86-64, ARM64 or
/// RISC-V 64, and the static C library was there to build it.
pub const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));

/// The program's arguments. `scope` is a word of up to 32 bytes that no other container on the same
/// network has. `workdir` is the container's, if the guest is not started there.
pub fn arguments(scope: &str, workdir: Option<&str>) -> Vec<String> {
    let rest = std::iter::once(scope).chain(workdir).map(String::from);
    std::iter::once(protocol::VERSION.to_string()).chain(rest).collect()
}
