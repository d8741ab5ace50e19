//! What the guest gives the command line, and what it leaves behind.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use rustix::process::Signal;
use sandbox_driver::{DriverConfig, ExecRequest, SandboxDriverExt};
use sandbox_driver_testbed::Testbed;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdout};
use tokio::time::timeout;

use crate::ctl::{Ctl, DEADLINE, send};

/// Its first process reaps nothing.
const SLEEPER: &str = "run --name web IMAGE sleep 86400";

/// Starts `sandboxctl`, and waits for its first line.
async fn begin(
    ctl: &Ctl,
    arguments: &str,
) -> Result<(Child, String, Lines<BufReader<ChildStdout>>)> {
    let mut child = ctl.command(arguments).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().context("no output")?).lines();
    let first = timeout(DEADLINE, lines.next_line()).await??.context("no first line")?;
    Ok((child, first, lines))
}

pub(crate) async fn results(testbed: &Testbed) -> Result<()> {
    let (ctl, file) = (Ctl::new(testbed), testbed.scratch("result.json"));
    ctl.status(SLEEPER).await?;
    ctl.status("run --name plain --no-guest IMAGE").await?;
    for (arguments, status, expected) in [
        ("web -- exit 137", 137, json!([137, null, false, null])),
        ("web -- kill -9 $$", 137, json!([137, 9, false, null])),
        ("web -- exit 1", 1, json!([1, null, false, null])),
        ("--timeout 100ms web sleep 9", 1, json!([137, 9, true, "timeout"])),
        ("--timeout 100ms plain sleep 9", 1, json!([null, null, true, "timeout"])),
        ("web nosuch", 127, json!([127, null, false, "start_failed"])),
        ("web /www/index.html", 126, json!([126, null, false, "start_failed"])),
        ("-w /nowhere web true", 126, json!([126, null, false, "start_failed"])),
        ("-u nobody-here web true", 126, json!([126, null, false, "start_failed"])),
        ("absent true", 3, json!([null, null, false, "not_found"])),
    ] {
        let ran =
            ctl.command(&format!("exec --result {} {arguments}", file.display())).output().await?;
        let said: Value = serde_json::from_slice(&std::fs::read(&file)?)?;
        let found = json!([said["code"], said["signal"], said["timed_out"], said["error"]["kind"]]);
        ensure!(
            ran.status.code() == Some(status) && found == expected,
            "{arguments}: {said} {ran:?}"
        );
    }
    ctl.refused("exec --result /no/such/file web touch /ran", 2, "/no/such/file").await?;
    ctl.expect(&[
        ("sandboxctl exec web ls /ran 2>&- || echo not run", "not run"),
        ("sandboxctl exec web sh -c 'sleep 777 & echo started'; sandboxctl exec web ps | grep -c 'sleep 777'", "started\n1"),
    ])
    .await
}

pub(crate) async fn signals(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status(SLEEPER).await?;
    let none_is_left = "exec --timeout 30s web -- while ps -o stat,args | grep -q '^Z\\|sleep 70[0-9]$'; do :; done";
    let family = "setsid sleep 701 & sh -c 'echo up; exec sleep 702'; sleep 703";

    let tidy = format!("exec --grace 1h web -- trap 'echo tidied; exit 3' INT; {family}");
    let (mut exec, _, mut lines) = begin(&ctl, &tidy).await?;
    send(&exec, Signal::INT)?;
    ensure!(timeout(DEADLINE, lines.next_line()).await??.as_deref() == Some("tidied"));
    ensure!(timeout(DEADLINE, exec.wait()).await??.code() == Some(3));
    ctl.text(none_is_left).await?;

    let (mut exec, ..) =
        begin(&ctl, &format!("exec --grace 200ms web -- trap '' INT; {family}")).await?;
    send(&exec, Signal::INT)?;
    ensure!(timeout(DEADLINE, exec.wait()).await??.code() == Some(130));
    ctl.text(none_is_left).await?;

    let (mut exec, ..) = begin(&ctl, &format!("exec --timeout 2s web -- {family}")).await?;
    exec.kill().await?;
    ctl.text(none_is_left).await.map(drop)
}

