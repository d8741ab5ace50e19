//! A watch across the loss of its server.

use anyhow::Result;
use futures::StreamExt;
use sandbox_driver::server::{Listen, Server};
use sandbox_driver::{ErrorKind, LabelOptions, SandboxDriver, SandboxDriverExt, WatchOptions};

use crate::stage::{Running, TOKENS, simulated, soon, spec, until_synced};

#[tokio::test]
async fn it_says_once_that_it_is_blind_and_then_just_what_it_has_missed() -> Result<()> {
    let (folder, driver) = (tempfile::tempdir()?, simulated().await?);
    let start =
        || Running::on(Server::new(driver.clone()), Listen::unix(folder.path().join("my socket")));
    for name in ["deleted", "kept", "killed", "relabelled", "reused"] {
        driver.run(spec(name).label("team", "a")).await?;
    }
    let server = start().await?;
    let remote = server.client("")?;
    let mut events = remote.watch_with(WatchOptions::default().selector("team=a".parse()?)).await?;
    assert_eq!(until_synced(&mut events).await?.len(), 5);

    soon(server.stop()).await??;
    assert_eq!(soon(events.next()).await?.unwrap().unwrap_err().kind(), ErrorKind::Unreachable);
    driver.kill("killed", Default::default()).await?;
    driver.label("relabelled", LabelOptions::default().set("team", "b")).await?;
    for name in ["deleted", "reused"] {
        driver.delete(name, Default::default()).await?;
    }
    driver.create(spec("reused").label("team", "a")).await?;
    let _server = start().await?;
    let expected = [
        "killed stopped",
        "reused deleted",
        "reused created",
        "deleted deleted",
        "relabelled unselected",
    ];
    assert_eq!(until_synced(&mut events).await?, expected);

    drop(remote);
    assert!(soon(events.next()).await?.unwrap().is_err() && events.next().await.is_none());
    Ok(())
}

#[tokio::test]
async fn it_ends_with_the_reason_once_its_token_is_withdrawn() -> Result<()> {
    let (folder, driver) = (tempfile::tempdir()?, simulated().await?);
    let start = |tokens: &str| {
        let server = Server::new(driver.clone()).tokens(tokens.parse().unwrap());
        Running::on(server, Listen::unix(folder.path().join("socket")))
    };
    let server = start(TOKENS).await?;
    let remote = server.client("first")?;
    let mut events = remote.watch_with(WatchOptions::default()).await?;
    until_synced(&mut events).await?;
    soon(server.stop()).await??;
    let _server = start("root").await?;
    let kinds = soon(events.map(|item| item.unwrap_err().kind()).collect::<Vec<_>>()).await?;
    assert_eq!(kinds, [ErrorKind::Unreachable, ErrorKind::PermissionDenied]);
    Ok(())
}
