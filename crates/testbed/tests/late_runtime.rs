//! The suite on a runtime that notices a death long after the kernel witness.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use sandbox_driver::SandboxDriver;
use sandbox_driver::memory::Flavor;
use sandbox_driver_conformance::puppet::Act;
use sandbox_driver_conformance::{Fault, FoundContainer, Harness, Outcome, Setup, run, scenarios};
use sandbox_driver_testbed::Simulated;
use tokio::time::Instant;

/// Calls a task alive for a second after it was told to exit, and so does not start it.
struct Late {
    runtime: Simulated,
    told: OnceLock<Instant>,
}

impl Late {
    fn is_behind(&self) -> bool {
        self.told.get().is_some_and(|told| told.elapsed() < Duration::from_secs(1))
    }
}

#[async_trait]
impl Harness for Late {
    fn name(&self) -> &str {
        "late"
    }

    fn image(&self) -> &str {
        self.runtime.image()
    }

    async fn open(&self, setup: &Setup) -> Result<Arc<dyn SandboxDriver>> {
        self.runtime.open(setup).await
    }

    async fn inject(&self, fault: Fault) -> Result<()> {
        match fault {
            Fault::Start(_) if self.is_behind() => return Ok(()),
            Fault::Tell(_, Act::Exit(_)) => _ = self.told.set(Instant::now()),
            _ => {}
        }
        self.runtime.inject(fault).await
    }

    async fn containers(&self) -> Result<Vec<FoundContainer>> {
        let mut found = self.runtime.containers().await?;
        found.iter_mut().for_each(|found| found.alive |= self.is_behind());
        Ok(found)
    }

    async fn reset(&self) -> Result<()> {
        self.runtime.reset().await
    }
}

#[tokio::test(start_paused = true)]
async fn an_outside_start_waits_until_the_runtime_has_noticed_the_death() {
    let late = Late { runtime: Simulated::new(Flavor::Containerd), told: OnceLock::new() };
    let harness: Arc<dyn Harness> = Arc::new(late);
    let scenario = scenarios().iter().find(|s| s.name == "restart-while-driver-down").unwrap();
    let result = run(&harness, scenario, true).await;
    assert_eq!(result.outcome, Outcome::Pass, "{}", result.detail);
}
