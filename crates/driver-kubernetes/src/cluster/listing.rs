//! Lists and watches. Each object is decoded alone, so that a strange one costs no other.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use sandbox_driver_api::{Error, ErrorKind, Result};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::StreamReader;

use super::api::{Answer, Api};
use super::call::Kind;

const PAGE_ITEMS: u32 = 250;
/// More than the largest object that etcd takes, with JSON's escapes.
const EVENT_BYTES: usize = 16 << 20;
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1";

/// Objects, and the version at which there were just these.
pub(crate) struct Listed<T> {
    pub items: Vec<T>,
    pub version: String,
}

/// One event of a watch, with its object as JSON.
pub(crate) enum Change {
    Written(Box<RawValue>),
    Deleted(Box<RawValue>),
    /// Nothing has changed up to this object's version.
    Bookmark(Box<RawValue>),
}

impl Api {
    /// Lists by a `labelSelector` or a `fieldSelector`, and keeps what `read` makes of each object.
    pub(crate) async fn list<T>(
        &self,
        kind: Kind,
        selector: (&'static str, &str),
        read: impl Fn(&str) -> Option<T>,
    ) -> Answer<Listed<T>> {
        self.pages(kind, selector, None, read).await
    }

    /// The names of the objects with these labels, without fetching their contents.
    pub(crate) async fn names(&self, kind: Kind, labels: &str) -> Answer<Vec<String>> {
        let name = |json: &str| {
            Some(
                serde_json::from_str::<serde_json::Value>(json).ok()?["metadata"]["name"]
                    .as_str()?
                    .to_owned(),
            )
        };
        Ok(self.pages(kind, ("labelSelector", labels), Some(METADATA_ONLY), name).await?.items)
    }

    /// Whether any object has these labels.
    pub(crate) async fn has_any(&self, kind: Kind, labels: &str) -> Answer<bool> {
        let mut call = self
            .call(Method::GET, "list", kind, "")
            .query("labelSelector", labels)
            .query("limit", 1);
        call.accept = METADATA_ONLY;
        let page: serde_json::Value = self.json(call).await?;
        Ok(page["items"][0].is_object()
            || page["metadata"]["continue"].as_str().is_some_and(|more| !more.is_empty()))
    }

    async fn pages<T>(
        &self,
        kind: Kind,
        (by, selector): (&'static str, &str),
        accept: Option<&'static str>,
        read: impl Fn(&str) -> Option<T>,
    ) -> Answer<Listed<T>> {
        #[derive(Deserialize)]
        struct Page<'a> {
            metadata: ListMeta,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }
        let (mut items, mut next) = (Vec::new(), String::new());
        loop {
            let call = self.call(Method::GET, "list", kind, "").query(by, selector);
            let mut call = call.query("limit", PAGE_ITEMS).query("continue", &next);
            call.accept = accept.unwrap_or(call.accept);
            let body = self.bytes(&call, false).await?;
            let page: Page<'_> = serde_json::from_slice(&body)
                .map_err(|_| call.failed(ErrorKind::Unreachable, "the answer is not a list"))?;
            items.extend(page.items.iter().flatten().filter_map(|item| read(item.get())));
            next = page.metadata.continue_.unwrap_or_default();
            if next.is_empty() {
                return Ok(Listed {
                    items,
                    version: page.metadata.resource_version.unwrap_or_default(),
                });
            }
        }
    }

    /// The changes after a version. The API server ends the stream after `period`. One that has
    /// forgotten that version answers 200 and then an error, which is the stream's last item.
    pub(crate) async fn watch(
        &self,
        kind: Kind,
        labels: &str,
        version: &str,
        period: Duration,
    ) -> Answer<BoxStream<'static, Result<Change>>> {
        #[derive(Deserialize)]
        struct Event {
            r#type: String,
            object: Box<RawValue>,
        }
        let call = (self.call(Method::GET, "watch", kind, "").query("watch", true))
            .query("labelSelector", labels)
            .query("resourceVersion", version)
            .query("allowWatchBookmarks", true)
            .query("timeoutSeconds", period.as_secs().max(1));
        let body = StreamReader::new(self.stream(call).await?.map_err(std::io::Error::other));
        let lines = FramedRead::new(body, LinesCodec::new_with_max_length(EVENT_BYTES));
        let failed = |why: String| Error::new(ErrorKind::Unreachable, why);
        let changes = lines.map(move |line| {
            let line = line.map_err(|why| failed(why.to_string()))?;
            let Event { r#type, object } =
                serde_json::from_str(&line).map_err(|_| failed("a watch gave no event".into()))?;
            match &*r#type {
                "ADDED" | "MODIFIED" => Ok(Change::Written(object)),
                "DELETED" => Ok(Change::Deleted(object)),
                "BOOKMARK" => Ok(Change::Bookmark(object)),
                _ => Err(failed(crate::quote(object.get()))),
            }
        });
        Ok(changes.boxed())
    }
}
