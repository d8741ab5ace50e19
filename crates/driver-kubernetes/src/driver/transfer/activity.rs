//! Storing that a sandbox is in use, so that no supervisor takes it for idle.

use std::time::Duration;

use jiff::Timestamp;
use sandbox_driver_api::ErrorKind;
use sandbox_driver_core::parts::Spawner;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::driver::records::{Handle, Records};
use crate::objects::Stored;

const RETRY: Duration = Duration::from_secs(1);

/// The sandbox is in use until this is dropped. It is `None` for one with no `idle_timeout`.
pub(super) type InUse = Option<DropGuard>;

pub(super) async fn begin(records: &Records, spawner: &Spawner, stored: &Stored) -> InUse {
    stored.record.current.idle_timeout?;
    let (records, sandbox, ended) =
        (records.clone(), Handle::from(stored), CancellationToken::new());
    let (mut next, in_use) = (touch(&records, &sandbox).await, ended.clone().drop_guard());
    spawner.spawn(async move {
        while let Some(pause) = next
            && tokio::time::timeout(pause, ended.cancelled()).await.is_err()
        {
            next = touch(&records, &sandbox).await;
        }
    });
    Some(in_use)
}

/// Returns when to do so again. A record that cannot be written must not keep a command from running.
async fn touch(records: &Records, sandbox: &Handle) -> Option<Duration> {
    match records.change(sandbox, |record| Ok(record.touch(Timestamp::now()))).await {
        Ok((_, next)) => next,
        Err(error) => (error.kind() != ErrorKind::NotFound).then_some(RETRY),
    }
}
