//! SIGKILL to the server in the middle of each kind of call, under a watch that must come through.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use sandbox_driver::{Error, ErrorKind, Status};
use sandbox_driver_conformance::Harness;
use sandbox_driver_testbed::Testbed;
use tokio::process::Child;

use crate::ctl::{Ctl, DEADLINE, Follower};
use crate::server;

const RUN: &str = "run --name web -v work:/work IMAGE";
const REMOVE: &str = "rm web";
/// Each call, the one that sets its stage, and whether it changes something.
const CALLS: [(&str, &str, bool); 13] = [
    (RUN, REMOVE, true),
    ("start web", "stop --grace 0s web", true),
    ("stop --grace 2s web", "", true),
    ("restart --grace 2s web", "", true),
    ("kill web", "", true),
    ("recover web", "kill web", true),
    ("replace --grace 2s web", "", true),
    (REMOVE, "", true),
    ("snapshot web saved", "", true),
    ("exec web -- sleep 0.2; touch /tmp/ran", "", true),
    ("cp FOLDER/big web:/tmp", "", true),
    ("cp web:/work/big FOLDER/back", "", false),
    ("load IMAGES_TAR", "", true),
];
/// How many kills must land in the middle of each call, and in how many tries.
const HITS: usize = 2;
const TRIES: usize = 100;

struct Stage<'a> {
    testbed: &'a Testbed,
    ctl: Ctl,
    server: Child,
    watch: Follower,
}

pub(crate) async fn each_call(testbed: &Testbed) -> Result<()> {
    let (server, ctl) = (server::start(testbed, "").await?, Ctl::new(testbed));
    ctl.status(RUN).await?;
    ctl.shell("head -c 16M /dev/urandom >big; sandboxctl cp big web:/work").await?;
    let sum = ctl.text("exec web -- ls /work; md5sum /work/big").await?;
    let mut watch = ctl.command("watch");
    let watch = Follower::of(watch.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?).await?;
    let (mut stage, mut dice) =
        (Stage { testbed, ctl, server, watch }, fastrand::Rng::with_seed(1));

    let folder = testbed.scratch("");
    for (call, before, changes) in CALLS {
        let call = call.replace("FOLDER/", &folder.to_string_lossy());
        let call = call.replace("IMAGES_TAR", &testbed.image_archive().to_string_lossy());
        stage.prepare(before).await?;
        let began = Instant::now();
        stage.ctl.text(&call).await?;
        let window = began.elapsed();
        let (mut web, mut hits) = (stage.mend(&call, None).await?, 0);
        let mut moment = window.mul_f64(dice.f64());
        for _ in 0..TRIES {
            stage.prepare(before).await?;
            let case = format!("after SIGKILL {moment:?} into `{call}`");
            // Much of the window is the caller's start-up, so a miss steers the next kill.
            moment = match stage.kill_into(&call, moment).await.context(case.clone())? {
                None => moment.mul_f64(0.85),
                Some(error) if error.message().contains("cannot reach") => moment + window / 10,
                Some(error) => {
                    hits += usize::from(error.is_outcome_unknown() || !changes);
                    window.mul_f64(dice.f64())
                }
            };
            web = stage.mend(&call, Some(&web)).await.context(case)?;
            if hits == HITS {
                break;
            }
        }
        ensure!(hits == HITS, "only {hits} of {TRIES} kills cut `{call}` short");
        ensure!(
            stage.ctl.text("exec web -- ls /work; md5sum /work/big").await? == sum,
            "after `{call}`"
        );
    }
    stage.streams().await?;
    stage.ctl.text("rm --all").await?;
    ensure!(testbed.containers().await?.is_empty(), "containers are left");
    Ok(())
}

impl Stage<'_> {
    async fn prepare(&self, call: &str) -> Result<()> {
        if call.is_empty() { Ok(()) } else { self.ctl.text(call).await.map(drop) }
    }

    async fn restart(&mut self) -> Result<()> {
        self.server.kill().await?;
        self.server = server::start(self.testbed, "").await?;
        Ok(())
    }

    /// The call's error, if it has one. That may only say that the server is gone.
    async fn kill_into(&mut self, call: &str, moment: Duration) -> Result<Option<Error>> {
        let caller = self.ctl.command(call).stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        tokio::time::sleep(moment).await;
        self.server.kill().await?;
        let output = tokio::time::timeout(DEADLINE, caller.wait_with_output()).await??;
        self.restart().await?;
        if output.status.success() {
            return Ok(None);
        }
        let said: serde_json::Value =
            serde_json::from_slice(&output.stderr).with_context(|| format!("{output:?}"))?;
        let error: Error = serde_json::from_value(said["error"].clone())?;
        ensure!(error.kind() == ErrorKind::Unreachable, "{error:?}");
        Ok(Some(error))
    }

    /// Does what a gateway does after a lost reply, and checks that one whole sandbox comes of it.
    async fn mend(&mut self, call: &str, before: Option<&Status>) -> Result<Status> {
        let is_another = matches!(call, RUN | REMOVE);
        let recovered = self.ctl.command("recover web").output().await?;
        match recovered.status.code() {
            Some(3) if is_another => _ = self.ctl.status(RUN).await?,
            code => ensure!(code == Some(0), "{recovered:?}"),
        }
        let listed: Vec<Status> = self.ctl.json("list").await?;
        let [web] = &listed[..] else { bail!("the sandbox is lost or doubled: {listed:#?}") };
        ensure!(web.ready && (is_another || before.is_none_or(|own| own.id == web.id)), "{web:#?}");
        // A new label is a change that the watch must show, whatever it has missed.
        let marked = self.ctl.status(&format!("label web mark={}", web.revision)).await?;
        self.watch.until(|now| now.id == marked.id && now.revision >= marked.revision).await?;
        Ok(marked)
    }

    /// A follower of a log fails, and does not end as if the log were whole. A detached command goes on.
    async fn streams(&mut self) -> Result<()> {
        use tokio::io::AsyncReadExt;
        self.ctl.status("run --name talker IMAGE -- echo hello; sleep 600").await?;
        let waiting = "exec --detach web -- until [ -e /tmp/go ]; do sleep 0.05; done; echo done";
        let detached: serde_json::Value = self.ctl.json(waiting).await?;
        let mut logs = self.ctl.command("logs -f talker");
        let mut logs = logs.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        logs.stdout.as_mut().context("no output")?.read_exact(&mut [0; 6]).await?;
        self.restart().await?;
        ensure!(tokio::time::timeout(DEADLINE, logs.wait()).await??.code() == Some(4));
        self.ctl.text("exec web -- touch /tmp/go").await?;
        let follow = format!("command follow web {}", detached["id"].as_str().context("no id")?);
        ensure!(self.ctl.text(&follow).await? == "done\n");
        Ok(())
    }
}
