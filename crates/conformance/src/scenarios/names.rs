//! A name that passes from one sandbox to the next: stale callers, and watches of one name.

use std::io::Cursor;

use anyhow::{Context, Result, ensure};
use futures::future::BoxFuture;
use futures::{FutureExt, TryFutureExt, TryStreamExt};
use sandbox_driver_api::{
    Backoff, Capability, ContainerOptions, CopyOptions, DeleteOptions, ErrorKind, Event,
    ExecRequest, KillOptions, LabelOptions, Operation, PauseOptions, Phase, RecoverOptions,
    RenewOptions, ReplaceOptions, SandboxDriver, SandboxDriverExt, SandboxId, StartOptions, Status,
    SupervisorOptions, Timestamp, WatchOptions, WatchStream,
};

use super::common::grace;
use crate::fixture::Fixture;
use crate::puppet;
use crate::time::wait_timeout;

type Call<'a> = BoxFuture<'a, sandbox_driver_api::Result<()>>;

fn call<'a, T: 'a>(call: BoxFuture<'a, sandbox_driver_api::Result<T>>) -> Call<'a> {
    call.map_ok(drop).boxed()
}

fn write_file() -> ExecRequest {
    ExecRequest::new([puppet::PATH, "write", "/mark", "marked"]).timeout(wait_timeout())
}

/// Every call that changes `web` and that the driver declares, aimed at this id. None is made
/// until it is awaited.
fn changes<'a>(
    fixture: &Fixture,
    driver: &'a dyn SandboxDriver,
    id: &SandboxId,
    now: &Status,
) -> Vec<(&'static str, Call<'a>)> {
    let id = || id.clone();
    let mut calls = vec![
        ("start", call(driver.start_with("web", StartOptions::default().if_id(id())))),
        ("stop", call(driver.stop("web", grace(0).if_id(id())))),
        ("restart", call(driver.restart("web", grace(0).if_id(id())))),
        ("kill", call(driver.kill("web", KillOptions::default().if_id(id())))),
        ("recover", call(driver.recover("web", RecoverOptions::default().if_id(id())))),
        ("delete", call(driver.delete("web", DeleteOptions::default().if_id(id())))),
    ];
    if fixture.has(Capability::Pause) {
        let options = PauseOptions::default().if_id(id());
        calls.push(("pause", call(driver.pause_with("web", options.clone()))));
        calls.push(("resume", call(driver.resume_with("web", options))));
    }
    if fixture.has(Capability::Exec) {
        calls.push(("exec", call(driver.spawn("web", write_file().if_id(id())))));
    }
    if fixture.has(Capability::Copy) {
        // Two empty blocks are a whole archive.
        let (empty, options) =
            (Box::pin(Cursor::new([0; 1024])), CopyOptions::default().if_id(id()));
        calls.push(("copy_in", driver.copy_in("web", "/", empty, options)));
    }
    if fixture.has(Capability::Replace) {
        let (spec, options) = (fixture.spec("web", "graceful"), ReplaceOptions::default());
        calls.push(("replace", call(driver.replace(spec, options.if_id(id())))));
    }
    if fixture.has(Capability::Expiry) {
        let renewal = RenewOptions::default().ttl(wait_timeout()).if_id(id());
        calls.push(("renew", call(driver.renew("web", renewal))));
        calls
            .push(("expire", call(driver.expire("web", SupervisorOptions::default().if_id(id())))));
    }
    if fixture.has(Capability::Relabel) {
        calls.push((
            "label",
            call(driver.label("web", LabelOptions::default().set("a", "b").if_id(id()))),
        ));
    }
    if fixture.has(Capability::Snapshots) {
        calls.push((
            "snapshot",
            call(driver.snapshot("web", "stale", ContainerOptions::default().if_id(id()))),
        ));
    }
    if fixture.has(Capability::Supervision) {
        let options = SupervisorOptions::default().if_id(id());
        let backoff = Backoff::new(now.run, 1, Timestamp::MAX);
        calls.push(("finish", driver.finish_with("web", options.clone())));
        let set = driver.set_backoff_with("web", now.revision, backoff, options);
        calls.push(("set_backoff", call(set)));
    }
    calls
}

/// Checks that each call with the stale id is refused for good, and leaves `web` as it was.
async fn untouched(fixture: &mut Fixture, stale: &SandboxId) -> Result<()> {
    let driver = fixture.driver().await?;
    let before = driver.status("web").await?;
    for (name, call) in changes(fixture, &*driver, stale, &before) {
        let (result, phase) = (call.await, before.phase);
        let is_refused = result.as_ref().is_err_and(|error| {
            error.kind() == ErrorKind::Conflict
                && !error.is_retryable()
                && !error.is_outcome_unknown()
        });
        ensure!(is_refused, "while {phase}, {name} with a stale id gave {result:?}");
        let after = driver.status("web").await?;
        ensure!(after == before, "while {phase}, {name} with a stale id left {after:#?}");
    }
    Ok(())
}

