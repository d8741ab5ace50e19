//! The commands that test drivers.

mod args;
mod conformance;
mod runtime;
mod soak;
mod testbed;

pub(crate) use args::{Conformance, Soak, Testbed};
pub(crate) use conformance::conformance;
pub(crate) use soak::soak;
pub(crate) use testbed::testbed;
