//! A server on loopback, and the ways to talk to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use sandbox_driver::memory::{Flavor, Simulation};
use sandbox_driver::server::{Listen, Server};
use sandbox_driver::{
    ContainerSpec, DriverConfig, Event, RemoteDriver, RemoteOptions, SandboxDriver, SandboxSpec,
    WatchStream,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

pub(crate) const TOKENS: &str = "root\nfirst acme\nsecond zeta";
pub(crate) const AUTHORIZED: &str = "Authorization: Bearer root\r\n";

/// Fails the test, and does not hang it.
pub(crate) async fn soon<T>(work: impl Future<Output = T>) -> Result<T> {
    tokio::time::timeout(Duration::from_secs(20), work).await.context("it did not happen in time")
}

pub(crate) fn spec(name: &str) -> SandboxSpec {
    SandboxSpec::new(name, ContainerSpec::new("any"))
}

pub(crate) async fn simulated() -> Result<Arc<dyn SandboxDriver>> {
    Ok(Arc::new(Simulation::new(Flavor::Docker).driver(DriverConfig::new("state")).await?))
}

pub(crate) fn client(url: &str, token: &str) -> Result<RemoteDriver> {
    Ok(RemoteDriver::new(url, RemoteOptions::default().token(token))?)
}

pub(crate) struct Running {
    pub url: String,
    stop: oneshot::Sender<()>,
    task: JoinHandle<()>,
}

impl Running {
    /// On a free port, with [`TOKENS`].
    pub(crate) async fn start(server: Server) -> Result<Self> {
        Self::on(server.tokens(TOKENS.parse()?), Listen::new("127.0.0.1:0")?).await
    }

    pub(crate) async fn on(server: Server, listen: Listen) -> Result<Self> {
        let (listening, (stop, stopped)) = (server.bind(listen).await?, oneshot::channel());
        let url = listening.url().to_owned();
        Ok(Self { url, stop, task: tokio::spawn(listening.run(async { _ = stopped.await })) })
    }

    pub(crate) fn client(&self, token: &str) -> Result<RemoteDriver> {
        client(&self.url, token)
    }

    /// Begins a shutdown, and gives its end.
    pub(crate) fn stop(self) -> JoinHandle<()> {
        drop(self.stop);
        self.task
    }

    pub(crate) async fn connect(&self) -> Result<TcpStream> {
        Ok(TcpStream::connect(self.url.trim_start_matches("http://")).await?)
    }

    /// Sends a request like `GET /health`, and leaves its reply unread.
    pub(crate) async fn send(&self, route: &str, headers: &str, body: &str) -> Result<TcpStream> {
        let mut stream = self.connect().await?;
        let is_framed = headers.contains("Content-Length") || headers.contains("chunked");
        let length =
            if is_framed { String::new() } else { format!("Content-Length: {}\r\n", body.len()) };
        let request = format!(
            "{route} HTTP/1.1\r\nHost: here\r\nConnection: close\r\n{headers}{length}\r\n{body}"
        );
        stream.write_all(request.as_bytes()).await?;
        Ok(stream)
    }

    /// The status and the rest of a request's reply.
    pub(crate) async fn ask(
        &self,
        route: &str,
        headers: &str,
        body: &str,
    ) -> Result<(u16, String)> {
        let mut reply = String::new();
        soon(self.send(route, headers, body).await?.read_to_string(&mut reply)).await??;
        Ok((reply.split(' ').nth(1).context("no reply")?.parse()?, reply))
    }
}

/// A watch's items up to its next `Synced`, as words.
pub(crate) async fn until_synced(events: &mut WatchStream) -> Result<Vec<String>> {
    let mut seen = Vec::new();
    loop {
        seen.push(match soon(events.next()).await?.context("the watch has ended")? {
            Ok(Event::Synced) => return Ok(seen),
            Ok(Event::Status { status, .. }) => format!("{} {}", status.name, status.phase),
            Ok(Event::Deleted(gone)) => format!("{} deleted", gone.name),
            Ok(Event::Unselected { name, .. }) => format!("{name} unselected"),
            Ok(other) => format!("{other:?}"),
            Err(error) => error.kind().to_string(),
        });
    }
}
