//! Taking over a state folder and live containers that the last release's own binary made.
//!
//! `make upgrade-test` builds that binary, and names it in `RELEASED_SANDBOXCTL`.

#[expect(dead_code, reason = "the live tests use the rest")]
#[path = "live/ctl.rs"]
mod ctl;
#[path = "common/schemas.rs"]
mod schemas;

use anyhow::{Context, Result, ensure};
use ctl::{Ctl, id};
use sandbox_driver::{Cause, DriverInfo, Exit, Operation, Phase, Status};
use sandbox_driver_conformance::{Fault, Harness};
use sandbox_driver_testbed::{IMAGE, Testbed};
use serde_json::Value;

fn main() -> std::process::ExitCode {
    sandbox_driver_testbed::run_live_tests(&[
        ("a_released_state_folder_opens_whole", |testbed| Box::pin(opens_whole(testbed))),
        ("released_containers_keep_working", |testbed| Box::pin(keep_working(testbed))),
        ("released_containers_are_adopted", |testbed| Box::pin(are_adopted(testbed))),
        ("a_released_watcher_shares_the_folder", |testbed| Box::pin(side_by_side(testbed))),
    ])
}

const POD: &str = r#"
name = "pod"
pull = "never"
restart = "on-failure"
labels = { team = "a" }
anchor = { image = "IMAGE" }

[[containers]]
image = "IMAGE"
command = ["sh", "-c", "echo began; exec sleep 1000"]
env = { TOKEN = "hunter2" }
stop_grace = "1s"
memory = "64m"
volumes = ["work:/work"]
tmpfs = ["/scratch:size=1m"]
files = [{ target = "/etc/key", content = "copied" }, { target = "/scratch/key", content = "mounted" }]
readiness = { exec = ["true"], period = "200ms" }

[[containers]]
name = "side"
image = "IMAGE"
command = ["sleep", "1000"]
stop_grace = "1s"
"#;

fn released() -> Result<String> {
    std::env::var("RELEASED_SANDBOXCTL").context("run this with `make upgrade-test`")
}

async fn as_released(ctl: &Ctl, script: &str) -> Result<String> {
    ctl.shell(&format!("sandboxctl() {{ '{}' \"$@\"; }}\n{script}", released()?)).await
}

/// Has the released binary make a sandbox in each phase that lasts.
async fn populate(testbed: &Testbed) -> Result<Ctl> {
    let ctl = Ctl::new(testbed);
    let pod = POD.replace("IMAGE", IMAGE);
    std::fs::write(ctl.state.with_file_name("pod.toml"), pod)?;
    let script = r#"
        run() { name=$1; shift; sandboxctl run --pull never --name "$name" "$IMAGE" "$@"; }
        sandboxctl run -f pod.toml
        sandboxctl restart pod
        sandboxctl exec pod -- sh -c 'echo volume >/work/data; echo root >/data'
        run paused sleep 1000; sandboxctl pause paused
        run stopped sleep 1000; sandboxctl stop -t 0 stopped
        run exited sh -c 'until [ -e /go ]; do sleep 0.1; done; exit 3'
        sandboxctl exec exited -- touch /go || true
        until sandboxctl --json status exited | grep -q '"phase": *"exited"'; do sleep 0.1; done
    "#;
    as_released(&ctl, script).await?;
    Ok(ctl)
}

