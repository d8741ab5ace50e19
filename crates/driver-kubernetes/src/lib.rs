//! A [`SandboxDriver`](sandbox_driver_api::SandboxDriver) that runs each sandbox as a Pod.
//!
//! The cluster is its only store. A sandbox is a ConfigMap that is written by compare-and-swap, so
//! any number of drivers share a namespace. Each run is one Pod, which is never restarted, and whose
//! finalizer stays until its end is recorded.
//!
//! ```no_run
//! use sandbox_driver_api::{ContainerSpec, Network, SandboxDriverExt, SandboxSpec};
//! use sandbox_driver_kubernetes::{KubernetesDriver, KubernetesOptions};
//!
//! # async fn example() -> sandbox_driver_api::Result<()> {
//! let mut options = KubernetesOptions::default();
//! options.namespace = Some("sandboxes".to_owned());
//! let driver = KubernetesDriver::open(options).await?;
//! driver.run(SandboxSpec::new("web", ContainerSpec::new("nginx")).network(Network::Bridge)).await?;
//! # Ok(()) }
//! ```

mod cluster;
mod driver;
mod model;
mod objects;
mod options;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cluster::{RIGHTS, Right};
pub use driver::KubernetesDriver;
pub use options::KubernetesOptions;

/// Locks a mutex. A panic elsewhere must not take the status of every sandbox down with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The start of the cluster's words, on one line, with whatever could drive a terminal spelt out.
fn quote(text: &str) -> String {
    const MOST_BYTES: usize = 1024;
    let mut excerpt = sandbox_driver_core::parts::Excerpt::new(MOST_BYTES);
    excerpt.push(&text.as_bytes()[..text.floor_char_boundary(MOST_BYTES)]);
    excerpt.lines().join(" ")
}
