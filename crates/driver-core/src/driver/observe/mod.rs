//! Observing: asking the runtime and the kernel about a sandbox, and recording what they say.

mod gather;
mod handles;
mod observer;
mod queue;

pub(super) use observer::{Observer, PARALLEL_OBSERVATIONS};
