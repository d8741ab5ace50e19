//! A proxy on the runtime's socket that acts out a [`LinkFault`].

mod grpc;
mod http1;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use sandbox_driver_conformance::LinkFault;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(crate) struct Proxy {
    pub socket: PathBuf,
    link: Arc<Link>,
    _accepting: JoinSet<()>,
}

/// The fault, as every connection sees it.
struct Link {
    upstream: PathBuf,
    fault: watch::Sender<LinkFault>,
    /// Calls that change something, since the fault was set.
    changes: AtomicUsize,
    holding: AtomicBool,
}

/// What is to be done with one call.
#[derive(Clone, Copy, PartialEq)]
enum Treatment {
    Pass,
    HoldRequest,
    HoldReply,
    UnknownState,
    NullState,
}

impl Proxy {
    pub(crate) fn start(socket: PathBuf, upstream: PathBuf, grpc: bool) -> Result<Self> {
        let link = Link {
            upstream,
            fault: watch::Sender::default(),
            changes: 0.into(),
            holding: false.into(),
        };
        let (listener, link, mut accepting) =
            (UnixListener::bind(&socket)?, Arc::new(link), JoinSet::new());
        let shared = link.clone();
        accepting.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let link = shared.clone();
                // A connection that breaks has nobody to tell but its client, which sees it close.
                tokio::spawn(async move {
                    let daemon = link.connect().await?;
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
        self.link.changes.store(0, Ordering::SeqCst);
        self.link.holding.store(false, Ordering::SeqCst);
        self.link.fault.send_replace(fault);
    }

    pub(crate) fn is_holding(&self) -> bool {
        self.link.holding.load(Ordering::SeqCst)
    }
}

impl Link {
    async fn connect(&self) -> Result<UnixStream> {
        loop {
            match UnixStream::connect(&self.upstream).await {
                Err(_) if *self.fault.borrow() == LinkFault::HangWhileDown => {}
                connected => return Ok(connected?),
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Decides on a call, given whether it changes something, whether it asks for one container's
    /// state, and a text that names the container which it is about.
    fn treatment(&self, changes: bool, inspects: bool, about: &str) -> Treatment {
        match &*self.fault.borrow() {
            LinkFault::HoldReplies(id) if about.contains(id.as_str()) => Treatment::HoldReply,
            LinkFault::UnknownState(id) if inspects && about.contains(id.as_str()) => {
                Treatment::UnknownState
            }
            LinkFault::NullState(id) if inspects && about.contains(id.as_str()) => {
                Treatment::NullState
            }
            LinkFault::HoldChange { skip, applied }
                if changes && self.changes.fetch_add(1, Ordering::SeqCst) == *skip =>
            {
                if *applied {
                    Treatment::HoldReply
                } else {
                    Treatment::HoldRequest
                }
            }
            _ => Treatment::Pass,
        }
    }

    /// How late a request is, and how late its reply.
    fn delays(&self, signals: bool) -> (Duration, Duration) {
        match *self.fault.borrow() {
            LinkFault::SlowSignals(delay) if signals => (delay, delay),
            LinkFault::SlowReplies(delay) => (Duration::ZERO, delay),
            _ => (Duration::ZERO, Duration::ZERO),
        }
    }

    /// Waits until the present fault is lifted.
    async fn hold(&self) {
        self.holding.store(true, Ordering::SeqCst);
        self.until(|fault| {
            !matches!(fault, LinkFault::HoldReplies(_) | LinkFault::HoldChange { .. })
        })
        .await;
    }

    async fn until(&self, holds: impl Fn(&LinkFault) -> bool) {
        // The sender is in `self`, so the wait cannot fail.
        drop(self.fault.subscribe().wait_for(holds).await);
    }

    async fn events_flow(&self) {
        self.until(|fault| *fault != LinkFault::StallEvents).await;
        pause(self.delays(false).1).await;
    }

    async fn events_cut(&self) {
        self.until(|fault| *fault == LinkFault::CutEvents).await;
    }
}

/// A sleep of no time would still wait for the timer's next tick.
async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
