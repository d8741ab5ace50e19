//! What is stored of a container.

use std::path::Path;

use sandbox_driver_api::{ContainerId, Result};
use sandbox_driver_core::backend::Labels;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::fs;

use crate::command::failed;

pub(crate) const RECORD: &str = "record.json";

/// What is kept of a container. It exists once this is written.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    pub labels: Labels,
    pub anchor: Option<ContainerId>,
    /// Its OCI configuration. A namespace to join has only its name under `/proc` as its path.
    pub config: Value,
}

impl Record {
    pub(crate) async fn read(folder: &Path) -> Result<Self> {
        read_json(&folder.join(RECORD)).await
    }
}

pub(crate) async fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_slice(&fs::read(path).await.map_err(failed)?).map_err(|e| failed(e.into()))
}
