//! The kernel witness: what the host's kernel says of a task, whatever its runtime says.

mod kernel;
#[cfg(target_os = "linux")]
mod linux;
#[cfg(any(target_os = "linux", feature = "memory"))]
pub(crate) mod tracker;

use std::sync::Arc;

pub(crate) use kernel::{Abilities, Candidate, Connection, Gone, Kernel, Refusal, TaskHandle};

use crate::DriverConfig;
use crate::clock::Clock;

/// The kernel of this host, where it can be a witness at all.
pub(crate) fn host(clock: Arc<dyn Clock>, config: &DriverConfig) -> Option<Arc<dyn Kernel>> {
    #[cfg(target_os = "linux")]
    return Some(Arc::new(linux::Linux::new(clock, config)));
    #[cfg(not(target_os = "linux"))]
    {
        drop((clock, config));
        None
    }
}
