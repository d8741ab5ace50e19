//! The folder and namespaces that a testbed's daemons live in.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};

use crate::process::{Process, Processes};
use crate::sync::lock;

const JANITOR: &str = include_str!("janitor.sh");
/// What every testbed runs, beyond a shell and the usual tools.
const PROGRAMS: [&str; 5] = ["iptables", "unshare", "setsid", "busybox", "tini-static"];
/// The janitor hides these from the daemons.
const HIDDEN: [&str; 3] = ["/run", "/dev/shm", "/var/lib"];

pub(crate) struct Host {
    /// Every process is in cgroups that are named after the folder.
    pub processes: Processes,
    folder: PathBuf,
    /// A process inside the namespaces.
    inside: u32,
    janitor: Mutex<Child>,
}

/// The search path: `first`, the caller's, and the folders that daemons are in.
pub(crate) fn search_path(first: Option<&Path>) -> String {
    let first = first.map(|folder| format!("{}:", folder.display())).unwrap_or_default();
    let own = std::env::var("PATH").unwrap_or_default();
    format!("{first}{own}:/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin")
}

fn find_in(first: Option<&Path>, name: &str) -> Option<PathBuf> {
    let folders = search_path(first);
    std::env::split_paths(&folders).map(|folder| folder.join(name)).find(|path| path.is_file())
}

pub(crate) fn find_program(name: &str) -> Option<PathBuf> {
    find_in(None, name)
}

/// Fails unless this is root on Linux, with these programs and the janitor's installed.
pub(crate) fn require(programs: &[&str], first: Option<&Path>) -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "real runtimes need Linux; the backend `memory` runs anywhere"
    );
    ensure!(
        rustix::process::geteuid().is_root(),
        "real runtimes need root; the backend `memory` does not"
    );
    let missing: Vec<&str> = PROGRAMS
        .iter()
        .chain(programs)
        .copied()
        .filter(|name| find_in(first, name).is_none())
        .collect();
    ensure!(missing.is_empty(), "these programs are not installed: {}", missing.join(", "));
    Ok(())
}

/// Runs a shell script that ends at its first failure in a network namespace, and gives its output.
pub(crate) async fn run_in_network(namespace: &Path, script: &str) -> Result<String> {
    let mut command = tokio::process::Command::new("nsenter");
    command.arg(format!("--net={}", namespace.display())).args(["sh", "-ec", script]);
    let output = command.env("PATH", search_path(None)).output().await?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

impl Host {
    pub(crate) async fn start(programs: Option<&Path>) -> Result<Self> {
        let temp = std::env::temp_dir().canonicalize().context("there is no temporary folder")?;
        let plain = temp.to_str().is_some_and(|path| {
            path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c))
        });
        ensure!(
            plain
                && temp.as_os_str().len() <= 40
                && !HIDDEN.iter().any(|hidden| temp.starts_with(hidden)),
            "sockets cannot go in {}: set TMPDIR to a short, plain path outside {}",
            temp.display(),
            HIDDEN.join(", ")
        );
        let name = format!("sdtb-{:08x}", fastrand::u32(..));
        let folder = temp.join(&name);
        let mut command = Command::new("sh");
        command.args(["-c", r#"eval "$JANITOR""#, "janitor"]).arg(&folder);
        command
            .env_clear()
            .env("JANITOR", JANITOR)
            .env("PATH", search_path(programs))
            .env("HOME", &folder)
            .current_dir("/");
        // In a process group of its own, it outlives a Ctrl-C and cleans up after it.
        command
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut janitor = command.spawn().context("cannot start the testbed's janitor")?;

        tokio::task::spawn_blocking(move || {
            let mut line = String::new();
            BufReader::new(janitor.stdout.as_mut().context("the janitor has no output")?)
                .read_line(&mut line)?;
            let Some(inside) = line.strip_prefix("ready ").and_then(|pid| pid.trim().parse().ok())
            else {
                janitor
                    .stderr
                    .take()
                    .context("the janitor has no output")?
                    .read_to_string(&mut line)?;
                janitor.wait()?;
                bail!("cannot make the testbed's namespaces: {}", line.trim());
            };
            Ok(Self { processes: Processes(name), folder, inside, janitor: Mutex::new(janitor) })
        })
        .await?
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// How this program reaches an absolute path as the daemons see it.
    pub(crate) fn path_inside(&self, path: &str) -> PathBuf {
        format!("/proc/{}/root{path}", self.inside).into()
    }

    pub(crate) fn network_namespace(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.inside).into()
    }

    /// Writes the script that starts a daemon. `command` runs in the testbed's folder.
    pub(crate) fn define(&self, daemon: &str, command: &str) -> Result<()> {
        let script = format!(
            "cd {}\nunset JANITOR\necho $$ >{daemon}.pid\nexec {command}\n",
            self.folder.display()
        );
        Ok(std::fs::write(self.path(&format!("{daemon}.sh")), script)?)
    }

    /// Has the janitor start a daemon.
    pub(crate) fn spawn(&self, daemon: &str) -> Result<()> {
        std::fs::write(self.path(&format!("{daemon}.pid")), "")?;
        let mut janitor = lock(&self.janitor);
        writeln!(janitor.stdin.as_mut().context("the janitor has no input")?, "{daemon}")
            .context("the janitor is gone")
    }

    /// The pid that a daemon last had, once it has written it down.
    pub(crate) fn pid_of(&self, daemon: &str) -> Option<u32> {
        std::fs::read_to_string(self.path(&format!("{daemon}.pid")))
            .ok()?
            .strip_suffix('\n')?
            .parse()
            .ok()
    }

    pub(crate) fn daemon(&self, name: &str) -> Option<Process> {
        self.processes.daemon(self.pid_of(name)?)
    }

    /// The last lines that a daemon has written.
    pub(crate) fn log_of(&self, daemon: &str) -> String {
        let log = std::fs::read(self.path(&format!("{daemon}.log"))).unwrap_or_default();
        let log = String::from_utf8_lossy(&log);
        let lines: Vec<&str> = log.lines().collect();
        lines[lines.len().saturating_sub(12)..].join("\n")
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes its input, which is its sign to clean up.
        if let Err(error) = lock(&self.janitor).wait() {
            eprintln!("{} may be left behind: {error}", self.folder.display());
        }
    }
}
