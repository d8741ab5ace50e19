//! Pulls from the testbed's own registries.

use anyhow::{Context, Result, ensure};
use sandbox_driver::ImageInfo;
use sandbox_driver_conformance::{Access, Harness};
use sandbox_driver_testbed::Testbed;

use crate::ctl::Ctl;
use crate::terminal::Terminal;

pub(crate) async fn pulls(bed: &Testbed) -> Result<()> {
    let (ctl, mut config) = (Ctl::new(bed), ImageInfo::default());
    config.command = vec!["/bin/sleep".to_owned(), "9999".to_owned()];
    config.labels.insert("note".to_owned(), "\u{1b}[2J".to_owned());
    let push = async |repository, access| bed.push_image(repository, &config, access).await;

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
