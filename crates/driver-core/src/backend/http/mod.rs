//! Direct requests to Docker's and Podman's APIs, which stream alike.
//!
//! Their client crates cannot carry a terminal's bytes unchanged, or follow a log from a given
//! instant, so exec, logs and copying are written once here. It needs the cargo feature `http`.
//!
//! ```no_run
//! use sandbox_driver_core::backend::http::Api;
//!
//! # async fn version() -> sandbox_driver_api::Result<serde_json::Value> {
//! let api = Api::new("/run/docker.sock", "", "Docker");
//! api.get("/version").accepted().await?.json().await
//! # }
//! ```

mod archives;
mod exec;
mod images;
mod streams;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_URL_SAFE, Engine};
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use sandbox_driver_api::{Error, ImageInfo, PullOptions, PullProgress, Reader, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::codec::{FramedRead, LinesCodec};
use tokio_util::io::{ReaderStream, StreamReader};

pub use self::streams::stamped;
use super::{Endpoints, socket};

const CHUNK_BYTES: usize = 1 << 16;

/// A daemon's HTTP API on a Unix socket.
#[derive(Clone, Debug)]
pub struct Api {
    socket: PathBuf,
    prefix: &'static str,
    daemon: &'static str,
}

/// A request that is being put together. Each goes on a connection of its own.
#[must_use]
pub struct Call<'a> {
    api: &'a Api,
    target: String,
    head: hyper::http::request::Builder,
    body: UnsyncBoxBody<Bytes, io::Error>,
}

/// A reply whose body has not been read yet.
#[derive(Debug)]
pub struct Reply {
    api: Api,
    response: Response<Incoming>,
    /// The pid behind the socket.
    pub peer_pid: Option<u32>,
}

/// The body of a reply that refuses a request.
#[derive(Debug, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// The daemon's words.
    pub message: String,
    /// Podman's innermost error.
    #[serde(default)]
    pub cause: String,
}

impl Api {
    /// The API whose paths start with `prefix`. Errors name it as `daemon`.
    pub fn new(socket: impl Into<PathBuf>, prefix: &'static str, daemon: &'static str) -> Self {
        Self { socket: socket.into(), prefix, daemon }
    }

    /// Its socket.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    fn call(&self, method: Method, path: &str) -> Call<'_> {
        let head = Request::builder().method(method).header("Host", "localhost");
        Call {
            api: self,
            target: format!("{}{path}", self.prefix),
            head,
            body: UnsyncBoxBody::default(),
        }
    }

    /// Begins a GET.
    pub fn get(&self, path: &str) -> Call<'_> {
        self.call(Method::GET, path)
    }

    /// Begins a POST.
    pub fn post(&self, path: &str) -> Call<'_> {
        self.call(Method::POST, path)
    }

    /// Begins a DELETE.
    pub fn delete(&self, path: &str) -> Call<'_> {
        self.call(Method::DELETE, path)
    }

    /// The error for something that the daemon said.
    pub fn says(&self, words: &str) -> Error {
        Error::runtime(format!("{} says: {}", self.daemon, words.trim()))
    }

    fn broken(&self, error: &(impl std::error::Error + 'static)) -> Error {
        socket::transport_error(&self.socket, error)
    }

    /// Describes an image, or gives `None` if the daemon does not have it.
    pub async fn inspect_image(&self, image: &str) -> Result<Option<ImageInfo>> {
        let Some(found) = self.describe_image(image).await? else { return Ok(None) };
        Ok(Some(super::image_info_with_volumes(
            found["Id"].as_str().unwrap_or_default(),
            &found["Config"],
        )))
    }
}

/// Reads the `NetworkSettings` of a container's description.
pub fn endpoints(settings: &Value) -> Endpoints {
    let entries = |key| settings[key].as_object().into_iter().flatten();
    let addresses =
        entries("Networks").flat_map(|(_, on)| [&on["IPAddress"], &on["GlobalIPv6Address"]]);
    let ports = entries("Ports").flat_map(|(inside, bindings)| {
        bindings.as_array().into_iter().flatten().filter_map(move |binding| {
            let address = binding["HostIp"].as_str().filter(|address| !address.is_empty());
            format!("{}:{}:{inside}", address.unwrap_or("0.0.0.0"), binding["HostPort"].as_str()?)
                .parse()
                .ok()
        })
    });
    let addresses = addresses.filter_map(|address| address.as_str()?.parse().ok()).collect();
    Endpoints { addresses, ports: ports.collect() }
}

