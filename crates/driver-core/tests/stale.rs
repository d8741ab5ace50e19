//! Callers whose sandbox has been deleted and made again, and watches that end.
#![cfg(feature = "memory")]

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use sandbox_driver_api::*;
use sandbox_driver_core::memory::{Flavor, MemoryBackend, Simulation};
use sandbox_driver_core::{Driver, DriverConfig, Supervisor};

const MINUTE: Duration = Duration::from_secs(60);

fn web() -> SandboxSpec {
    SandboxSpec::new("web", ContainerSpec::new("image"))
}

async fn open() -> Result<Driver<MemoryBackend>> {
    Simulation::new(Flavor::Docker).driver(DriverConfig::new("state")).await
}

/// A driver with only the methods that have no default. Its watch ends after this many events.
#[derive(Debug)]
struct Minimal(Driver<MemoryBackend>, usize);

macro_rules! minimal {
    ($($method:ident($($argument:ident: $type:ty),*) -> $result:ty;)+) => {
        #[async_trait]
        impl SandboxDriver for Minimal {
            $(async fn $method(&self, $($argument: $type),*) -> Result<$result> {
                self.0.$method($($argument),*).await
            })+

            async fn watch(&self) -> Result<EventStream> {
                Ok(self.0.watch().await?.take(self.1).boxed())
            }
        }
    };
}

minimal! {
    info() -> DriverInfo;
    create(spec: SandboxSpec) -> Status;
    start(name: &str) -> Status;
    stop(name: &str, options: StopOptions) -> Status;
    restart(name: &str, options: StopOptions) -> Status;
    kill(name: &str, options: KillOptions) -> Status;
    pause(name: &str) -> Status;
    resume(name: &str) -> Status;
    recover(name: &str, options: RecoverOptions) -> Status;
    delete(name: &str, options: DeleteOptions) -> Option<Deleted>;
    status(name: &str) -> Status;
    list() -> Vec<Status>;
    history(name: &str) -> Vec<Exit>;
    spec(name: &str) -> SandboxSpec;
}

/// Runs `web` twice, and gives the first one's id and the second one's status.
async fn made_again(driver: &dyn SandboxDriver) -> Result<(SandboxId, Status)> {
    let old = driver.run(web()).await?.id;
    driver.delete("web", DeleteOptions::default().if_id(old.clone())).await?;
    Ok((old, driver.run(web()).await?))
}

#[tokio::test(start_paused = true)]
async fn no_call_with_the_old_id_touches_the_new_sandbox_or_invites_a_retry() -> Result<()> {
    let driver = open().await?;
    let (old, new) = made_again(&driver).await?;
    let (id, backoff) = (|| old.clone(), Backoff::new(1, 1, Timestamp::UNIX_EPOCH));
    let supervisor = || SupervisorOptions::default().if_id(id());
    let errors = [
        driver.start_with("web", StartOptions::default().if_id(id())).await.err(),
        driver.stop("web", StopOptions::default().if_id(id())).await.err(),
        driver.restart("web", StopOptions::default().if_id(id())).await.err(),
        driver.kill("web", KillOptions::default().if_id(id())).await.err(),
        driver.pause_with("web", PauseOptions::default().if_id(id())).await.err(),
        driver.resume_with("web", PauseOptions::default().if_id(id())).await.err(),
        driver.recover("web", RecoverOptions::default().if_id(id())).await.err(),
        driver.replace(web(), ReplaceOptions::default().if_id(id())).await.err(),
        driver.delete("web", DeleteOptions::default().if_id(id())).await.err(),
        driver.finish_with("web", supervisor()).await.err(),
        driver.set_backoff_with("web", new.revision, backoff, supervisor()).await.err(),
        driver.exec("web", ExecRequest::new(["true"]).if_id(id())).await.err(),
    ];
    for (call, error) in errors.into_iter().enumerate() {
        let error = error.unwrap_or_else(|| panic!("call {call} succeeded"));
        let traits = (error.kind(), error.is_retryable(), error.is_outcome_unknown());
        assert_eq!(traits, (ErrorKind::Conflict, false, false), "call {call}: {error}");
    }
    assert_eq!(driver.status("web").await?, new);
    let stopped = driver.stop("web", StopOptions::default().if_id(new.id)).await?;
    assert_eq!(stopped.phase, Phase::Stopped);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_default_methods_check_the_id_and_filter_the_watch() -> Result<()> {
    let driver = Minimal(open().await?, 3);
    let (old, new) = made_again(&driver).await?;
    let error = driver.pause_with("web", PauseOptions::default().if_id(old)).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Conflict);
    let paused = driver.pause_with("web", PauseOptions::default().if_id(new.id)).await?;
    assert_eq!(paused.phase, Phase::Paused);

    driver.create(SandboxSpec::new("other", ContainerSpec::new("image"))).await?;
    let events = driver.watch_with(WatchOptions::default().name("web")).await?;
    let events: Vec<_> = events.map(|event| event.map_err(|error| error.kind())).collect().await;
    assert_eq!(events, [Ok(paused.into()), Ok(Event::Synced), Err(ErrorKind::Unreachable)]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_ends_is_no_missing_sandbox_and_stops_the_supervisor_with_an_error()
-> Result<()> {
    for events in 0..=2 {
        let driver = Arc::new(Minimal(open().await?, events));
        driver.run(web()).await?;
        let error = driver.wait_exit("web", MINUTE).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unreachable, "{error}");
        let error = Supervisor::new(driver).run().await.unwrap_err();
        assert!(
            error.message().contains("the supervisor has stopped: the watch has ended"),
            "{error}"
        );
    }
    let missing = open().await?.wait_ready("web", MINUTE).await.unwrap_err();
    assert_eq!(missing.kind(), ErrorKind::NotFound);
    Ok(())
}
