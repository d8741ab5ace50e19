//! Egress rules, in the nftables of the network namespace that has the runtime's bridges.
//!
//! A runtime makes a container's own namespace anew at each start, and Docker lets nobody in before
//! the command runs. Rules outside it hold from before the first start and through every restart.
//! They know a sandbox by its MAC address, which only `CAP_NET_ADMIN` or `CAP_NET_RAW` could forge.
//!
//! A reboot takes the rules and leaves the container. So the container mounts a marker from `/run`
//! that is written after its rules, and no runtime starts it until a driver has loaded them again.

mod host;
#[cfg(target_os = "linux")]
mod neighbours;
mod ruleset;

pub(crate) use host::DaemonHost;
pub(crate) use ruleset::{Mac, Policy};
