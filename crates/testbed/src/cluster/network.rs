//! The way into the cluster's network, to which this machine has no route.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::task::JoinSet;

use super::hosts::{CONTROL_PLANE, Hosts};

const BUFFER: usize = 1 << 16;

/// The control plane's network namespace.
#[derive(Clone)]
pub(super) struct Network(Arc<File>);

impl Network {
    pub(super) fn of(hosts: &Hosts) -> Result<Self> {
        Ok(Self(Arc::new(File::open(hosts.proc_path(CONTROL_PLANE, "ns/net")?)?)))
    }

    /// A socket stays in the namespace where it was made, so only a passing thread need enter that.
    pub(super) async fn connect(self, address: SocketAddr) -> Result<TcpStream> {
        let (made, socket) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || {
            made.send(enter(self.0.as_fd()).and_then(|()| TcpSocket::new_v4()))
        });
        let stream = socket.await.context("no socket was made")??.connect(address).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Relays a free port of this machine's loopback until the task is ended: each connection to the
    /// first of the addresses that takes it.
    pub(super) async fn forward<F: Future<Output = Result<Vec<SocketAddr>>> + Send + 'static>(
        &self,
        addresses: impl Fn() -> F + Send + 'static,
        tasks: &mut JoinSet<()>,
    ) -> Result<SocketAddr> {
        let (listener, network) = (TcpListener::bind("127.0.0.1:0").await?, self.clone());
        let local = listener.local_addr()?;
        tasks.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                // A connection that breaks has nobody to tell but its client, which sees it close.
                tokio::spawn(network.clone().relay(client, addresses()));
            }
        });
        Ok(local)
    }

    async fn relay(
        self,
        mut client: TcpStream,
        addresses: impl Future<Output = Result<Vec<SocketAddr>>>,
    ) -> Result<()> {
        client.set_nodelay(true)?;
        for address in addresses.await? {
            if let Ok(mut server) = self.clone().connect(address).await {
                copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER, BUFFER).await?;
                break;
            }
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
fn enter(namespace: std::os::fd::BorrowedFd<'_>) -> std::io::Result<()> {
    use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
    Ok(move_into_link_name_space(namespace, Some(LinkNameSpaceType::Network))?)
}

#[cfg(not(target_os = "linux"))]
fn enter(_: std::os::fd::BorrowedFd<'_>) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
