//! The process of a command at the far end of a session.

use async_trait::async_trait;
use sandbox_driver_api::{Error, ExecProcess, ExecResult, Result, Signal, TerminalSize};
use sandbox_driver_wire::ClientMessage;
use tokio::sync::{mpsc, oneshot, watch};

/// How a command has ended, or why that is not known.
#[derive(Clone)]
pub(crate) struct End {
    pub result: Option<ExecResult>,
    pub error: Option<Error>,
}

/// What a handle has its session send.
pub(crate) enum Order {
    Ack(u64),
    /// A message that is made from its id, and where its reply goes.
    Ask(Box<dyn FnOnce(u64) -> ClientMessage + Send>, oneshot::Sender<Result<()>>),
}

pub(crate) struct Process {
    pub orders: mpsc::UnboundedSender<Order>,
    pub end: watch::Receiver<Option<End>>,
    /// The error for a session that is gone.
    pub lost: Error,
}

impl Process {
    async fn end(&self) -> End {
        let end = self.end.clone().wait_for(Option::is_some).await.ok().and_then(|end| end.clone());
        end.unwrap_or_else(|| End { result: None, error: Some(self.lost.clone()) })
    }

    async fn ask(&self, message: impl FnOnce(u64) -> ClientMessage + Send + 'static) -> Result<()> {
        let (reply, replied) = oneshot::channel();
        self.orders.send(Order::Ask(Box::new(message), reply)).ok();
        match replied.await {
            Ok(reply) => reply,
            // The session is over, which is no failure if the command is too.
            Err(_) => self.result().await.map(drop),
        }
    }
}

#[async_trait]
impl ExecProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        let End { result, error } = self.end().await;
        error.map_or(Ok(result.and_then(|result| result.code)), Err)
    }

    async fn result(&self) -> Result<ExecResult> {
        match self.end().await {
            End { result: None, error: Some(error) } => Err(error),
            End { result, .. } => Ok(result.unwrap_or_default()),
        }
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.ask(move |id| ClientMessage::Resize { id, columns: size.columns, rows: size.rows })
            .await
    }

    async fn signal(&self, signal: Signal) -> Result<()> {
        self.ask(move |id| ClientMessage::Signal { id, signal }).await
    }

    async fn kill(&self) -> Result<()> {
        self.ask(|id| ClientMessage::Kill { id }).await
    }
}
