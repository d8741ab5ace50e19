//! Pulls from the testbed's own registries.

use anyhow::{Context, Result, ensure};
use sandbox_driver::ImageInfo;
use sandbox_driver_conformance::{Access, Harness};
use sandbox_driver_testbed::Testbed;

use crate::ctl::Ctl;
use crate::terminal::Terminal;

pub(crate) async fn pulls(testbed: &Testbed) -> Result<()> {
    let (ctl, mut config) = (Ctl::new(testbed), ImageInfo::default());
    config.command = vec!["/bin/sleep".to_owned(), "9999".to_owned()];
    config.labels.insert("note".to_owned(), "\u{1b}[2J".to_owned());
    let push = async |repository, access| testbed.push_image(repository, &config, access).await;

    let open = push("open", Access::Open).await?;
    ctl.expect(&[(&format!("sandboxctl pull {} 2>&1", open.name), &open.id)]).await?;
    let table = ctl.shell(&format!("sandboxctl image inspect {}", open.name)).await?;
    ensure!(table.contains("note=\\u001b[2J"), "{table:?}");

    let locked = push("locked", Access::Password).await?;
    let login = locked.credentials.as_ref().context("no login")?;
    let pull =
        format!("sandboxctl --json pull -u {} --password-stdin {}", login.username, locked.name);
    ctl.refused(&format!("pull {}", locked.name), 1, &locked.name).await?;
    let refusal =
        ctl.shell(&format!("echo hunter2 | SANDBOX_LOG=trace {pull} 2>&1 || echo $?")).await?;
    ensure!(
        refusal.contains("\"registry\"") && refusal.ends_with('1') && !refusal.contains("hunter2"),
        "{refusal}"
    );
    let pulled = ctl.shell(&format!("printf '{}\\r\\n' | {pull}", login.password)).await?;
    ensure!(serde_json::from_str::<ImageInfo>(&pulled)?.id == locked.id, "{pulled}");

    // Each call finds a newer image behind the tag.
    for (call, bar) in [
        ("run --name web", true),
        ("run --name again", false),
        ("pull", true),
        ("pull -q", false),
        ("--json pull", false),
        ("replace web --pull always --image", true),
    ] {
        let image = push("moving", Access::Open).await?;
        let screen =
            Terminal::run(&ctl, &format!("sandboxctl {call} {}", image.name))?.ends_with(0).await?;
        ensure!(screen.contains("pulling") == bar, "{call}: {screen:?}");
        if call.starts_with("replace") {
            ctl.expect(&[("sandboxctl exec web /bin/cat /stamp", &image.stamp)]).await?;
        }
    }
    Ok(())
}

/// Each config is one that Docker's own client pulls with.
pub(crate) async fn logins(testbed: &Testbed) -> Result<()> {
    let (ctl, config) = (Ctl::new(testbed), ImageInfo::default());
    let (open, locked) = (
        testbed.push_image("open", &config, Access::Open).await?,
        testbed.push_image("locked", &config, Access::Password).await?,
    );
    let login = locked.credentials.as_ref().context("no login")?;
    let (user, password) = (&login.username, &login.password);
    let pull = |config: &str, image: &str| {
        let host = image.split('/').next().unwrap_or_default();
        let config = config.replace('"', "\\\"").replace("HOST", host);
        format!(
            r#"mkdir -p .docker; auth=$(printf '{user}:{password}' | base64 -w 8 | sed 's/$/\\n/' | tr -d '\n')
            printf '#!/bin/sh\n[ $(cat) = {host} ] && echo "$ANSWER"' >docker-credential-mine; chmod +x docker-credential-mine
            export PATH=$PATH:$PWD ANSWER='{{"Username": "{user}", "Secret": "{password}"}}'
            printf %s "{config}" >.docker/config.json; sandboxctl pull {image} 2>&1"#
        )
    };
    let broken = ["{", r#"{"credsStore": "absent"}"#, r#"{"auths": {"HOST": {"auth": "!"}}}"#];
    for config in
        ["", r#"{"credsStore": ""}"#, r#"{"auths": {"HOST": {"auth": ""}}}"#].iter().chain(&broken)
    {
        ctl.expect(&[(&pull(config, &open.name), &open.id)]).await?;
    }
    for config in broken {
        let refusal = ctl.shell(&format!("{} || :", pull(config, &locked.name))).await?;
        ensure!(refusal.contains(".docker/config.json cannot be used"), "{config}: {refusal}");
    }
    for config in [
        r#"{"auths": {"HOST": {"auth": "$auth", "identitytoken": ""}}}"#,
        r#"{"auths": {"HOST/": {"auth": "$auth"}}}"#,
        r#"{"auths": {"HOST": {"auth": "b2xkOm9sZA=="}}, "credsStore": "mine"}"#,
        r#"{"credsStore": "absent", "credHelpers": {"HOST": "mine"}}"#,
    ] {
        ctl.expect(&[(&pull(config, &locked.name), &locked.id)]).await?;
    }
    Ok(())
}

/// What the other daemons do by themselves.
pub(crate) async fn containerds_settings(testbed: &Testbed) -> Result<()> {
    let (mut ctl, mut config) = (Ctl::new(testbed), ImageInfo::default());
    config.command = vec!["/bin/sleep".to_owned(), "9999".to_owned()];
    let image = testbed.push_image("mirrored", &config, Access::Open).await?;
    let (mirror, path) = image.name.split_once('/').context("no registry")?;
    ctl.url += &format!("&hosts-dir={}", testbed.scratch("certs.d").display());
    let hosts = format!(
        "server = 'http://127.0.0.1:1'\n[host.'http://127.0.0.1:2']\n[host.'http://{mirror}']\n"
    );
    std::fs::create_dir_all(testbed.scratch("certs.d/registry.test"))?;
    std::fs::write(testbed.scratch("certs.d/registry.test/hosts.toml"), hosts)?;
    ctl.expect(&[(&format!("sandboxctl pull registry.test/{path}"), &image.id)]).await?;

    let cni = testbed.socket().with_file_name("cni").display().to_string();
    let as_nerdctl =
        format!("mkdir {cni}/testbed; mv {cni}/*.conflist {cni}/testbed/nerdctl-testnet.conflist");
    ctl.shell(&as_nerdctl).await?;
    ensure!(
        ctl.status(&format!("run --name web --network testnet registry.test/{path}")).await?.ready
    );
    Ok(())
}

/// Their labels make the list larger than the 16 MiB that containerd sends.
pub(crate) async fn long_list(testbed: &Testbed) -> Result<()> {
    let (ctl, socket, mut ids) = (Ctl::new(testbed), testbed.socket(), Vec::new());
    for number in 0..12 {
        let image = testbed
            .push_image(&format!("long{number}"), &ImageInfo::default(), Access::Open)
            .await?;
        ctl.shell(&format!(
            "sandboxctl pull {0}
            ctr -a {1} -n testbed images label {0} $(seq -f key%g=$(printf %04000d 0) 400) >/dev/null",
            image.name,
            socket.display()
        ))
        .await?;
        ids.push(image.id);
    }
    for id in ids {
        let found: ImageInfo = ctl.json(&format!("image inspect {id}")).await?;
        ensure!(found.id == id, "{found:?}");
    }
    Ok(())
}
