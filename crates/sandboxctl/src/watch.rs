//! Printing a driver's events for as long as they come.

use std::process::ExitCode;

use futures::StreamExt;
use sandbox_driver::{Error, Event, SandboxDriver, WatchOptions, WatchStream};

use crate::output::{Output, Result, exit_status};
use crate::signals::interrupted;
use crate::tables;

/// Prints events until SIGINT or SIGTERM. It returns only if the watch ends, which is a failure.
pub(crate) async fn run(
    driver: &dyn SandboxDriver,
    options: WatchOptions,
    output: Output,
) -> Result<ExitCode> {
    // Printing may be blocked on a full pipe, so the signal is handled apart from it.
    let interrupted = interrupted()?;
    tokio::spawn(async {
        interrupted.await;
        std::process::exit(0)
    });

    let events = driver.watch_with(options).await?;
    let print = |event: &Event| output.print(event, tables::event);
    relay(events, print, |error| output.report(error)).await.map(ExitCode::from)
}

/// Hands on each event and each error, and gives the exit status for the error that ended them.
async fn relay(
    mut events: WatchStream,
    mut print: impl FnMut(&Event) -> Result<()>,
    mut report: impl FnMut(&Error),
) -> Result<u8> {
    let mut failure = None;
    while let Some(item) = events.next().await {
        failure = item.as_ref().err().map(Error::kind);
        match item {
            Ok(event) => print(&event)?,
            Err(error) => report(&error),
        }
    }
    Ok(exit_status(failure.ok_or_else(Error::watch_ended)?))
}

#[cfg(test)]
mod tests {
    use sandbox_driver::ErrorKind;

    use super::*;
    use crate::output::Failure;

    /// The outcome, the number of events, and the errors that were reported.
    async fn play(
        items: Vec<sandbox_driver::Result<Event>>,
    ) -> (Result<u8>, usize, Vec<ErrorKind>) {
        let (mut printed, mut reported) = (0, Vec::new());
        let print = |_: &Event| {
            printed += 1;
            Ok(())
        };
        let events = futures::stream::iter(items).boxed();
        let outcome = relay(events, print, |error| reported.push(error.kind())).await;
        (outcome, printed, reported)
    }

    #[tokio::test]
    async fn each_failure_is_reported_once_and_the_last_gives_the_exit_status() {
        let locked = Error::new(ErrorKind::Store, "it is locked");
        let (outcome, printed, reported) =
            play(vec![Err(locked), Ok(Event::Synced), Err(Error::watch_ended())]).await;
        assert_eq!((outcome.unwrap(), printed), (4, 1));
        assert_eq!(reported, [ErrorKind::Store, ErrorKind::Unreachable]);
    }

    #[tokio::test]
    async fn a_watch_that_ends_with_no_reason_fails_too() {
        let (outcome, ..) = play(vec![Err(Error::runtime("long past")), Ok(Event::Synced)]).await;
        assert!(
            matches!(outcome, Err(Failure::Driver(error)) if error.kind() == ErrorKind::Unreachable)
        );
    }
}
