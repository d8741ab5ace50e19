//! The routes of single files and of archives.

use axum::Json;
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{self, HeaderMap, HeaderValue};
use axum::http::{StatusCode, Version};
use axum::response::{IntoResponse, Response};
use futures::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use sandbox_driver_api::{ByteSize, CopyOptions, Error, FileInfo, FileOptions, limits};
use sandbox_driver_wire::trailer;
use tokio_util::io::ReaderStream;

use super::table::Table;
use crate::call::Call;
use crate::extract::{Name, Query};
use crate::failure::Reply;
use crate::operation::{BYTES, Operation, TAR};
use crate::upload::Upload;

const PIECE_BYTES: usize = 64 << 10;

pub(super) fn add(table: &mut Table) {
    let at = |route, id, summary| {
        Operation::new(route, id, summary).required("path", "An absolute path in the container.")
    };
    let file = |route, id, summary| at(route, id, summary).query::<FileOptions>();
    table.add(file("GET ~/file", "read_file", "A file's content").gives_bytes(BYTES), read);
    table.add(
        file("PUT ~/file", "write_file", "Write a file in one step").takes_bytes(BYTES),
        write,
    );
    table.add(file("DELETE ~/file", "remove", "Remove a file, a link or a folder"), remove);
    table.add(file("GET ~/stat", "stat", "What is at a path").gives::<FileInfo>(), stat);
    table.add(file("GET ~/dir", "list_dir", "What is in a folder").gives::<Vec<FileInfo>>(), list);
    let archive = |route, id, summary| at(route, id, summary).query::<CopyOptions>();
    let operation = archive("GET ~/archive", "copy_out", "A tar archive of a path");
    table.add(operation.gives_bytes(TAR), copy_out);
    let operation =
        archive("PUT ~/archive", "copy_in", "Unpack a tar archive, compressed or not, in a folder");
    table.add(operation.takes_bytes(BYTES), copy_in);
}

async fn read(call: Call, Name(name): Name, mut query: Query) -> Reply<Response> {
    let (path, mut options): (_, FileOptions) = (query.require("path")?, query.options()?);
    let most = call.limits().file_bytes;
    let wanted = options.max_size.map_or(limits::READ_FILE_BYTES, ByteSize::bytes);
    if wanted > most {
        options.max_size = Some(ByteSize::new(most));
    }
    call.reserve(wanted.min(most)).await;
    let content = call.driver().read_file(&name, &path, options).await?;
    call.keep(content.len());
    Ok(([(header::CONTENT_TYPE, BYTES)], content).into_response())
}

async fn write(
    call: Call,
    Name(name): Name,
    mut query: Query,
    request: Request,
) -> Reply<StatusCode> {
    let upload = Upload::new(request, call.limits().file_bytes, call.limits().stall)?;
    let (path, options) = (query.require("path")?, query.options()?);
    call.driver().write_file(&name, &path, upload.whole(&call).await?, options).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn remove(call: Call, Name(name): Name, mut query: Query) -> Reply<StatusCode> {
    call.driver().remove(&name, &query.require("path")?, query.options()?).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn stat(call: Call, Name(name): Name, mut query: Query) -> Reply<Json<FileInfo>> {
    Ok(Json(call.driver().stat(&name, &query.require("path")?, query.options()?).await?))
}

async fn list(call: Call, Name(name): Name, mut query: Query) -> Reply<Json<Vec<FileInfo>>> {
    Ok(Json(call.driver().list_dir(&name, &query.require("path")?, query.options()?).await?))
}

async fn copy_in(
    call: Call,
    Name(name): Name,
    mut query: Query,
    request: Request,
) -> Reply<StatusCode> {
    let upload = Upload::new(request, call.limits().archive_bytes, call.limits().stall)?;
    let (folder, options) = (query.require("path")?, query.options()?);
    let (archive, fault) = upload.into_reader();
    match (call.driver().copy_in(&name, &folder, archive, options).await, fault.get().cloned()) {
        (Ok(()), _) => Ok(StatusCode::NO_CONTENT),
        (Err(error), None) => Err(error.into()),
        (Err(_), Some(mut failure)) => {
            // What came before has been unpacked.
            failure.error = failure.error.with_outcome_unknown();
            Err(failure)
        }
    }
}

async fn copy_out(
    call: Call,
    Name(name): Name,
    mut query: Query,
    asked: HeaderMap,
    version: Version,
) -> Reply<Response> {
    if version < Version::HTTP_11 {
        return Err(Error::invalid(
            "over HTTP/1.0 an archive that breaks off would look whole: use 1.1 (nginx: proxy_http_version)",
        )
        .into());
    }
    let archive = call.driver().copy_out(&name, &query.require("path")?, query.options()?).await?;
    let has_trailer = asked.get(header::TE).is_some_and(|own| own == "trailers");
    let awaited = call.activity.work.token();
    let state = Some((ReaderStream::with_capacity(archive, PIECE_BYTES), call, awaited));
    let frames = stream::unfold(state, move |state| async move {
        let (mut pieces, call, awaited) = state?;
        let error = match pieces.next().await {
            Some(Ok(piece)) => {
                return Some((Ok(Frame::data(piece)), Some((pieces, call, awaited))));
            }
            Some(Err(error)) => Some(call.caller.show_error(Error::from_io(error))),
            None => None,
        };
        let last = if has_trailer { Ok(Frame::trailers(trailers(error))) } else { Err(error?) };
        Some((last, None))
    });
    let announced = has_trailer.then_some([(header::TRAILER, trailer::NAME)]);
    Ok((announced, [(header::CONTENT_TYPE, TAR)], Body::new(StreamBody::new(frames)))
        .into_response())
}

fn trailers(error: Option<Error>) -> HeaderMap {
    // A client has little room for trailers, and a message may quote a long path.
    let error = error.map(|error| {
        let message = format!("{:.500}", error.message());
        error.with_message(message)
    });
    let value = HeaderValue::try_from(trailer::encode(error.as_ref())).expect("it is ASCII");
    HeaderMap::from_iter([(header::HeaderName::from_static(trailer::NAME), value)])
}
