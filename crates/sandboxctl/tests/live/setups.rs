//! Images, daemons and users that are set up otherwise than usual.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Result, ensure};
use sandbox_driver::{Cause, Status};
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::{CustomImage, IMAGE, Runtime, Testbed};
use serde_json::{Value, json};

use crate::ctl::{Ctl, id};
use crate::remaking::load;

pub(crate) async fn health_check(testbed: &Testbed) -> Result<()> {
    let (ctl, mut image) = (Ctl::new(testbed), CustomImage::new("localhost/checked:1", "checked"));
    image.config["Healthcheck"] =
        json!({"Test": ["CMD", "the-images-check"], "Interval": 1_000_000_000});
    load(testbed, &ctl, &image).await?;
    let web = ctl.status(&format!("run --name web {}", image.name)).await?;
    let described = testbed.describe(&id(&web, "main")?).await?;
    ensure!(!described.contains("the-images-check"), "{described}");
    Ok(())
}

pub(crate) async fn default_runtime(testbed: &Testbed) -> Result<()> {
    match testbed.runtime() {
        // Each container names its runtime there, so the daemon has no say.
        Runtime::Containerd => {
            let web = Ctl::new(testbed).status("run --name web IMAGE").await?;
            ensure!(testbed.describe(&id(&web, "main")?).await?.contains("io.containerd.runc.v2"));
            Ok(())
        }
        Runtime::Podman => changes_its_default(testbed).await,
        // With live-restore and a live container, the new daemon keeps the last one's bridge.
        _ => changes_its_default(&Testbed::start(Runtime::DockerLiveRestore).await?).await,
    }
}

async fn changes_its_default(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let old = ctl.status("run --name old --network bridge IMAGE").await?;
    ctl.text("run --name probed --readiness tcp:80 IMAGE").await?;
    testbed.restart_with_other_default_runtime().await?;
    let refused = "run --name refused --no-guest --readiness tcp:80 IMAGE";
    ctl.refused(refused, 2, "default `runtime`").await?;

    // Only the witness could tell this SIGKILL from an own `exit 137`.
    let mut watch = ctl.follow("watch").await?;
    let web = ctl.status("run --name web IMAGE").await?;
    watch.until(|status| status.name == "web" && status.ready).await?;
    testbed.inject(Fault::KillTask(id(&web, "main")?)).await?;
    let ended = |status: &Status| status.name == "web" && status.exit.is_some();
    let exit = watch.until(ended).await?.exit;
    ensure!(exit.as_ref().is_some_and(|exit| exit.cause == Cause::Unknown), "{exit:#?}");

    // A container from before keeps its runtime, and with it the witness.
    testbed.inject(Fault::KillTask(id(&old, "main")?)).await?;
    let exit = watch.until(|status| status.name == "old" && status.exit.is_some()).await?.exit;
    ensure!(exit.as_ref().is_some_and(|exit| exit.signal.is_some()), "{exit:#?}");
    Ok(())
}

/// A user who is not root, and may open the socket.
pub(crate) async fn without_root(testbed: &Testbed) -> Result<()> {
    const USER: u32 = 54321;
    let (home, program) = (testbed.scratch("home"), testbed.scratch("sandboxctl"));
    fs::create_dir(&home)?;
    fs::copy(env!("CARGO_BIN_EXE_sandboxctl"), &program)?;
    for path in [&home, &testbed.socket()] {
        std::os::unix::fs::chown(path, Some(USER), None)?;
    }
    for folder in [testbed.socket().with_file_name(""), testbed.scratch("")] {
        fs::set_permissions(folder, Permissions::from_mode(0o711))?;
    }
    let as_user = async |arguments: &[&str]| {
        let mut command = tokio::process::Command::new(&program);
        command
            .env_clear()
            .env("HOME", &home)
            .env("TMPDIR", &home)
            .current_dir(&home)
            .uid(USER)
            .gid(USER);
        command.args(["--json", "--runtime", &testbed.url()]).args(arguments).output().await
    };
    let before = testbed.traces().await?;
    let (run, doctor) =
        (as_user(&["run", "--name", "web", IMAGE]).await?, as_user(&["doctor"]).await?);
    if testbed.runtime() != Runtime::Containerd {
        ensure!(run.status.success() && doctor.status.success(), "{run:?} {doctor:?}");
        // It cannot give a file away, and a gateway in a container has no file that the daemon sees.
        fs::write(home.join("key"), "hunter2")?;
        let secret = "run --name own --read-only --secret key:/run/key:uid=1000 -u app";
        let run =
            as_user(&Vec::from_iter(secret.split(' ').chain([IMAGE, "sleep", "999"]))).await?;
        let read = as_user(&["exec", "own", "cat", "/run/key"]).await?;
        ensure!(read.stdout == b"hunter2", "{run:?} {read:?}");
        // It cannot enter the sandbox's network either.
        let probed = "run --name probed --readiness tcp:80 --liveness tcp:80";
        let run = as_user(&Vec::from_iter(probed.split(' ').chain([IMAGE, "httpd", "-f"]))).await?;
        let is_ready = async {
            while run.status.success() {
                let status = as_user(&["status", "probed"]).await?.stdout;
                if serde_json::from_slice::<Status>(&status)?.ready {
                    return Ok(());
                }
            }
            anyhow::bail!("{run:?}")
        };
        tokio::time::timeout(crate::ctl::DEADLINE, is_ready).await??;
        let unseen = "mkdir own; unshare --mount sh -ec 'mount -t tmpfs none own; cd own; printf hunter2 >key
            export SANDBOX_STATE=$PWD/state
            sandboxctl run --name inside --read-only --secret key $IMAGE >/dev/null; sandboxctl exec inside cat /run/secrets/key'";
        return Ctl::new(testbed).expect(&[(unseen, "hunter2")]).await;
    }
    ensure!(String::from_utf8_lossy(&run.stderr).contains("needs root"), "{run:?}");
    ensure!(
        !run.status.success() && testbed.traces().await?.is_subset(&before),
        "something was made"
    );
    let report: Value = serde_json::from_slice(&doctor.stdout)?;
    let fix = report["problems"][0]["fix"].as_str().unwrap_or_default();
    ensure!(report["ok"] == false && fix.starts_with("run as root"), "{report:#}");
    Ok(())
}
