//! Where the guest runs, and what a workload can do to it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sandbox_driver_api::{
    Capability, ErrorKind, ExecRequest, FileOptions, Phase, Reason, SandboxDriverExt, SandboxSpec,
    Subject, Tmpfs,
};

use super::exec::read_until;
use crate::fixture::{Fixture, refused, refused_for, shell};
use crate::time::scaled;

/// Sets `g` to the guest, which is the parent of a command's keeper, and `out` to its output.
const FIND: &str = "g=$(awk '/PPid/ {print $2}' /proc/$PPID/status); \
                    out=/proc/$g/fd/$(ls -l /proc/$g/fd | awk '/^l-w.*pipe:/ {print $(NF-2)}' | sort -n | head -1)";

pub(super) async fn anywhere(fixture: &mut Fixture) -> Result<()> {
    let mut main = fixture.script("exec sleep 86400").user("4321:4321").read_only(true);
    main = main.cap_drop("ALL").no_new_privileges(true).tmpfs(Tmpfs::new("/work"));
    let driver = fixture.with_guest(main).await?;
    let confinement = "grep '^Uid\\|^Gid\\|^Cap\\|^NoNew\\|^Seccomp:'";
    let same = format!(
        "{FIND}; for p in 1 $g $$; do {confinement} /proc/$p/status | md5sum; done | uniq | wc -l"
    );
    let checks = [
        (&*same, "1"),
        ("grep '^Sig[BI]' /proc/self/status | grep -vc ':.0000000000000000'", "0"),
        ("ls /proc/self/fd | xargs; tail -qn +2 /proc/net/tcp* /proc/net/udp*", "0 1 2 3"),
    ];
    fixture.check_inside("web", &checks).await?;
    driver.write_file("web", "/work/file", "kept".into(), FileOptions::default()).await?;
    let outside = driver.write_file("web", "/file", "".into(), FileOptions::default()).await;
    refused_for(outside, ErrorKind::PermissionDenied, (Subject::Path, Reason::ReadOnly))?;

    fixture.launch(SandboxSpec::new("bare", fixture.script("exec sleep 86400"))).await?;
    let replaced = format!(
        "{FIND}; (echo >$(readlink /proc/$g/exe) || rm $(readlink /proc/$g/exe)) 2>&- || echo refused"
    );
    fixture.check_inside("bare", &[(&replaced, "refused")]).await?;
    // It has started its program by the time that a shell has run.
    fixture.sh("bare", "until pidof sleep; do :; done; cp /bin/busybox /echo; rm -r /bin/ /etc/passwd /etc/group").await?;
    driver
        .write_file("bare", "/new/file", "made".into(), FileOptions::default().user("0:0"))
        .await?;
    let as_stranger = FileOptions::default().user("7:7");
    ensure!(driver.read_file("bare", "/new/file", as_stranger).await? == "made");
    let output = driver.exec("bare", ExecRequest::new(["/echo", "no shell"]).user("0:0")).await?;
    ensure!(output.stdout == "no shell\n", "with no shell it gave {output:?}");

    fixture.launch(SandboxSpec::new("plain", fixture.idle()).guest(false)).await?;
    fixture.check_inside("plain", &[("grep -c guest /proc/mounts", "0")]).await?;
    let read = driver.read_file("plain", "/etc/passwd", FileOptions::default()).await;
    refused(read, ErrorKind::Unsupported, "guest")?;
    refused(driver.dial("plain", 80).await, ErrorKind::Unsupported, "guest")?;
    refused(driver.spawn_detached("plain", shell("true")).await, ErrorKind::Unsupported, "guest")
}

pub(super) async fn attacked(fixture: &mut Fixture) -> Result<()> {
    let driver = fixture.with_guest(fixture.script("exec sleep 86400")).await?;
    let endless = r"(printf '\365g\1\0\0\0\377\377\377\377'; cat /dev/zero) >$out";
    let stray = "setsid sh -c 'kill -KILL $0; exec sleep 701' $PPID & wait";
    let attacks = [
        ("kill -KILL $g", ErrorKind::Runtime),
        ("kill -KILL $PPID", ErrorKind::Runtime),
        (stray, ErrorKind::Runtime),
        ("kill -STOP $g", ErrorKind::Timeout),
        ("yes garbage >$out", ErrorKind::Runtime),
        (endless, ErrorKind::Runtime),
    ];
    for (round, (attack, kind)) in (1..).zip(attacks) {
        let script = format!("{FIND}; echo once >>/tmp/runs; {attack}; sleep 701");
        let ran = driver.exec("web", shell(&script).timeout(scaled(Duration::from_secs(2)))).await;
        let is_unknown = ran.as_ref().is_err_and(|error| error.is_outcome_unknown());
        refused_for(ran, kind, (Subject::Guest, Reason::Lost)).context(attack)?;
        ensure!(is_unknown, "after `{attack}` the outcome is said to be known");
        let runs = [("wc -l </tmp/runs", &*round.to_string())];
        fixture.check_inside("web", &runs).await.with_context(|| format!("after `{attack}`"))?;
    }
    let gone = "while ps | grep -q 'slee[p] 70[1]$'; do sleep 0.05; done";
    fixture
        .check_inside("web", &[(gone, "")])
        .await
        .context("a timeout did not outlive the guest")?;
    // Signals that can be blocked do nothing to it.
    fixture
        .check_inside("web", &[(&format!("{FIND}; kill -TERM $g $PPID; kill -HUP $g"), "")])
        .await?;
    fixture.ensure_never("web", "anything but running", |status| {
        !matches!(status.phase, Phase::Created | Phase::Starting | Phase::Running)
    })?;

    if fixture.has(Capability::Pause) {
        let mut exec = driver.spawn("web", shell("echo up; cat").stdin(true)).await?;
        read_until(&mut exec.output, "up").await?;
        driver.pause("web").await?;
        refused(
            driver.stat("web", "/", FileOptions::default()).await,
            ErrorKind::WrongPhase,
            "paused",
        )?;
        driver.resume("web").await?;
        let output = exec.communicate(b"on").await?;
        ensure!(output.is_success() && output.stdout.ends_with(b"on"), "after a pause: {output:?}");
    }
    Ok(())
}
