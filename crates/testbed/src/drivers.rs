//! How every harness of this crate configures and supervises its drivers.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::future::BoxFuture;
use sandbox_driver::{DriverConfig, Freezer, SandboxDriver, Supervisor, WitnessSource};
use sandbox_driver_conformance::{Host, Setup, scaled};

use crate::IMAGE;

/// What `Harness::supervise` returns.
pub(crate) type Supervising = Option<BoxFuture<'static, Result<()>>>;

/// What all the drivers of one harness have in common.
#[derive(Debug, Default)]
pub(crate) struct Drivers {
    pub witness_without: BTreeSet<WitnessSource>,
    pub freezer: Freezer,
}

/// The driver's settings for a scenario's setup.
pub(crate) fn configure(mut config: DriverConfig, all: &Drivers, setup: &Setup) -> DriverConfig {
    config.witness_without.clone_from(&all.witness_without);
    config.freezer = Some(all.freezer.clone());
    config.witness = setup.witness;
    config.owner.clone_from(&setup.owner);
    config.relist_interval = setup.relist_interval.unwrap_or(config.relist_interval);
    config.lease_ttl = setup.lease_ttl.unwrap_or(config.lease_ttl);
    config.read_timeout = scaled(config.read_timeout);
    config.operation_timeout = scaled(config.operation_timeout);
    config.credentials.clone_from(&setup.credentials);
    // The defaults would lead to the user's own logins, and to a public registry.
    let absent = || config.state_dir.join("no-docker-config");
    config.docker_config = Some(setup.docker_config.clone().unwrap_or_else(absent));
    config.anchor_image = IMAGE.to_owned();
    config
}

pub(crate) fn supervise(driver: Arc<dyn SandboxDriver>, first_delay: Duration) -> Supervising {
    let supervisor = Supervisor::new(driver).backoff(first_delay, first_delay * 100);
    Some(Box::pin(async { Ok(supervisor.run().await?) }))
}

/// A host that offers this folder, and says whether it has AppArmor.
pub(crate) fn host(folder: PathBuf) -> Host {
    let mut host = Host::new(folder);
    let apparmor = std::fs::read("/sys/module/apparmor/parameters/enabled");
    host.apparmor = apparmor.is_ok_and(|enabled| enabled.starts_with(b"Y"));
    host
}
