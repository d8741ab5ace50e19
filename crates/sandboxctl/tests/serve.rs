//! `sandboxctl serve` on the simulation, as its operator meets it.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal};
use serde_json::Value;

fn ctl(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_sandboxctl"));
    command.current_dir(folder).env_clear().arg("--json").args(arguments.split(' '));
    command
}

struct Server(Child, String);

impl Server {
    fn start(command: &mut Command) -> Result<Self> {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (mut server, mut line) = (Self(child, String::new()), String::new());
        BufReader::new(server.0.stdout.as_mut().context("no output")?).read_line(&mut line)?;
        server.1 =
            serde_json::from_str::<Value>(&line)?["url"].as_str().context("no URL")?.to_owned();
        Ok(server)
    }

    /// Its exit status after SIGTERM, and its log.
    fn stop(mut self) -> Result<(Option<i32>, String)> {
        rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM)?;
        let log = std::io::read_to_string(self.0.stderr.take().context("no log")?)?;
        Ok((self.0.wait()?.code(), log))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

fn outcome(command: &mut Command) -> Result<(Option<i32>, Value)> {
    let output = command.output()?;
    let said = if output.stdout.is_empty() { &output.stderr } else { &output.stdout };
    Ok((output.status.code(), serde_json::from_slice(said).with_context(|| format!("{output:?}"))?))
}

#[test]
fn what_is_unsafe_or_mistyped_is_refused_before_it_listens() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("tokens"), "hunter2\n")?;
    std::fs::write(folder.path().join("empty"), "\n")?;
    for (flags, named) in [
        ("--listen 127.0.0.1:0", "needs a token"),
        ("--listen 192.0.2.1:0 --token-file tokens", "needs TLS"),
        ("--listen 192.0.2.1:0 --plaintext", "needs a token"),
        ("--listen 127.0.0.1:0 --token-file empty", "has no token"),
        ("--listen 127.0.0.1:0 --token-file absent", "token file absent"),
        (
            "--listen 127.0.0.1:0 --token-file tokens --tls-cert tokens --tls-key tokens",
            "no certificate",
        ),
        ("--listen 7070", "HOST:PORT"),
        ("--listen unix://relative", "unix:///path"),
        ("--allow everything", "path-mounts"),
    ] {
        let (code, said) =
            outcome(&mut ctl(folder.path(), &format!("serve --simulation {flags}")))?;
        let message = said["error"]["message"].as_str().context("no error")?;
        assert!(
            code == Some(2) && message.contains(named) && !message.contains("hunter2"),
            "{flags}: {said}"
        );
    }
    Ok(())
}

#[test]
fn one_command_serves_a_socket_that_is_its_owners_alone() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let serve = || ctl(folder.path(), "serve --simulation --state state");
    let socket = folder.path().join("state/server.sock");
    // A server that was killed leaves its socket.
    drop(Server::start(&mut serve())?);
    let server = Server::start(&mut serve())?;
    assert_eq!(socket.metadata()?.permissions().mode() & 0o777, 0o600);
    let (code, said) = outcome(&mut serve())?;
    assert!(code == Some(1) && said.to_string().contains("another server"), "{said}");

    // The client has no home folder, and so no place for a state folder.
    let url = server.1.clone();
    let call = |arguments| outcome(ctl(folder.path(), arguments).env("SANDBOX_RUNTIME", &url));
    assert_eq!(call("run --name web any")?.1["phase"], "running");
    assert_eq!(call("info")?.1["supervised"], true);
    assert_eq!(call("doctor")?.1["state"], Value::Null);
    assert_eq!(call("status other")?.0, Some(3));
    assert_eq!(server.stop()?.0, Some(0));
    assert!(!socket.exists());
    // The variable names the server that is about to listen.
    let (code, said) = call("serve --state state")?;
    assert!(
        code == Some(4) && said.to_string().contains("--runtime") && !socket.exists(),
        "{said}"
    );
    for arguments in ["status web", "rm -f web", "list", "exec web true"] {
        let (code, said) = call(arguments)?;
        assert!(code == Some(4) && said["error"]["outcome_unknown"] == false, "{said}");
    }
    Ok(())
}

#[test]
fn no_secret_reaches_the_log_or_an_error() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("tokens"), "\u{feff}hunter2-token\r\n")?;
    let mut serve =
        ctl(folder.path(), "serve --simulation --listen 127.0.0.1:0 --token-file tokens");
    let server = Server::start(serve.env("SANDBOX_LOG", "debug"))?;
    let mut printed = String::new();
    for (token, arguments, code) in [
        ("hunter2-token\n", "run --name web -e KEY=hunter2 any", 0),
        ("hunter2-token", "exec -e KEY=hunter2 web true hunter2", 0),
        ("hunter2-wrong", "list", 4),
        ("hunter2 spaced", "list", 2),
        ("", "list", 4),
        ("", "--runtime http://me:hunter2@127.0.0.1:1 list", 2),
        ("", "--runtime http://127.0.0.1:1?token=hunter2 doctor", 2),
    ] {
        let mut call = ctl(folder.path(), arguments);
        let settings =
            [("SANDBOX_RUNTIME", &*server.1), ("SANDBOX_TOKEN", token), ("SANDBOX_LOG", "debug")];
        let output = call.envs(settings).env("HOME", folder.path()).output()?;
        assert_eq!(output.status.code(), Some(code), "{arguments}: {output:?}");
        printed += &String::from_utf8([output.stdout, output.stderr].concat())?;
    }
    let (_, log) = server.stop()?;
    assert!(log.contains("POST /v1/sandboxes") && !log.contains("hunter2"), "{log}");
    assert!(!printed.contains("hunter2"), "{printed}");
    Ok(())
}
