//! The runtimes that the suite runs on.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use sandbox_driver::WitnessSource;
use sandbox_driver::memory::Flavor;
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::{Runtime, Simulated, Testbed};

/// A runtime that a command starts for itself.
#[derive(Clone)]
pub(crate) enum TestRuntime {
    /// A private daemon, and the folder of its programs if they are not the installed ones.
    Private(Runtime, Option<PathBuf>),
    Simulation,
}

impl TestRuntime {
    pub(super) fn name(&self) -> String {
        match self {
            Self::Private(runtime, None) => runtime.to_string(),
            Self::Private(runtime, Some(folder)) => format!("{runtime}={}", folder.display()),
            Self::Simulation => Simulated::NAME.to_owned(),
        }
    }

    pub(super) async fn start(
        &self,
        without: &[WitnessSource],
    ) -> anyhow::Result<Arc<dyn Harness>> {
        let without = without.iter().copied();
        let testbed = match self {
            Self::Private(runtime, None) => Testbed::start(*runtime).await?,
            Self::Private(runtime, Some(folder)) => Testbed::start_from(*runtime, folder).await?,
            Self::Simulation => {
                return Ok(Arc::new(Simulated::new(Flavor::Docker).witness_without(without)));
            }
        };
        Ok(Arc::new(testbed.witness_without(without)))
    }
}

impl FromStr for TestRuntime {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, folder) =
            text.split_once('=').map_or((text, None), |(a, b)| (a, Some(b.into())));
        match Runtime::ALL.iter().find(|runtime| runtime.as_str() == name) {
            Some(runtime) => Ok(Self::Private(*runtime, folder)),
            None if text == "memory" => Ok(Self::Simulation),
            None => {
                let known: Vec<_> = Runtime::ALL.iter().map(|runtime| runtime.as_str()).collect();
                Err(format!("there is no backend {text:?}: use {} or memory", known.join(", ")))
            }
        }
    }
}
