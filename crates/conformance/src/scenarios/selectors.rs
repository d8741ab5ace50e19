//! Choosing sandboxes by their labels, and changing those.

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use sandbox_driver_api::{
    Capability, DeleteOptions, ErrorKind, Event, LabelOptions, ListOptions, SandboxDriverExt,
    WatchOptions, WatchStream,
};

use super::common::grace;
use crate::fixture::{Fixture, refused};
use crate::time::wait_timeout;

async fn selected(fixture: &mut Fixture, selector: &str) -> Result<String> {
    let listed = fixture
        .driver()
        .await?
        .list_with(ListOptions::default().selector(selector.parse()?))
        .await?;
    Ok(Vec::from_iter(listed.into_iter().map(|status| status.name)).join(" "))
}

/// Reads a watch of `tenant=acme` up to an event, and gives the names of the statuses before it.
async fn read_until(
    watch: &mut WatchStream,
    is_last: impl Fn(&Event) -> bool,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    loop {
        let event = tokio::time::timeout(wait_timeout(), watch.try_next()).await;
        match event.context("the watch is silent")??.context("the watch ended")? {
            event if is_last(&event) => return Ok(names),
            Event::Status { status, .. } if status.labels["tenant"] == "acme" => {
                names.push(status.name)
            }
            event => anyhow::bail!("the watch of tenant=acme gave {event:#?}"),
        }
    }
}

pub(super) async fn labels(fixture: &mut Fixture) -> Result<()> {
    fixture.assume(Capability::Relabel).await?;
    let driver = fixture.driver().await?;
    let live = fixture
        .run(fixture.spec("a", "graceful").label("tenant", "acme").label("tier", "free"))
        .await?;
    for (name, tenant) in [("b", "acme"), ("c", "acme-2")] {
        driver.create(fixture.spec(name, "graceful").label("tenant", tenant)).await?;
    }
    for (selector, names) in [
        ("", "a b c"),
        ("tenant=acme", "a b"),
        ("tenant in (acme, acme-2), !tier", "b c"),
        ("tier!=free,tenant notin (acme)", "c"),
        ("tenant=", ""),
    ] {
        let found = selected(fixture, selector).await?;
        ensure!(found == names, "{selector:?} selects {found:?}, and not {names:?}");
    }

    let mut watch =
        driver.watch_with(WatchOptions::default().selector("tenant=acme".parse()?)).await?;
    let first = read_until(&mut watch, |event| *event == Event::Synced).await?;
    ensure!(
        ["a", "b"].iter().all(|name| first.contains(&(*name).to_owned())),
        "it began with {first:?}"
    );
    let moved =
        driver.label("a", LabelOptions::default().set("tenant", "other").remove("tier")).await?;
    let is_same = (moved.run, &moved.containers, moved.ready) == (1, &live.containers, true);
    ensure!(is_same && Vec::from_iter(moved.labels.values()) == ["other"], "label gave {moved:#?}");
    read_until(&mut watch, |event| matches!(event, Event::Unselected { id, .. } if *id == live.id))
        .await?;
    let joined = driver.label("c", LabelOptions::default().set("tenant", "acme")).await?;
    read_until(&mut watch, |event| event.name() == Some("c")).await?;
    let reserved = LabelOptions::default().set("sandbox-driver.owner", "me").set("tenant", "acme");
    refused(driver.label("a", reserved).await, ErrorKind::InvalidInput, "reserved")?;

    let deleted = driver.delete_selected("tenant=acme".parse()?, DeleteOptions::default()).await?;
    ensure!(deleted.iter().map(|own| &*own.name).eq(["b", "c"]), "it deleted {deleted:?}");
    fixture.wait_deleted(&joined.id).await?;
    drop((watch, driver));
    fixture.close_if_shared().await?;
    fixture.restart("a", grace(0)).await?;
    let (found, spec) =
        (selected(fixture, "tenant=other,!tier").await?, fixture.driver().await?.spec("a").await?);
    ensure!(
        found == "a" && spec.labels == moved.labels,
        "its labels are back to {:?}",
        spec.labels
    );
    Ok(())
}
