//! The routes of images.

use std::os::fd::AsRawFd;
use std::path::PathBuf;

use axum::Json;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use sandbox_driver_api::{ContainerOptions, Error, ImageInfo, ImageSummary, PullOptions};
use sandbox_driver_wire::{PullEvent, PullRequest, SnapshotRequest};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::table::Table;
use crate::call::Call;
use crate::extract::{Body, Name, Query};
use crate::failure::Reply;
use crate::operation::{BYTES, Operation};
use crate::policy::check_image;
use crate::sse;
use crate::upload::Upload;

/// How many steps of a pull wait for a slow reader. Later ones are dropped.
const PROGRESS_BACKLOG: usize = 256;

pub(super) fn add(table: &mut Table) {
    let operation = Operation::new("GET /v1/images", "list_images", "The runtime's images");
    table.add(operation.gives::<Vec<ImageSummary>>(), list);
    let named = |route, id, summary| {
        Operation::new(route, id, summary).required("name", "The image's name or id.")
    };
    table.add(named("GET /v1/image", "inspect_image", "An image").gives::<ImageInfo>(), inspect);
    table.add(named("DELETE /v1/image", "remove_image", "Remove an image's name"), remove);
    let operation = Operation::new("POST /v1/images/pull", "pull_image", "Pull an image")
        .optional::<bool>("progress", "Reply with events.");
    table.add(
        operation.takes::<PullRequest>().gives::<ImageInfo>().gives_events::<PullEvent>(),
        pull,
    );
    let operation =
        Operation::new("POST /v1/images/load", "load_image", "Load an archive of images");
    table.add(operation.takes_bytes(BYTES).gives::<Vec<String>>(), load);
    let operation = Operation::new("POST ~/snapshot", "snapshot", "Make an image of its files");
    table.add(operation.takes::<SnapshotRequest>().gives::<ImageInfo>(), snapshot);
}

async fn list(call: Call) -> Reply<Json<Vec<ImageSummary>>> {
    Ok(Json(call.driver().list_images().await?))
}

async fn inspect(call: Call, mut query: Query) -> Reply<Json<ImageInfo>> {
    Ok(Json(call.driver().inspect_image(&query.require("name")?).await?))
}

async fn remove(call: Call, mut query: Query) -> Reply<StatusCode> {
    call.may_change_images()?;
    call.driver().remove_image(&query.require("name")?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn pull(call: Call, mut query: Query, Body(request): Body<PullRequest>) -> Reply<Response> {
    let (image, mut options) = (request.image, PullOptions::default());
    options.credentials = request.credentials;
    check_image(&image)?;
    call.may_pull(&image).await?;
    if query.take("progress")? != Some(true) {
        return Ok(Json(call.driver().pull_image(&image, options).await?).into_response());
    }
    let (report, mut steps) = mpsc::channel(PROGRESS_BACKLOG);
    let (own, last) = (call.clone(), report.clone());
    let options = options.on_progress(move |step| _ = report.try_send(PullEvent::Progress(step)));
    call.activity.work.spawn(async move {
        let pulled = async {
            let end = match own.driver().pull_image(&image, options).await {
                Ok(image) => PullEvent::Pulled { image },
                Err(error) => PullEvent::Error { error },
            };
            last.send(end).await
        };
        own.activity.closed.run_until_cancelled(pulled).await;
    });
    Ok(sse::reply(call, stream::poll_fn(move |cx| steps.poll_recv(cx)).fuse()))
}

/// A driver loads from a path, and may read it more than once.
async fn load(call: Call, request: Request) -> Reply<Json<Vec<String>>> {
    let mut upload = Upload::new(request, call.limits().archive_bytes, call.limits().stall)?;
    call.may_change_images()?;
    let unwritable = |error| {
        Error::runtime(format!("the server cannot keep the archive in its TMPDIR: {error}"))
    };
    // It has no name, so a server that is killed leaves nothing. `/tmp` is often in memory.
    let folder = std::env::var_os("TMPDIR").filter(|folder| !folder.is_empty());
    let file = tempfile::tempfile_in(folder.unwrap_or("/var/tmp".into())).map_err(unwritable)?;
    let path = PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()));
    let mut file = tokio::fs::File::from_std(file);
    while let Some(piece) = upload.next().await? {
        file.write_all(&piece).await.map_err(unwritable)?;
    }
    file.flush().await.map_err(unwritable)?;
    let loaded = call.driver().load_image(&path).await.map_err(|error| {
        let message = error.message().replace(&*path.to_string_lossy(), "the archive");
        error.with_message(message)
    });
    Ok(Json(loaded?))
}

async fn snapshot(
    call: Call,
    Name(name): Name,
    Body(request): Body<SnapshotRequest>,
) -> Reply<Json<ImageInfo>> {
    call.may_change_images()?;
    check_image(&request.image)?;
    let mut options = ContainerOptions::default();
    (options.container, options.if_id) = (request.container, request.if_id);
    Ok(Json(call.driver().snapshot(&name, &request.image, options).await?))
}