pub(crate) async fn detached(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status(SLEEPER).await?;
    let started: Value = ctl.json("exec --detach web sleep 701").await?;
    let (id, pid) = (started["id"].as_str().context("no id")?, &started["pid"]);
    ctl.expect(&[
        (&*format!("sandboxctl exec web cat /proc/{pid}/cmdline | tr '\\0' ' '"), "sleep 701"),
        ("sandboxctl command ls web | grep -c 'running  *sleep 701'", "1"),
        (
            &format!("sandboxctl command kill -s TERM web {id}; sandboxctl command wait web {id} || echo $?"),
            "143",
        ),
        (
            "id=$(sandboxctl exec -d -u app web sh -c 'id -u; echo oops >&2; exit 4')
             sandboxctl command follow web $id 2>err || echo $?; cat err
             sandboxctl command rm web $id; sandboxctl command ls web | wc -l",
            "1000\n4\noops\n2",
        ),
        ("sandboxctl exec -d web nosuch 2>&- || echo $?", "127"),
    ])
    .await?;
    ctl.text(&format!("command rm web {id}")).await?;
    ctl.refused(&format!("command wait web {id}"), 1, "no detached command").await?;
    // The first process, and this command with its keeper and its guest.
    let alone = "exec --timeout 30s web -- until set -- /proc/[0-9]*; [ $# = 4 ]; do :; done";
    ctl.text(alone).await.map(drop)
}

pub(crate) async fn ports_and_copies(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web --tmpfs /work IMAGE sleep 86400").await?;
    let (mut forward, line, _lines) = begin(&ctl, "forward web 8080").await?;
    let address = serde_json::from_str::<Value>(&line)?["address"].as_str().map(String::from);
    let address = address.filter(|at| at.starts_with("127.0.0.1:")).context(line)?;
    let get = async || {
        let (mut stream, mut reply) = (TcpStream::connect(&address).await?, String::new());
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n").await?;
        timeout(DEADLINE, stream.read_to_string(&mut reply)).await??;
        Ok::<_, anyhow::Error>(reply)
    };
    ensure!(get().await.is_err(), "a port that nothing listens on gave an answer");
    for _ in 0..2 {
        ctl.text("exec web httpd -p 127.0.0.1:8080 -h /www").await?;
        ensure!(get().await?.ends_with("\r\n\r\nhello\n"));
        ctl.text("restart -t 0 web").await?;
    }
    let taken = format!("forward web {}:80", &address["127.0.0.1:".len()..]);
    ctl.refused(&taken, 1, "cannot listen").await?;
    ctl.refused("forward web 80:0", 2, "8080:80").await?;

    ctl.expect(&[
        (
            "mkdir -p tree/deep; echo one >tree/deep/f; ln tree/deep/f tree/twin; ln -s deep/f tree/link
             sandboxctl cp -u app tree web:/work; sandboxctl cp tree/twin web:/dev/shm/g
             sandboxctl exec web stat -c '%u %h' /work/tree/twin /dev/shm/g
             sandboxctl cp web:/work/tree back; diff -r --no-dereference tree back; stat -c %h back/twin",
            "1000 2\n0 1\n2",
        ),
        (
            "sandboxctl exec web sh -c 'umask 077; echo secret >/work/tree/z'
             for words in 'tree/twin web:/etc/' 'web:/work/tree/z out' 'web:/work/tree out' 'web:/work/tree -'; do
                 sandboxctl --json cp -u app $words 2>err >/dev/null || echo $? $(grep -o '\"kind\":\"[a-z_]*' err | cut -c9-)
             done | uniq -c | xargs",
            "4 1 permission_denied",
        ),
    ])
    .await?;

    // A later sandbox of the same name may be somebody else's.
    ctl.text("rm web").await?;
    ctl.status("run --name web IMAGE httpd -f -p 8080 -h /www").await?;
    ensure!(!get().await.is_ok_and(|reply| !reply.is_empty()), "it reached another sandbox");
    ensure!(timeout(DEADLINE, forward.wait()).await??.code() == Some(1));
    Ok(())
}

