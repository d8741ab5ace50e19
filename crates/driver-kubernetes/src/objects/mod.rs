//! The objects that make up a sandbox, from its spec and its record. Nothing here does I/O.

mod admit;
mod guest;
mod mounts;
mod names;
mod pod;
mod policy;
mod record;
mod secret;
mod security;
#[cfg(test)]
mod tests;

pub(crate) use admit::{admit, check_labels};
pub(crate) use guest::{GUEST_PROGRAM, GuestParts};
pub(crate) use mounts::{claim, is_own_claim};
pub(crate) use names::{Part, claim_name, log_name, pod_name, record_name};
pub(crate) use pod::{grace_seconds, pod};
pub(crate) use policy::policy;
pub(crate) use record::Stored;
pub(crate) use secret::{log_secret, read_log, read_spec, spec_secret};
