//! The one implementation of [`SandboxDriver`](sandbox_driver_api::SandboxDriver) that every
//! runtime shares.
//!
//! A [`Backend`](backend::Backend) reports facts about single containers. [`Driver`] adds all the
//! rest: durable intent, anchors, the kernel witness, causes, probes and recovery. [`Supervisor`]
//! applies restart policies and expiries over any driver.

pub mod archive;
pub mod backend;
pub mod copy;
pub mod load;
#[cfg(feature = "memory")]
pub mod memory;
pub mod parts;

mod clock;
mod config;
mod driver;
mod firewall;
mod freezer;
mod labels;
mod manifest;
mod model;
mod procfs;
#[cfg(target_os = "linux")]
mod reactor;
mod settings;
mod store;
mod supervisor;
mod telemetry;
mod timeout;
mod witness;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use config::{DriverConfig, Mode};
pub use driver::Driver;
pub use freezer::Freezer;
pub use supervisor::Supervisor;

/// Locks a mutex. A panic elsewhere must not take the status of every sandbox down with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
