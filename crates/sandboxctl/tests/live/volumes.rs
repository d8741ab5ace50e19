//! The volumes that a spec does not name.

use anyhow::{Result, ensure};
use sandbox_driver::DriverInfo;
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::{Runtime, Testbed};

use crate::ctl::{Ctl, id};

pub(crate) async fn of_images(testbed: &Testbed) -> Result<()> {
    let (ctl, image) = (Ctl::new(testbed), testbed.realistic_image().await?.name);
    let volumes = async || {
        let traces = testbed.traces().await?;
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
    testbed.inject(Fault::KillMonitor(container)).await?;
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
    ensure!(volumes().await? == before, "{:#?}", testbed.traces().await?);
    Ok(())
}

/// Release 0.1 left an image's volume to the runtime, which made a nameless one.
pub(crate) async fn nameless(testbed: &Testbed) -> Result<()> {
    let (ctl, image) = (Ctl::new(testbed), testbed.realistic_image().await?.name);
    let client =
        if testbed.runtime() == Runtime::Docker { "docker --host" } else { "podman --url" };
    let old = id(&ctl.status(&format!("run --name web {image}")).await?, "main")?;
    let (socket, owner) = (testbed.socket(), ctl.json::<DriverInfo>("info").await?.owner);
    ctl.shell(&format!(
        r#"client() {{ {client} unix://{} "$@"; }}
        client inspect -f '{{{{range $k, $v := .Config.Labels}}}}{{{{$k}}}}={{{{println $v}}}}{{{{end}}}}' {old} |
            grep -v '^$\|^sandbox-driver.volumes' >labels
        name=$(client inspect -f '{{{{.Name}}}}' {old})
        sandboxctl stop -t 0 web; client rm {old}; rm -r $SANDBOX_STATE
        client create --name ${{name#/}} --label-file labels --network none --pids-limit -1 {image}
        sandboxctl adopt --owner {owner}"#,
        socket.display()
    ))
    .await?;
    let read = "sandboxctl exec -u root web cat /var/lib/app/mine";
    ctl.expect(&[
        (&format!("echo in >mine; sandboxctl cp mine web:/var/lib/app; sandboxctl start web >&2; {read}"), "in"),
        ("sandboxctl stop -t 0 web >&2; sandboxctl cp web:/var/lib - | tar -xO lib/app/mine", "in"),
        (&format!("sandboxctl start web >&2; sandboxctl replace -t 0 web >&2; {read}"), "in"),
    ])
    .await
}
