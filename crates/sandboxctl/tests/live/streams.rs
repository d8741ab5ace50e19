//! `exec`, `logs` and `cp` in a shell's pipelines.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use sandbox_driver_testbed::{Runtime, Testbed};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::ctl::{Ctl, DEADLINE, send};

pub(crate) async fn exec(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web IMAGE").await?;
    ctl.expect(&[
        ("head -c 20M /dev/urandom >in; sandboxctl exec -i web cat <in | cmp - in", ""),
        ("sandboxctl exec -i web sh -c 'cat >&2' <in 2>err; cmp err in", ""),
        ("sandboxctl exec web wc -c <in", "0"),
        ("sandboxctl exec -i web true <in", ""),
        ("sandboxctl exec web sh -c 'exit 255' || echo $?", "255"),
        ("sandboxctl exec web sh -c 'kill -9 $$' || echo $?", "137"),
        (
            "echo A=1 >vars; C=3 sandboxctl exec -u app -w /www --env-file vars -e B=2 -e C web \
             sh -c 'echo $(id -un) $PWD $A$B$C'",
            "app /www 123",
        ),
        ("sandboxctl exec -t web sh -c 'until stty size 2>&- | grep ^[1-9]; do sleep 0.02; done'", "24 80"),
        ("printf 'a\\nb' | sandboxctl exec -it web sh -c 'cat >/tmp/typed' >/dev/null", ""),
        ("sandboxctl exec web cat /tmp/typed", "a\nb"),
        ("sandboxctl exec -i web cat </ 2>&1 | grep -c 'cannot read standard input' || true", "1"),
    ])
    .await?;
    // A runtime that starts the command all the same gives either code for both.
    for program in ["/no/such/program", "absent", "/etc/passwd"] {
        let output = ctl.command(&format!("exec web {program}")).output().await?;
        ensure!(matches!(output.status.code(), Some(126 | 127)), "{program}: {output:?}");
    }

    // Each answer comes while the input is still open, and the command's end needs no end of input.
    let mut talk = ctl.command("exec -i web -- read a; echo got $a; read b; exit $b");
    let mut talk = talk.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut input, output) = talk.stdin.take().zip(talk.stdout.take()).context("no pipes")?;
    input.write_all(b"one\n").await?;
    let answer =
        tokio::time::timeout(DEADLINE, BufReader::new(output).lines().next_line()).await??;
    ensure!(answer.as_deref() == Some("got one"), "{answer:?}");
    input.write_all(b"9\n").await?;
    ensure!(tokio::time::timeout(DEADLINE, talk.wait()).await??.code() == Some(9));
    Ok(())
}

pub(crate) async fn exec_ends(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web IMAGE").await?;
    let none_is_left = "exec --timeout 30s web -- while pidof yes tail; do :; done";
    let piped = "{ sandboxctl exec web yes 2>err || echo $? >code; } | head -1; cat code err";
    ctl.expect(&[(piped, "y\n141")]).await?;
    ctl.text(none_is_left).await?;

    // `yes` fills the pipe, which must not keep the signal from being heard.
    for (signal, script) in [(Signal::INT, "echo y; tail -f /dev/null; :"), (Signal::TERM, "yes")] {
        let mut exec =
            ctl.command(&format!("exec web -- {script}")).stdout(Stdio::piped()).spawn()?;
        let mut output = BufReader::new(exec.stdout.take().context("no output")?).lines();
        tokio::time::timeout(DEADLINE, output.next_line()).await??.context("no first line")?;
        send(&exec, signal)?;
        let status = tokio::time::timeout(DEADLINE, exec.wait()).await??;
        ensure!(status.code() == Some(128 + signal.as_raw()), "{script}: {status}");
        ctl.text(none_is_left).await?;
    }
    Ok(())
}

