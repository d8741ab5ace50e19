//! The volumes that a spec does not name.

use anyhow::{Result, ensure};
use sandbox_driver::DriverInfo;
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::Testbed;

use crate::ctl::{Ctl, id};

pub(crate) async fn of_images(bed: &Testbed) -> Result<()> {
    let (ctl, image) = (Ctl::new(bed), bed.realistic_image().await?.name);
    let volumes = async || {
        let traces = bed.traces().await?;
        anyhow::Ok(traces.into_iter().filter(|trace| trace.starts_with("the volume")).count())
    };
    let before = volumes().await?;
    ctl.shell(&format!(
        "echo hunter2 >key; sandboxctl run --name web --read-only --secret key {image}"
    ))
    .await?;
    ctl.text("exec web -- echo kept >/var/lib/app/mine").await?;
    let is_kept =
        [("sandboxctl exec -u root web cat /var/lib/app/mine /run/secrets/key", "kept\nhunter2")];

    // On Podman this makes a new container from the old one's files.
    let container = id(&ctl.status("status web").await?, "main")?;
    bed.inject(Fault::KillMonitor(container)).await?;
    ctl.shell("sandboxctl stop -t 0 web; sandboxctl start web").await?;
    ctl.expect(&is_kept).await?;

    let adopt = format!("adopt --owner {}", ctl.json::<DriverInfo>("info").await?.owner);
    std::fs::remove_dir_all(&ctl.state)?;
    ctl.text(&adopt).await?;
    ctl.text("replace -t 0 web").await?;
    ctl.expect(&is_kept).await?;

    ctl.text("rm --volumes web").await?;
    ensure!(
        !ctl.command(&format!("run --name bad {image} no-such-program"))
            .output()
            .await?
            .status
            .success()
    );
    ensure!(volumes().await? == before, "{:#?}", bed.traces().await?);
    Ok(())
}
