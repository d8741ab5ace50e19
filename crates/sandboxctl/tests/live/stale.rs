//! A caller that means a sandbox whose name has since passed to another.

use anyhow::{Result, ensure};
use sandbox_driver_testbed::Testbed;

use crate::ctl::Ctl;

pub(crate) async fn ids(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let old = ctl.status("run --name web IMAGE").await?.id;
    ctl.text("rm web").await?;
    let new = ctl.status("run --name web IMAGE").await?;
    let file = testbed.scratch("copied");
    std::fs::write(&file, "text")?;
    let copy = format!("cp --if-id ID {} web:/tmp/copied", file.display());
    // In this order each one succeeds with the right id.
    let commands = [
        "exec --if-id ID web true",
        &copy,
        "pause --if-id ID web",
        "resume --if-id ID web",
        "stop --if-id ID -t 0 web",
        "start --if-id ID web",
        "restart --if-id ID -t 0 web",
        "kill --if-id ID web",
        "recover --if-id ID web",
        "replace --if-id ID -t 0 web",
        "rm --if-id ID --force web",
    ];
    for command in commands {
        ctl.refused(&command.replacen("ID", old.as_str(), 1), 1, new.id.as_str()).await?;
    }
    let after = ctl.status("status web").await?;
    ensure!(after.ready && after.run == 1 && after.containers == new.containers, "{after:?}");
    ctl.text("exec web -- ! test -e /tmp/copied").await?;

    for command in commands {
        ctl.text(&command.replacen("ID", new.id.as_str(), 1)).await?;
    }
    ctl.refused("status web", 3, "web").await
}
