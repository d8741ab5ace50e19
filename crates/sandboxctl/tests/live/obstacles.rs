//! What stands in a call's way, and the words and the remedy that a person gets.

use anyhow::{Context, Result, ensure};
use sandbox_driver::{ConditionKind, DriverInfo, Remedy, Status};
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::{Runtime, Testbed};

use crate::ctl::{Ctl, id};

pub(crate) async fn lost_files(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.shell("printf hunter2 >key; sandboxctl run --name web --read-only --secret key $IMAGE")
        .await?;
    let adopt = format!("adopt --owner {}", ctl.json::<DriverInfo>("info").await?.owner);
    std::fs::remove_dir_all(&ctl.state)?;

    let elsewhere = Ctl { url: ctl.url.clone(), state: testbed.scratch("elsewhere") };
    elsewhere.text(&adopt).await?;
    match testbed.runtime() {
        // The container's mount leads into the old folder, so from another there is no way back.
        Runtime::Containerd => {
            elsewhere.refused("restart web", 1, "state folder that is lost").await?
        }
        _ => drop(elsewhere.text("restart -t 0 web").await?),
    }
    ensure!(elsewhere.status("status web").await?.ready);

    ctl.text(&adopt).await?;
    let restarted =
        "sandboxctl restart -t 0 web >/dev/null; sandboxctl exec web cat /run/secrets/key";
    ctl.expect(&[(restarted, "hunter2"), (&format!("rm -rf state/files; {restarted}"), "hunter2")])
        .await
}

pub(crate) async fn missing_device(testbed: &Testbed) -> Result<()> {
    let (ctl, node) = (Ctl::new(testbed), testbed.scratch("node").display().to_string());
    ctl.shell(&format!(
        "mknod {node} c 1 3; sandboxctl run --name web --device {node}:/dev/mine $IMAGE; rm {node}"
    ))
    .await?;
    ctl.refused("restart web", 2, &node).await?;
    ensure!(!ctl.command("replace web").output().await?.status.success());
    let status = ctl.status("status web").await?;
    ensure!(
        status.ready && status.run == 1 && testbed.containers().await?.len() == 1,
        "{status:#?}"
    );
    Ok(())
}

pub(crate) async fn hints(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.refused("status web", 3, "has never been used").await?;
    ctl.refused("exec web true", 3, "has never been used").await?;
    ensure!(ctl.json::<Vec<Status>>("list").await?.is_empty() && !ctl.state.exists());
    ctl.expect(&[
        ("sandboxctl list 2>&1 | grep -c 'check --state'", "1"),
        ("sandboxctl run --name job --restart always $IMAGE false 2>&1 | grep -c 'acts only while'", "1"),
        ("sandboxctl logs -f job; sandboxctl explain job | grep -c 'no supervisor'", "1"),
    ])
    .await?;
    ctl.status("run --name web IMAGE").await?;
    ctl.shell(r#"printf 'name="web"\nimage="%s"\ncommand=["cat","/absent"]' $IMAGE >bad.toml"#)
        .await?;
    ctl.refused(
        &format!("replace web -t 0 -f {}", testbed.scratch("bad.toml").display()),
        1,
        "/absent",
    )
    .await?;
    let story = ctl.shell("sandboxctl explain web").await?;
    ensure!(story.contains("was rolled back") && story.contains("/absent"), "{story}");
    Ok(())
}

/// Only Docker keeps a container whose files it cannot remove. With the others, `rm` succeeds.
pub(crate) async fn stuck_removal(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let web = ctl.status("run --name web IMAGE").await?;
    if testbed.runtime() == Runtime::Docker {
        let described: serde_json::Value =
            serde_json::from_str(&testbed.describe(&id(&web, "main")?).await?)?;
        let upper = described["GraphDriver"]["Data"]["UpperDir"].as_str().context("no folder")?;
        ctl.shell(&format!("sandboxctl exec web touch /stuck; chattr +i {upper}/stuck")).await?;
        let stuck = async {
            ctl.refused("rm web", 1, "stuck").await?;
            ctl.refused("run --name web IMAGE", 1, "not fully removed").await?;
            ctl.status("status web").await
        }
        .await;
        ctl.shell(&format!("chattr -i {upper}/stuck")).await?;
        let status = stuck?;
        ensure!(
            status.remedy == Remedy::Delete && status.has(ConditionKind::RemovalFailed),
            "{status:#?}"
        );
    }
    ctl.text("delete web").await?;
    ensure!(
        ctl.status("run --name web IMAGE").await?.ready && testbed.containers().await?.len() == 1
    );
    Ok(())
}
