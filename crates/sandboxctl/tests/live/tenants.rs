//! The commands of a gateway for many users: profiles, labels, deadlines, usage and snapshots.

use std::io::Read;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sandbox_driver::{Event, Exit, ImageSummary, Phase, Port, SandboxSpec, Stats, Status};
use sandbox_driver_conformance::{Harness, Setup};
use sandbox_driver_testbed::{Runtime, Testbed};

use crate::ctl::{Ctl, DEADLINE};

const SECRET: &str = "hunter2-of-the-spec";

pub(crate) async fn commands(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let run = "sandboxctl run --profile untrusted --ttl 1h --stop-timeout 0";
    let hint = "2>&1 >/dev/null | grep -c 'no supervisor' || true";
    ctl.expect(&[
        (&format!("echo {SECRET} >token; {run} --name a -l tenant=acme --secret token:uid=1000 $IMAGE sleep 999 {hint}"), "1"),
        ("sandboxctl exec a cat /run/secrets/token", SECRET),
        (&format!("sandboxctl spec a 2>&- | grep -e '^user' -e '^read_only' -e {SECRET}"), "user = \"1000:1000\"\nread_only = true"),
        ("sandboxctl spec --secrets a >a.toml; sandboxctl replace a -f a.toml >&-; sandboxctl spec --secrets a | cmp - a.toml", ""),
    ])
    .await?;
    let mut supervisor = ctl.follow("supervise").await?;
    let mut watch = ctl.follow("watch -l tenant=acme").await?;
    let supervised =
        "until sandboxctl --json info | grep -q '\"supervised\":true'; do sleep 0.05; done";
    ctl.expect(&[(
        &format!(
            "{supervised}; {run} --name b -l tenant=acme --on-expiry delete $IMAGE sleep 999 {hint}"
        ),
        "0",
    )])
    .await?;

    let stats: serde_json::Value = ctl.json("stats a").await?;
    ensure!(
        ["memory", "memory_peak", "cpu_seconds", "pids"]
            .iter()
            .all(|key| stats[key].as_f64() > Some(0.0)),
        "{stats}"
    );
    ensure!(ctl.status("label a tier=free tenant-").await?.labels.keys().eq(["tier"]));
    while !matches!(watch.next().await?, Event::Unselected { name, .. } if name == "a") {}
    ensure!(
        ctl.json::<Vec<Status>>("list -l tier,!tenant")
            .await?
            .iter()
            .map(|own| &own.name)
            .eq(["a"])
    );

    ctl.refused("wait a --timeout 200ms", 1, "gave up").await?;
    ctl.status("renew a --ttl 100ms").await?;
    let exit: Exit = ctl.json("wait a --for exit").await?;
    ensure!(
        exit.cause.request().is_some_and(|own| own.reason.as_deref() == Some("expired"))
            && exit.usage.is_some(),
        "{exit:?}"
    );
    supervisor
        .until(|status| {
            status.name == "a" && status.phase == Phase::Stopped && status.operation.is_none()
        })
        .await?;
    ctl.refused("wait a --for ready", 1, "stopped").await?;
    ctl.refused("stats a", 1, "stopped").await?;

    ctl.refused("rm -l=", 2, "empty").await?;
    ctl.text("rm -l tenant!=acme").await?;
    ensure!(ctl.json::<Vec<Status>>("list").await?.iter().map(|own| &own.name).eq(["b"]));
    Ok(())
}

/// A driver that cannot see the cgroups asks the runtime, whose figures must be the same ones.
pub(crate) async fn stats_from_the_runtime(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let work = "head -c 20000000 /dev/zero >/held/file; sleep 999 & sleep 999 & exec sleep 999";
    ctl.text(&format!("run --name web --tmpfs /held --no-guest IMAGE -- {work}")).await?;
    ctl.text("exec web -- until [ $(pidof sleep | wc -w) = 3 ]; do usleep 10000; done").await?;
    let counted: Stats = ctl.json("stats web").await?;
    let container = crate::ctl::id(&ctl.status("status web").await?, "main")?;
    let told = testbed.backend().stats(&container).await?;
    let is_near = |one: u64, other: u64| one.abs_diff(other) < 8 << 20;
    let peak = told.memory_peak.zip(counted.memory_peak);
    ensure!(
        counted.memory > 20_000_000
            && is_near(told.memory, counted.memory)
            && peak
                .map_or(testbed.runtime() == Runtime::Podman, |(one, other)| is_near(one, other))
            && told.cpu_time.abs_diff(counted.cpu_time) < Duration::from_millis(50)
            && told.pids == 3,
        "the cgroups have {counted:?}, and the runtime says {told:?}"
    );
    Ok(())
}

