//! Carrying out an expiry, after a last look for any detached command.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::{OnExpiry, Operation, Request, Result, SandboxId};
use sandbox_driver_core::parts::count_expiry;

use super::lease::Op;
use super::parts::Parts;
use crate::driver::records::Handle;
use crate::driver::transfer::Target;
use crate::model::{Pending, Record, time_until};
use crate::objects::Stored;

pub(super) fn time_left(record: &Record) -> Option<Duration> {
    record.expires_at().map(|at| time_until(at, Timestamp::now()))
}

pub(super) fn is_overdue(record: &Record) -> bool {
    time_left(record) == Some(Duration::ZERO)
}

pub(super) async fn expire(
    parts: &Arc<Parts>,
    name: &str,
    if_id: Option<&SandboxId>,
) -> Result<Option<Duration>> {
    let stored = parts.observer.current(name, if_id, |record| !is_overdue(record)).await?;
    let (record, sandbox) = (&stored.record, Handle::from(&stored));
    if !is_overdue(record) {
        return Ok(time_left(record));
    }
    let is_idle = !record.lifetime.has_outlived_ttl(Timestamp::now());
    let is_busy = is_idle && has_detached_command(parts, &stored).await;
    let action = record.current.on_expiry;
    let kind = if action == OnExpiry::Delete { Operation::Delete } else { Operation::Stop };
    let request = Request::new(kind).with_reason(Some(Request::EXPIRED.to_owned()));
    // A use or a renewal takes no lease, so only this write shows that none came first.
    let decide = |record: &mut Record| {
        if is_idle && is_overdue(record) {
            record.lifetime.found(is_busy, None, Timestamp::now());
        }
        if !is_overdue(record) || record.current.on_expiry != action {
            return Ok(None);
        }
        record.lifetime.spent = true;
        record.want_stopped();
        record.ask_to_end(&request, None, Timestamp::now());
        Ok(Some(Pending::new(request.clone())))
    };
    if let Some(op) = Op::begin(parts, &sandbox, kind, decide).await? {
        tracing::info!(sandbox = name, %action, "the sandbox has expired");
        count_expiry(action);
        op.carry_out().await?;
    }
    Ok(parts.records.get(&sandbox).ok().and_then(|stored| time_left(&stored.record)))
}

/// What cannot be found out counts as no use, or a workload that kills its guest would never be idle.
async fn has_detached_command(parts: &Parts, stored: &Stored) -> bool {
    let places =
        (0..stored.record.shown().workloads.len()).filter(|_| stored.record.lifetime.has_detached);
    let targets = places.filter_map(|place| Target::at(stored, place));
    for target in Vec::from_iter(targets.filter(|own| own.alive_in(&stored.record).is_some())) {
        let commands =
            parts.commands.guests(&target).list_commands(parts.options.operation_timeout).await;
        if commands.iter().flatten().any(|command| command.result.is_none()) {
            return true;
        }
    }
    false
}
