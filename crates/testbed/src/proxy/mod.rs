//! A proxy on the runtime's socket that injects a [`LinkFault`].

mod api_server;
mod grpc;
mod http1;
mod link;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
pub(crate) use api_server::ApiProxy;
use link::Link;
use sandbox_driver_conformance::LinkFault;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

pub(crate) struct Proxy {
    pub socket: PathBuf,
    link: Arc<Link>,
    _accepting: JoinSet<()>,
}

impl Proxy {
    pub(crate) fn start(socket: PathBuf, upstream: PathBuf, grpc: bool) -> Result<Self> {
        let (listener, link, mut accepting) =
            (UnixListener::bind(&socket)?, Arc::new(Link::default()), JoinSet::new());
        let shared = link.clone();
        accepting.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (link, upstream) = (shared.clone(), upstream.clone());
                // A connection that breaks has nobody to tell but its client, which sees it close.
                tokio::spawn(async move {
                    let daemon = link
                        .connect(|| async { Ok(UnixStream::connect(&upstream).await?) })
                        .await?;
                    if grpc {
                        grpc::relay(client, daemon, link).await
                    } else {
                        http1::relay(client, daemon, &link).await
                    }
                });
            }
        });
        Ok(Self { socket, link, _accepting: accepting })
    }

    pub(crate) fn set(&self, fault: LinkFault) {
        self.link.set(fault);
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.link.is_holding()
    }
}
