//! Requests to a registry and its mirrors, with logins and retries.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, RANGE, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use sandbox_driver_api::limits::MANIFEST_BYTES;
use sandbox_driver_api::{Credentials, Error, Result, excerpt};
use sandbox_driver_core::backend::Reference;
use serde_json::Value;
use tokio::sync::Mutex;

use super::hosts::Host;

/// The waits before each new attempt.
const BACKOFF: [Duration; 4] = [
    Duration::from_millis(250),
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(4),
];
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(30);
/// The size of a token's reply or of an error's.
const REPLY_BYTES: u64 = 1 << 20;
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// One repository, on each of its servers.
pub(super) struct Registry {
    /// Each server, with how it was last logged in to.
    hosts: Vec<(Host, Mutex<Option<Login>>)>,
    name: String,
    repository: String,
    credentials: Option<Credentials>,
}

#[derive(Clone)]
enum Login {
    Basic(Credentials),
    Bearer(String),
}

/// Why a request failed, and if it is worth another attempt, how long the server asks to wait.
struct Failure {
    why: String,
    retry_after: Option<Duration>,
}

impl Failure {
    fn lasting(why: impl Into<String>) -> Self {
        Self { why: why.into(), retry_after: None }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // A redirect's URL may be signed.
        let error = error.without_url();
        let is_broken = |cause: &(dyn std::error::Error + 'static)| {
            let kind = cause.downcast_ref().map(io::Error::kind);
            matches!(kind, Some(io::ErrorKind::ConnectionReset | io::ErrorKind::UnexpectedEof))
        };
        let may_pass = error.is_timeout()
            || causes(&error).any(is_broken)
            || !error.is_connect() && !error.is_builder() && !error.is_redirect();
        let why = causes(&error).last().map(ToString::to_string).unwrap_or_default();
        Self { why, retry_after: may_pass.then_some(Duration::ZERO) }
    }
}

/// An error and all that is behind it. `source` passes over what an `io::Error` wraps.
fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn std::error::Error + 'static)> {
    std::iter::successors(Some(error as &(dyn std::error::Error + 'static)), |error| {
        match error.downcast_ref().and_then(io::Error::get_ref) {
            Some(wrapped) => Some(wrapped),
            None => error.source(),
        }
    })
}

impl Registry {
    pub(super) fn new(
        hosts: Vec<Host>,
        image: &Reference,
        credentials: Option<Credentials>,
    ) -> Self {
        let hosts = hosts.into_iter().map(|host| (host, Mutex::default())).collect();
        let (name, repository) = (image.registry().to_owned(), image.repository().to_owned());
        Self { hosts, name, repository, credentials }
    }

    /// A manifest or an index, by its tag or its digest.
    pub(super) async fn manifest(&self, version: &str) -> Result<Vec<u8>> {
        let is_digest = version.contains(':');
        let read = |reply| async move {
            let bytes = body(reply, MANIFEST_BYTES).await?;
            match is_digest && super::content::digest(&bytes) != version {
                true => {
                    Err(Failure::lasting(format!("what it gave as {version} has another digest")))
                }
                false => Ok(bytes),
            }
        };
        self.fetch(&format!("manifests/{version}"), is_digest, 0, read).await
    }

    /// A blob of this size. After a break it goes on from where it was.
    pub(super) fn blob(
        self: Arc<Self>,
        digest: &str,
        size: u64,
    ) -> impl Stream<Item = io::Result<Bytes>> + use<> {
        let download = Download {
            registry: self,
            path: format!("blobs/{digest}"),
            size,
            done: 0,
            reply: None,
            breaks: 0,
        };
        let step = |mut download: Download| async {
            Ok(download.next().await?.map(|chunk| (chunk, download)))
        };
        futures::stream::try_unfold(download, step).map_err(io::Error::other::<Error>)
    }

