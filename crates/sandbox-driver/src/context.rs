//! The context that `docker context use` or `DOCKER_CONTEXT` has chosen.

use std::path::{Path, PathBuf};

use sandbox_driver_api::{Error, Result};
use serde_json::Value;

/// Reads an environment variable.
pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

pub(crate) const VARIABLE: &str = "DOCKER_CONTEXT";

pub(crate) struct Context {
    pub name: String,
    /// Docker's configuration folder.
    folder: PathBuf,
}

impl Context {
    /// The chosen context, unless that is `default`, which stands for the usual socket.
    pub(crate) fn chosen(variable: Variables<'_>) -> Option<Self> {
        let in_home = || Some(Path::new(&variable("HOME")?).join(".docker"));
        let folder = variable("DOCKER_CONFIG").map(PathBuf::from).or_else(in_home)?;
        // Docker's own client also goes on without a config that it cannot read.
        let stored = || Some(read(&folder.join("config.json"))?["currentContext"].as_str()?.into());
        let name: String = variable(VARIABLE).or_else(stored)?;
        (!name.is_empty() && name != "default").then_some(Self { name, folder })
    }

    /// Its daemon's address, in the form of `DOCKER_HOST`.
    pub(crate) fn address(&self) -> Result<String> {
        let store = self.folder.join("contexts/meta");
        let entries = store.read_dir().into_iter().flatten().flatten();
        let mut contexts = entries.filter_map(|entry| read(&entry.path().join("meta.json")));
        let own = contexts.find(|context| context["Name"] == *self.name).unwrap_or_default();
        own["Endpoints"]["docker"]["Host"].as_str().map(String::from).ok_or_else(|| {
            Error::invalid(format!(
                "the Docker context {:?} is not in {}",
                self.name,
                store.display()
            ))
        })
    }
}

fn read(path: &Path) -> Option<Value> {
    serde_json::from_str(std::fs::read_to_string(path).ok()?.trim_start_matches('\u{feff}')).ok()
}
