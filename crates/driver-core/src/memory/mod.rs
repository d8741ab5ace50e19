//! A **simulated** runtime and kernel, for tests that need no root and no daemon.
//!
//! The real [`Driver`] runs on top, so statuses are what it would give on a runtime that behaves
//! like the chosen [`Flavor`]. No process is ever started. All time is Tokio's, so under
//! `#[tokio::test(start_paused = true)]` a grace period of an hour takes no time.
//!
//! ```
//! use sandbox_driver_api::*;
//! use sandbox_driver_core::DriverConfig;
//! use sandbox_driver_core::memory::{Flavor, Simulation};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<()> {
//! let simulation = Simulation::new(Flavor::Docker);
//! let driver = simulation.driver(DriverConfig::new("gateway")).await?;
//! driver.run(SandboxSpec::new("web", ContainerSpec::new("any"))).await?;
//!
//! simulation.stop_daemon().await;
//! simulation.start_daemon().await;
//! let exit = driver.wait_exit("web", std::time::Duration::from_secs(60)).await?;
//! assert_eq!(exit.cause, Cause::RuntimeRestart);
//! # Ok(()) }
//! ```

mod backend;
mod faults;
mod flavor;
mod kernel;
mod link;
mod senders;
#[cfg(test)]
mod tests;
mod truth;
mod workload;
mod world;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

pub use backend::MemoryBackend;
pub use flavor::Flavor;
pub use link::{Link, LinkState};
use sandbox_driver_api::Result;
pub use truth::{Incident, TrueRequest, TrueTask};
pub use workload::{Inside, Program, Workloads};
use world::World;

use crate::driver::Host;
use crate::store::{Store, Volatile};
use crate::{Driver, DriverConfig, lock};

/// The same as [`TrueTask`].
#[deprecated(note = "renamed to `TrueTask`")]
pub type TrueLife = TrueTask;

/// A simulated host with one runtime. Clones are handles on the same one.
#[derive(Clone)]
pub struct Simulation {
    world: Arc<World>,
    states: Arc<Mutex<HashMap<PathBuf, Arc<Volatile>>>>,
}

impl Simulation {
    /// A host on which every image exists, and every workload runs until SIGTERM.
    pub fn new(flavor: Flavor) -> Self {
        Self::with_workloads(flavor, workload::Idle)
    }

    /// A host whose images and commands behave as `workloads` says.
    pub fn with_workloads(flavor: Flavor, workloads: impl Workloads) -> Self {
        Self { world: Arc::new(World::new(flavor, Box::new(workloads))), states: Arc::default() }
    }

    /// Opens a driver. Nothing touches the disk: `state_dir` only names a state, which drivers of
    /// this simulation share and which outlives them.
    pub async fn driver(&self, config: DriverConfig) -> Result<Driver<MemoryBackend>> {
        self.driver_through(&Link::default(), config).await
    }

    /// Opens a driver that reaches the runtime through a link which can be made to fail.
    pub async fn driver_through(
        &self,
        link: &Link,
        config: DriverConfig,
    ) -> Result<Driver<MemoryBackend>> {
        let store = {
            let mut states = lock(&self.states);
            if !states.contains_key(&config.state_dir) {
                states.insert(
                    config.state_dir.clone(),
                    Arc::new(Volatile::new(config.owner.as_ref())?),
                );
            }
            Store::open_volatile(&states[&config.state_dir])?
        };
        let kernel = Arc::new(kernel::Simulated::new(self.world.clone(), &config));
        let host = Host { store, clock: self.world.clone(), kernel: Some(kernel) };
        Driver::open_on(MemoryBackend::new(self.world.clone(), link.clone()), config, host).await
    }
}

impl std::fmt::Debug for Simulation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Simulation").field("flavor", &self.world.flavor).finish_non_exhaustive()
    }
}
