//! Describing an image, also one whose config Docker 28 does not show.
//!
//! With containerd's image store, a pull skips a layer that is already unpacked from a blob with
//! another compression. Docker then holds the image for incomplete, and describes it as empty,
//! though it runs. Its config shows only in a container, so one is made, read and removed.

use sandbox_driver_api::{ContainerId, ImageInfo, Result};
use sandbox_driver_core::backend::{self, Backend, Label};
use serde_json::{Value, json};

use crate::DockerBackend;

/// The label of a container that is made only to be read. It never starts.
const DRAFT: Label<'_> = ("sandbox-driver.draft", "image-config");

impl DockerBackend {
    pub(crate) async fn describe_image(&self, image: &str) -> Result<Option<ImageInfo>> {
        let reply = self.api().get(&format!("/images/{image}/json")).send().await?;
        if reply.status() == 404 {
            return Ok(None);
        }
        let mut found: Value = reply.accepted().await?.json().await?;
        let id = found["Id"].as_str().unwrap_or_default().to_owned();
        let is_hidden = found["Descriptor"].is_object() && found["Architecture"] == "";
        let config =
            if is_hidden { self.config_in_use(&id).await? } else { found["Config"].take() };
        Ok(Some(backend::image_info_with_volumes(&id, &config)))
    }

    async fn config_in_use(&self, image: &str) -> Result<Value> {
        let (api, mut request) =
            (self.api(), json!({"Image": image, "Labels": {DRAFT.0: DRAFT.1}}));
        loop {
            let created = match api.post("/containers/create").json(&request).accepted().await {
                Err(error)
                    if error.message().contains("no command") && request["Cmd"].is_null() =>
                {
                    request["Cmd"] = json!(["none"]);
                    continue;
                }
                created => created?.json::<Value>().await?,
            };
            let id = ContainerId::new(created["Id"].as_str().unwrap_or_default());
            let found = self.describe(&id).await;
            self.remove(&id).await?;
            // A `gc` may have removed it first.
            let Some(found) = found? else { continue };
            let mut config = json!(found.config);
            if let Some(labels) = config["Labels"].as_object_mut() {
                labels.remove(DRAFT.0);
            }
            if !request["Cmd"].is_null() {
                config["Cmd"].take();
            }
            return Ok(config);
        }
    }

    /// Removes the containers that a killed caller had made to read. A live one makes another.
    pub(crate) async fn remove_drafts(&self) -> Result<()> {
        for draft in self.list(DRAFT).await?.into_iter().filter(|draft| !draft.running) {
            self.remove(&draft.id).await?;
        }
        Ok(())
    }
}
