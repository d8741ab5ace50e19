//! Beginning an operation in its turn, carrying it out, and ending it.

use std::sync::Arc;

use jiff::Timestamp;
use sandbox_driver_api::{Desired, Error, ErrorKind, Operation, Result};
use tokio::time::Instant;

use super::launch::Launch;
use super::lease::Op;
use super::parts::Parts;
use crate::driver::records::Handle;
use crate::model::{Pending, Record, Step, time_until};

/// Whether an abandoned operation must be finished before this one. All that the others have done
/// is in the record's attempt, from which any can go on.
fn comes_first(abandoned: &Pending, next: Operation) -> bool {
    next != Operation::Delete
        && matches!(
            abandoned.request.operation,
            Operation::Create | Operation::Delete | Operation::Replace
        )
}

impl Op {
    /// Waits for its turn, and stores the operation that `decide` gives along with its other changes
    /// to the record. `None` if that gives none, since there is nothing to do.
    pub(super) async fn begin(
        parts: &Arc<Parts>,
        sandbox: &Handle,
        kind: Operation,
        decide: impl Fn(&mut Record) -> Result<Option<Pending>>,
    ) -> Result<Option<Self>> {
        let (op, deadline) =
            (Self::new(parts, sandbox.clone()), Instant::now() + parts.options.operation_timeout);
        let begin = |record: &mut Record| {
            if let Some(other) = record
                .pending
                .as_ref()
                .filter(|own| own.is_held(Timestamp::now()) || comes_first(own, kind))
            {
                return Ok(Err(other.clone()));
            }
            let Some(mut pending) = decide(record)? else { return Ok(Ok(false)) };
            op.claim(&mut pending);
            record.drop_pending();
            record.pending = Some(pending);
            Ok(Ok(true))
        };
        loop {
            let other = match parts.records.change(sandbox, begin).await?.1 {
                Ok(has_begun) => return Ok(has_begun.then_some(op)),
                Err(other) => other,
            };
            let left = deadline.saturating_duration_since(Instant::now());
            if left.is_zero() {
                let message =
                    format!("{} is busy with `{}`", sandbox.name, other.request.operation);
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            match other.held_until.filter(|_| other.is_held(Timestamp::now())) {
                Some(lapse) => {
                    let has_moved =
                        |record: &Record| (record.pending.as_ref() != Some(&other)).then_some(());
                    parts
                        .observer
                        .until(sandbox, left.min(time_until(lapse, Timestamp::now())), has_moved)
                        .await?;
                }
                // That it failed is no failure of this call, once it is out of the way.
                None => match Self::finish_abandoned(parts, sandbox).await {
                    Err(error)
                        if parts
                            .records
                            .get(sandbox)?
                            .record
                            .pending
                            .as_ref()
                            .is_some_and(|own| own.request == other.request) =>
                    {
                        return Err(error);
                    }
                    _ => {}
                },
            }
        }
    }

    /// Takes over an operation that nobody holds, if there is one, and carries it out.
    pub(super) async fn finish_abandoned(parts: &Arc<Parts>, sandbox: &Handle) -> Result<()> {
        let op = Self::new(parts, sandbox.clone());
        let take = |record: &mut Record| {
            let abandoned =
                record.pending.as_mut().filter(|pending| !pending.is_held(Timestamp::now()));
            Ok(abandoned.map(|pending| op.claim(pending)).is_some())
        };
        if parts.records.change(sandbox, take).await?.1 { op.carry_out().await } else { Ok(()) }
    }

    /// Does what the stored operation asks for, and ends it.
    pub(super) async fn carry_out(&self) -> Result<()> {
        let (stored, pending) = self.check()?;
        let work = async {
            match pending.request.operation {
                Operation::Create | Operation::Delete => self.remove().await.map(|()| None),
                Operation::Replace => self.replace().await.map(|()| Some(Launch::Released)),
                Operation::Start | Operation::Restart | Operation::Recover
                    if stored.record.desired == Desired::Running =>
                {
                    self.launch().await.map(Some)
                }
                Operation::Other => {
                    Err(Error::unsupported("an operation that a later release has begun"))
                }
                _ => self.parts.halt(&self.sandbox).await.map(|()| Some(Launch::Released)),
            }
        };
        match self.holding(work).await {
            Ok(None) => Ok(()),
            Ok(Some(Launch::Blocked)) => self.abandon().await,
            Ok(Some(Launch::Released)) => self.end().await,
            Err(error) => self.fail(error).await,
        }
    }

    /// Ends the operation, unless it was cut short and can still be finished.
    pub(super) async fn fail(&self, error: Error) -> Result<()> {
        let Ok((stored, pending)) = self.check() else { return Err(error) };
        let is_untouched =
            pending.replacement.as_ref().is_some_and(|own| own.step == Step::Preparing);
        let is_open =
            matches!(
                pending.request.operation,
                Operation::Create | Operation::Delete | Operation::Other
            ) || stored.record.active().is_some_and(|own| own.intent.is_some() || !own.is_released)
                || error.is_retryable();
        // If that cannot be stored either, the lease lapses.
        let _ = if is_open && !is_untouched { self.abandon().await } else { self.end().await };
        Err(error)
    }

    pub(super) async fn end(&self) -> Result<()> {
        let (stored, pending) = self.check()?;
        if pending.replacement.is_some() {
            let retire = |record: &mut Record| {
                let plan = record.pending.as_mut().and_then(|pending| pending.replacement.take());
                record.retired.extend(plan.map(|plan| plan.next));
                Ok(())
            };
            self.change(retire).await?;
        }
        if (pending.replacement.is_some() || !stored.record.retired.is_empty())
            && let Err(error) = self.tidy().await
        {
            tracing::warn!(sandbox = self.sandbox.name, %error, "an old spec's objects are left for later");
        }
        let end = |record: &mut Record| {
            record.pending = record.unfinished();
            Ok(())
        };
        self.change(end).await.map(drop).map_err(Error::with_outcome_unknown)
    }
}
