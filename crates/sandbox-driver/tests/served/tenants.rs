//! Tokens that are confined to their own sandboxes and volumes.

use anyhow::Result;
use futures::StreamExt;
use sandbox_driver::server::Server;
use sandbox_driver::{
    ContainerSpec, DeleteOptions, ErrorKind, Event, GcOptions, Mount, Network, SandboxDriver,
    SandboxSpec, WatchOptions,
};

use crate::stage::{Running, simulated, soon, spec, until_synced};

#[tokio::test]
async fn no_route_leads_a_tenant_to_anothers_sandbox() -> Result<()> {
    let driver = simulated().await?;
    let server = Running::start(Server::new(driver.clone())).await?;
    let before =
        [server.client("second")?.create(spec("web")).await?, driver.create(spec("web")).await?];
    let paths = sandbox_driver::server::openapi()["paths"].as_object().unwrap().iter();
    for (path, methods) in paths.filter(|(path, _)| path.starts_with("/v1/sandboxes/")) {
        for (method, name) in
            methods.as_object().unwrap().keys().flat_map(|m| [(m, "web"), (m, "zeta--web")])
        {
            let path = path.replace("{name}", name).replace("{id}", "a").replace("{port}", "80");
            let route = format!("{} {path}", method.to_uppercase());
            let (status, reply) = server.ask(&route, "Authorization: Bearer first\r\n", "").await?;
            assert!(
                (status >= 400 || reply.ends_with("null")) && !reply.contains("acme"),
                "{route}: {reply}"
            );
        }
    }
    let after = [server.client("second")?.status("web").await?, driver.status("web").await?];
    assert_eq!(before, after);
    Ok(())
}

#[tokio::test]
async fn each_tenant_has_names_and_volumes_of_its_own() -> Result<()> {
    let driver = simulated().await?;
    let server = Running::start(Server::new(driver.clone())).await?;
    let [acme, zeta, root] = ["first", "second", "root"].map(|token| server.client(token).unwrap());
    let mut events = acme.watch_with(WatchOptions::default()).await?;
    assert!(until_synced(&mut events).await?.is_empty());

    let web =
        SandboxSpec::new("web", ContainerSpec::new("any").volume(Mount::volume("data", "/data")));
    zeta.create(web.clone()).await?;
    assert!(acme.list().await?.is_empty() && acme.inspect_volume("data").await?.is_none());
    let own = acme.create(web.clone()).await?;
    assert_eq!((&*own.name, acme.spec("web").await?), ("web", web));
    assert_eq!(acme.list().await?, std::slice::from_ref(&own));
    let first = soon(events.next()).await?.unwrap()?;
    assert!(
        matches!(&first, Event::Status { status, .. } if (&*status.name, &status.id) == ("web", &own.id))
    );
    let names = Vec::from_iter(root.list().await?.into_iter().map(|status| status.name));
    assert_eq!(names, ["acme--web", "zeta--web"]);
    assert_eq!(
        driver.spec("acme--web").await?.containers[0].volumes[0].volume_name(),
        Some("acme--data")
    );

    let deleted = acme.delete("web", DeleteOptions::default().volumes(true)).await?;
    assert_eq!(deleted.unwrap().name, "web");
    assert!(acme.inspect_volume("data").await?.is_none());
    assert_eq!(zeta.inspect_volume("data").await?.unwrap().name, "data");
    let error = acme.create(spec(&"w".repeat(58))).await.unwrap_err();
    assert!(error.message().contains("57 characters"), "{error}");
    Ok(())
}

#[tokio::test]
async fn what_all_tenants_share_is_the_operators() -> Result<()> {
    let server =
        Running::start(Server::new(simulated().await?).metrics(|| "up 1".to_owned())).await?;
    let (acme, archive) = (server.client("first")?, tempfile::NamedTempFile::new()?);
    acme.create(spec("web")).await?;
    let mut published = spec("published").network(Network::Bridge).port("[::1]:7070:80".parse()?);
    let taken = acme.create(published.clone()).await.err();
    published.ports[0].host_port = 0;
    let free = acme.create(published).await.err();
    assert_ne!(free.map(|error| error.kind()), Some(ErrorKind::PermissionDenied));
    for refused in [
        taken,
        acme.gc(GcOptions::default()).await.err(),
        acme.adopt().await.err(),
        acme.watch_with(WatchOptions::default().supervising(true)).await.err(),
        acme.remove_image("any").await.err(),
        acme.load_image(archive.path()).await.err(),
        acme.snapshot("web", "any", Default::default()).await.err(),
    ] {
        assert_eq!(refused.map(|error| error.kind()), Some(ErrorKind::PermissionDenied));
    }
    assert_eq!(server.ask("GET /metrics", "Authorization: Bearer first\r\n", "").await?.0, 403);
    assert!(
        server.ask("GET /metrics", "Authorization: Bearer root\r\n", "").await?.1.ends_with("up 1")
    );
    Ok(())
}
