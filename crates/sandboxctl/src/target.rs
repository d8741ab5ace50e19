//! Opening the driver that the global options name.

use std::path::PathBuf;
use std::sync::Arc;

use sandbox_driver::{
    Detector, DriverConfig, Error, ErrorKind, Mode, OwnerId, Result, SandboxDriver,
};

use crate::args::Target;

impl Target {
    pub(crate) fn config(&self) -> Result<DriverConfig> {
        let mut config = DriverConfig::new(self.state.clone().map_or_else(default_state, Ok)?);
        (config.mode, config.witness) = (Mode::OnDemand, !self.no_witness);
        config.witness_without.extend(&self.witness_without);
        Ok(config)
    }

    /// The one runtime that was asked for, or else the usual candidates.
    pub(crate) fn detector(&self) -> Detector {
        let detector =
            self.runtime.as_ref().map_or_else(Detector::from_env, |url| Detector::new([url]));
        detector.witness(!self.no_witness).witness_without(self.witness_without.iter().copied())
    }

    /// Words for a state folder that was never used, as a mistyped one is. A command that finds
    /// nothing there does not make it, and still fails first if the runtime is unreachable.
    pub(crate) async fn unused(&self) -> Result<Option<String>> {
        let folder = self.config()?.state_dir;
        if !matches!(folder.join("state.db").try_exists(), Ok(false)) {
            return Ok(None);
        }
        self.detector().detect().await?;
        let hint =
            "has never been used: check --state and SANDBOX_STATE, or `adopt` if it was lost";
        Ok(Some(format!("the state folder {} {hint}", folder.display())))
    }

    /// Opens the driver for a command about a sandbox that should exist.
    pub(crate) async fn open_for(&self, name: &str) -> Result<Arc<dyn SandboxDriver>> {
        match self.unused().await? {
            Some(hint) => {
                let message = format!("{}, and {hint}", Error::no_such_sandbox(name));
                Err(Error::new(ErrorKind::NotFound, message))
            }
            None => self.open(None).await,
        }
    }

    pub(crate) async fn open(&self, owner: Option<OwnerId>) -> Result<Arc<dyn SandboxDriver>> {
        let mut config = self.config()?;
        config.owner = owner;
        match &self.runtime {
            // It is not pinged first, since a status can be had while the runtime is down.
            Some(url) => sandbox_driver::connect(url, config).await,
            None => sandbox_driver::connect(&self.detector().detect().await?, config).await,
        }
    }
}

fn default_state() -> Result<PathBuf> {
    let base =
        std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let base = base.or_else(|| Some(std::env::home_dir()?.join(".local/state")));
    Ok(base
        .ok_or_else(|| Error::invalid("there is no home folder: give --state"))?
        .join("sandbox-driver"))
}
