//! The cluster's three hosts, and their daemons.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::host::{self, Host, find_program, search_path};
use crate::image;
use crate::process::Processes;
use crate::sync::until;

pub(super) const CONTROL_PLANE: &str = "cp";
pub(super) const NODES: [&str; 2] = ["n1", "n2"];
/// Where `scripts/setup-kubernetes` puts the programs.
const INSTALLED: &str = "/opt/sandbox-driver/kubernetes/bin";
const PROGRAMS: &str = "etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl \
                        containerd ctr runc openssl ip nsenter pgrep";

pub(super) struct Hosts {
    host: Host,
    programs: PathBuf,
}

impl Hosts {
    pub(super) async fn start(programs: Option<&Path>) -> Result<Self> {
        let programs = std::path::absolute(programs.unwrap_or(Path::new(INSTALLED)))?;
        host::require(&Vec::from_iter(PROGRAMS.split_whitespace()), Some(&programs))
            .context("`make kubernetes` installs what a cluster needs")?;
        let hosts = Self { host: Host::start(Some(&programs)).await?, programs };
        hosts.write_files()?;
        hosts.in_janitor("up", "up")?;
        let has = |file| hosts.path(file).exists();
        let ended = until("the cluster to start", || async {
            (has("ready") || has("failed")).then_some(())
        })
        .await;
        ensure!(
            ended.is_ok() && has("ready"),
            "the cluster did not start:\n{}\n{}",
            hosts.log_of("up"),
            hosts.log_of("cp-apiserver")
        );
        Ok(hosts)
    }

    fn write_files(&self) -> Result<()> {
        for folder in ["images", "scratch/shared", "volumes"] {
            fs::create_dir_all(self.path(folder))?;
        }
        fs::write(self.path("cluster.sh"), include_str!("cluster.sh"))?;
        fs::write(
            self.path("objects.yaml"),
            [include_str!("rbac.yaml"), include_str!("objects.yaml")].concat(),
        )?;
        fs::write(self.path("marked-runc"), include_str!("../marked-runc.sh"))?;
        fs::set_permissions(self.path("marked-runc"), PermissionsExt::from_mode(0o755))?;
        let pause = find_program("catatonit").unwrap_or("/usr/libexec/podman/catatonit".into());
        fs::copy(pause, self.path("pause")).context("catatonit is not installed")?;
        image::write_pause(
            &self.path("images/pause.tar"),
            "localhost/pause:1",
            &fs::read(self.path("pause"))?,
        )?;
        image::write_archive(&self.path("images/test.tar"))
    }

    /// Runs the script where all that it starts is ended with the testbed.
    fn in_janitor(&self, name: &str, arguments: &str) -> Result<()> {
        self.host.define(name, &format!("sh ./cluster.sh {arguments}"))?;
        self.host.spawn(name)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.host.path(name)
    }

    pub(super) fn processes(&self) -> &Processes {
        &self.host.processes
    }

    pub(super) fn log_of(&self, daemon: &str) -> String {
        self.host.log_of(daemon)
    }

    pub(super) fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", search_path(Some(&self.programs))).kill_on_drop(true);
        command
    }

    async fn script(&self, arguments: &[&str]) -> Result<()> {
        let mut command = self.command("sh");
        let output = command.arg(self.path("cluster.sh")).args(arguments).output().await?;
        ensure!(
            output.status.success(),
            "{arguments:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(())
    }

    pub(super) async fn run(&self, host: &str, command: &[&str]) -> Result<()> {
        self.script(&[&["on", host], command].concat()).await
    }

    /// A path as a host sees it.
    pub(super) fn proc_path(&self, host: &str, rest: &str) -> Result<PathBuf> {
        Ok(format!(
            "/proc/{}/{rest}",
            fs::read_to_string(self.path(&format!("{host}.init")))?.trim()
        )
        .into())
    }

    /// Sends a daemon a signal, and waits for it to end.
    pub(super) async fn end(&self, host: &str, daemon: &str, signal: &str) -> Result<()> {
        self.script(&["signal", host, daemon, signal]).await
    }

    /// Starts a daemon if it was ended, and says whether it was.
    pub(super) async fn revive(&self, host: &str, daemon: &str) -> Result<bool> {
        let pid_file = self.proc_path(host, &format!("root/run/{daemon}.pid"))?;
        let was_ended = !pid_file.exists();
        if was_ended {
            self.in_janitor(&format!("start-{host}-{daemon}"), &format!("start {host} {daemon}"))?;
        }
        until(&format!("{daemon} to start"), || async { pid_file.exists().then_some(was_ended) })
            .await
    }
}
