//! The signals that end a long command.

use tokio::signal::unix::{SignalKind, signal};

use crate::output::Result;

/// The usual exit status after SIGINT.
#[cfg(feature = "testbed")]
pub(crate) const INTERRUPTED: u8 = 130;

/// Catches SIGINT and SIGTERM from now on, and waits for either.
pub(crate) fn interrupted() -> Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}
