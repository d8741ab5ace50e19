//! A server, from its settings to its shutdown.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use futures::future::join;
use sandbox_driver_api::{Result, SandboxDriver};
use tokio::time::timeout;

use crate::call::Activity;
use crate::config::{Config, Limits};
use crate::listen::{Listen, Listener};
use crate::policy::Allow;
use crate::tokens::Tokens;
use crate::{connections, routes};

/// How long the last replies get to be read.
const FLUSH: Duration = Duration::from_secs(3);

/// Serves a driver. Clones share the count of calls, and shut down together.
#[derive(Clone)]
pub struct Server {
    config: Config,
    activity: Arc<Activity>,
}

impl Server {
    /// A server with no tokens, that allows nothing which reaches the host.
    pub fn new(driver: Arc<dyn SandboxDriver>) -> Self {
        let (allowed, limits) = Default::default();
        let config = Config { driver, tokens: None, allowed, limits, metrics: None };
        Self { config, activity: Arc::default() }
    }

    /// Asks each caller for one of these.
    #[must_use]
    pub fn tokens(mut self, tokens: Tokens) -> Self {
        self.config.tokens = Some(tokens);
        self
    }

    /// Lets every caller have these too.
    #[must_use]
    pub fn allow(mut self, allowed: impl IntoIterator<Item = Allow>) -> Self {
        self.config.allowed.extend(allowed);
        self
    }

    /// Sets the limits.
    #[must_use]
    pub fn limits(mut self, limits: Limits) -> Self {
        self.config.limits = limits;
        self
    }

    /// Serves what `render` gives at `/metrics`. The server records its own through the `metrics`
    /// crate, as the driver does.
    #[must_use]
    pub fn metrics(mut self, render: impl Fn() -> String + Send + Sync + 'static) -> Self {
        self.config.metrics = Some(Arc::new(render));
        self
    }

    /// The routes, to mount in an axum application.
    ///
    /// Without [tokens](Self::tokens), whoever reaches them is the operator, unless the application
    /// names a [`Caller`](crate::Caller). TLS and the limit on connections are the application's too.
    ///
    /// ```no_run
    /// # use sandbox_driver_server::{Server, axum};
    /// # async fn mount(server: Server, listener: tokio::net::TcpListener) -> std::io::Result<()> {
    /// let app = axum::Router::new().nest("/sandboxes", server.router());
    /// let stop = async move {
    ///     tokio::signal::ctrl_c().await.ok();
    ///     server.shutdown().await;
    /// };
    /// axum::serve(listener, app).with_graceful_shutdown(stop).await
    /// # }
    /// ```
    pub fn router(&self) -> Router {
        routes::router(Arc::new(self.config.clone()), self.activity.clone())
    }

    /// Begins to listen, if that is [safe](Listen::check).
    pub async fn bind(self, listen: Listen) -> Result<Listening> {
        listen.check(self.config.tokens.is_some())?;
        Ok(Listening { listener: listen.bind().await?, server: self })
    }

    /// Refuses new calls, ends watches and logs, and waits for the calls and sessions that are under
    /// way, for up to [`Limits::shutdown`]. It does nothing to any sandbox.
    pub async fn shutdown(&self) {
        let Activity { work, closing, closed, .. } = &*self.activity;
        closing.cancel();
        work.close();
        if timeout(self.config.limits.shutdown, work.wait()).await.is_err() {
            tracing::warn!(calls = work.len(), "the shutdown waits no longer");
        }
        closed.cancel();
        timeout(FLUSH, work.wait()).await.ok();
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Config { tokens, allowed, limits, .. } = &self.config;
        (f.debug_struct("Server").field("tokens", tokens).field("allowed", allowed))
            .field("limits", limits)
            .finish_non_exhaustive()
    }
}

/// A server that has its socket. Callers wait until it [runs](Self::run).
pub struct Listening {
    server: Server,
    listener: Listener,
}

impl Listening {
    /// The URL at which a client reaches it.
    pub fn url(&self) -> &str {
        &self.listener.url
    }

    /// Serves until `stop` completes, and then [shuts down](Server::shutdown).
    pub async fn run(self, stop: impl Future<Output = ()>) {
        let Self { server, listener } = self;
        let closing = &server.activity.closing;
        let accepting =
            connections::accept(listener, server.router(), server.config.limits, closing.clone());
        let stopping = async {
            closing.run_until_cancelled(stop).await;
            server.shutdown().await;
        };
        let (mut connections, ()) = join(accepting, stopping).await;
        timeout(FLUSH, async { while connections.join_next().await.is_some() {} }).await.ok();
    }
}

impl fmt::Debug for Listening {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listening").field("url", &self.url()).finish_non_exhaustive()
    }
}
