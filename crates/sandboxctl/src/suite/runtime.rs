//! The runtimes that the suite runs on.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use sandbox_driver::memory::Flavor;
use sandbox_driver::{Error, WitnessSource};
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::{Cluster, Runtime, Served, Simulated, Testbed};

/// A runtime that a command starts for itself.
#[derive(Clone)]
pub(crate) enum TestRuntime {
    /// A private daemon, and the folder of its programs if they are not the installed ones.
    Private(Runtime, Option<PathBuf>),
    /// The same behind a server.
    Remote(Runtime, Option<PathBuf>),
    /// A private cluster, and the folder of its programs.
    Cluster(Option<PathBuf>),
    Simulation,
}

impl TestRuntime {
    pub(super) fn name(&self) -> String {
        match self {
            Self::Private(runtime, None) => runtime.to_string(),
            Self::Private(runtime, Some(folder)) => format!("{runtime}={}", folder.display()),
            Self::Remote(runtime, folder) => {
                format!("remote-{}", Self::Private(*runtime, folder.clone()).name())
            }
            Self::Cluster(_) => Cluster::NAME.to_owned(),
            Self::Simulation => Simulated::NAME.to_owned(),
        }
    }

    pub(super) async fn start(
        &self,
        without: &[WitnessSource],
    ) -> anyhow::Result<Arc<dyn Harness>> {
        let without = without.iter().copied();
        if let Self::Cluster(folder) = self {
            return Ok(Arc::new(Cluster::start(folder.as_deref()).await?));
        }
        let (Self::Private(runtime, folder) | Self::Remote(runtime, folder)) = self else {
            return Ok(Arc::new(Simulated::new(Flavor::Docker).witness_without(without)));
        };
        let testbed = start_testbed(*runtime, folder.as_deref()).await?.witness_without(without);
        Ok(match self {
            Self::Remote(..) => Arc::new(Served::new(Arc::new(testbed))),
            _ => Arc::new(testbed),
        })
    }
}

pub(super) async fn start_testbed(
    runtime: Runtime,
    folder: Option<&Path>,
) -> anyhow::Result<Testbed> {
    match folder {
        Some(folder) => Testbed::start_from(runtime, folder).await,
        None => Testbed::start(runtime).await,
    }
}

/// A harness's error as a command's.
pub(super) fn failure(error: anyhow::Error) -> Error {
    error.downcast().unwrap_or_else(|other| Error::runtime(format!("{other:#}")))
}

impl FromStr for TestRuntime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, folder) =
            text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b.into())));
        let behind =
            if name == "remote" { Some("containerd") } else { name.strip_prefix("remote-") };
        match Runtime::ALL.iter().find(|runtime| runtime.as_str() == behind.unwrap_or(name)) {
            Some(runtime) if behind.is_some() => Ok(Self::Remote(*runtime, folder)),
            Some(runtime) => Ok(Self::Private(*runtime, folder)),
            None if name == Cluster::NAME => Ok(Self::Cluster(folder)),
            None if text == "memory" => Ok(Self::Simulation),
            None => {
                let known: Vec<_> = Runtime::ALL.iter().map(|runtime| runtime.as_str()).collect();
                Err(format!(
                    "there is no backend {text:?}: use {}, kubernetes, remote or memory",
                    known.join(", ")
                ))
            }
        }
    }
}
