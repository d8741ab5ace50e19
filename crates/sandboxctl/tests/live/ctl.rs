//! Running `sandboxctl --json` against a testbed.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal};
use sandbox_driver::{ContainerId, Error, Event, Status};
use sandbox_driver_testbed::{IMAGE, Testbed};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::schemas;

pub(crate) const DEADLINE: Duration = Duration::from_secs(60);
/// The socket of a server in front of the testbed, in its scratch folder.
pub(crate) const SOCKET: &str = "server.sock";

pub(crate) struct Ctl {
    pub url: String,
    pub state: PathBuf,
}

impl Ctl {
    /// It goes through the testbed's server, if one has been started.
    pub(crate) fn new(testbed: &Testbed) -> Self {
        let socket = testbed.scratch(SOCKET);
        let served = socket.exists().then(|| format!("http+unix://{}", socket.display()));
        Self { url: served.unwrap_or_else(|| testbed.url()), state: testbed.scratch("state") }
    }

    /// The arguments are split at spaces up to ` -- `, and `IMAGE` stands for the test image.
    /// What follows is a script for `sh -c`.
    pub(crate) fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
        command
            .args(["--json", "--runtime", &self.url, "--state"])
            .arg(&self.state)
            .env("DOCKER_CONFIG", self.state.with_file_name("no-logins"))
            .kill_on_drop(true);
        let (words, script) =
            arguments.split_once(" -- ").map_or((arguments, None), |(a, b)| (a, Some(b)));
        command.args(words.split(' ').map(|word| if word == "IMAGE" { IMAGE } else { word }));
        command.args(script.into_iter().flat_map(|script| ["--", "sh", "-c", script]));
        command
    }

    pub(crate) async fn text(&self, arguments: &str) -> Result<String> {
        let output = self.command(arguments).output().await?;
        ensure!(
            output.status.success(),
            "{arguments}: {} {}",
            output.status,
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(String::from_utf8(output.stdout)?)
    }

    pub(crate) async fn json<T: DeserializeOwned>(&self, arguments: &str) -> Result<T> {
        Ok(serde_json::from_str(&self.text(arguments).await?)?)
    }

    pub(crate) async fn status(&self, arguments: &str) -> Result<Status> {
        let status = self.json(arguments).await?;
        schemas::validate("status", &status)?;
        Ok(serde_json::from_value(status)?)
    }

    /// Gives another program this runtime and state folder, the test's own working directory,
    /// `sandboxctl` on its path, and the test image in `$IMAGE`.
    pub(crate) fn beside(&self, program: &str) -> Command {
        let built = Path::new(env!("CARGO_BIN_EXE_sandboxctl")).with_file_name("");
        let path = format!("{}:{}", built.display(), std::env::var("PATH").unwrap_or_default());
        let mut command = Command::new(program);
        command.env_clear().envs([
            ("PATH", &*path),
            ("SANDBOX_RUNTIME", &self.url),
            ("IMAGE", IMAGE),
        ]);
        let folder = self.state.with_file_name("");
        command.env("SANDBOX_STATE", &self.state).env("HOME", &folder).current_dir(folder);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Runs a bash script that ends at its first failure, and gives what it prints.
    pub(crate) async fn shell(&self, script: &str) -> Result<String> {
        let mut bash = self.beside("bash");
        let output = bash.args(["-euo", "pipefail", "-c", script]).output();
        let output =
            tokio::time::timeout(5 * DEADLINE, output).await.context(script.to_owned())??;
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        ensure!(output.status.success(), "{script}\n{}: {stdout}{stderr}", output.status);
        Ok(stdout.trim_end().to_owned())
    }

    /// Checks what each script prints.
    pub(crate) async fn expect(&self, scripts: &[(&str, &str)]) -> Result<()> {
        for (script, expected) in scripts {
            let printed = self.shell(script).await?;
            ensure!(printed == *expected, "{script}\ngave {printed:?}, and not {expected:?}");
        }
        Ok(())
    }

    /// Checks that the command fails with this exit status, and names `cause`.
    pub(crate) async fn refused(&self, arguments: &str, status: i32, cause: &str) -> Result<()> {
        let output = self.command(arguments).output().await?;
        let stderr: serde_json::Value = serde_json::from_slice(&output.stderr)
            .with_context(|| format!("{arguments}: {output:?}"))?;
        let error: Error = serde_json::from_value(stderr["error"].clone())?;
        ensure!(
            output.status.code() == Some(status) && error.message().contains(cause),
            "{arguments}: {output:?}"
        );
        Ok(())
    }

    pub(crate) async fn follow(&self, arguments: &str) -> Result<Follower> {
        Follower::of(self.command(arguments).stdout(Stdio::piped()).spawn()?).await
    }
}

/// A `watch` or `supervise` in another process.
pub(crate) struct Follower {
    lines: Lines<BufReader<ChildStdout>>,
    pub child: Child,
}

impl Follower {
    /// Reads its output up to `synced`.
    pub(crate) async fn of(mut child: Child) -> Result<Self> {
        let lines = BufReader::new(child.stdout.take().context("no output")?).lines();
        let mut follower = Self { lines, child };
        while follower.next().await? != Event::Synced {}
        Ok(follower)
    }

    pub(crate) async fn next(&mut self) -> Result<Event> {
        let line = tokio::time::timeout(DEADLINE, self.lines.next_line()).await??;
        Ok(serde_json::from_str(&line.context("the watch ended")?)?)
    }

    pub(crate) async fn until(&mut self, holds: impl Fn(&Status) -> bool) -> Result<Status> {
        loop {
            match self.next().await? {
                Event::Status { status, .. } if holds(&status) => return Ok(*status),
                _ => {}
            }
        }
    }
}

pub(crate) fn id(status: &Status, container: &str) -> Result<ContainerId> {
    status.container(container).and_then(|found| found.id.clone()).context("no such container")
}

pub(crate) fn send(child: &Child, signal: Signal) -> Result<()> {
    let pid =
        child.id().and_then(|pid| Pid::from_raw(pid.cast_signed())).context("it has ended")?;
    Ok(rustix::process::kill_process(pid, signal)?)
}
