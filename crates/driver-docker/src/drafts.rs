//! Containers that are made for a moment, for what Docker does only through one.

use sandbox_driver_api::{ContainerId, Result};
use sandbox_driver_core::backend::{self, Labels};
use serde_json::{Value, json};

use crate::DockerBackend;

pub(crate) fn volume_mount(name: &str, target: &str, fills: bool) -> Value {
    json!({"Type": "volume", "Source": name, "Target": target, "VolumeOptions": {"NoCopy": !fills}})
}

impl DockerBackend {
    /// Makes a container that is never started, on behalf of the one with these labels.
    pub(crate) async fn create_draft(
        &self,
        image: &str,
        of: &Labels,
        mut host: Value,
    ) -> Result<ContainerId> {
        host["NetworkMode"] = "none".into();
        let request = json!({
            "Image": image,
            "Entrypoint": ["none"],
            "Labels": backend::draft_labels(of),
            "HostConfig": host,
        });
        let api = self.api();
        let created: Value =
            api.post("/containers/create").json(&request).accepted().await?.json().await?;
        Ok(ContainerId::new(created["Id"].as_str().unwrap_or_default()))
    }
}