async fn opens_whole(testbed: &Testbed) -> Result<()> {
    let ctl = populate(testbed).await?;
    let before: Vec<Status> =
        serde_json::from_str(&as_released(&ctl, "sandboxctl --json list").await?)?;
    let mut histories = Vec::new();
    for status in &before {
        let history =
            as_released(&ctl, &format!("sandboxctl --json history {}", status.name)).await?;
        histories.push(serde_json::from_str::<Vec<Exit>>(&history)?);
    }
    let after: Vec<Status> = ctl.json("list").await?;
    let phases: Vec<_> = after.iter().map(|status| status.phase).collect();
    ensure!(phases == [Phase::Exited, Phase::Paused, Phase::Running, Phase::Stopped], "{after:#?}");
    for ((before, after), history) in before.into_iter().zip(after).zip(histories) {
        let facts = |status: &Status| {
            let tasks: Vec<_> = status.containers.iter().map(|c| (c.id.clone(), c.pid)).collect();
            let Status { id, run, desired, exit, last_exit, labels, restart, .. } = status.clone();
            (id, run, desired, exit, last_exit, labels, restart, tasks)
        };
        ensure!(
            facts(&before) == facts(&after) && after.revision >= before.revision,
            "{before:#?}\n{after:#?}"
        );
        ensure!(ctl.json::<Vec<Exit>>(&format!("history {}", after.name)).await? == history);
    }
    ensure!(ctl.json::<Vec<Value>>("gc").await?.is_empty());
    Ok(())
}

const WHOLE: (&str, &str) = (
    "sandboxctl exec pod -- sh -c 'echo $TOKEN $(cat /etc/key) $(cat /scratch/key) $(cat /work/data)'",
    "hunter2 copied mounted volume",
);

async fn keep_working(testbed: &Testbed) -> Result<()> {
    let ctl = populate(testbed).await?;
    let root = ("sandboxctl cp pod:/data copy; cat copy", "root");
    ctl.expect(&[WHOLE, root, ("sandboxctl logs pod", "began\nbegan")]).await?;
    ensure!(ctl.status("resume paused").await?.ready && ctl.status("start stopped").await?.ready);

    let mut watch = ctl.follow("watch").await?;
    let side = id(&ctl.status("status pod").await?, "side")?;
    testbed.inject(Fault::KillTask(side)).await?;
    let ended = |status: &Status| status.container("side").is_some_and(|side| side.exit.is_some());
    let broken = watch.until(ended).await?;
    let cause = broken.container("side").and_then(|side| side.exit.clone()).map(|exit| exit.cause);
    ensure!((broken.phase, cause) == (Phase::Degraded, Some(Cause::Signaled)), "{broken:#?}");
    ensure!(ctl.status("recover pod").await?.run == 3);
    ctl.expect(&[WHOLE, root]).await?;

    ensure!(ctl.status("replace pod").await?.ready);
    ctl.expect(&[WHOLE]).await?;
    ctl.shell("for name in pod paused stopped exited; do sandboxctl rm --volumes $name; done")
        .await?;
    ensure!(testbed.containers().await?.is_empty());
    Ok(())
}

async fn are_adopted(testbed: &Testbed) -> Result<()> {
    let ctl = populate(testbed).await?;
    let (before, owner) =
        (ctl.status("status pod").await?, ctl.json::<DriverInfo>("info").await?.owner);
    std::fs::remove_dir_all(&ctl.state)?;
    ensure!(ctl.json::<Vec<Status>>(&format!("adopt --owner {owner}")).await?.len() == 4);
    let after = ctl.status("restart pod").await?;
    ensure!(after.id == before.id && id(&after, "main")? == id(&before, "main")?, "{after:#?}");
    ctl.expect(&[WHOLE]).await
}

/// The gateway is still the old one, and an operator has the new command line.
async fn side_by_side(testbed: &Testbed) -> Result<()> {
    let ctl = populate(testbed).await?;
    let mut old = ctl.beside(&released()?);
    let old = old.args(["--json", "watch"]).stdout(std::process::Stdio::piped()).spawn()?;
    let mut watch = ctl::Follower::of(old).await?;
    ctl.text("replace pod").await?;
    ctl.text("stop pod").await?;
    let stopped = watch
        .until(|status| (&*status.name, status.run, status.phase) == ("pod", 3, Phase::Stopped))
        .await?;
    let operation = stopped.exit.as_ref().and_then(|exit| Some(exit.cause.request()?.operation));
    ensure!(operation == Some(Operation::Stop), "{stopped:#?}");
    as_released(&ctl, "sandboxctl start pod").await?;
    ctl.expect(&[WHOLE]).await
}
