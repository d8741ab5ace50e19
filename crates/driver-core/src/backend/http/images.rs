//! Listing, removing and saving images.

use jiff::Timestamp;
use sandbox_driver_api::{Error, ErrorKind, ImageSummary, Reader, Result};
use serde::Deserialize;
use serde_json::Value;

use super::Api;
use crate::backend::Reference;
use crate::backend::snapshot::SnapshotConfig;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    repo_tags: Option<Vec<String>>,
    size: u64,
    created: i64,
}

impl Api {
    /// Every image but those that are only steps of another.
    pub async fn list_images(&self) -> Result<Vec<ImageSummary>> {
        let listed: Vec<Listed> = self.get("/images/json").accepted().await?.json().await?;
        let summary = |Listed { id, repo_tags, size, created }| {
            let tags = repo_tags.into_iter().flatten().filter(|tag| !tag.starts_with("<none>"));
            let names = tags.map(|tag| Reference::new(&tag).to_string()).collect();
            let id = format!("sha256:{}", id.trim_start_matches("sha256:"));
            let mut image = ImageSummary::new(id, names, size);
            image.created_at = Timestamp::from_second(created).ok().filter(|_| created > 0);
            image
        };
        Ok(listed.into_iter().map(summary).collect())
    }

    /// Removes an image by one name, or by its id under all of them.
    pub async fn remove_image(&self, image: &str) -> Result<()> {
        let mut names = Vec::new();
        if image.starts_with("sha256:") {
            // A daemon removes an image with several names only by force, which takes containers along.
            names =
                self.describe_image(image).await?.map_or(names, |found| list(&found["RepoTags"]));
        }
        for name in names.iter().map(String::as_str).chain([image]) {
            let reply = self.delete(&format!("/images/{name}")).send().await?;
            match reply.status() {
                404 => {}
                409 => {
                    let conflict = |error: Error| Error::new(ErrorKind::Conflict, error.message());
                    reply.accepted().await.map_err(conflict)?;
                }
                _ => _ = reply.accepted().await?.text().await?,
            }
        }
        Ok(())
    }

    /// All that the daemon says of an image, or `None` if it does not have it.
    pub async fn describe_image(&self, image: &str) -> Result<Option<Value>> {
        match self.get(&format!("/images/{image}/json")).send().await? {
            reply if reply.status() == 404 => Ok(None),
            reply => reply.accepted().await?.json().await.map(Some),
        }
    }

    /// The archive to load for a snapshot whose draft the daemon has committed. `base` is the
    /// [description](Self::describe_image) of its base image.
    pub async fn snapshot_archive(
        &self,
        config: &SnapshotConfig,
        mut base: Value,
    ) -> Result<Reader> {
        // Podman would give an OCI layout.
        let save =
            self.get(&format!("/images/{}/get", config.draft())).query("format", "docker-archive");
        let commit = save.accepted().await?;
        config
            .rewrite(commit.reader(), base["Config"].take(), list(&base["RootFS"]["Layers"]))
            .await
    }
}

fn list(texts: &Value) -> Vec<String> {
    Vec::deserialize(texts).unwrap_or_default()
}
