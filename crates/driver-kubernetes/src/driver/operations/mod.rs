//! The calls that change a sandbox.
//!
//! Each stores its intent first, and then works from the record alone. So any driver can finish an
//! operation from wherever it was cut short. The lease only makes callers take turns: what keeps two
//! Pods from running at once is the compare-and-swap on the record, and each Pod's scheduling gate.

mod calls;
mod expiry;
mod gc;
mod halt;
mod kill;
mod launch;
mod lease;
mod parts;
mod remove;
mod replace;
mod resources;
mod steps;

pub(super) use calls::Operations;
pub(super) use parts::Parts;
pub(super) use resources::inspect_volume;
