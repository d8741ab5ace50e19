//! [`RemoteDriver`]: each call of the trait as its route.

use std::any::Any;
use std::fmt;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use futures::{StreamExt, future, stream};
use hyper::Method;
use sandbox_driver_api::{
    Backoff, Bytes, Connection, ContainerOptions, CopyOptions, DeleteOptions, Deleted,
    DetachedCommand, DriverInfo, Error, ErrorKind, EventStream, Exec, ExecRequest, Exit, FileInfo,
    FileOptions, GcOptions, ImageInfo, ImageSummary, KillOptions, LabelOptions, Leftover,
    ListOptions, LogOptions, OutputStream, PauseOptions, PullOptions, Reader, RecoverOptions,
    RenewOptions, ReplaceOptions, Result, SandboxDriver, SandboxSpec, StartOptions, Stats, Status,
    StopOptions, SupervisorOptions, VolumeInfo, WatchOptions, WatchStream, excerpt,
};
use sandbox_driver_wire::{
    BackoffRequest, Expiry, LogEvent, PullEvent, PullRequest, SnapshotRequest,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::client::Client;
use crate::events::Events;
use crate::options::RemoteOptions;
use crate::route::{BYTES, Route, segment};
use crate::{archives, session, watch};

/// A [`SandboxDriver`] that calls a server. It needs a Tokio runtime.
///
/// A spec's `env_files` and its files' `source` are read here. A bind mount's source, a device and a
/// seccomp profile are paths on the server's host.
pub struct RemoteDriver {
    client: Client,
    closed: CancellationToken,
    _kept: Option<Box<dyn Any + Send + Sync>>,
}

impl RemoteDriver {
    /// A driver for `http://HOST:PORT`, `https://HOST:PORT` or `http+unix:///path`. The first two may
    /// have the path at which the API is mounted. It connects when it is first called.
    pub fn new(url: &str, options: RemoteOptions) -> Result<Self> {
        Ok(Self {
            client: Client::new(url, &options)?,
            closed: CancellationToken::new(),
            _kept: None,
        })
    }

    /// Keeps something for as long as the driver lives, such as a tunnel or a server of its own.
    #[must_use]
    pub fn keeping(mut self, kept: impl Any + Send + Sync) -> Self {
        self._kept = Some(Box::new(kept));
        self
    }

    async fn post<T: DeserializeOwned>(
        &self,
        name: &str,
        rest: &str,
        body: impl Serialize,
    ) -> Result<T> {
        self.client.json(Route::of(Method::POST, name, rest)?.json(&body)?).await
    }

    async fn get<T: DeserializeOwned>(
        &self,
        name: &str,
        rest: &str,
        options: impl Serialize,
    ) -> Result<T> {
        self.client.json(Route::of(Method::GET, name, rest)?.query(&options)?).await
    }

    async fn done(&self, route: Route) -> Result<()> {
        self.client.call(route).await.map(drop)
    }
}

/// The spec with this machine's files in it.
async fn whole(mut spec: SandboxSpec) -> Result<SandboxSpec> {
    spec.validate()?;
    spec.inline_files(tokio::fs::File::open, |key| std::env::var(key).ok()).await?;
    Ok(spec)
}

fn at_file(
    method: Method,
    name: &str,
    rest: &str,
    path: &str,
    options: &FileOptions,
) -> Result<Route> {
    options.validate(path)?;
    Route::of(method, name, rest)?.parameter("path", path).query(options)
}

fn at_command(method: Method, name: &str, id: &str, rest: &str) -> Result<Route> {
    let unknown =
        || Error::new(ErrorKind::CommandNotFound, format!("there is no command {:?}", excerpt(id)));
    Route::of(method, name, &format!("/commands/{}{rest}", segment(id).ok_or_else(unknown)?))
}

#[async_trait]
impl SandboxDriver for RemoteDriver {
    async fn info(&self) -> Result<DriverInfo> {
        let mut info: DriverInfo = self.client.json(Route::new(Method::GET, "/v1/info")).await?;
        self.client.url().clone_into(&mut info.endpoint);
        Ok(info)
    }

    async fn create(&self, spec: SandboxSpec) -> Result<Status> {
        self.client.json(Route::new(Method::POST, "/v1/sandboxes").json(&whole(spec).await?)?).await
    }

    async fn start(&self, name: &str) -> Result<Status> {
        self.start_with(name, StartOptions::default()).await
    }

    async fn start_with(&self, name: &str, options: StartOptions) -> Result<Status> {
        self.post(name, "/start", options).await
    }

    async fn stop(&self, name: &str, options: StopOptions) -> Result<Status> {
        self.post(name, "/stop", options).await
    }

    async fn restart(&self, name: &str, options: StopOptions) -> Result<Status> {
        self.post(name, "/restart", options).await
    }

    async fn kill(&self, name: &str, options: KillOptions) -> Result<Status> {
        self.post(name, "/kill", options).await
    }

    async fn pause(&self, name: &str) -> Result<Status> {
        self.pause_with(name, PauseOptions::default()).await
    }

    async fn pause_with(&self, name: &str, options: PauseOptions) -> Result<Status> {
        self.post(name, "/pause", options).await
    }

    async fn resume(&self, name: &str) -> Result<Status> {
        self.resume_with(name, PauseOptions::default()).await
    }

    async fn resume_with(&self, name: &str, options: PauseOptions) -> Result<Status> {
        self.post(name, "/resume", options).await
    }

    async fn recover(&self, name: &str, options: RecoverOptions) -> Result<Status> {
        self.post(name, "/recover", options).await
    }

    async fn replace(&self, spec: SandboxSpec, options: ReplaceOptions) -> Result<Status> {
        let spec = whole(spec).await?;
        self.client
            .json(Route::of(Method::PUT, &spec.name, "")?.query(&options)?.json(&spec)?)
            .await
    }

    async fn delete(&self, name: &str, options: DeleteOptions) -> Result<Option<Deleted>> {
        let Ok(route) = Route::of(Method::DELETE, name, "") else { return Ok(None) };
        self.client.json(route.query(&options)?).await
    }

    async fn label(&self, name: &str, options: LabelOptions) -> Result<Status> {
        self.post(name, "/label", options).await
    }

    async fn renew(&self, name: &str, options: RenewOptions) -> Result<Status> {
        self.post(name, "/renew", options).await
    }

    async fn status(&self, name: &str) -> Result<Status> {
        self.get(name, "", ()).await
    }

    async fn list(&self) -> Result<Vec<Status>> {
        self.list_with(ListOptions::default()).await
    }

    async fn list_with(&self, options: ListOptions) -> Result<Vec<Status>> {
        self.client.json(Route::new(Method::GET, "/v1/sandboxes").query(&options)?).await
    }

    async fn watch(&self) -> Result<EventStream> {
        let events = self.watch_with(WatchOptions::default()).await?;
        Ok(events.filter_map(|event| future::ready(event.ok())).boxed())
    }

    async fn watch_with(&self, options: WatchOptions) -> Result<WatchStream> {
        watch::open(self.client.clone(), options, self.closed.clone()).await
    }

    async fn history(&self, name: &str) -> Result<Vec<Exit>> {
        self.get(name, "/history", ()).await
    }

    async fn spec(&self, name: &str) -> Result<SandboxSpec> {
        self.get(name, "/spec", ()).await
    }

    async fn stats(&self, name: &str, options: ContainerOptions) -> Result<Stats> {
        self.get(name, "/stats", options).await
    }

    async fn gc(&self, options: GcOptions) -> Result<Vec<Leftover>> {
        self.client.json(Route::new(Method::POST, "/v1/gc").json(&options)?).await
    }

    async fn adopt(&self) -> Result<Vec<Status>> {
        self.client.json(Route::new(Method::POST, "/v1/adopt")).await
    }

    async fn finish(&self, name: &str) -> Result<()> {
        self.finish_with(name, SupervisorOptions::default()).await
    }

    async fn finish_with(&self, name: &str, options: SupervisorOptions) -> Result<()> {
        self.done(Route::of(Method::POST, name, "/finish")?.json(&options)?).await
    }

    async fn set_backoff(&self, name: &str, revision: u64, backoff: Backoff) -> Result<Status> {
        self.set_backoff_with(name, revision, backoff, SupervisorOptions::default()).await
    }

    async fn set_backoff_with(
        &self,
        name: &str,
        revision: u64,
        backoff: Backoff,
        options: SupervisorOptions,
    ) -> Result<Status> {
        self.post(name, "/backoff", BackoffRequest { revision, backoff, if_id: options.if_id })
            .await
    }

    async fn expire(&self, name: &str, options: SupervisorOptions) -> Result<Option<Duration>> {
        let Expiry { seconds_left } = self.post(name, "/expire", options).await?;
        let left = seconds_left.map(Duration::try_from_secs_f64).transpose();
        left.map_err(|error| self.client.nonsense(error))
    }

    async fn spawn(&self, name: &str, request: ExecRequest) -> Result<Exec> {
        request.validate()?;
        let route = Route::of(Method::GET, name, "/spawn")?;
        let (_, mut exec) = session::open(&self.client, route, Some(&request)).await?;
        exec.stdin.take_if(|_| !request.stdin);
        Ok(exec)
    }

    async fn spawn_detached(&self, name: &str, request: ExecRequest) -> Result<DetachedCommand> {
        self.post(name, "/commands", request).await
    }

    async fn list_commands(
        &self,
        name: &str,
        options: ContainerOptions,
    ) -> Result<Vec<DetachedCommand>> {
        self.get(name, "/commands", options).await
    }

    async fn attach_command(
        &self,
        name: &str,
        id: &str,
        options: ContainerOptions,
    ) -> Result<(DetachedCommand, Exec)> {
        let route = at_command(Method::GET, name, id, "/attach")?.query(&options)?;
        let (command, mut exec) = session::open(&self.client, route, None).await?;
        exec.stdin = None;
        Ok((command.ok_or_else(|| self.client.nonsense("it names no command"))?, exec))
    }

    async fn remove_command(&self, name: &str, id: &str, options: ContainerOptions) -> Result<()> {
        self.done(at_command(Method::DELETE, name, id, "")?.query(&options)?).await
    }

    async fn dial_with(
        &self,
        name: &str,
        port: u16,
        options: ContainerOptions,
    ) -> Result<Connection> {
        let route = Route::of(Method::GET, name, &format!("/ports/{port}"))?.query(&options)?;
        Ok(session::into_connection(session::open(&self.client, route, None).await?.1))
    }

    async fn logs(&self, name: &str, options: LogOptions) -> Result<OutputStream> {
        let route = Route::of(Method::GET, name, "/logs")?.query(&options)?;
        let pieces =
            stream::try_unfold(Events::open(&self.client, route).await?, async |mut events| {
                loop {
                    match events.next().await? {
                        LogEvent::End => return Ok(None),
                        event => match event.into_output()? {
                            Some(piece) => return Ok(Some((piece, events))),
                            None => continue,
                        },
                    }
                }
            });
        Ok(pieces.fuse().boxed())
    }

    async fn copy_in(
        &self,
        name: &str,
        folder: &str,
        archive: Reader,
        options: CopyOptions,
    ) -> Result<()> {
        let route =
            Route::of(Method::PUT, name, "/archive")?.parameter("path", folder).query(&options)?;
        archives::upload(&self.client, route, archive).await.map(drop)
    }

    async fn copy_out(&self, name: &str, path: &str, options: CopyOptions) -> Result<Reader> {
        let route =
            Route::of(Method::GET, name, "/archive")?.parameter("path", path).query(&options)?;
        archives::download(&self.client, route).await
    }

    async fn read_file(&self, name: &str, path: &str, options: FileOptions) -> Result<Bytes> {
        self.client.call(at_file(Method::GET, name, "/file", path, &options)?).await
    }

    async fn write_file(
        &self,
        name: &str,
        path: &str,
        content: Bytes,
        options: FileOptions,
    ) -> Result<()> {
        self.done(at_file(Method::PUT, name, "/file", path, &options)?.bytes(BYTES, content)).await
    }

    async fn stat(&self, name: &str, path: &str, options: FileOptions) -> Result<FileInfo> {
        self.client.json(at_file(Method::GET, name, "/stat", path, &options)?).await
    }

    async fn list_dir(
        &self,
        name: &str,
        path: &str,
        options: FileOptions,
    ) -> Result<Vec<FileInfo>> {
        self.client.json(at_file(Method::GET, name, "/dir", path, &options)?).await
    }

    async fn remove(&self, name: &str, path: &str, options: FileOptions) -> Result<()> {
        self.done(at_file(Method::DELETE, name, "/file", path, &options)?).await
    }

    async fn pull_image(&self, image: &str, options: PullOptions) -> Result<ImageInfo> {
        let request =
            PullRequest { image: image.to_owned(), credentials: options.credentials.clone() };
        let route = Route::new(Method::POST, "/v1/images/pull").json(&request)?;
        if !options.has_listener() {
            return self.client.json(route).await;
        }
        let mut events = Events::open(&self.client, route.parameter("progress", "true")).await?;
        loop {
            match events.next().await.map_err(Error::with_outcome_unknown)? {
                PullEvent::Progress(step) => options.report(step),
                PullEvent::Pulled { image } => return Ok(image),
                PullEvent::Error { error } => return Err(error),
                PullEvent::Other => {}
            }
        }
    }

    async fn load_image(&self, archive: &Path) -> Result<Vec<String>> {
        let route = Route::new(Method::POST, "/v1/images/load");
        let reply = archives::upload(&self.client, route, archives::open(archive).await?).await;
        let names =
            serde_json::from_slice(&reply.map_err(|error| error.context(archive.display()))?);
        names.map_err(|error| self.client.nonsense(error).with_outcome_unknown())
    }

    async fn inspect_image(&self, image: &str) -> Result<ImageInfo> {
        self.client.json(Route::new(Method::GET, "/v1/image").parameter("name", image)).await
    }

    async fn list_images(&self) -> Result<Vec<ImageSummary>> {
        self.client.json(Route::new(Method::GET, "/v1/images")).await
    }

    async fn remove_image(&self, image: &str) -> Result<()> {
        self.done(Route::new(Method::DELETE, "/v1/image").parameter("name", image)).await
    }

    async fn snapshot(
        &self,
        name: &str,
        image: &str,
        options: ContainerOptions,
    ) -> Result<ImageInfo> {
        let ContainerOptions { container, if_id, .. } = options;
        self.post(name, "/snapshot", SnapshotRequest { image: image.to_owned(), container, if_id })
            .await
    }

    async fn inspect_volume(&self, volume: &str) -> Result<Option<VolumeInfo>> {
        VolumeInfo::validate_name(volume)?;
        self.client.json(Route::new(Method::GET, format!("/v1/volumes/{volume}"))).await
    }
}

impl Drop for RemoteDriver {
    fn drop(&mut self) {
        self.closed.cancel();
    }
}

impl fmt::Debug for RemoteDriver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteDriver").field("url", &self.client.url()).finish_non_exhaustive()
    }
}