pub(crate) async fn ten_thousand(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let task = ctl.status(SLEEPER).await?.containers[0].pid.context("no pid")?;
    let driver = sandbox_driver::connect(&ctl.url, DriverConfig::new(&ctl.state)).await?;
    let run = async |code: u8| {
        let command = ExecRequest::new(["sh", "-c", &format!("echo {code}; exit {code}")]);
        let output = driver.exec("web", command.timeout(DEADLINE)).await?;
        let is_right = output.code == Some(code.into()) && output.stdout == format!("{code}\n");
        ensure!(is_right, "expected {code}: {output:?}");
        Ok(())
    };
    // Each process of the container with its descriptors, seen from outside.
    let census = || {
        let pids =
            std::fs::read_dir(format!("/proc/{task}/root/proc")).into_iter().flatten().flatten();
        let pids = pids.filter(|entry| entry.file_name().to_string_lossy().parse::<u32>().is_ok());
        let count =
            |pid: std::fs::DirEntry| pid.path().join("fd").read_dir().map_or(0, Iterator::count);
        pids.map(count).collect::<Vec<_>>()
    };
    let settles = async |expected: &[usize]| {
        let settled = async {
            while census() != expected {
                tokio::time::sleep(DEADLINE / 5000).await;
            }
        };
        let late =
            || format!("the processes have {:?} descriptors, and not {expected:?}", census());
        timeout(DEADLINE, settled).await.with_context(late)
    };
    // The guest has three standard streams, three to the driver, one for its children's ends, and two
    // for its keepers' notes.
    let (first, idle_guest) = (3, 9);
    let each: Vec<_> = (0..10_000).map(|number| run((number % 100) as u8)).collect();
    stream::iter(each).buffer_unordered(100).try_collect::<()>().await?;
    settles(&[first, idle_guest]).await?;
    drop(driver);
    settles(&[first]).await
}

pub(crate) async fn volume(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    let volumes = async || {
        let mut found = testbed.traces().await?;
        found.retain(|trace| trace.starts_with("the volume sandbox-guest-"));
        Ok::<_, anyhow::Error>(found.len())
    };
    ctl.status("run --name plain --no-guest IMAGE").await?;
    ensure!(volumes().await? == 0);
    ctl.shell(
        "for name in one two; do sandboxctl run --name $name $IMAGE; done; sandboxctl rm one",
    )
    .await?;
    ensure!(volumes().await? == 1);
    let lose = "owner=$(sandboxctl --json info | grep -o '\"owner\":\"[^\"]*' | cut -c10-); rm -r $SANDBOX_STATE
                sandboxctl adopt --owner $owner >/dev/null; sandboxctl run --name three $IMAGE >/dev/null
                for name in two three; do sandboxctl command ls $name; done | wc -l";
    ctl.expect(&[(lose, "2")]).await?;
    ensure!(volumes().await? == 1);
    let mut traces = testbed.traces().await?.into_iter();
    let name = traces.find_map(|trace| Some(trace.strip_prefix("the volume ")?.to_owned()));
    let mounting = format!("run --name four -v {}:/guest IMAGE", name.context("no volume")?);
    ctl.refused(&mounting, 2, "holds the guest").await?;

    // A workload that can remount the volume shares it with none.
    ctl.status("run --name admin --cap-add SYS_ADMIN --security-opt apparmor=unconfined IMAGE")
        .await?;
    ensure!(volumes().await? == 2);
    ctl.expect(&[(
        "sandboxctl exec admin sh -c 'cd /dev/.sandbox-guest && mount -o remount,bind,rw $PWD && rm *'
         sandboxctl run --name later $IMAGE >/dev/null
         for name in two later; do sandboxctl command ls $name; done | wc -l",
        "2",
    )])
    .await?;
    ctl.text("replace -t 0 admin").await?;
    ctl.text("command ls admin").await?;
    ensure!(volumes().await? == 2, "the old container's volume was left");
    ctl.text("rm admin").await?;
    ensure!(volumes().await? == 1);
    ctl.text("rm two three later").await?;
    ensure!(volumes().await? == 0);
    Ok(())
}