    /// Asks each server in turn, and all again after a wait if a failure may pass.
    async fn fetch<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        path: &str,
        is_digest: bool,
        offset: u64,
        read: impl Fn(Response) -> F,
    ) -> Result<T> {
        let mut waits = BACKOFF.into_iter();
        loop {
            let (mut reasons, mut asked_wait) = (Vec::new(), None);
            for (host, login) in &self.hosts {
                if !(if is_digest { host.pulls } else { host.resolves }) {
                    continue;
                }
                match async { read(self.ask(host, login, path, offset).await?).await }.await {
                    Ok(found) => return Ok(found),
                    Err(Failure { why, retry_after }) => {
                        reasons.push(format!("{}: {why}", host.base.trim_end_matches("/v2")));
                        asked_wait = asked_wait.max(retry_after);
                    }
                }
            }
            match asked_wait.zip(waits.next()) {
                Some((asked, own)) => {
                    tokio::time::sleep(asked.min(LONGEST_RETRY_AFTER).max(own)).await
                }
                None if reasons.is_empty() => {
                    return Err(Error::runtime("no server of its hosts.toml may give it"));
                }
                None => {
                    return Err(Error::runtime(
                        reasons.into_iter().rev().collect::<Vec<_>>().join("; "),
                    ));
                }
            }
        }
    }

    async fn ask(
        &self,
        host: &Host,
        login: &Mutex<Option<Login>>,
        path: &str,
        offset: u64,
    ) -> Result<Response, Failure> {
        let url = format!("{}/{}/{path}", host.base, self.repository);
        let mut url = Url::parse(&url).map_err(|error| Failure::lasting(error.to_string()))?;
        if host.has_other_name {
            url.query_pairs_mut().append_pair("ns", &self.name);
        }
        let request = |url: &Url, headers: &HeaderMap, login: Option<Login>| {
            let request = with(host.client.get(url.clone()), headers, login);
            match offset {
                _ if path.starts_with("manifests") => request.header(ACCEPT, MANIFEST_TYPES),
                0 => request,
                _ => request.header(RANGE, format!("bytes={offset}-")),
            }
            .send()
        };
        let is_refused_here = |reply: &Response| {
            (reply.status() == StatusCode::UNAUTHORIZED)
                .then(|| reply.url().origin() == url.origin())
        };
        let known = login.lock().await.clone();
        let mut reply = request(&url, &host.headers, known).await?;
        let own = self.credentials.clone().filter(|_| host.gets_login);
        if is_refused_here(&reply) == Some(true)
            && let Some(new) = self.log_in(host, &host.headers, own, &reply).await?
        {
            *login.lock().await = Some(new.clone());
            reply = request(&url, &host.headers, Some(new)).await?;
        }
        // A server that it redirects to gets no login, but may give a token to anybody.
        let none = HeaderMap::new();
        if is_refused_here(&reply) == Some(false)
            && let Some(token) = self.log_in(host, &none, None, &reply).await?
        {
            reply = request(reply.url(), &none, Some(token)).await?;
        }
        accepted(reply).await
    }

    /// Answers a challenge. `None` if there is no login to give.
    async fn log_in(
        &self,
        host: &Host,
        own_headers: &HeaderMap,
        own: Option<Credentials>,
        refusal: &Response,
    ) -> Result<Option<Login>, Failure> {
        let headers = refusal
            .headers()
            .get_all(WWW_AUTHENTICATE)
            .iter()
            .filter_map(|text| text.to_str().ok());
        let mut challenges =
            headers.flat_map(|text| http_auth::parse_challenges(text).unwrap_or_default());
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        if let Some(token) = own.as_ref().and_then(|own| own.registry_token.clone()) {
            return Ok(Some(Login::Bearer(token)));
        }
        let Some(bearer) = bearer else { return Ok(own.map(Login::Basic)) };
        let given = |key: &str| {
            bearer
                .params
                .iter()
                .find(|(own, _)| own.eq_ignore_ascii_case(key))
                .map(|(_, value)| value.to_unescaped())
        };
        let realm = given("realm").and_then(|realm| Url::parse(&realm).ok());
        let realm = realm.ok_or_else(|| Failure::lasting("it names no server for tokens"))?;
        if own.is_some() && realm.scheme() != "https" && host.base.starts_with("https:") {
            return Err(Failure::lasting("it asks for the login to be sent without TLS"));
        }
        let mut form = vec![(
            "scope",
            given("scope").unwrap_or(format!("repository:{}:pull", self.repository)),
        )];
        form.extend(given("service").map(|service| ("service", service)));
        let request = match own.as_ref().and_then(|own| own.identity_token.clone()) {
            Some(token) => {
                let fixed = [("grant_type", "refresh_token"), ("client_id", "sandbox-driver")];
                form.extend(fixed.map(|(key, value)| (key, value.to_owned())));
                form.push(("refresh_token", token));
                with(host.client.post(realm), own_headers, None).form(&form)
            }
            None => with(host.client.get(realm).query(&form), own_headers, own.map(Login::Basic)),
        };
        let answer = body(accepted(request.send().await?).await?, REPLY_BYTES).await?;
        let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
        let token = ["token", "access_token"]
            .into_iter()
            .find_map(|key| answer[key].as_str().filter(|token| !token.is_empty()));
        Ok(Some(Login::Bearer(
            token.ok_or_else(|| Failure::lasting("its server for tokens gave none"))?.to_owned(),
        )))
    }
}