/// A driver that cannot see the host's sockets may choose a port that is taken.
pub(crate) async fn first_port_taken(testbed: &Testbed) -> Result<()> {
    let driver = testbed.open(&Setup::default()).await?;
    let spec = SandboxSpec::from_toml(&format!(
        "name = 'web'\nimage = '{}'\nnetwork = 'bridge'\nports = [80]",
        testbed.image()
    ))?;
    driver.create(spec.clone()).await?;
    // Nothing but the store has the port before the first start.
    let database = std::fs::read(testbed.scratch("state-0/state.db-wal"))?;
    let text = String::from_utf8_lossy(&database);
    let chosen = text
        .rsplit("\"host_port\":")
        .find_map(|rest| rest.get(..5)?.parse::<u16>().ok())
        .context("no port was chosen")?;
    let mut holder = spec;
    (holder.name, holder.ports) = ("holder".to_owned(), vec![Port::new(80).host_port(chosen)]);
    driver.create(holder).await?;
    driver.start("holder").await?;
    let got = driver.start("web").await?.published(80).context("it has no port")?.port();
    ensure!(got != chosen && testbed.containers().await?.len() == 2, "it has the port {got}");
    Ok(())
}

fn has_secret(path: &std::path::Path) -> bool {
    let Ok(found) = path.symlink_metadata() else { return false };
    if found.is_dir() {
        return path
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .any(|entry| has_secret(&entry.path()));
    }
    // A database keeps what was deleted in its free pages.
    let is_database = path.extension().is_some_and(|end| end == "db" || end == "sql");
    let mut bytes = Vec::new();
    found.is_file()
        && !is_database
        && std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)).is_ok()
        && bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes())
}

pub(crate) async fn killed_snapshots(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let busy =
        "head -c 8000000 /dev/urandom >/large; while :; do echo line >>/growing; usleep 2000; done";
    ctl.shell(&format!("echo {SECRET} >token; sandboxctl run --name web -e TOKEN={SECRET} --secret token $IMAGE sh -c '{busy}'")).await?;
    ctl.text("exec web -- until [ -e /growing ]; do usleep 10000; done").await?;
    let began = Instant::now();
    ctl.text("snapshot web saved:1").await?;
    let whole = began.elapsed();
    for share in [0.1, 0.25, 0.6] {
        let mut caller = ctl.command("snapshot web saved:1").stdout(Stdio::null()).spawn()?;
        tokio::time::sleep(whole.mul_f64(share)).await;
        caller.kill().await?;
        // A daemon finishes the commit that it has begun, and then thaws the task by itself.
        let runs = "until sandboxctl exec web sh -c 'rm /growing; until [ -e /growing ]; do usleep 5000; done' 2>&-; do sleep 0.1; done";
        tokio::time::timeout(DEADLINE, ctl.shell(runs)).await.context("it stays frozen")??;
        let status = ctl.status("status web").await?;
        ensure!((status.phase, status.run) == (Phase::Running, 1), "{status:#?}");
    }
    ctl.text("pause web").await?;
    ctl.text("snapshot web saved:1").await?;
    ensure!(ctl.status("status web").await?.phase == Phase::Paused, "a snapshot resumed it");
    ctl.text("rm --all").await?;

    let images = testbed.backend().list_images().await?;
    ensure!(
        images.iter().flat_map(|image| &image.names).all(|name| !name.contains("draft")),
        "{images:#?}"
    );
    if testbed.runtime() != Runtime::Containerd {
        let store = testbed.socket().with_file_name(testbed.runtime().as_str());
        ensure!(
            store.is_dir() && !has_secret(&store),
            "the runtime's images still hold the secret"
        );
    }
    let name = "docker.io/library/saved:1".to_owned();
    ensure!(
        ctl.json::<Vec<ImageSummary>>("image ls")
            .await?
            .iter()
            .any(|image| image.names == [name.clone()])
    );
    ctl.text("run --name copy saved:1").await?;
    ensure!(ctl.text("exec copy -- wc -c </large; ls /run/secrets").await? == "8000000\n");
    ctl.refused("image rm saved:1", 1, "copy").await?;
    ctl.text("rm copy").await?;
    ctl.text("image rm saved:1").await?;
    ctl.refused("image inspect saved:1", 1, "saved:1").await
}