impl Call<'_> {
    /// Adds a query parameter.
    pub fn query(self, key: &str, value: impl ToString) -> Self {
        self.query_bytes(key, value.to_string().as_bytes())
    }

    fn query_bytes(mut self, key: &str, value: &[u8]) -> Self {
        let joint = if self.target.contains('?') { '&' } else { '?' };
        self.target += &format!("{joint}{key}={}", percent_encode(value, NON_ALPHANUMERIC));
        self
    }

    /// Sends it as a pull with the options' login, and reads the reply to its end. `progress`
    /// makes sense of one line.
    pub async fn pull(
        mut self,
        options: &PullOptions,
        progress: impl Fn(&Value) -> Option<PullProgress>,
    ) -> Result<()> {
        if let Some(own) = &options.credentials {
            let login = serde_json::json!({
                "username": own.username,
                "password": own.password,
                "identitytoken": own.identity_token,
                "registrytoken": own.registry_token,
            });
            self.head =
                self.head.header("X-Registry-Auth", BASE64_URL_SAFE.encode(login.to_string()));
        }
        let (mut lines, mut totals) = (self.accepted().await?.reports(), BTreeMap::new());
        while let Some(line) = lines.try_next().await? {
            if let Some(step) = progress(&line) {
                totals.insert(step.layer.clone(), step.total.filter(|total| *total > step.done));
                options.report(step);
            }
        }
        // Docker limits the rate of its reports, and may leave out a layer's last one.
        for (layer, total) in totals {
            total.into_iter().for_each(|all| options.report(PullProgress::new(&layer, all, total)));
        }
        Ok(())
    }

    /// Sets a JSON body.
    pub fn json(mut self, body: &Value) -> Self {
        self.head = self.head.header("Content-Type", "application/json");
        self.body = Full::from(body.to_string()).map_err(|never| match never {}).boxed_unsync();
        self
    }

    /// Sets a tar archive as the body.
    pub fn archive(mut self, archive: Reader) -> Self {
        self.head = self.head.header("Content-Type", "application/x-tar");
        let frames = ReaderStream::with_capacity(archive, CHUNK_BYTES).map_ok(Frame::data);
        self.body = StreamBody::new(frames).boxed_unsync();
        self
    }

    /// Sends it, and gives the reply whatever its status.
    pub async fn send(self) -> Result<Reply> {
        let Self { api, target, head, body } = self;
        let request =
            head.uri(target).body(body).map_err(|error| Error::invalid(error.to_string()))?;
        let stream = socket::connect(&api.socket).await?;
        let peer_pid = socket::peer_of(&stream);
        let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
        let (mut sender, connection) = handshake.await.map_err(|error| api.broken(&error))?;
        // It ends when the response is dropped, and its errors show up there.
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await.map_err(|error| api.broken(&error))?;
        Ok(Reply { api: api.clone(), response, peer_pid })
    }

    /// Sends it, and fails if the daemon refuses.
    pub async fn accepted(self) -> Result<Reply> {
        self.send().await?.accepted().await
    }

    /// Sends it and reads the reply to its end, for a container that may have been removed.
    pub async fn done_or_gone(self) -> Result<()> {
        match self.send().await? {
            reply if reply.status() == 404 => Ok(()),
            reply => reply.accepted().await?.text().await.map(drop),
        }
    }
}

impl std::fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Call").field("target", &self.target).finish_non_exhaustive()
    }
}

impl Reply {
    /// Its HTTP status.
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    /// One of its headers.
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        self.response.headers().get(name).map(|value| value.as_bytes())
    }

    /// What the daemon's clock showed, cut down to whole seconds.
    pub fn date(&self) -> Option<jiff::Timestamp> {
        jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(self.header("Date")?).ok()
    }

    /// Turns a refusal into an error.
    pub async fn accepted(self) -> Result<Self> {
        if self.status() < 300 {
            return Ok(self);
        }
        let api = self.api.clone();
        Err(api.says(&self.json::<Refusal>().await?.message))
    }

    /// Decodes the body. An error names a position and never the text, which may hold secrets.
    pub async fn json<T: DeserializeOwned>(self) -> Result<T> {
        let (status, api) = (self.response.status(), self.api);
        let body = self.response.collect().await.map_err(|error| api.broken(&error))?;
        serde_json::from_slice(&body.to_bytes()).map_err(|error| {
            let (daemon, column) = (api.daemon, error.column());
            Error::runtime(format!("{daemon}'s reply ({status}) makes no sense at column {column}"))
        })
    }

    /// The body as text.
    pub async fn text(self) -> Result<String> {
        let body = self.response.collect().await.map_err(|error| self.api.broken(&error))?;
        Ok(String::from_utf8_lossy(&body.to_bytes()).into_owned())
    }

    /// The body's lines, as they come.
    pub fn lines(self) -> BoxStream<'static, Result<String>> {
        let api = self.api.clone();
        FramedRead::new(self.reader(), LinesCodec::new())
            .map_err(move |error| api.broken(&error))
            .boxed()
    }

    /// The body's lines as JSON. A daemon reports a failure among them, after its status 200.
    pub fn reports(self) -> BoxStream<'static, Result<Value>> {
        let api = self.api.clone();
        let report = move |line: Result<String>| {
            let line: Value = serde_json::from_str(&line?).unwrap_or_default();
            // Docker's newer API has only the second.
            let said = [&line["error"], &line["errorDetail"]["message"]].map(Value::as_str);
            let failure = said.into_iter().flatten().find(|words| !words.is_empty());
            failure.map(|words| api.says(words)).map_or(Ok(line), Err)
        };
        self.lines().map(report).boxed()
    }

    fn reader(self) -> Reader {
        Box::pin(StreamReader::new(self.response.into_data_stream().map_err(io::Error::other)))
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    #[tokio::test]
    async fn a_failure_that_is_only_in_error_detail_fails_the_pull() {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("socket");
        let listener = tokio::net::UnixListener::bind(&socket).unwrap();
        tokio::spawn(async move {
            let (mut client, _) = listener.accept().await?;
            client.read_buf(&mut Vec::with_capacity(4096)).await?;
            let body =
                "{\"status\": \"Pulling\"}\n{\"errorDetail\": {\"message\": \"no space\"}}\n";
            client.write_all(format!("HTTP/1.1 200 OK\r\n\r\n{body}").as_bytes()).await
        });
        let api = Api::new(socket, "", "Docker");
        let pulled = api.post("/images/create").pull(&PullOptions::default(), |_| None).await;
        assert_eq!(pulled.unwrap_err().message(), "Docker says: no space");
    }
}
