//! A spec as it is stored, in a record and in labels.
//!
//! The input types refuse an unknown key, and their rules may tighten. What is stored must open in
//! every release, so it has types of its own, which check nothing and pass over what they do not
//! know. A new key of the spec needs a line in `spec.rs`, as `every_key_of_the_spec_is_stored` checks.

mod form;
mod probe;
mod spec;
#[cfg(test)]
mod tests;

pub(crate) use form::Stored;
pub(crate) use probe::Probe as StoredProbe;
pub(crate) use spec::{StoredSpec, endpoints};
