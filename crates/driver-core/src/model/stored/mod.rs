//! A spec as it is stored, in a record and in labels.
//!
//! The input types refuse an unknown key, and their rules may tighten. What is stored must open in
//! every release, so it has types of its own, which check nothing and pass over what they do not
//! know. A new key of the spec needs a line in `spec.rs`, which a test checks.

mod form;
mod probe;
mod spec;
#[cfg(test)]
mod tests;

pub(crate) use form::{Stored, is_default};
pub(crate) use probe::Probe as StoredProbe;
pub(crate) use spec::{StoredSpec, endpoints};
