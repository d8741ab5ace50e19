//! Conveniences that every driver gets.

use std::time::Duration;

use async_trait::async_trait;
use futures::StreamExt;

use crate::{
    DeleteOptions, Deleted, Error, ErrorKind, Event, ExecOutput, ExecRequest, Exit, ListOptions,
    Phase, Result, SandboxDriver, SandboxSpec, Selector, StartOptions, Status, WatchOptions,
};

/// Methods built from [`SandboxDriver`]. The waits use Tokio's timer.
#[async_trait]
pub trait SandboxDriverExt: SandboxDriver {
    /// Creates and starts a sandbox. If its command cannot start, the sandbox is deleted again.
    async fn run(&self, spec: SandboxSpec) -> Result<Status> {
        let Status { name, id, .. } = self.create(spec).await?;
        match self.start_with(&name, StartOptions::default().if_id(id.clone())).await {
            // Somebody has deleted it, and the name is another sandbox's by now.
            Err(error) if error.kind() == ErrorKind::Conflict => Err(error),
            Err(error) if !error.is_retryable() => {
                match self.delete(&name, DeleteOptions::default().if_id(id)).await {
                    Ok(_) => Err(error),
                    Err(left) => Err(error.context(format!("{name} is left behind ({left})"))),
                }
            }
            result => result,
        }
    }

    /// Deletes each sandbox that the selector selects now, and never a later one of the same name.
    /// A failure does not keep it from the others, and the first is returned.
    async fn delete_selected(
        &self,
        selector: Selector,
        options: DeleteOptions,
    ) -> Result<Vec<Deleted>> {
        let (mut deleted, mut outcome) = (Vec::new(), Ok(()));
        for Status { name, id, .. } in
            self.list_with(ListOptions::default().selector(selector)).await?
        {
            match self.delete(&name, options.clone().if_id(id)).await {
                Ok(gone) => deleted.extend(gone),
                // The name is another sandbox's by now, so this one is gone.
                Err(error) if error.kind() == ErrorKind::Conflict && !error.is_retryable() => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
        outcome.map(|()| deleted)
    }

    /// Runs a command with no input, and captures its output. To give it input, call
    /// [`Exec::communicate`](crate::Exec::communicate) on what [`spawn`](SandboxDriver::spawn) returns.
    async fn exec(&self, name: &str, request: ExecRequest) -> Result<ExecOutput> {
        self.spawn(name, request).await?.communicate(&[]).await
    }

    /// Waits until `verdict` makes something of the sandbox's status.
    ///
    /// Fails with `Timeout` after `timeout`, with `NotFound` if the sandbox is deleted, and with
    /// the watch's own error if that ends.
    async fn wait_for<T, F>(&self, name: &str, timeout: Duration, mut verdict: F) -> Result<T>
    where
        T: Send,
        F: for<'s> FnMut(&'s Status) -> Option<T> + Send,
    {
        let (mut phase, mut why, mut failure) = (None, String::new(), None);
        let wait = async {
            let mut events = self.watch_with(WatchOptions::default().name(name)).await?;
            while let Some(event) = events.next().await {
                failure = event.as_ref().err().cloned();
                match event {
                    Ok(Event::Status { status, .. }) => {
                        (phase, why) = (Some(status.phase), conditions(&status));
                        if let Some(found) = verdict(&status) {
                            return Ok(found);
                        }
                    }
                    Ok(Event::Synced) if phase.is_some() => {}
                    Ok(Event::Synced | Event::Deleted(_)) => {
                        return Err(Error::no_such_sandbox(name));
                    }
                    _ => {}
                }
            }
            Err(failure
                .take()
                .unwrap_or_else(Error::watch_ended)
                .context(format!("cannot wait for {name}")))
        };
        let outcome = tokio::time::timeout(timeout, wait).await;
        outcome.unwrap_or_else(|_| {
            let waited = humantime::format_duration(timeout);
            let phase = phase.unwrap_or(Phase::Unknown);
            let blind =
                failure.map(|error| format!("; the watch fails: {error}")).unwrap_or_default();
            let message =
                format!("gave up waiting for {name} after {waited}: it is {phase}{why}{blind}");
            Err(Error::new(ErrorKind::Timeout, message))
        })
    }

    /// Waits until the sandbox is ready.
    ///
    /// Fails at once with `WrongPhase` if it has ended and neither an operation nor its restart
    /// policy is going to bring it back.
    async fn wait_ready(&self, name: &str, timeout: Duration) -> Result<Status> {
        self.wait_for(name, timeout, |status| {
            if status.ready {
                return Some(Ok(status.clone()));
            }
            let ended = matches!(status.phase, Phase::Exited | Phase::Stopped | Phase::Gone);
            let hopeless = ended && status.operation.is_none() && !status.restart.applies(status);
            hopeless.then(|| {
                let cause = status.exit.as_ref().map(|exit| format!(" ({})", exit.cause));
                let message = format!(
                    "{name} is {}{}{}",
                    status.phase,
                    cause.unwrap_or_default(),
                    conditions(status)
                );
                Err(Error::new(ErrorKind::WrongPhase, message))
            })
        })
        .await?
    }

    /// Waits for the end of the current run, or of the next if it is starting or has never been started.
    async fn wait_exit(&self, name: &str, timeout: Duration) -> Result<Exit> {
        let mut awaited = None;
        let (run, shown) = self
            .wait_for(name, timeout, |status| {
                let is_over = status.phase == Phase::Starting && status.exit.is_some();
                let run = *awaited.get_or_insert((status.run + u64::from(is_over)).max(1));
                let shown =
                    status.exit.iter().chain(&status.last_exit).find(|exit| exit.run == run);
                (status.run > run || shown.is_some()).then(|| (run, shown.cloned()))
            })
            .await?;
        // A sandbox that is being deleted may have no history by now.
        if let Some(exit) = shown {
            return Ok(exit);
        }
        let exit = self.history(name).await?.into_iter().find(|exit| exit.run == run);
        exit.ok_or_else(|| Error::runtime(format!("run {run} of {name} is not in its history")))
    }
}

/// A status's conditions, to end a message with.
fn conditions(status: &Status) -> String {
    status.conditions.iter().map(|condition| format!("; {}", condition.message)).collect()
}

impl<D: SandboxDriver + ?Sized> SandboxDriverExt for D {}
