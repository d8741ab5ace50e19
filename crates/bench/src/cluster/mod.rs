//! The Kubernetes driver, beside the API's own calls and events.

mod bare;
mod real;
mod scale;

pub(crate) use real::{calls, death, exec, idle};
pub(crate) use scale::{drive, scale};
