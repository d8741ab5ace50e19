//! Who gets in, and what nobody gets unless it is allowed.

use anyhow::Result;
use sandbox_driver::server::{Allow, Caller, Listen, Server, axum};
use sandbox_driver::{
    ContainerSpec, ErrorKind, File, LabelOptions, RemoteDriver, RemoteOptions, ReplaceOptions,
    SandboxDriver, SandboxSpec,
};
use serde_json::json;

use crate::stage::{AUTHORIZED, Running, TOKENS, client, simulated, spec};

/// Each route of the document, with something for each parameter in its path.
fn routes() -> Vec<String> {
    let paths = sandbox_driver::server::openapi()["paths"].as_object().into_iter().flatten();
    let routes = paths.flat_map(|(path, methods)| {
        let path = path.replace("{name}", "web").replace("{id}", "a").replace("{port}", "80");
        let methods = methods.as_object().into_iter().flat_map(|methods| methods.keys());
        methods.map(move |method| format!("{} {path}", method.to_uppercase()))
    });
    routes.collect()
}

#[tokio::test]
async fn every_route_needs_a_token_and_none_answers_a_browser() -> Result<()> {
    let server = Running::start(Server::new(simulated().await?)).await?;
    assert!(routes().len() > 40);
    for route in routes().iter().map(String::as_str).chain(["GET /nothing", "OPTIONS /v1/info"]) {
        let expected = if matches!(route, "GET /health" | "GET /openapi.json") { 200 } else { 401 };
        for header in ["", "Authorization: Bearer roo\r\n", "Authorization: Basic root\r\n"] {
            assert_eq!(server.ask(route, header, "").await?.0, expected, "{route} with {header:?}");
        }
        for header in ["Origin: null\r\n", "Sec-Fetch-Site: same-origin\r\n"] {
            let (status, reply) = server.ask(route, &format!("{AUTHORIZED}{header}"), "").await?;
            assert!(status == 403 && !reply.contains("access-control"), "{route}: {reply}");
        }
    }
    assert_eq!(server.ask("GET /v1/info", "authorization: bearer  root\r\n", "").await?.0, 200);
    Ok(())
}

#[tokio::test]
async fn what_reaches_the_host_is_refused_by_name_until_it_is_allowed() -> Result<()> {
    let driver = simulated().await?;
    driver.create(spec("web")).await?;
    for (allow, keys) in [
        (Allow::PathMounts, json!({"volumes": ["/srv:/srv:ro"]})),
        (Allow::Devices, json!({"devices": ["/dev/fuse"]})),
        (Allow::Privileged, json!({"privileged": true})),
        (Allow::Capabilities, json!({"cap_add": ["sys_admin"]})),
        (Allow::Capabilities, json!({"cap_add": ["ALL"]})),
        (Allow::HostNetwork, json!({"network": "host"})),
        (Allow::NamedNetworks, json!({"network": "backend"})),
        (Allow::PublicPorts, json!({"network": "bridge", "ports": ["0.0.0.0:8080:80"]})),
        (Allow::PublicPorts, json!({"network": "bridge", "ports": ["[::]:8080:80"]})),
        (Allow::Profiles, json!({"seccomp": "unconfined"})),
        (Allow::Profiles, json!({"apparmor": "loose"})),
        (Allow::OciRuntimes, json!({"runtime": "other"})),
        (Allow::RuntimeLabels, json!({"labels": {"containerd.io/restart.status": "running"}})),
    ] {
        let mut keys = keys;
        (keys["name"], keys["image"]) = (json!("web"), json!("any"));
        let spec: SandboxSpec = serde_json::from_value(keys.clone())?;
        let others = Allow::all().filter(|other| *other != allow);
        let server = Running::start(Server::new(driver.clone()).allow(others)).await?;
        let remote = server.client("root")?;
        let replaced = remote.replace(spec.clone(), ReplaceOptions::default()).await;
        for error in [remote.create(spec.clone()).await.unwrap_err(), replaced.unwrap_err()] {
            let is_named = error.message().ends_with(&format!("must allow {allow}"));
            assert!(error.kind() == ErrorKind::PermissionDenied && is_named, "{keys}: {error}");
        }
        // It reaches the driver, which has that name already or lacks that key.
        let server = Running::start(Server::new(driver.clone()).allow([allow])).await?;
        let error = server.client("root")?.create(spec).await.unwrap_err();
        assert!(
            matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::Unsupported),
            "{keys}: {error}"
        );
    }
    let server = Running::start(Server::new(driver)).await?;
    let relabel = LabelOptions::default().set("nerdctl/mounts", "[]");
    assert_eq!(
        server.client("root")?.label("web", relabel).await.unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );
    let fewer = SandboxSpec::new("web", ContainerSpec::new("any").cap_drop("ALL").cap_add("CHOWN"));
    assert_ne!(
        server.client("root")?.create(fewer).await.unwrap_err().kind(),
        ErrorKind::PermissionDenied
    );
    Ok(())
}

#[tokio::test]
async fn the_client_reads_a_specs_files_and_the_server_never_does() -> Result<()> {
    let (folder, driver) = (tempfile::tempdir()?, simulated().await?);
    let file = folder.path().join("vars");
    std::fs::write(&file, "KEY=value\r\n")?;
    let server = Running::start(Server::new(driver.clone()).allow(Allow::all())).await?;
    for keys in [
        json!({"name": "web", "image": "any", "env_files": [file]}),
        json!({"name": "web", "image": "any", "files": [{"target": "/a", "source": file}]}),
        json!({"name": "web", "image": format!("docker-archive:{}", file.display())}),
    ] {
        let (status, reply) =
            server.ask("POST /v1/sandboxes", AUTHORIZED, &keys.to_string()).await?;
        assert!(status == 400 && reply.contains("server"), "{reply}");
    }
    let remote = server.client("root")?;
    remote.create(SandboxSpec::new("web", ContainerSpec::new("any").env_file(&file))).await?;
    assert_eq!(driver.spec("web").await?.containers[0].env["KEY"], "value");
    let absent =
        ContainerSpec::new("any").file(File::from_source("/a", folder.path().join("absent")));
    let error = remote.create(SandboxSpec::new("other", absent)).await.unwrap_err();
    assert!(
        error.message().contains("cannot read") && error.message().contains("absent"),
        "{error}"
    );
    Ok(())
}

