//! What the present [`LinkFault`] does to each call.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::Result;
use sandbox_driver_conformance::LinkFault;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;

/// The fault, as every connection sees it.
#[derive(Default)]
pub(super) struct Link {
    fault: watch::Sender<LinkFault>,
    /// Calls that change something, since the fault was set.
    changes: AtomicUsize,
    holding: AtomicBool,
}

/// What is to be done with one call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Treatment {
    Pass,
    HoldRequest,
    HoldReply,
    UnknownState,
    NullState,
}

impl Link {
    pub(super) fn fault(&self) -> LinkFault {
        self.fault.borrow().clone()
    }

    pub(super) fn set(&self, fault: LinkFault) {
        self.changes.store(0, Ordering::SeqCst);
        self.holding.store(false, Ordering::SeqCst);
        self.fault.send_replace(fault);
    }

    pub(super) fn is_holding(&self) -> bool {
        self.holding.load(Ordering::SeqCst)
    }

    pub(super) async fn connect<T, F: Future<Output = Result<T>>>(
        &self,
        connect: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match connect().await {
                Err(_) if *self.fault.borrow() == LinkFault::HangWhileDown => {}
                connected => return connected,
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Decides on a call, given whether it changes something, whether it asks for one container's
    /// state, and a text that names the container which it is about.
    pub(super) fn treatment(&self, changes: bool, inspects: bool, about: &str) -> Treatment {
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
    pub(super) fn delays(&self, signals: bool) -> (Duration, Duration) {
        match *self.fault.borrow() {
            LinkFault::SlowSignals(delay) if signals => (delay, delay),
            LinkFault::SlowReplies(delay) => (Duration::ZERO, delay),
            _ => (Duration::ZERO, Duration::ZERO),
        }
    }

    /// Waits until the present fault is lifted.
    pub(super) async fn hold(&self) {
        self.holding.store(true, Ordering::SeqCst);
        self.until(|fault| {
            !matches!(fault, LinkFault::HoldReplies(_) | LinkFault::HoldChange { .. })
        })
        .await;
    }

    pub(super) async fn until(&self, holds: impl Fn(&LinkFault) -> bool) {
        // The sender is in `self`, so the wait cannot fail.
        drop(self.fault.subscribe().wait_for(holds).await);
    }

    pub(super) async fn events_flow(&self) {
        self.until(|fault| *fault != LinkFault::StallEvents).await;
        pause(self.delays(false).1).await;
    }

    /// Passes a reply or a stream of events on, held or as late as the fault has it.
    pub(super) async fn relay_reply(
        &self,
        mut from_daemon: impl AsyncRead + Unpin,
        mut to_client: impl AsyncWrite + Unpin,
        (treatment, is_events): (Treatment, bool),
        mut delay: Duration,
    ) -> Result<()> {
        let mut reply = Vec::with_capacity(1 << 16);
        while from_daemon.read_buf(&mut reply).await? > 0 {
            if treatment == Treatment::HoldReply {
                self.hold().await;
            } else if is_events {
                self.events_flow().await;
            } else {
                pause(std::mem::take(&mut delay)).await;
            }
            to_client.write_all(&reply).await?;
            reply.clear();
        }
        Ok(())
    }

    pub(super) async fn events_cut(&self) {
        self.until(|fault| *fault == LinkFault::CutEvents).await;
    }
}

/// A sleep of no time would still wait for the timer's next tick.
pub(super) async fn pause(time: Duration) {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
}