fn with(request: RequestBuilder, headers: &HeaderMap, login: Option<Login>) -> RequestBuilder {
    let mut headers = headers.clone();
    if login.is_some() {
        headers.remove(AUTHORIZATION);
    }
    let request = request.headers(headers);
    match login {
        Some(Login::Basic(own)) => request.basic_auth(own.username, Some(own.password)),
        Some(Login::Bearer(token)) => request.bearer_auth(token),
        None => request,
    }
}

async fn accepted(reply: Response) -> Result<Response, Failure> {
    let status = reply.status();
    if status.is_success() {
        return Ok(reply);
    }
    let may_pass = status.is_server_error()
        || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status);
    let asked =
        reply.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
    let said: Value = serde_json::from_slice(&body(reply, REPLY_BYTES).await.unwrap_or_default())
        .unwrap_or_default();
    let words = said["errors"][0]["message"]
        .as_str()
        .map(|words| format!(", {:?}", excerpt(words)))
        .unwrap_or_default();
    Err(Failure {
        why: format!("{status}{words}"),
        retry_after: may_pass.then(|| Duration::from_secs(asked.unwrap_or(0))),
    })
}

async fn body(mut reply: Response, limit: u64) -> Result<Vec<u8>, Failure> {
    let (mut bytes, announced) = (Vec::new(), reply.content_length().unwrap_or(0));
    while announced.max(bytes.len() as u64) <= limit {
        let Some(chunk) = reply.chunk().await? else { return Ok(bytes) };
        bytes.extend(chunk);
    }
    Err(Failure::lasting(format!("its reply is larger than the limit of {} MiB", limit >> 20)))
}

struct Download {
    registry: Arc<Registry>,
    path: String,
    size: u64,
    done: u64,
    /// The reply that is being read, and how many of its bytes are here already.
    reply: Option<(Response, u64)>,
    /// How often it has broken off since it last got any further.
    breaks: usize,
}

impl Download {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        while self.done < self.size {
            let (mut reply, known) = match self.reply.take() {
                Some(reading) => reading,
                None => {
                    let reply = self
                        .registry
                        .fetch(&self.path, true, self.done, |reply| async { Ok(reply) })
                        .await?;
                    let known =
                        if reply.status() == StatusCode::PARTIAL_CONTENT { 0 } else { self.done };
                    (reply, known)
                }
            };
            let why = match reply.chunk().await {
                Ok(Some(chunk)) => {
                    let old = known.min(chunk.len() as u64);
                    let end = (chunk.len() as u64).min(old.saturating_add(self.size - self.done));
                    (self.reply, self.done) = (Some((reply, known - old)), self.done + end - old);
                    if old == end {
                        continue;
                    }
                    self.breaks = 0;
                    return Ok(Some(chunk.slice(old as usize..end as usize)));
                }
                Ok(None) => "it ends early".to_owned(),
                Err(error) => Failure::from(error).why,
            };
            let wait = BACKOFF
                .get(self.breaks)
                .ok_or_else(|| Error::runtime(format!("the download broke off: {why}")))?;
            self.breaks += 1;
            tokio::time::sleep(*wait).await;
        }
        Ok(None)
    }
}