#[tokio::test]
async fn a_condition_in_the_wrong_place_is_refused_and_not_dropped() -> Result<()> {
    let driver = simulated().await?;
    driver.create(spec("web")).await?;
    let server = Running::start(Server::new(driver.clone())).await?;
    for (route, body, named) in [
        ("POST /v1/sandboxes/web/start?if_id=old", "", "if_id"),
        ("POST /v1/sandboxes/web/start", r#"{"ifId": "old"}"#, "ifId"),
        ("POST /v1/sandboxes/web/start", r#"["old"]"#, "not a JSON object"),
        ("DELETE /v1/sandboxes/web", r#"{"if_id": "old"}"#, "takes no body"),
        ("DELETE /v1/sandboxes/web?volumes=true&volumes=false", "", "twice"),
        ("DELETE /v1/sandboxes/web?grace=soon", "", "grace"),
        ("DELETE /v1/sandboxes/web/file?path=/%ff", "", "not UTF-8"),
        ("PUT /v1/sandboxes/web", r#"{"name": "other", "image": "any"}"#, "not this sandbox"),
        (
            "POST /v1/sandboxes/web/exec",
            r#"{"command": ["a"], "env": "KEY=hunter2"}"#,
            "env: found string",
        ),
        ("POST /v1/sandboxes/web/exec", r#"{"command": ["a"], "inptu": "hunter2"}"#, "inptu"),
    ] {
        let (status, reply) = server.ask(route, AUTHORIZED, body).await?;
        assert!(
            status == 400 && reply.contains(named) && !reply.contains("hunter2"),
            "{route}: {reply}"
        );
    }
    assert_eq!(driver.status("web").await?.run, 0);
    let saved = "\u{feff}{\r\n}\r\n";
    assert_eq!(server.ask("POST /v1/sandboxes/web/start", AUTHORIZED, saved).await?.0, 200);
    let remote = server.client("root")?;
    for name in ["", ".", "..", "web/history", "web?", "web#", "we%62", &"w".repeat(100_000)] {
        assert_eq!(
            remote.status(name).await.unwrap_err().kind(),
            ErrorKind::NotFound,
            "{name:.20}"
        );
        assert_eq!(remote.delete(name, Default::default()).await?, None);
    }
    Ok(())
}

#[tokio::test]
async fn a_gateway_mounts_the_router_and_names_the_caller_itself() -> Result<()> {
    let driver = simulated().await?;
    let routes =
        Server::new(driver.clone()).router().layer(axum::Extension(Caller::tenant("acme")?));
    let app = axum::Router::new()
        .nest("/teams/{team}/api", routes)
        .fallback(async || "the gateway's own");
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let remote = client(&format!("http://{}/teams/one/api/", listener.local_addr()?), "")?;
    tokio::spawn(axum::serve(listener, app).into_future());
    remote.create(spec("web")).await?;
    assert!(remote.start("web").await?.ready && driver.status("acme--web").await?.ready);
    assert!(
        sandbox_driver::SandboxDriverExt::exec(
            &remote,
            "web",
            sandbox_driver::ExecRequest::new(["true"])
        )
        .await?
        .is_success()
    );
    Ok(())
}

#[tokio::test]
async fn tls_is_verified_against_the_file_and_the_name() -> Result<()> {
    let folder = tempfile::tempdir()?;
    // As `openssl req -x509` makes one: its own authority.
    let make = |file: &str, name: &str, last_year| {
        let mut wanted = rcgen::CertificateParams::new([name.to_owned()])?;
        wanted.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        wanted.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let (key, path) = (rcgen::KeyPair::generate()?, folder.path().join(file));
        let pem = format!("\u{feff}{}{}", wanted.self_signed(&key)?.pem(), key.serialize_pem());
        std::fs::write(&path, pem.replace('\n', "\r\n"))?;
        anyhow::Ok(path)
    };
    let (own, stranger) = (make("own", "127.0.0.1", 3000)?, make("stranger", "127.0.0.1", 3000)?);
    let (misnamed, expired) =
        (make("misnamed", "other.invalid", 3000)?, make("expired", "127.0.0.1", 2000)?);
    for (served, trusted, works) in [
        (&own, &own, true),
        (&own, &stranger, false),
        (&misnamed, &misnamed, false),
        (&expired, &expired, false),
    ] {
        let server = Server::new(simulated().await?).tokens(TOKENS.parse()?);
        let server = Running::on(server, Listen::new("127.0.0.1:0")?.tls(served, served)?).await?;
        let options = RemoteOptions::default().token("root").ca_file(trusted);
        match RemoteDriver::new(&server.url, options)?.create(spec("web")).await {
            Ok(_) => assert!(works, "{served:?} was trusted"),
            Err(error) => {
                let is_plain =
                    error.message().contains("certificate") && !error.is_outcome_unknown();
                assert!(!works && is_plain, "{error:?}");
            }
        }
    }
    assert!(Listen::new("127.0.0.1:0")?.tls(&own, &stranger).is_err());
    Ok(())
}