pub(crate) async fn logs(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    // The watcher of `logs -f` lets it go on. Each step has its own FIFO, since a second read of
    // one could end when the first writer closes it.
    let script = "mkfifo /tmp/go /tmp/end; echo one; read a </tmp/go; echo oops >&2; read a </tmp/end; echo two; echo three";
    ctl.status(&format!("run --name web IMAGE -- {script}")).await?;
    let mut follow =
        ctl.command("logs -f web").stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let (stdout, stderr) = follow.stdout.take().zip(follow.stderr.take()).context("no pipes")?;
    let (mut stdout, mut stderr) = (BufReader::new(stdout).lines(), BufReader::new(stderr).lines());
    let followed = async {
        ensure!(stdout.next_line().await?.as_deref() == Some("one"));
        ctl.text("exec web -- echo >/tmp/go").await?;
        ensure!(stderr.next_line().await?.as_deref() == Some("oops"));
        ctl.shell("date +%s.%N >between").await?;
        // This command may die with its container, so its own code says nothing.
        ctl.command("exec web -- echo >/tmp/end").output().await?;
        for line in [Some("two"), Some("three"), None] {
            ensure!(stdout.next_line().await?.as_deref() == line);
        }
        ensure!(follow.wait().await?.success(), "following did not end with the task");
        Ok(())
    };
    tokio::time::timeout(DEADLINE, followed).await??;

    ctl.status("run --name loud IMAGE -- seq 200000; exec sleep 9999").await?;
    ctl.expect(&[
        ("sandboxctl logs web 2>err; cat err", "one\ntwo\nthree\noops"),
        ("sandboxctl --json logs --tail 1 web", "three"),
        ("sandboxctl logs --since $(cat between) web 2>&1", "two\nthree"),
        (
            "sandboxctl logs -t -n 2 web | sed -E 's/^[0-9-]{10}T[0-9:]{8}\\.[0-9]{9}Z /at /'",
            "at two\nat three",
        ),
        ("sandboxctl logs --since 1h --tail all web 2>&1", "one\noops\ntwo\nthree"),
        ("sandboxctl logs -f loud 2>err | head -1; cat err", "1"),
    ])
    .await?;
    ctl.refused("logs nobody", 3, "nobody").await?;
    ctl.refused("logs -c side web", 2, "side").await
}

/// The log loses the end of its last record, as at a power loss, and the next run writes on.
pub(crate) async fn torn_log(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web IMAGE -- echo first-$((6 * 7)); exec sleep 9999").await?;
    let first = "until sandboxctl logs web | grep -c first; do :; done | tail -1";
    ctl.expect(&[(first, "1")]).await?;
    let home = testbed.socket().parent().context("no folder")?.display().to_string();
    let tear = format!(
        "sandboxctl stop -t 0 web >/dev/null
         log=$(grep -rlsD skip --include={{container.log,ctr.log,0}} first-42 {home} | sed 1q || true)
         head -c -4 $log >torn; cat torn >>$log
         sandboxctl start web >/dev/null
         until [ $(sandboxctl logs web 2>err | grep -c 'first-42$') = 2 ]; do :; done
         grep -c 'damaged part of the log' err || true"
    );
    ctl.expect(&[(&tear, if testbed.runtime() == Runtime::Docker { "1" } else { "0" })]).await
}

pub(crate) async fn cp(testbed: &Testbed) -> Result<()> {
    let ctl = Ctl::new(testbed);
    ctl.status("run --name web IMAGE").await?;
    let make =
        "mkdir -p 'a dir/sub'; head -c 3M /dev/urandom >'a dir/sub/é'; chmod 750 'a dir/sub/é'
                ln -s /etc/passwd 'a dir/link'; echo text >a:b";
    ctl.expect(&[
        (make, ""),
        ("sandboxctl cp 'a dir' web:/tmp; sandboxctl cp 'web:/tmp/a dir' back", ""),
        ("diff -r --no-dereference 'a dir' back; stat -c %a back/sub/é", "750"),
        ("sandboxctl cp 'a dir/.' web:tmp/new; sandboxctl exec web ls /tmp/new", "link\nsub"),
        ("sandboxctl cp ./a:b web:/tmp/named; sandboxctl cp web:/tmp/named back/; cat back/named", "text"),
        ("mkdir flat; sandboxctl cp web:/www/. flat; ls flat", "index.html"),
        ("tar -c ./a:b | sandboxctl cp - web:/www; sandboxctl exec web cat /www/a:b", "text"),
        ("sandboxctl cp web:/www - | tar -t | sed 's|/$||' | sort", "www\nwww/a:b\nwww/index.html"),
        ("sandboxctl cp web:/bin - 2>err | head -c 3; cat err", "bin"),
        ("sandboxctl stop web >/dev/null; sandboxctl cp web:/www/index.html .; cat index.html", "hello"),
        ("echo junk | sandboxctl cp - web:/tmp 2>/dev/null || echo $?", "2"),
    ])
    .await?;
    let here = testbed.scratch("a:b");
    ctl.refused(&format!("cp web:/absent {}", here.display()), 1, "/absent").await?;
    ctl.refused(&format!("cp {} web:/absent/", here.display()), 1, "/absent").await?;
    ctl.refused(&format!("cp {}.gone web:/tmp", here.display()), 1, "a:b.gone").await?;
    ctl.refused("cp nobody:/tmp -", 3, "nobody").await
}
