//! `sandboxctl serve` in front of a real runtime.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use sandbox_driver_conformance::{Outcome, Report};
use sandbox_driver_testbed::Testbed;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use crate::ctl::{Ctl, DEADLINE, SOCKET, send};

/// Starts a server with a state folder of its own, which each later [`Ctl`] goes through.
pub(crate) async fn start(testbed: &Testbed, flags: &str) -> Result<Child> {
    let direct = Ctl { url: testbed.url(), state: testbed.scratch("server-state") };
    let serve = format!("serve --listen unix://{} {flags}", testbed.scratch(SOCKET).display());
    let mut server = direct.command(serve.trim_end()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(server.stdout.take().context("no output")?).lines();
    tokio::time::timeout(DEADLINE, lines.next_line()).await??.context("the server has ended")?;
    Ok(server)
}

/// A test of the command line passes through a server too, and makes no state folder.
pub(crate) async fn unchanged(
    testbed: &Testbed,
    test: impl AsyncFn(&Testbed) -> Result<()>,
) -> Result<()> {
    let mut server = start(testbed, "--allow path-mounts").await?;
    let ctl = Ctl::new(testbed);
    ensure!(ctl.url.starts_with("http+unix:"), "{}", ctl.url);
    test(testbed).await?;
    ensure!(!ctl.state.exists(), "a client has made a state folder");
    send(&server, Signal::TERM)?;
    ensure!(tokio::time::timeout(DEADLINE, server.wait()).await??.success());
    Ok(())
}

/// Each reader starts late, so a server that did not wait for it would swell.
pub(crate) async fn memory(testbed: &Testbed) -> Result<()> {
    const GROWTH_LIMIT_KIB: u64 = 40 << 10;
    let (server, ctl) = (start(testbed, "").await?, Ctl::new(testbed));
    let peak =
        format!("awk '/VmHWM/ {{print $2}}' /proc/{}/status", server.id().context("no pid")?);
    ctl.status("run --name web IMAGE").await?;
    let mut peaks = Vec::new();
    for size in [1 << 10, 128 << 20] {
        let late = if size > 1 << 10 { "sleep 1" } else { "true" };
        let script = format!(
            "head -c {size} /dev/zero | sandboxctl exec -i web sh -c '{late}; cat >/tmp/big'
             sandboxctl exec web cat /tmp/big | {{ {late}; wc -c; }}
             sandboxctl cp web:/tmp/big - | {{ {late}; sandboxctl cp - web:/etc; }}
             sandboxctl exec web stat -c %s /etc/big
             sandboxctl run --name log{size} --log-size 1g $IMAGE \
                 sh -c \"yes $(printf %01023d 0) | head -n $(({size} / 1024))\" >/dev/null
             sandboxctl logs -f log{size} | {{ {late}; wc -c; }}"
        );
        ctl.expect(&[(&script, &format!("{size}\n{size}\n{size}"))]).await?;
        peaks.push(ctl.shell(&peak).await?.parse::<u64>()?);
    }
    println!("the server's peak is {} KiB for 1 KiB, and {} KiB for 128 MiB", peaks[0], peaks[1]);
    ensure!(peaks[1] < peaks[0] + GROWTH_LIMIT_KIB, "{peaks:?}");
    Ok(())
}

pub(crate) async fn volumes(testbed: &Testbed) -> Result<()> {
    let other = Ctl::new(testbed);
    other.status("run --name other -v theirs:/data IMAGE").await?;
    std::fs::write(testbed.scratch("tokens"), "first acme\nsecond zeta\nthird\n")?;
    let _server =
        start(testbed, &format!("--token-file {}", testbed.scratch("tokens").display())).await?;
    Ctl::new(testbed)
        .expect(&[
            (
                "for token in first second; do export SANDBOX_TOKEN=$token
                     sandboxctl run --name web -v theirs:/data $IMAGE >/dev/null
                     sandboxctl exec web sh -c \"ls /data; touch /data/$token\"
                 done
                 export SANDBOX_TOKEN=first; sandboxctl rm --all
                 sandboxctl run --name again -v theirs:/data $IMAGE >/dev/null
                 sandboxctl exec again ls /data",
                "web\nfirst",
            ),
            (
                "export SANDBOX_TOKEN=third
                 sandboxctl run --name web -v theirs:/data $IMAGE 2>&1 || echo $?",
                "sandboxctl: this server refuses the volume theirs, which is another owner's: \
                 its operator must allow foreign-volumes\n4",
            ),
        ])
        .await
}

pub(crate) async fn fault_program(testbed: &Testbed) -> Result<()> {
    let (_server, ctl) = (start(testbed, "--no-supervisor").await?, Ctl::new(testbed));
    let outcomes = async |program: &str, filters: &str| {
        let mut suite = ctl.beside("sandboxctl");
        suite.args(["--json", "conformance", "--backend", "remote", "--runtime", &ctl.url]);
        suite.args(filters.split(' ').flat_map(|filter| ["--filter", filter]));
        let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/faults");
        suite
            .arg("--fault-program")
            .arg(examples.join(program))
            .env("PYTHONDONTWRITEBYTECODE", "1");
        let output = suite
            .env("DOCKER_HOST", format!("unix://{}", testbed.socket().display()))
            .output()
            .await?;
        ensure!(output.status.success(), "{output:?}");
        let report: Report = serde_json::from_slice(&output.stdout)?;
        let named =
            |outcome| Vec::from_iter(report.with(outcome).map(|own| &*own.scenario)).join(" ");
        Ok([Outcome::Pass, Outcome::NotApplicable].map(named))
    };
    let passing =
        "exit-nonzero restart-external kill-external kill-host task-missing pause-death-shared-pid";
    let beyond = "stop-late-snapshot restart-while-driver-down runtime-restart-slow";
    let found = outcomes("docker_faults.py", &format!("{passing} {beyond}")).await?;
    ensure!(found == [passing, beyond], "{found:?}");
    let found = outcomes("docker_servers.py", "restart-while-driver-down").await?;
    ensure!(found == ["restart-while-driver-down", ""], "{found:?}");
    Ok(())
}
