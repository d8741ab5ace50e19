//! Loading and committing images, and describing one, also if its config is one that Docker 28 does not show.
//!
//! With containerd's image store, a pull skips a layer that is already unpacked from a blob with
//! another compression. Docker then holds the image for incomplete, and describes it as empty,
//! though it runs. Its config shows only in a container, so one is made, read and removed.

use bollard::models::ContainerConfig as CommitConfig;
use bollard::query_parameters::CommitContainerOptions;
use futures::TryStreamExt;
use sandbox_driver_api::{ContainerId, ImageInfo, Reader, Result};
use sandbox_driver_core::backend::{self, Backend, Label};
use serde_json::{Value, json};

use crate::DockerBackend;

/// The label of a container that is made only to be read. It never starts.
const DRAFT: Label<'_> = ("sandbox-driver.draft", "image-config");

impl DockerBackend {
    pub(crate) async fn describe_image(&self, image: &str) -> Result<Option<ImageInfo>> {
        let describe = |found: Value| {
            backend::image_info_with_volumes(
                found["Id"].as_str().unwrap_or_default(),
                &found["Config"],
            )
        };
        Ok(self.whole_image(image).await?.map(describe))
    }

    /// All that Docker says of an image, with its config.
    pub(crate) async fn whole_image(&self, image: &str) -> Result<Option<Value>> {
        let Some(mut found) = self.api().describe_image(image).await? else { return Ok(None) };
        if found["Descriptor"].is_object() && found["Architecture"] == "" {
            found["Config"] = self.config_in_use(found["Id"].as_str().unwrap_or_default()).await?;
        }
        Ok(Some(found))
    }

    /// Loads a `docker save` archive, and returns the names of its images.
    pub(crate) async fn load(&self, archive: Reader) -> Result<Vec<String>> {
        let api = self.api();
        let reply =
            api.post("/images/load").query("quiet", true).archive(archive).accepted().await?;
        let lines: Vec<_> = reply.reports().try_collect().await?;
        let names =
            lines.iter().filter_map(|line| line["stream"].as_str()?.strip_prefix("Loaded image"));
        Ok(names.filter_map(|rest| Some(rest.split_once(": ")?.1.trim().to_owned())).collect())
    }

    /// Saves a container as an image. The daemon undoes its own `pause`, even if this caller is gone.
    pub(crate) async fn commit(
        &self,
        id: &ContainerId,
        (repository, tag): (&str, &str),
        pause: bool,
    ) -> Result<()> {
        let options = CommitContainerOptions {
            container: Some(id.to_string()),
            repo: Some(repository.to_owned()),
            tag: Some(tag.to_owned()),
            pause,
            ..Default::default()
        };
        let committed =
            self.client().await?.commit_container(options, CommitConfig::default()).await;
        committed.map(drop).map_err(|e| self.error(e))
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
