//! The commands that test drivers.

mod args;
mod conformance;
mod runtime;
mod soak;

pub(crate) use args::{Conformance, Soak};
pub(crate) use conformance::conformance;
pub(crate) use soak::soak;
