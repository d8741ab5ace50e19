//! What a command that the runtime itself runs is lacking: a timeout, and an end with its container.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{BoxFuture, Shared};
use futures::{FutureExt, StreamExt, stream};
use sandbox_driver_api::{Error, ErrorKind, Exec, ExecProcess, OutputStream, Result, TerminalSize};
use tokio::sync::watch;

use super::spawner::Spawner;

/// How long after its container's end a command's output and code may still come. Neither ever
/// ends if the shim died first.
pub const LAST_OUTPUT: Duration = Duration::from_secs(5);
/// A command ends just in time, and the runtime says so just too late.
const LAST_CHECK: Duration = Duration::from_millis(100);
/// In the environment of each command, so that its processes can be found from inside.
pub const EXEC_MARK: &str = "SANDBOX_EXEC_ID";
/// A script for `sh -c` that kills every process whose environment holds `$0`, until none is left.
pub const KILL_MARKED: &str = r#"command -v grep >/dev/null || exit 127
while found=$(grep -ls "$0" /proc/[0-9]*/environ); [ -n "$found" ]; do
    for file in $found; do file=${file#/proc/}; kill -9 "${file%/*}"; done
done; exit 0"#;

struct Process {
    command: Arc<dyn ExecProcess>,
    /// Set when its time has run out, and then to the outcome of killing it.
    expiry: watch::Sender<Expiry>,
    /// Completes once the container's task has ended.
    orphaned: Shared<BoxFuture<'static, ()>>,
}

#[derive(Clone)]
enum Expiry {
    Pending,
    /// It ended in time.
    Needless,
    Killing,
    Killed(Error),
}

/// Kills a command that has just started once `limit` has passed, and gives up on it soon after
/// its container has `ended`.
pub fn bound_command(
    Exec { stdin, output, process, .. }: Exec,
    limit: Option<Duration>,
    ended: impl Future<Output = ()> + Send + 'static,
    spawner: &Spawner,
) -> Exec {
    let (expiry, orphaned) = (watch::Sender::new(Expiry::Pending), ended.boxed().shared());
    let process = Arc::new(Process { command: process, expiry, orphaned });
    let output = until_orphaned(output, process.clone());
    let Some(limit) = limit else { return Exec::new(stdin, output, process) };
    spawner.spawn(process.clone().enforce(limit));
    let (cut, last) = (process.clone(), process.clone());
    let output = output.take_until(async move { cut.expired().await });
    let verdict = stream::once(async move { last.in_time().await.err().map(Err) });
    Exec::new(stdin, output.chain(verdict.filter_map(std::future::ready)).boxed(), process)
}

/// Ends the output with an error if it falls silent for good.
fn until_orphaned(output: OutputStream, process: Arc<Process>) -> OutputStream {
    let next = async |state: Option<(OutputStream, Arc<Process>)>| {
        let (mut output, process) = state?;
        tokio::select! {
            biased;
            piece = output.next() => Some((piece?, Some((output, process)))),
            () = process.given_up() => {
                let error = Error::runtime("the container ended, and the output broke off");
                Some((Err(error.with_outcome_unknown()), None))
            }
        }
    };
    stream::unfold(Some((output, process)), next).fuse().boxed()
}

impl Process {
    async fn given_up(&self) {
        self.orphaned.clone().await;
        tokio::time::sleep(LAST_OUTPUT).await;
    }

    async fn enforce(self: Arc<Self>, limit: Duration) {
        let mut expiry = self.expiry.subscribe();
        if tokio::time::timeout(limit, expiry.changed()).await.is_ok() {
            return;
        }
        // A caller who is still reading has not asked whether it ended.
        if let Ok(Ok(_)) = tokio::time::timeout(LAST_CHECK, self.command.wait()).await {
            return;
        }
        let pending = |expiry: &mut Expiry| {
            matches!(expiry, Expiry::Pending).then(|| *expiry = Expiry::Killing).is_some()
        };
        if self.expiry.send_if_modified(pending) {
            let left = self.kill().await.err().map(|error| format!(", and may still run: {error}"));
            let message =
                format!("the command did not end within {limit:?}{}", left.unwrap_or_default());
            self.expiry.send_replace(Expiry::Killed(
                Error::new(ErrorKind::Timeout, message).with_outcome_unknown(),
            ));
        }
    }

    /// Waits until the command has been killed for taking too long.
    async fn expired(&self) -> Error {
        let mut expiry = self.expiry.subscribe();
        loop {
            if let Expiry::Killed(error) = &*expiry.borrow_and_update() {
                return error.clone();
            }
            // The sender is in `self`, so the wait cannot fail.
            let _ = expiry.changed().await;
        }
    }

    /// Fails if the command's time has run out.
    async fn in_time(&self) -> Result<()> {
        let late = matches!(*self.expiry.borrow(), Expiry::Killing | Expiry::Killed(_));
        if late { Err(self.expired().await) } else { Ok(()) }
    }
}

#[async_trait]
impl ExecProcess for Process {
    async fn wait(&self) -> Result<Option<i32>> {
        let code = tokio::select! {
            code = self.command.wait() => code,
            error = self.expired() => Err(error),
            () = self.given_up() => Ok(None),
        };
        let pending = |expiry: &mut Expiry| {
            matches!(expiry, Expiry::Pending).then(|| *expiry = Expiry::Needless).is_some()
        };
        if code.is_ok() {
            self.expiry.send_if_modified(pending);
        }
        self.in_time().await.and(code)
    }

    async fn resize(&self, size: TerminalSize) -> Result<()> {
        self.command.resize(size).await
    }

    async fn kill(&self) -> Result<()> {
        self.command.kill().await
    }
}
