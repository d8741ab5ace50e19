//! What a person does in two terminals.

use anyhow::{Context, Result, ensure};
use sandbox_driver::{Capability, DriverInfo, Event, Exit, Phase, Status};
use sandbox_driver_conformance::{Fault, Harness, puppet::Act};
use sandbox_driver_testbed::{Runtime, Testbed};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::ctl::{Ctl, DEADLINE, id};

pub(crate) async fn watch_while_others_act(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let witnessed =
        ctl.json::<DriverInfo>("info").await?.capabilities.has(Capability::KernelWaitStatus);
    let mut watch = ctl.follow("watch").await?;
    let web = ctl.status("run --name web --anchor-image IMAGE IMAGE").await?;
    let ready = |run| {
        move |status: &Status| status.ready && status.run == run && status.operation.is_none()
    };
    watch.until(ready(1)).await?;

    ctl.status("kill web --reason testing").await?;
    watch.until(|status| status.phase == Phase::Stopped).await?;
    ctl.status("start web").await?;
    watch.until(ready(2)).await?;
    testbed.inject(Fault::KillTask(id(&web, "main")?)).await?;
    // This one-shot call comes in the middle of the watcher's work, and must not spoil it.
    ensure!(ctl.status("status web").await?.phase == Phase::Exited);
    // The runtime has nothing to start until it has noticed the death too.
    let (main, began) = (id(&web, "main")?, std::time::Instant::now());
    while testbed.containers().await?.iter().any(|found| found.id == main && found.alive) {
        ensure!(began.elapsed() < DEADLINE, "the runtime never noticed the death");
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
    testbed.inject(Fault::Start(main)).await?;
    watch.until(ready(3)).await?;
    testbed.inject(Fault::KillTask(id(&web, "anchor")?)).await?;
    watch.until(|status| status.phase == Phase::Degraded).await?;
    ensure!(ctl.status("recover web").await?.ready);
    testbed.inject(Fault::Tell(id(&web, "main")?, Act::Nothing)).await?;
    ensure!(ctl.status("stop --grace 30s web").await?.phase == Phase::Stopped);

    let history: Vec<Exit> = ctl.json("history web").await?;
    let causes: Vec<_> = history.iter().map(|exit| exit.cause.as_str()).collect();
    ensure!(
        causes
            == [
                "requested",
                if witnessed { "signaled" } else { "unknown" },
                "requested",
                "requested"
            ],
        "{history:#?}"
    );
    let mut plain = std::process::Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
    let story = plain
        .args(["explain", "web", "--runtime", &ctl.url, "--state"])
        .arg(&ctl.state)
        .output()?
        .stdout;
    let story = String::from_utf8(story)?;
    ensure!(
        story.contains("kill: \"testing\"") && story.contains("recover, because of anchor_dead"),
        "{story}"
    );
    ctl.text("rm web").await?;
    while !matches!(watch.next().await?, Event::Deleted(_)) {}
    Ok(())
}

pub(crate) async fn bad_input(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.refused("status nobody", 3, "nobody").await?;
    ctl.refused("rm nobody", 3, "nobody").await?;
    ctl.refused("run --name a --pull never localhost/absent:1", 1, "localhost/absent:1").await?;
    ctl.refused("run --name a IMAGE /no/such/program", 1, "/no/such/program").await?;
    ctl.refused("run --name a -v /no/such/folder:/a IMAGE", 2, "/no/such/folder").await?;
    ctl.refused("run --name a --pull never --share net IMAGE", 1, "pause").await?;
    ctl.refused("load /no/such/archive.tar", 2, "/no/such/archive.tar").await?;
    std::fs::write(testbed.scratch("junk.tar"), "this is no archive")?;
    ensure!(
        !ctl.command(&format!("load {}", testbed.scratch("junk.tar").display()))
            .output()
            .await?
            .status
            .success()
    );
    ensure!(
        ctl.json::<Vec<Status>>("list").await?.is_empty() && testbed.containers().await?.is_empty()
    );
    ensure!(
        ctl.json::<Vec<String>>(&format!("load {}", testbed.image_archive().display()))
            .await?
            .len()
            == 2
    );

    ctl.status("run --name a IMAGE").await?;
    ctl.refused("run --name a IMAGE", 1, "already").await?;
    let other = Testbed::start(Runtime::Containerd).await?;
    Ctl { url: other.url(), state: ctl.state.clone() }
        .refused("list", 1, "belongs to another runtime")
        .await?;
    testbed.inject(Fault::CrashDaemon).await?;
    ctl.refused("stop a", 4, ".sock").await?;
    ensure!(ctl.status("status a").await?.exit.is_none(), "an outage was taken for an end");
    Ok(())
}

/// Everything runs in a mount namespace of its own, on a tiny file system that is then filled.
pub(crate) async fn full_disk(testbed: &Testbed) -> Result<()> {
    let script = r#"
        set -e
        mkdir "$SANDBOX_STATE" && mount -t tmpfs -o size=1m tmpfs "$SANDBOX_STATE"
        "$0" run --name web "$1" >/dev/null
        cat /dev/zero >"$SANDBOX_STATE/ballast" 2>/dev/null || true
        "$0" stop web 2>&1 && exit 1
        rm "$SANDBOX_STATE/ballast"
        mount -o remount,ro "$SANDBOX_STATE"
        "$0" kill web 2>&1 && exit 1
        mount -o remount,rw "$SANDBOX_STATE"
        "$0" --json status web
    "#;
    let mut shell = tokio::process::Command::new("unshare");
    shell.args([
        "--mount",
        "sh",
        "-c",
        script,
        env!("CARGO_BIN_EXE_sandboxctl"),
        sandbox_driver_testbed::IMAGE,
    ]);
    let output = shell
        .env("SANDBOX_RUNTIME", testbed.url())
        .env("SANDBOX_STATE", testbed.scratch("small"))
        .output()
        .await?;
    let text = String::from_utf8_lossy(&output.stdout);
    let [full, read_only, status] = text.lines().collect::<Vec<_>>()[..] else {
        anyhow::bail!("{output:?}")
    };
    ensure!(full.contains("full") && read_only.contains("Read-only"), "{text}");
    let status: Status = serde_json::from_str(status)?;
    ensure!(status.ready && status.run == 1, "a signal was sent without its intent: {status:#?}");
    Ok(())
}

pub(crate) async fn supervise(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let address = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let web = ctl.status("run --name web --restart on-failure IMAGE").await?;
    let mut supervisor = ctl.follow(&format!("supervise --metrics {address}")).await?;
    testbed.inject(Fault::Tell(id(&web, "main")?, Act::Exit(7))).await?;
    let status = supervisor
        .until(|status| status.ready && status.run == 2 && status.operation.is_none())
        .await?;
    ensure!(status.backoff.context("no backoff is shown")?.attempt == 1);

    let (mut metrics, mut connection) =
        (String::new(), tokio::net::TcpStream::connect(address).await?);
    connection.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    connection.read_to_string(&mut metrics).await?;
    for line in [
        r#"sandbox_driver_exits_total{cause="exited"} 1"#,
        r#"sandbox_driver_sandboxes{phase="running"} 1"#,
    ] {
        ensure!(metrics.contains(line), "{line} is not in\n{metrics}");
    }
    Ok(())
}
