//! Listing images by their names, and removing names.

use std::collections::BTreeMap;

use containerd_client::services::v1::DeleteImageRequest;
use containerd_client::tonic::Code;
use sandbox_driver_api::{ImageSummary, Result};

use super::Image;
use crate::client::Client;

/// Every image for this platform. One that was loaded with no name goes by its id.
async fn by_id(client: &Client) -> Result<BTreeMap<String, ImageSummary>> {
    let mut images = BTreeMap::new();
    for (target, names) in Image::targets(client).await? {
        let image = match Image::read(client, String::new(), target).await {
            Err(error) if error.is_retryable() => return Err(error),
            // It is for another platform, or half fetched.
            Err(_) => continue,
            Ok(image) => image.summary(),
        };
        images.entry(image.id.clone()).or_insert(image).names.extend(names);
    }
    Ok(images)
}

pub(crate) async fn list(client: &Client) -> Result<Vec<ImageSummary>> {
    let mut images: Vec<_> = by_id(client).await?.into_values().collect();
    images.iter_mut().for_each(|image| image.names.retain(|name| !name.starts_with("sha256:")));
    Ok(images)
}

/// A container keeps the files of its image, so none is ever in the way.
pub(crate) async fn remove(client: &Client, image: &str) -> Result<()> {
    let names = match image.starts_with("sha256:") {
        true => by_id(client).await?.remove(image).map(|found| found.names).unwrap_or_default(),
        false => vec![image.to_owned()],
    };
    for name in names {
        let request = client.request(DeleteImageRequest { name, ..Default::default() });
        client.unless(Code::NotFound, client.api.images().delete(request).await)?;
    }
    Ok(())
}
