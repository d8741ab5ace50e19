//! New connections to a server.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::BoxFuture;
use hyper::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use sandbox_driver_api::Result;
use sandbox_driver_wire::KEEPALIVE;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use crate::address::Place;
use crate::options::RemoteOptions;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A stream that hyper's pool can keep.
pub(crate) trait Link: AsyncRead + AsyncWrite + Send {}

impl<T: AsyncRead + AsyncWrite + Send> Link for T {}

impl Connection for Pin<Box<dyn Link>> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

#[derive(Clone)]
pub(crate) struct Connector {
    place: Arc<Place>,
    tls: Option<TlsConnector>,
}

impl Connector {
    pub(crate) fn new(place: Place, options: &RemoteOptions) -> Result<Self> {
        let is_tls = matches!(place, Place::Tcp { is_tls: true, .. });
        let tls = is_tls.then(|| crate::tls::config(options.ca_file.as_deref())).transpose()?;
        Ok(Self { place: Arc::new(place), tls: tls.map(|config| Arc::new(config).into()) })
    }

    async fn connect(self) -> io::Result<Pin<Box<dyn Link>>> {
        let (host, port) = match &*self.place {
            Place::Unix(path) => return Ok(Box::pin(UnixStream::connect(path).await?)),
            Place::Tcp { host, port, .. } => (host, *port),
        };
        let stream = TcpStream::connect((host.as_str(), port)).await?;
        stream.set_nodelay(true)?;
        // A call's connection is silent until its reply. This keeps a NAT from forgetting it, and
        // finds out if the other end has.
        let probes = TcpKeepalive::new().with_time(3 * KEEPALIVE).with_interval(KEEPALIVE);
        SockRef::from(&stream).set_tcp_keepalive(&probes.with_retries(3))?;
        let Some(tls) = &self.tls else { return Ok(Box::pin(stream)) };
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        Ok(Box::pin(tls.connect(name, stream).await?))
    }
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Pin<Box<dyn Link>>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connecting = self.clone().connect();
        Box::pin(async {
            let connected = tokio::time::timeout(CONNECT_TIMEOUT, connecting).await;
            Ok(TokioIo::new(connected.map_err(|_| io::ErrorKind::TimedOut)??))
        })
    }
}
