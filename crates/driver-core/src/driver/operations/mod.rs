//! Operations: the calls that change a sandbox.
//!
//! `calls.rs` has each one's way in. Its steps are methods of [`Op`](lease::Op), which holds the
//! sandbox's lease, and `resources/` does the work on single containers, volumes and files.

mod admit;
mod adopt;
mod build;
mod calls;
mod create;
mod expiry;
mod gc;
mod halt;
mod image_volumes;
mod kill;
mod launch;
mod lease;
mod lifecycle;
mod parts;
mod ports;
mod preflight;
mod remove;
mod replace;
mod resources;
mod run;
mod snapshot;
mod staging;

pub(super) use calls::Operations;
pub(super) use parts::Parts;
pub(super) use resources::Volumes;