pub(super) async fn stale_id(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::IfId).await?;
    let (stale, driver) = (fixture.web().await?.0.id, fixture.driver().await?);
    let deleted = driver.delete("web", DeleteOptions::default().if_id(stale.clone())).await?;
    ensure!(deleted.is_some_and(|deleted| deleted.id == stale), "delete missed the right id");
    fixture.wait_deleted(&stale).await?;
    let web = fixture.web().await?;
    ensure!(web.id != stale, "a new sandbox has the id of the old one");
    let id = || web.id.clone();

    untouched(fixture, &stale).await?;
    if fixture.has(Capability::Exec) {
        ensure!(!fixture.has_marker("web", "/mark").await?, "a command with a stale id ran");
        driver.exec("web", write_file().if_id(id())).await?;
        ensure!(fixture.has_marker("web", "/mark").await?, "one with the right id did not run");
    }
    if fixture.has(Capability::Pause) {
        let options = PauseOptions::default().if_id(id());
        let paused = driver.pause_with("web", options.clone()).await?;
        ensure!(paused.phase == Phase::Paused, "pause gave {paused:#?}");
        untouched(fixture, &stale).await?;
        ensure!(driver.resume_with("web", options).await?.ready, "resume did not resume");
    }
    let stopped = driver.stop("web", grace(0).if_id(id())).await?;
    ensure!(stopped.phase == Phase::Stopped, "stop gave {stopped:#?}");
    untouched(fixture, &stale).await?;

    let start = driver.start_with("web", StartOptions::default().if_id(id()));
    fixture.outcome("web", Operation::Start, start).await?;
    fixture.wait_ready("web", 2).await?;
    fixture.outcome("web", Operation::Restart, driver.restart("web", grace(0).if_id(id()))).await?;
    fixture.wait_ready("web", 3).await?;
    let killed = driver.kill("web", KillOptions::default().if_id(id())).await?;
    ensure!(killed.phase == Phase::Stopped, "kill gave {killed:#?}");
    let recover = driver.recover("web", RecoverOptions::default().if_id(id()));
    fixture.outcome("web", Operation::Recover, recover).await?;
    fixture.wait_ready("web", 4).await?;
    if fixture.has(Capability::Replace) {
        let options = ReplaceOptions::default().if_id(id());
        driver.replace(fixture.spec("web", "graceful"), options).await?;
        fixture.wait_ready("web", 5).await?;
    }
    Ok(())
}

/// Reads a watch of `web` up to the event that `is_last`, and returns those before it.
async fn read_until(
    watch: &mut WatchStream,
    what: &str,
    is_last: impl Fn(&Event) -> bool,
) -> Result<Vec<Event>> {
    let mut events = Vec::new();
    let read = async {
        loop {
            let event = watch.try_next().await?.context("the watch of web ended")?;
            let is_own = event.name().is_none_or(|name| name == "web");
            ensure!(is_own, "the watch of web gave another sandbox: {event:#?}");
            if is_last(&event) {
                return Ok(());
            }
            events.push(event);
        }
    };
    let read = tokio::time::timeout(wait_timeout(), read).await;
    read.with_context(|| format!("the watch of web never gave {what}"))??;
    Ok(events)
}

fn is_ready(event: &Event, id: &SandboxId) -> bool {
    matches!(event, Event::Status { status, .. } if status.id == *id && status.ready)
}

pub(super) async fn watch_one(fixture: &mut Fixture) -> Result<()> {
    let is_synced = |event: &Event| *event == Event::Synced;
    fixture.run(fixture.spec("web-2", "graceful")).await?;
    let (driver, of_web) = (fixture.driver().await?, WatchOptions::default().name("web"));
    let mut early = driver.watch_with(of_web.clone()).await?;
    let first = read_until(&mut early, "synced", is_synced).await?;
    ensure!(first.is_empty(), "before web was made, its watch gave {first:#?}");

    let web = fixture.web().await?;
    read_until(&mut early, "its start", |event| is_ready(event, &web.id)).await?;
    let mut late = driver.watch_with(of_web).await?;
    let first = read_until(&mut late, "synced", is_synced).await?;
    ensure!(first.iter().any(|event| is_ready(event, &web.id)), "it began with {first:#?}");

    for name in ["web-2", "web"] {
        driver.delete(name, DeleteOptions::default()).await?;
    }
    for watch in [&mut early, &mut late] {
        let is_deleted = |event: &Event| matches!(event, Event::Deleted(gone) if gone.id == web.id);
        read_until(watch, "its deletion", is_deleted).await?;
    }
    fixture.wait_deleted(&web.id).await?;
    let next = fixture.web().await?;
    read_until(&mut late, "its successor", |event| is_ready(event, &next.id)).await.map(drop)
}
